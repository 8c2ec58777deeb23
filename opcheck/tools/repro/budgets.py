"""A tensor's budget as plain arrays, which a script can compare with."""

import numpy as np

from opcheck.checks.trial import Trial
from opcheck.core.arrays import Array
from opcheck.core.dtypes import (
    FORMATS,
    ignore_float_errors,
    numpy_dtype,
    to_float64,
    zero_nonfinite,
)
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT
from opcheck.judge.pieces import WHOLE, Piece

# Of the integers between an element's least and greatest noise sample, so many are listed.
_MOST_INTEGERS = 256


@ignore_float_errors
def export_budget(
    trial: Trial, name: str, precision: Precision, got: Array | None, is_lenient: bool
) -> tuple[dict[str, Array], tuple[float, float] | None]:
    """Return a tensor's budget as arrays by kind, and its limits on the RMS and the scale.

    The arrays are "exact", "allowed", "also" (other right answers) and "counted" (the elements
    that the limits are on). There are no limits if one element of `got` shows the fault clearly.
    is_lenient: let an `imprecise` kernel pass, as it does in a run.
    """
    budget = trial.judge.budget(name, precision)
    if is_lenient and got is not None and got.size:
        wide = trial.judge.budget(name, precision, imprecise=True)
        budget = wide if wide.measure(got).used > 1 else budget
    # What the reference hides of a tensor, such as the gaps of a sparse one, is not compared.
    is_hidden = np.zeros(budget.exact.shape, bool)
    if name.removeprefix(GRADIENT) not in trial.evaluation.op.gradient_projections:
        is_hidden = trial.evaluation.project(name, np.ones(budget.exact.shape)) == 0
    whole = budget.cut(WHOLE)
    allowed = np.where(whole.unconstrained | is_hidden, np.inf, whole.allowed)
    arrays = {"exact": np.array(budget.exact), "allowed": allowed}
    if (also := _list_alternatives(whole, budget.dtype, allowed)).size:
        arrays["also"] = also
    if got is None or not got.size or budget.measure(got).test not in ("rms", "scale"):
        return arrays, None
    # With one element just outside, another machine's rounding could hide the fault.
    if budget.limits is None or budget.compute_shares(got).max() > 2:
        return arrays, None
    counted = True if whole.signal.counted is None else whole.signal.counted.reshape(got.shape)
    arrays["counted"] = np.asarray(counted & np.isfinite(allowed))
    limits = budget.limits.rms / budget.worst_limit, budget.limits.scale
    return arrays, (float(f"{limits[0]:.4g}"), float(f"{limits[1]:.4g}"))


def _list_alternatives(whole: Piece, dtype: str, allowed: Array) -> Array:
    """Stack the other right answers. Each holds the exact value wherever it does not apply."""
    exact, (low, high) = whole.exact, whole.bounds
    if dtype != "bool" and numpy_dtype(dtype).itemsize == 1:
        found = _list_codes(whole, dtype, np.isfinite(allowed))
    elif dtype not in FORMATS:
        low, high = np.rint(low), np.rint(high)
        steps = min(int(zero_nonfinite(high - low).max(initial=0)), _MOST_INTEGERS)
        found = [*(np.minimum(low + step, high) for step in range(steps)), high]
    else:
        overflows = np.abs(exact) + allowed > FORMATS[dtype].largest
        found = [np.where(overflows, np.copysign(np.inf, exact), exact)]
        for special, fits in zip((np.nan, np.inf, -np.inf), whole.nonfinite_answers, strict=True):
            found.append(np.where(fits, special, exact))
        found += [np.where(np.isfinite(bound), bound, exact) for bound in (low, high)]
    distinct = {np.asarray(x).tobytes(): x for x in found if not np.array_equal(x, exact, True)}
    return np.array(list(distinct.values()))


def _list_codes(whole: Piece, dtype: str, is_judged: Array) -> list[Array]:
    """Ask the judge about every byte, since float8 and packed codes are not evenly spaced."""
    codes = to_float64(np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype)))
    verdicts = (whole.compare(np.full_like(whole.exact, code))[1] for code in codes)
    right = np.array([is_judged if wrong is None else is_judged & ~wrong for wrong in verdicts])
    order = np.argsort(~right, 0, stable=True)[: right.sum(0).max(initial=0)]
    return list(np.where(np.take_along_axis(right, order, 0), codes[order], whole.exact))
