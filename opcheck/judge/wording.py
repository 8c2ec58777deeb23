"""Says what was got, wanted and allowed, and where the errors lie."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.result import MAX_LOST_SHARE, Finding
from opcheck.judge.budget import ERROR_CAP, RMS_LIMIT, WORST_LIMIT, Budget, Measure
from opcheck.judge.garbage import measure_garbage, normalise_errors
from opcheck.judge.pictures import draw_picture

# Scattered errors are tied to a range only if chance would do that less often than this.
_COINCIDENCE = 0.01

# The share of its budget that an answer uses once these fields of the precision are changed.
Rejudge = Callable[[Array, Mapping[str, Any]], float]


def describe_failure(
    name: str,
    got: Array,
    budget: Budget,
    measure: Measure,
    before: Array | None = None,
    rejudge: Rejudge | None = None,
) -> Finding:
    """Describe a tensor that is out of its budget. `before` is what it held before the call."""
    lines = [_describe_worst(got, budget, measure)]
    symptom, shares, rest, error = "value", np.asarray(measure.shares), got, None
    if measure.test == "nonfinite":
        # The other elements are judged too, or one known NaN would excuse them all.
        lines.append(locate_errors(shares > 1))
        symptom, rest = "nonfinite", np.where(shares > 1, budget.exact, got)
        measure = budget.measure(rest)
        shares = np.maximum(shares, measure.shares)
        if measure.used > 1:
            lines.append(f"among the others: {_describe_worst(got, budget, measure)}")
    if measure.used > 1:
        error = _summarise_error(measure, budget.exact)
        lines += _describe_extent(measure, error)

    garbage = measure_garbage(got, budget, shares > 1, before)
    # However wide another precision's budget is, it does not explain zeros.
    is_explicable = error is not None and (garbage.share <= MAX_LOST_SHARE or garbage.may_be_chance)
    return Finding(
        name,
        symptom,
        "\n  ".join(lines),
        error,
        draw_picture(shares),
        lost=float(f"{garbage.share:.4g}"),
        rejudge=partial(rejudge, rest) if rejudge and is_explicable else None,
    )


def _describe_worst(got: Array, budget: Budget, measure: Measure) -> str:
    index = np.unravel_index(np.argmax(measure.shares), got.shape)
    digits = ".17g" if budget.dtype == "float64" else ".10g"
    text = f"got {got[index]:{digits}}, wanted {budget.exact[index]:{digits}}"
    if np.isfinite(budget.exact[index]):
        text += f", allowed ±{budget.allowed[index]:.2g}"
    return text + (f", at {[int(i) for i in index]}" if index else "")


def _describe_extent(measure: Measure, error: float) -> list[str]:
    lines = []
    if measure.test == "rms":
        lines.append(f"the RMS error is {measure.got:.3g} sigma, allowed {measure.limit:.2g}")
    elif measure.test == "scale":
        lines.append(
            f"the whole tensor is scaled by 1{measure.got:+.3g}, allowed ±{measure.limit:.2g}"
        )
    outside = measure.shares > 1
    spread = locate_errors(outside) if outside.any() else locate_errors(_find_high(measure), "high")
    return [*lines, f"{spread} (relative error {error:.2g})"]


def locate_errors(wrong: Array, adjective: str = "wrong") -> str:
    """Say how many elements are marked, and in which rows or columns if they cluster."""
    count = int(wrong.sum())
    places = [_locate_along(wrong, axis, count) for axis in range(wrong.ndim)] if count else []
    where = " and ".join(filter(None, places))
    return f"{count} of {wrong.size} elements are {adjective}{where and f', all in {where}'}"


def _find_high(measure: Measure) -> Array:
    """Mark the elements whose error is above the limit on the RMS."""
    return np.asarray(measure.shares > RMS_LIMIT / WORST_LIMIT)


def _summarise_error(measure: Measure, exact: Array) -> float:
    """Return the largest relative error among the elements that are high, or else among all."""
    high = _find_high(measure)
    relative = normalise_errors(measure.error, exact)[high if high.any() else ~high]
    return float(f"{min(np.nan_to_num(relative).max(), ERROR_CAP):.3g}")


def _locate_along(wrong: Array, axis: int, count: int) -> str | None:
    length = wrong.shape[axis]
    hit = np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
    first, last = int(hit[0]), int(hit[-1])
    span = last - first + 1
    fills_block = count == wrong.size // length * span
    if span == length or not (fills_block or (span / length) ** count < _COINCIDENCE):
        return None
    noun = {(1, 0): "element", (2, 0): "row", (2, 1): "column"}.get((wrong.ndim, axis), "position")
    suffix = f" of axis {axis}" if wrong.ndim > 2 else ""
    if span == 1:
        return f"the last {noun}{suffix}" if last == length - 1 else f"{noun} {first}{suffix}"
    if last == length - 1:
        return f"the last {span} {noun}s{suffix} (from {first} on)"
    return f"{noun}s {first} to {last}{suffix}"
