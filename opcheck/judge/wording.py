"""Says what was got, wanted and allowed, and where the errors lie."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from opcheck.core.arrays import Array, as_array
from opcheck.core.dtypes import any_nonzero, ignore_float_errors, max_or_zero
from opcheck.core.result import ERROR_CAP, MAX_LOST_SHARE, Finding
from opcheck.judge.budget import Budget, Measure
from opcheck.judge.garbage import (
    find_typical_size,
    holds_only_zeros,
    measure_garbage,
    normalise_errors,
)
from opcheck.judge.limits import RMS_LIMIT
from opcheck.judge.patterns import find_pattern
from opcheck.judge.pictures import draw_picture
from opcheck.judge.pieces import Piece, list_indices

# Scattered errors are tied to a range only if chance would do that less often than this.
_COINCIDENCE = 0.01

# The share of its budget that an answer uses once these fields of the precision are changed.
Rejudge = Callable[[Array, Mapping[str, Any]], float]


@ignore_float_errors
def describe_failure(
    name: str,
    got: Array,
    budget: Budget,
    measure: Measure,
    before: Array | None = None,
    rejudge: Rejudge | None = None,
) -> Finding:
    """Describe a tensor that is out of its budget. `before` is what it held before the call."""
    symptom, rest, error, lines = "value", got, None, []
    if measure.test == "nonfinite":
        # The other elements are judged too, or one known NaN would excuse them all.
        wrong = budget.assemble(partial(_mark_nonfinite, got))
        lines += [_describe_worst(got, budget, wrong)[0], locate_errors(wrong)]
        rest = budget.assemble(lambda p: np.where(wrong[p.index], p.exact, p.take(got)))
        symptom, measure = "nonfinite", budget.measure(rest)
    shares, typical = budget.compute_shares(rest), find_typical_size(budget)
    if measure.used > 1:
        text, relative = _describe_worst(got, budget, shares)
        lines.append("among the others: " * bool(lines) + text)
        high = as_array(shares > RMS_LIMIT / budget.worst_limit)
        error = _summarise_error(rest, budget, high, typical)
        lines += _describe_extent(measure, shares > 1, high)
        lines[-1] += f" ({relative}normalised error {error:.2g})"
    if rest is got:
        wrong = as_array(shares > 1) if any_nonzero(shares > 1) or error is None else high
    else:
        shares = as_array(np.where(wrong, ERROR_CAP, shares))

    garbage = measure_garbage(got, budget, as_array(shares > 1), before, typical)
    # However wide another precision's budget is, it does not explain zeros.
    is_explicable = error is not None and (garbage.share <= MAX_LOST_SHARE or garbage.may_be_chance)
    return Finding(
        name,
        symptom,
        "\n  ".join(lines),
        error,
        draw_picture(shares),
        lost=float(f"{garbage.share:.4g}"),
        only_zeros=holds_only_zeros(got, budget) or None,
        pattern=find_pattern(
            got, budget, wrong, _find_worst(shares), before, typical, _find_tail(wrong)
        ),
        rejudge=partial(rejudge, rest) if rejudge and is_explicable else None,
    )


def _mark_nonfinite(got: Array, piece: Piece) -> Array:
    wrong = piece.compare(piece.take(got))[1]
    return np.zeros_like(piece.exact, dtype=bool) if wrong is None else wrong


def _find_worst(shares: Array) -> list[int]:
    return [int(i) for i in np.unravel_index(np.argmax(shares), shares.shape)]


def _describe_worst(got: Array, budget: Budget, shares: Array) -> tuple[str, str]:
    """Describe the worst element. Its relative error comes apart, if it has one."""
    index = _find_worst(shares)
    element = budget.cut((*(slice(i, i + 1) for i in index), ...))
    digits, wanted = ".17g" if budget.dtype == "float64" else ".10g", element.exact.item(0)
    own = element.take(got).item(0)
    text = f"got {own:{digits}}, wanted {wanted:{digits}}"
    if np.isfinite(wanted):
        text += f", allowed ±{element.allowed.item(0):.2g}"
    relative = f"relative error {abs((own - wanted) / wanted):.2g}, " if wanted else ""
    return text + (f", at {index}" if index else ""), relative * bool(np.isfinite(own - wanted))


def _describe_extent(measure: Measure, outside: Array, high: Array) -> list[str]:
    """`high` marks the elements whose error is above the limit on the RMS."""
    lines = []
    if measure.test == "rms":
        lines.append(f"the RMS error is {measure.got:.3g} sigma, allowed {measure.limit:.2g}")
    elif measure.test == "scale":
        factor = f"1{measure.got:+.3g}" if abs(measure.got) < 0.1 else f"{1 + measure.got:.3g}"
        lines.append(f"the whole tensor is scaled by {factor}, allowed ±{measure.limit:.2g}")
    elif measure.test == "codes":
        lines.append(
            f"the error is as if {measure.got:.0%} of the quantised values had their farther code, "
            f"allowed {measure.limit:.0%} (no rounding at all gives about 25%, and floor 50%)"
        )
    return [*lines, locate_errors(outside) if outside.any() else locate_errors(high, "high")]


def locate_errors(wrong: Array, adjective: str = "wrong") -> str:
    """Say how many elements are marked, and in which rows or columns if they cluster."""
    count = int(np.count_nonzero(wrong))
    places = [_locate_along(wrong, axis, count) for axis in range(wrong.ndim)] if count else []
    where = " and ".join(filter(None, places))
    return f"{count} of {wrong.size} elements are {adjective}{where and f', all in {where}'}"


def _summarise_error(got: Array, budget: Budget, high: Array, typical: float) -> float:
    """Return the largest normalised error among the high elements, or else among all."""
    has_high, largest = any_nonzero(high), 0.0
    for piece in budget.split():
        relative = normalise_errors(piece.compare(piece.take(got))[0], piece.exact, typical)
        relative = np.where(high[piece.index], relative, 0) if has_high else relative
        largest = max(largest, max_or_zero(as_array(np.nan_to_num(relative))))
    return float(f"{min(largest, ERROR_CAP):.3g}")


def _find_last(marks: Array) -> int:
    """Return the last marked position of a vector, without listing them all."""
    end = len(marks)
    for index in reversed(list_indices(marks)):
        end -= len(part := marks[index])
        if any_nonzero(part):
            break
    return end + int(np.flatnonzero(part)[-1])


def _find_tail(wrong: Array) -> tuple[int, int] | None:
    """If the marks cluster at the end of an axis, return the first one's index and its length."""
    count = int(np.count_nonzero(wrong))
    for axis in reversed(range(wrong.ndim if count else 0)):
        span = _find_span(wrong, axis, count)
        if span and span[1] == wrong.shape[axis] - 1:
            return span[0], wrong.shape[axis]
    return None


def _find_span(wrong: Array, axis: int, count: int) -> tuple[int, int] | None:
    """Return the first and the last marked position along an axis, if the marks cluster there."""
    length = wrong.shape[axis]
    hit = as_array(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
    first, last = int(np.argmax(hit)), _find_last(hit)
    span = last - first + 1
    fills_block = count == wrong.size // length * span
    if span == length or not (fills_block or (span / length) ** count < _COINCIDENCE):
        return None
    return first, last


def _locate_along(wrong: Array, axis: int, count: int) -> str | None:
    if not (found := _find_span(wrong, axis, count)):
        return None
    (first, last), length = found, wrong.shape[axis]
    span = last - first + 1
    noun = {(1, 0): "element", (2, 0): "row", (2, 1): "column"}.get((wrong.ndim, axis), "position")
    suffix = f" of axis {axis}" if wrong.ndim > 2 else ""
    if span == 1:
        return f"the last {noun}{suffix}" if last == length - 1 else f"{noun} {first}{suffix}"
    if last == length - 1:
        return f"the last {span} {noun}s{suffix} (from {first} on)"
    return f"{noun}s {first} to {last}{suffix}"
