"""A tensor's budget as plain arrays, which a script can compare with."""

import numpy as np

from opcheck.checks.trial import Trial
from opcheck.core.arrays import Array
from opcheck.core.dtypes import FORMATS, ignore_float_errors
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT
from opcheck.judge.budget import WORST_LIMIT, Budget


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
    allowed = np.where(budget.unconstrained | is_hidden, np.inf, budget.allowed)
    arrays = {"exact": np.array(budget.exact), "allowed": allowed}
    if (also := _list_alternatives(budget, allowed)).size:
        arrays["also"] = also
    measure = budget.measure(got) if got is not None and got.size else None
    statistics = budget.statistics if measure and measure.test in ("rms", "scale") else None
    # With one element just outside, another machine's rounding could hide the fault.
    if statistics is None or (measure and measure.shares.max() > 2):
        return arrays, None
    counted = np.zeros(budget.exact.size, bool)
    counted[statistics.counted] = True
    arrays["counted"] = counted.reshape(budget.exact.shape) & np.isfinite(allowed)
    limits = statistics.rms_limit / WORST_LIMIT, statistics.scale_limit
    return arrays, (float(f"{limits[0]:.4g}"), float(f"{limits[1]:.4g}"))


def _list_alternatives(budget: Budget, allowed: Array) -> Array:
    """Stack the other right answers. Each holds the exact value wherever it does not apply."""
    exact, samples = budget.exact, budget.noisy
    if budget.dtype not in FORMATS:
        found = list(np.unique(np.rint(samples), axis=0)) if exact.ndim else list(np.rint(samples))
    else:
        overflows = np.abs(exact) + allowed > FORMATS[budget.dtype].largest
        found = [np.where(overflows, np.copysign(np.inf, exact), exact)]
        for special in (np.nan, np.inf, -np.inf):
            drawn = np.isnan(samples) if np.isnan(special) else samples == special
            found.append(np.where(drawn.any(0) | budget.may_be_nonfinite, special, exact))
        found += [np.where(np.isfinite(exact), exact, sample) for sample in samples]
    distinct = {np.asarray(x).tobytes(): x for x in found if not np.array_equal(x, exact, True)}
    return np.array(list(distinct.values()))
