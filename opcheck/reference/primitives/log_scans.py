"""Running sums along the last axis that are kept as logarithms, in the accumulator's type."""

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import zero_nonfinite
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.engine import Var, arithmetic, with_output_vjps

_BACK = (..., slice(None, None, -1))
# Exponentials of numbers within this range of each other can be added as they are in float64.
_SAFE_RANGE = 600


def accumulate_logs(x: Array) -> Array:
    """Return the samples of log(cumsum(exp(x))), for a kernel that takes one term at a time."""
    logs: Array = np.logaddexp.accumulate(x, -1)
    rounding = arithmetic().in_accumulator.fix_grid()
    if not (rounding.is_rounded and logs.size):
        return logs
    # A step starts from a rounded logarithm, so a rise of under half an ulp is always lost.
    exact = logs[:1]
    rises = zero_nonfinite(np.diff(exact, prepend=-np.inf))
    ends = _store(rounding, exact) + np.minimum(rises, 1)
    errors = _store(rounding, rounding.add_error(ends, lambda: np.array(1.0))) - ends
    return logs + zero_nonfinite(_hand_on(zero_nonfinite(errors), exact))


def _hand_on(errors: Array, logs: Array) -> Array:
    """Add up the errors so far, each weighted by its sum's share of the present one."""
    last = np.where(np.isfinite(logs), logs, -np.inf).max(-1, keepdims=True)
    gaps = np.where(np.isfinite(logs), logs - last, -np.inf)
    if zero_nonfinite(gaps).min() > -_SAFE_RANGE:
        sums = np.exp(gaps)
        return (errors * sums).cumsum(-1) / sums
    above, below = (
        np.exp(np.logaddexp.accumulate(np.log(np.maximum(part, 0)) + gaps, -1) - gaps)
        for part in (errors, -errors)
    )
    return above - below


def _store(rounding: Arithmetic, logs: Array, library: bool = False) -> Array:
    """Round logarithms. That of zero is no overflow, though a backward pass would take it so."""
    return np.where(np.isfinite(logs[:1]), rounding.store(logs, library), logs)


def sum_exponentials_after(weights: Var, own: Var, others: Var) -> Var:
    """Return, at each i, the sum of weights[j] * exp(own[i] + others[j]) over all j from i on.

    As in PyTorch, the positive and the negative weights are added up apart, as logarithms.
    """
    rounding = arithmetic().in_accumulator

    def add_up(part: Array) -> Array:
        terms = _store(rounding, np.log(np.maximum(part, 0)), library=True) + others.samples
        logs = accumulate_logs(_store(rounding, terms)[_BACK])[_BACK]
        return rounding.store(np.exp(_store(rounding, logs + own.samples)), library=True)

    def transposed(g: Var) -> Var:
        return sum_exponentials_after(g[_BACK], others[_BACK], own[_BACK])[_BACK]

    sums = add_up(weights.samples) - add_up(-weights.samples)
    # A kernel may form the exponentials first, and flush those that are subnormal.
    shares = sums / np.maximum(np.abs(weights.samples[:1])[_BACK].cumsum(-1)[_BACK], 1)
    is_flushed = (rounding.flush_subnormals(shares) == 0) & (shares != 0)
    return with_output_vjps(
        arithmetic().store(np.where(is_flushed, 0, sums)),
        (weights, lambda g, _: transposed(g)),
        (own, lambda g, y: g * y),
        (others, lambda g, _: weights * transposed(g)),
    )
