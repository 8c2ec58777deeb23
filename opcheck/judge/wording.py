"""Says what was got, wanted and allowed, and where the errors lie."""

import numpy as np

from opcheck.dtypes import Array
from opcheck.judge.budget import RMS_LIMIT, WORST_LIMIT, Budget, Measure
from opcheck.result import Finding

# A pattern is named only if chance would produce it less often than this.
_COINCIDENCE = 0.01


def described(name: str, got: Array, budget: Budget, measure: Measure) -> Finding:
    index = np.unravel_index(np.argmax(measure.shares), got.shape)
    digits = ".17g" if budget.dtype == "float64" else ".10g"
    text = f"at {[int(i) for i in index]} got {got[index]:{digits}}"
    text += f", wanted {budget.exact[index]:{digits}}"
    if np.isfinite(budget.exact[index]):
        text += f", allowed ±{budget.allowed[index]:.2g}"
    if measure.test == "nonfinite":
        return Finding(name, "nonfinite", f"{text}\n  {located(measure.shares > 1)}")
    outside = measure.shares > 1
    if measure.test == "rms":
        text += f"\n  the RMS error is {measure.got:.3g} sigma, allowed {measure.limit:.2g}"
    elif measure.test == "scale":
        text += f"\n  the whole tensor is scaled by 1{measure.got:+.3g}, allowed ±{measure.limit:.2g}"
    if outside.any():
        text += f"\n  {located(outside)}"
    else:
        text += f"\n  {located(measure.shares > RMS_LIMIT / WORST_LIMIT, 'high')}"
    return Finding(name, "value", text, measure.used)


def located(wrong: Array, adjective: str = "wrong") -> str:
    count = int(wrong.sum())
    places = [_along(wrong, axis, count) for axis in range(wrong.ndim)]
    where = "; ".join(filter(None, places))
    where = where and f": only {where}"
    return f"{count} of {wrong.size} elements are {adjective}{where}"


def _along(wrong: Array, axis: int, count: int) -> str | None:
    length = wrong.shape[axis]
    hit = np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
    if not count or len(hit) == length:
        return None
    first, last, noun = int(hit[0]), int(hit[-1]), _noun(axis, wrong.ndim)
    is_block = last - first + 1 == len(hit)
    if not is_block and ((last - first + 1) / length) ** count > _COINCIDENCE:
        return None
    if first == last:
        return f"the last of {length} {noun}" if last == length - 1 else f"index {first} of the {noun}"
    if last == length - 1:
        return f"the last {length - first} {noun}, from {first} on"
    return f"the first {last + 1} {noun}" if first == 0 else f"{noun} {first} to {last}"


def _noun(axis: int, ndim: int) -> str:
    if ndim <= 2:
        return "elements" if ndim == 1 else ("rows", "columns")[axis]
    return f"positions on axis {axis}"
