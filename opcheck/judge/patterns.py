"""Finds what the wrong elements of a tensor have in common, such as one factor."""

from typing import Any, NamedTuple

import numpy as np

from opcheck.core.arrays import Array, Shape, to_host
from opcheck.core.clues import Form, Pattern
from opcheck.core.dtypes import (
    FORMATS,
    INTEGER_DTYPES,
    NARROW_DTYPES,
    ignore_float_errors,
    read_format,
    to_float64,
)
from opcheck.core.result import ERROR_CAP
from opcheck.judge.budget import Budget
from opcheck.judge.garbage import normalise_errors
from opcheck.judge.pieces import Index

# So many elements round the worst one are looked at, which keeps this cheap at any size.
_WINDOW = 2**15
# A fit must leave no more than this share of the error, or a wide budget would admit any.
_RESIDUE = 1 / 4
# The fitted factor comes from rounded numbers, and the kernel has rounded once more to apply it.
_SLACK = 4
# Fewer elements than this may fit a factor, or a narrower type, by chance.
_FEW = 3
# Of 64 or more rounding errors, half agree with their neighbour. This is four sigma beyond.
_SAMPLE, _SMOOTH = 256, 3 / 4
_NARROWER = {
    "float32": ("bfloat16", "float16"),
    "float64": ("bfloat16", "float16", "float32"),
    "int32": ("float32",),
    "int64": ("float32",),
}


class _Window(NamedTuple):
    """A part of a tensor, on the host and in float64."""

    got: Array
    exact: Array
    allowed: Array
    wrong: Array

    def fits(self, model: Array) -> bool:
        """True if the answer would about pass, were `model` the exact tensor."""
        finite = np.isfinite(self.got - self.exact)
        left, whole = np.abs(self.got - model)[finite], np.abs(self.got - self.exact)[finite]
        growth = np.fmax(np.nan_to_num(np.abs(model / self.exact), posinf=1), 1)
        is_within = (left <= (self.allowed * growth * _SLACK)[finite]).all()
        return bool(is_within and left.sum() <= _RESIDUE * whole.sum())


@ignore_float_errors
def find_pattern(
    got: Array,
    budget: Budget,
    wrong: Array,
    worst: list[int],
    before: Array | None,
    typical: float,
    tail: tuple[int, int] | None,
) -> Pattern:
    """Describe the elements that `wrong` marks. `worst` is the index of one of them."""
    piece = budget.cut(index := _choose_window(got.shape, worst))
    parts = [to_float64(to_host(x)) for x in (piece.take(got), piece.exact, piece.allowed)]
    window = _Window(*map(np.atleast_1d, [*parts, to_host(wrong[index])]))
    share = _round(np.count_nonzero(wrong) / wrong.size, 3)
    own, exact = window.got[window.wrong], window.exact[window.wrong]
    if not own.size:
        return Pattern(share)
    if not np.isfinite(own - exact).any():
        return Pattern(share, _name_nonfinite(own, exact, budget.dtype), tail=tail)
    held = None if before is None else np.atleast_1d(to_host(piece.take(before)))
    form, value = _find_form(window, budget.dtype, held)
    return Pattern(
        share,
        form,
        None if value is None else _round(value, 7),
        error=_round(np.nanmedian(normalise_errors(own - exact, exact, typical)), 3),
        above=_round(np.mean(np.abs(own) > np.abs(exact)), 2),
        size=_round(np.nanmedian(np.abs(exact)) / typical, 2),
        tail=tail,
        held_by=_find_narrower_type(own, exact, budget.dtype),
    )


def _choose_window(shape: Shape, worst: list[int]) -> Index:
    """Return the block that holds the worst element, with the last axes whole if they fit."""
    slices, room = [], _WINDOW
    for length, at in zip(reversed(shape), reversed(worst), strict=True):
        width = min(length, max(room, 1))
        start = min(at - at % width, length - width)
        slices.append(slice(start, start + width))
        room //= width
    return (*reversed(slices), ...)


def _name_nonfinite(got: Array, exact: Array, dtype: str) -> Form:
    if not (gained := got[np.isfinite(exact)]).size:
        return Form.LOST_NONFINITE
    is_float = dtype in FORMATS or dtype in NARROW_DTYPES
    if is_float and (np.abs(exact[np.isfinite(exact)]) > read_format(dtype).largest / 2).all():
        return Form.UNSATURATED
    return Form.NAN if np.isnan(gained).any() else Form.INFINITY


