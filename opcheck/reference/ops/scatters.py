"""Reading and writing single elements by index."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import DEFAULT_DTYPES, DEFAULT_NUMBERS, FLOAT_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import Var, as_var
from opcheck.reference.ops.common import make_indices
from opcheck.reference.ops.selection import AXIS, LONGEST, lay_out_axis, make_number
from opcheck.reference.primitives.scatters import (
    Groups,
    add_up,
    combine_at,
    find_greatest,
    multiply_out,
    overwrite,
)
from opcheck.reference.primitives.shapes import take
from opcheck.reference.ties.candidates import number_elements

_SIZES: dict[str, Any] = {
    "length": Size(19, least=1, most=LONGEST),
    "picks": Size(7, most=LONGEST),
    "rows": Size(5, most=1025),
    "bulk": 2**14,
}
_ALONG: dict[str, Any] = {
    **_SIZES,
    "axis": AXIS,
    # An expanded index moves whole slices, for which kernels have a path of their own.
    "index": Option("int64", "int32", "expanded"),
    "narrow": Option(False, True),
}
_ADDED = Option("some", "none", "all")
# PyTorch gives a gradient to the writers that lose too. So that kernels which follow it are judged
# on all else, the written values have a gradient at repeated indices only in cases of their own.
_OVERWRITTEN = Option("none", "some", "all", apart=("with_gradient",))
_INVALID: dict[str, Callable[[Params], Arguments]] = {
    "axis": lambda p: {"dim": 2},
    "index_rank": lambda p: {"index": make_indices((p.picks,), p.length)},
    "index_size": lambda p: {"index": make_indices((p.rows + 1, p.picks), p.length)},
    "float_index": lambda p: {
        "index": Operand((p.rows, p.picks), "constant", "float32", domain=(0, 1))
    },
}
_INVALID_WRITES = _INVALID | {"src_size": lambda p: {"src": Operand((p.rows, p.picks - 1))}}
_LARGE = batched("input", "index", "src", dtype="float32")
_FEW_FACTORS = 4


def _count_picks(p: Params) -> int:
    """A vector gets the picks of all rows, as a histogram does."""
    return int(p.picks * (p.rows if getattr(p, "axis", None) == "only" else 1))


def _get_length(p: Params) -> int:
    """Lengthen the indexed axis where each pick, or nearly each, needs a place of its own."""
    needs_room = p.repeats in ("none", "with_gradient")
    return int(max(p.length, _count_picks(p) * needs_room))


def _count_places(p: Params) -> int:
    """Count the places in a row that the picks are drawn from."""
    picks = _count_picks(p)
    return {"none": picks, "all": 1}.get(p.repeats, min(_get_length(p), picks // 2 or 1))


def _draw_index(p: Params, rows: int, rng: Generator) -> Array:
    """Draw the picks of each row, which repeat as `p.repeats` says."""
    picks = _count_picks(p)
    places = rng.permuted(np.tile(np.arange(_get_length(p)), (rows, 1)), axis=1)
    if p.repeats == "none":
        return places[:, :picks]
    return np.take_along_axis(places, rng.integers(_count_places(p), size=(rows, picks)), 1)


def _build_along(p: Params) -> Arguments:
    """Return the input, the axis and the index. A narrow index leaves out the input's last row."""
    picks = _count_picks(p)
    shape, dim = lay_out_axis(p.axis, _get_length(p), p.rows + p.narrow)
    picked = lay_out_axis(p.axis, picks, p.rows)[0]
    others = tuple(n for axis, n in enumerate(picked) if axis != dim % len(picked))

    def draw(x: Array, rng: Generator) -> Array:
        if not picked:
            return np.zeros(())
        rows = _draw_index(p, 1 if p.index == "expanded" else math.prod(others), rng)
        rows = np.broadcast_to(rows, (math.prod(others), picks))
        return np.moveaxis(rows.reshape(*others, picks), -1, dim)

    index = Operand(picked, "constant", "int32" if p.index == "int32" else "int64", prepare=draw)
    if p.repeats == "some" and picked and picks < 16:  # more would pile up in one place
        index = replace(index, choices=shape[dim])
    if p.index == "expanded" and others and index.size:
        strides = tuple(int(axis == dim % len(picked)) for axis in range(len(picked)))
        index = replace(index, geometry=(strides, 0))
    return {"input": Operand(shape), "dim": dim, "index": index}


def _build_source(p: Params, requires_grad: bool = True) -> Operand:
    """A source larger than the index is frozen, since PyTorch has no gradient for it."""
    spare = p.src == "larger"
    shape = lay_out_axis(p.axis, _count_picks(p) + 2 * spare, p.rows + spare)[0]
    return Operand(shape, requires_grad=requires_grad and not spare)


def _locate(shape: Shape, dim: int, index: Var) -> Array:
    """Return the flat place of each element that an index picks along one axis."""
    if index.ndim != len(shape):
        raise ValueError(f"the index must have {len(shape)} axes")
    at: list[Array] = list(np.indices(index.shape or (1,), sparse=True))
    at[dim] = index.integers
    return np.asarray(np.ravel_multi_index(at, shape or (1,))).reshape(index.shape)


