"""Tells an inaccurate answer from one that has nothing of the exact tensor in it."""

from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import FORMATS, ignore_float_errors, zero_nonfinite
from opcheck.core.result import CANCELLATION_LIMIT, MAX_LOST_SHARE
from opcheck.judge.budget import Budget

# With fewer elements than this, all of a tensor's sums can cancel by chance.
FEW = 16
# An element is lost if its error is this share of the error that zero would have, or more.
_NO_NEARER = 0.995
# An element is distinct from zero if it is this share of its allowance away.
_DISTINCT = 1 / 4
# Among few elements, a smaller relative error may be the rounding of a sum that cancels.
_BEYOND_ROUNDING = 1 / 4
_NEGATED_WITHIN = 1 / 64


class Garbage(NamedTuple):
    """How much of an answer is no nearer to the exact tensor than zeros are.

    share: of the elements on which zeros would be wrong or, if that is more, of all.
    may_be_chance: there are few of those, and they are neither zeros nor the answer negated.
    """

    share: float
    may_be_chance: bool


@ignore_float_errors
def measure_garbage(got: Array, budget: Budget, wrong: Array, before: Array | None) -> Garbage:
    """Compare an answer with zeros and, for state, with `before`: what it held before the call."""
    baselines = [np.zeros_like(budget.exact)]
    if before is not None and budget.measure(before).used > 1:
        baselines.append(before)
    found = [_compare_with(baseline, got, budget, wrong) for baseline in baselines]
    return max(found, key=lambda garbage: (garbage.share, not garbage.may_be_chance))


@ignore_float_errors
def normalise_errors(error: Array, exact: Array) -> Array:
    """Divide each error by its element's size or the tensor's typical one, whichever is greater."""
    size = np.abs(zero_nonfinite(exact))
    nonzero = size[size > 0]
    typical = float(np.median(nonzero)) if nonzero.size else 0
    # A few sums can all cancel by chance, so there the size of ordinary inputs stands in.
    return np.asarray(np.abs(error) / np.maximum(size, max(typical, nonzero.size < FEW)))


def _compare_with(baseline: Array, got: Array, budget: Budget, wrong: Array) -> Garbage:
    exact = budget.exact
    distance = np.abs(exact - baseline)
    # An infinity is the right answer where the exact value overflows.
    error = np.where(np.isfinite(got) | wrong, np.abs(got - exact), 0)
    judged = ~np.isnan(distance) & ~budget.unconstrained
    is_distinct = judged & (distance > budget.allowed * _DISTINCT)
    # The answer is the baseline itself, or the right value negated.
    is_trivial = (got == baseline) | (np.abs(got + exact) <= np.abs(exact) * _NEGATED_WITHIN)
    # Under a wide budget no single element may be distinct, while the whole tensor is.
    if not is_distinct.any() and (is_trivial[judged].all() or budget.measure(baseline).used > 1):
        is_distinct = judged & (distance > 0)
    count = int(np.count_nonzero(is_distinct))

    def measure_share(lost: Array) -> float:
        among_distinct = np.count_nonzero(lost & is_distinct) / max(count, 1)
        return float(max(among_distinct, np.count_nonzero(lost) / lost.size))

    if budget.dtype not in FORMATS:  # an index that is off by one is no better than any other
        return Garbage(measure_share(np.asarray(wrong)), False)
    # The comparisons are negated so that a NaN counts as lost.
    relative = normalise_errors(error, exact)
    lost = is_distinct & ~(error < distance * _NO_NEARER)
    if count < FEW:
        lost &= is_trivial | ~(relative < _BEYOND_ROUNDING)
    wrong_zeros = wrong & ~is_distinct & ~(relative < _NO_NEARER)
    has_cancelled = (relative < CANCELLATION_LIMIT) & (np.count_nonzero(lost & is_trivial) == 1)
    beyond_chance = wrong_zeros | (lost & is_trivial & ~has_cancelled)
    may_be_chance = count < FEW and measure_share(beyond_chance) <= MAX_LOST_SHARE
    return Garbage(measure_share(lost | wrong_zeros), bool(may_be_chance))