def _find_form(
    window: _Window, dtype: str, before: Array | None
) -> tuple[Form | None, float | None]:
    got, exact = window.got[window.wrong], window.exact[window.wrong]
    is_whole = dtype in INTEGER_DTYPES
    if before is not None and (got == before[window.wrong]).all():
        return Form.UNCHANGED, None
    if not got.any():
        return Form.ZEROS, None
    if dtype == "uint8" and got.size >= _FEW and (got == exact % 16 * 16 + exact // 16).all():
        return Form.NIBBLES, None
    if (limit := _find_limit(window)) is not None:
        return Form.CLAMPED, limit
    if is_whole and not ((got - exact) % 2**8).any():
        return Form.WRAPPED, max(n for n in (2**8, 2**16, 2**32) if not ((got - exact) % n).any())
    if len(np.unique(exact)) >= _FEW:
        factor = float(np.median((got / exact)[exact != 0]))
        if window.fits(window.exact * factor):
            return Form.FACTOR, factor
        if window.fits(window.exact + (offset := float(np.median(got - exact)))):
            return Form.OFFSET, offset
    if dtype != "bool" and (np.abs(got - exact) <= _find_step(got, exact, dtype)).all():
        return Form.ONE_STEP, None
    if _are_moved(window):
        return Form.MOVED, None
    if not is_whole and _has_row_factors(window):
        return Form.ROW_FACTORS, None
    return (Form.SMOOTH if dtype in FORMATS and _is_smooth(got, exact) else None), None


def _find_limit(window: _Window) -> float | None:
    """Return the magnitude at which the answer stops, if the wrong elements lie beyond it."""
    got, exact = window.got[window.wrong], window.exact[window.wrong]
    ends = (got == np.nanmax(window.got)) | (got == np.nanmin(window.got))
    is_cut = ends.all() and (got * exact > 0).all() and (np.abs(exact) > np.abs(got)).all()
    return float(np.abs(got).max()) if is_cut and len(np.unique(exact)) >= _FEW else None


def _find_step(got: Array, exact: Array, dtype: str) -> Array | int:
    if dtype in FORMATS or dtype in NARROW_DTYPES:
        return read_format(dtype).ulp(np.maximum(np.abs(got), np.abs(exact)))
    return 1


def _are_moved(window: _Window) -> bool:
    got, exact = window.got[window.wrong], window.exact[window.wrong]
    order = np.argsort(exact)
    left = np.abs(np.sort(got) - exact[order])
    is_within = (left <= window.allowed[window.wrong][order]).all()
    return bool(is_within and left.sum() <= _RESIDUE * np.abs(got - exact).sum())


def _has_row_factors(window: _Window) -> bool:
    got, exact = window.got, window.exact
    for axis in (axis for axis, length in enumerate(got.shape) if got.size > length >= _FEW):
        dot, square = ((x * exact).sum(axis, keepdims=True) for x in (got, exact))
        is_dense = window.wrong.sum(axis).max() >= _FEW
        if is_dense and window.fits(exact * np.where(square > 0, dot / square, 1)):
            return True
    return False


def _is_smooth(got: Array, exact: Array) -> bool:
    """True if neighbours in size mostly err to the same side of the median relative error."""
    values, first = np.unique(exact, return_index=True)
    # Among very many, neighbours would also round alike.
    relative = (got[first] / values - 1)[:: len(values) // _SAMPLE + 1]
    if len(relative := relative[np.isfinite(relative)]) < _SAMPLE // 4:
        return False
    is_above = relative > np.median(relative)
    return bool(is_above.mean() > 1 / 4 and np.mean(is_above[1:] == is_above[:-1]) >= _SMOOTH)


def _find_narrower_type(got: Array, exact: Array, dtype: str) -> str | None:
    for name in _NARROWER.get(dtype, ()) if len(np.unique(got)) >= _FEW else ():
        is_held, is_right_held = (FORMATS[name].round(x) == x for x in (got, exact))
        if is_held.all() and np.mean(is_right_held) < 0.5:
            return name
    return None


def _round(value: Any, digits: int) -> float:
    """Return a finite number of so many digits."""
    return float(f"{np.clip(np.nan_to_num(value), -ERROR_CAP, ERROR_CAP):.{digits}g}")