def _list_writes(input: Var, dim: int, index: Var, src: Var | float) -> tuple[Array, Var]:
    """Return the flat place of each write, and the term that it writes."""
    if isinstance(src, Var):
        src = src[tuple(map(slice, index.shape))]
    else:
        src = as_var(src).broadcast_to(index.shape)
    return _locate(input.shape, dim, index).ravel(), src.reshape(index.size)


gather_cases = space(
    **_ALONG,
    repeats=_ADDED,
    values=("wide", "positive", "nan", "spoilt_upstream"),
    invalid=_INVALID,
    large=batched("input", "index", dtype="float32"),
)(_build_along)


@op("selection", gather_cases, dtypes=DEFAULT_DTYPES, not_covered=("sparse_grad",))
def gather(input: Var, dim: int, index: Var) -> Var:
    """As in PyTorch, no index is negative, and on the other axes `index` may be the shorter."""
    return take(input.flatten(), _locate(input.shape, dim, index))


@space(
    **_ALONG,
    repeats=_OVERWRITTEN,
    src=Option("tensor", "larger", "number"),
    values=("wide", "ties", "near", "nan", "inf", "spoilt_upstream"),
    invalid=_INVALID_WRITES,
    large=_LARGE,
)
def scatter_cases(p: Params) -> Arguments:
    src = _build_source(p, p.repeats in ("none", "with_gradient"))
    return _build_along(p) | {"src": make_number(p.dtype) if p.src == "number" else src}


@op("selection", scatter_cases, dtypes=DEFAULT_DTYPES, not_covered=("reduce",))
def scatter(input: Var, dim: int, index: Var, src: Var | float) -> Var:
    """Indices are as in `gather`. Where several writers meet in an element, any one may win, and it
    alone gets the gradient. PyTorch gives that to each, and documents this as incorrect. Only the
    cases with `repeats=with_gradient` can tell.
    """
    return overwrite(input, *_list_writes(input, dim, index, src))


@space(
    **_ALONG,
    repeats=_ADDED,
    src=Option("tensor", "larger"),
    values=("positive", "large", "nan", "inf"),
    invalid=_INVALID_WRITES,
    large=_LARGE,
)
def scatter_add_cases(p: Params) -> Arguments:
    return _build_along(p) | {"src": _build_source(p)}


@op("selection", scatter_add_cases, dtypes=DEFAULT_NUMBERS)
def scatter_add(input: Var, dim: int, index: Var, src: Var) -> Var:
    """Indices are as in `gather`."""
    return combine_at(input, *_list_writes(input, dim, index, src), add_up, include_self=True)


def _tame_factors(p: Params, count: float, x: Array, rng: Generator) -> Array:
    """Draw sizes so near 1 that a product of this many stays in range. Special values stay."""
    if p.dtype not in FLOAT_DTYPES:
        return np.where(x < 0, -1, 1) * np.where(rng.random(x.shape) < 2 / count, 3, 1)
    sizes = np.exp(rng.standard_normal(x.shape) / math.sqrt(count))
    return np.where(np.isfinite(x), np.sign(x) * sizes, x)


@space(
    **_ALONG,
    reduce=Option("sum", "prod", "mean", "amax", "amin"),
    include_self=Option(True, False),
    repeats=_ADDED,
    src=Option("tensor", "larger"),
    values=("positive", "ties", "near", "sunken", "nan", "inf"),
    invalid=_INVALID_WRITES | {"reduce": lambda p: {"reduce": "median"}},
    large=_LARGE,
)
def scatter_reduce_cases(p: Params) -> Arguments:
    arguments, src = _build_along(p), _build_source(p)
    input = replace(arguments["input"], requires_grad=src.requires_grad)
    if p.reduce == "prod":
        count = max(_count_picks(p) / max(_count_places(p), 1), _FEW_FACTORS)
        src = replace(src, prepare=partial(_tame_factors, p, count))
        if p.dtype not in FLOAT_DTYPES:  # so that no product wraps round
            input = replace(input, prepare=lambda x, rng: np.fmod(x, 1000))
    elif p.reduce in ("sum", "mean") and p.dtype not in FLOAT_DTYPES and _count_picks(p) > 16:
        limit = 2**30 // _count_picks(p)  # so that no sum wraps round
        src = replace(src, prepare=lambda x, rng: np.fmod(x, limit))
    arguments |= {"input": input, "src": src, "reduce": p.reduce}
    return arguments | ({} if p.include_self else {"include_self": False})


