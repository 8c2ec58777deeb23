"""Says what was got, wanted and allowed, and where the errors lie."""

import numpy as np

from opcheck.dtypes import Array
from opcheck.judge.budget import MOST, RMS_LIMIT, WORST_LIMIT, Budget, Measure
from opcheck.judge.pictures import pictured
from opcheck.result import Finding

# Scattered errors are tied to a range only if chance would do that less often than this.
_COINCIDENCE = 0.01
_FEW = 16


def described(name: str, got: Array, budget: Budget, measure: Measure, *_: object) -> Finding:
    index = np.unravel_index(np.argmax(measure.shares), got.shape)
    digits = ".17g" if budget.dtype == "float64" else ".10g"
    first = f"got {got[index]:{digits}}, wanted {budget.exact[index]:{digits}}"
    if np.isfinite(budget.exact[index]):
        first += f", allowed ±{budget.allowed[index]:.2g}"
    lines = [first + (f", at {[int(i) for i in index]}" if index else "")]
    outside, high = measure.shares > 1, measure.shares > RMS_LIMIT / WORST_LIMIT
    picture = pictured(np.asarray(measure.shares))
    if measure.test == "nonfinite":
        return Finding(name, "nonfinite", f"{lines[0]}\n  {located(outside)}", picture=picture)

    if measure.test == "rms":
        lines.append(f"the RMS error is {measure.got:.3g} sigma, allowed {measure.limit:.2g}")
    elif measure.test == "scale":
        lines.append(
            f"the whole tensor is scaled by 1{measure.got:+.3g}, allowed ±{measure.limit:.2g}"
        )
    error = _relative_error(measure.error, budget.exact, high if high.any() else ~high)
    spread = located(outside) if outside.any() else located(high, "high")
    lines.append(f"{spread} (relative error {error:.2g})")
    return Finding(name, "value", "\n  ".join(lines), error, picture)


def located(wrong: Array, adjective: str = "wrong") -> str:
    count = int(wrong.sum())
    places = [_along(wrong, axis, count) for axis in range(wrong.ndim)] if count else []
    where = " and ".join(filter(None, places))
    return f"{count} of {wrong.size} elements are {adjective}{where and f', all in {where}'}"


def _relative_error(error: Array, exact: Array, among: Array) -> float:
    size = np.abs(np.where(np.isfinite(exact), exact, 0))
    nonzero = size[size > 0]
    with np.errstate(all="ignore"):
        typical = float(np.median(nonzero)) if nonzero.size else 0
        # A few sums can all cancel by chance, so there the size of ordinary inputs stands in.
        relative = np.abs(error) / np.maximum(size, max(typical, nonzero.size < _FEW))
    return float(f"{min(np.nan_to_num(relative[among]).max(), MOST):.3g}")


def _along(wrong: Array, axis: int, count: int) -> str | None:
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