def _average(groups: Groups) -> Var:
    if call_context.get().dtypes["input"] in FLOAT_DTYPES:
        return add_up(groups) / groups.size
    return Var(add_up(groups).samples[:1] // groups.size)


_REDUCTIONS: dict[str, Callable[[Groups], Var]] = {
    "sum": add_up,
    "prod": multiply_out,
    "mean": _average,
    "amax": find_greatest,
    "amin": lambda groups: -find_greatest(groups._replace(terms=-groups.terms)),
}


@op("selection", scatter_reduce_cases, dtypes=DEFAULT_NUMBERS)
def scatter_reduce(
    input: Var, dim: int, index: Var, src: Var, reduce: str, *, include_self: bool = True
) -> Var:
    """Indices are as in `gather`. As in PyTorch, an element that no index names keeps its value,
    and a mean of integers is rounded down. Equal extremes may share the gradient in any way.
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}")
    if reduce not in ("sum", "mean"):
        # To a backward pass, an element that no index names is its own product or extreme.
        each, alone = np.arange(input.size), _REDUCTIONS[reduce]
        input = combine_at(input, each, input.flatten(), alone, include_self=False)
    writes = _list_writes(input, dim, index, src)
    return combine_at(input, *writes, _REDUCTIONS[reduce], include_self)


def _build_indices(p: Params) -> tuple[list[Operand], Shape]:
    """Return the indices into a matrix with rows of `p.width`, and the shape of what they pick."""
    length = _get_length(p)

    def make(shape: Shape, size: int, draw: Callable[[Generator], Array]) -> Operand:
        def prepare(x: Array, rng: Generator) -> Array:
            return draw(rng).reshape(shape) - size * p.negative * rng.integers(2, size=shape)

        return Operand(shape, "constant", p.index, prepare=prepare)

    def draw_mask(x: Array, rng: Generator) -> Array:
        return np.isin(np.arange(length), _draw_index(p, 1, rng))

    def draw_full_mask(x: Array, rng: Generator) -> Array:
        return rng.permutation(x.size).reshape(x.shape) < p.picks

    if p.form == "full_mask":
        return [Operand((length, p.width), "constant", "bool", prepare=draw_full_mask)], (p.picks,)
    if p.form == "mask":
        return [Operand((length,), "constant", "bool", prepare=draw_mask)], (p.picks, p.width)
    rows = make((p.picks, 1)[: 1 + (p.form == "outer")], length, partial(_draw_index, p, 1))
    if p.form == "blocks":
        return [rows], (p.picks, 2, p.width)
    if p.form == "rows":
        return [rows], (p.picks, p.width)
    if p.form == "elements":
        ends = make((p.picks,), p.width, lambda rng: rng.choice([0, p.width - 1], p.picks))
        return [rows, ends], (p.picks,)
    n = (p.width + 1) // 2
    return [rows, make((n,), p.width, lambda rng: rng.permutation(p.width)[:n])], (p.picks, n)


@space(
    **{name: axis for name, axis in _SIZES.items() if name != "rows"},
    width=Size(5, least=1, most=1025),
    form=Option("rows", "elements", "outer", "mask", sweep=("full_mask", "blocks")),
    index=Option("int64", "int32"),
    negative=Option(False, True),
    repeats=_OVERWRITTEN,
    accumulate=Option(False, True),
    broadcast=Option(None, "row", "0d"),
    values=("positive", "large", "ties", "near", "nan", "inf", "spoilt_upstream"),
    invalid={
        "values_shape": lambda p: {"values": Operand((p.picks + 1, p.width))},
        "too_many_indices": lambda p: {"indices": [make_indices((p.picks,), 2)] * 3},
        "float_index": lambda p: {
            "indices": [Operand((p.picks,), "constant", "float32", domain=(0, 1))]
        },
    },
    large=batched("input", "indices", form="mask", broadcast="0d"),
)
def index_put_cases(p: Params) -> Arguments | None:
    is_idle = "mask" in p.form and (p.repeats, p.index, p.negative) != ("none", "int64", False)
    if is_idle or (p.accumulate and (p.dtype == "bool" or p.repeats == "with_gradient")):
        return None
    indices, picked = _build_indices(p)
    shape = {None: picked, "row": picked[1:] or (1,), "0d": ()}[p.broadcast]
    values = Operand(shape, requires_grad=p.accumulate or p.repeats in ("none", "with_gradient"))
    adding = {"accumulate": True} if p.accumulate else {}
    input = Operand((_get_length(p), *[2] * (p.form == "blocks"), p.width))
    return {"input": input, "indices": indices, "values": values} | adding


# A mask's number of picks is counted on the host.
@op("selection", index_put_cases, dtypes=DEFAULT_DTYPES, rules={"host_bound": ("indices",)})
def index_put(input: Var, indices: list[Var], values: Var, accumulate: bool = False) -> Var:
    """`input[indices] = values`, as in PyTorch: indices broadcast, and may be negative or a mask.
    Without `accumulate`, repeats are as in `scatter`, and each element may have its own winner.
    """
    dtypes = call_context.get().dtypes
    at = (x.exact.astype(dtypes.get(f"indices.{n}", "int64")) for n, x in enumerate(indices))
    places = number_elements(input.shape)[tuple(at)]
    writes = places.ravel(), values.broadcast_to(places.shape).flatten()
    return combine_at(input, *writes, add_up, True) if accumulate else overwrite(input, *writes)
