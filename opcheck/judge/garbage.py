"""Tells an inaccurate answer from one that has nothing of the exact tensor in it."""

from typing import NamedTuple

import numpy as np

from opcheck.core.dtypes import FORMATS, Array, ignore_float_errors
from opcheck.core.result import CANCELLATION_LIMIT, MAX_LOST_SHARE
from opcheck.judge.budget import Budget

# With fewer elements than this, all of a tensor's sums can cancel by chance.
FEW = 16
# An element is lost if its error is this share of the error that zero would have, or more.
_NO_NEARER = 0.995
# An element tells zeros from the answer if it is this share of its allowance away from zero.
_TELLING = 1 / 4
# Among few elements, a smaller relative error may be the rounding of a sum that cancels.
_BEYOND_ROUNDING = 1 / 4
_NEGATED_WITHIN = 1 / 64


class Loss(NamedTuple):
    """How much of an answer is no nearer to the exact tensor than zeros are.

    share: of the elements on which zeros would be wrong or, if that is more, of all.
    may_be_chance: there are few of those, and they are neither zeros nor the answer negated.
    """

    share: float
    may_be_chance: bool


@ignore_float_errors
def measure_loss(got: Array, budget: Budget, wrong: Array, before: Array | None) -> Loss:
    """Compare an answer with zeros and, for state, with `before`: what it held before the call."""
    starts = [np.zeros_like(budget.exact)]
    if before is not None and budget.measure(before).used > 1:
        starts.append(before)
    losses = [_loss_against(start, got, budget, wrong) for start in starts]
    return max(losses, key=lambda loss: (loss.share, not loss.may_be_chance))


@ignore_float_errors
def relative_errors(error: Array, exact: Array) -> Array:
    """Each error over its element's size or the tensor's typical one, whichever is greater."""
    size = np.abs(np.where(np.isfinite(exact), exact, 0))
    nonzero = size[size > 0]
    typical = float(np.median(nonzero)) if nonzero.size else 0
    # A few sums can all cancel by chance, so there the size of ordinary inputs stands in.
    return np.asarray(np.abs(error) / np.maximum(size, max(typical, nonzero.size < FEW)))


def _loss_against(start: Array, got: Array, budget: Budget, wrong: Array) -> Loss:
    exact = budget.exact
    distance = np.abs(exact - start)
    # An infinity is the right answer where the exact value overflows.
    error = np.where(np.isfinite(got) | wrong, np.abs(got - exact), 0)
    judged = ~np.isnan(distance) & ~budget.unconstrained
    telling = judged & (distance > budget.allowed * _TELLING)
    mimics = (got == start) | (np.abs(got + exact) <= np.abs(exact) * _NEGATED_WITHIN)
    # Under a wide budget no one element may tell, and still the tensor as a whole does.
    if not telling.any() and (mimics[judged].all() or budget.measure(start).used > 1):
        telling = judged & (distance > 0)
    count = int(np.count_nonzero(telling))

    def share_of(lost: Array) -> float:
        among_telling = np.count_nonzero(lost & telling) / max(count, 1)
        return float(max(among_telling, np.count_nonzero(lost) / lost.size))

    if budget.dtype not in FORMATS:  # an index that is off by one is no better than any other
        return Loss(share_of(np.asarray(wrong)), False)
    # The comparisons are negated so that a NaN counts as lost.
    relative = relative_errors(error, exact)
    lost = telling & ~(error < distance * _NO_NEARER)
    if count < FEW:
        lost &= mimics | ~(relative < _BEYOND_ROUNDING)
    spoilt_zeros = wrong & ~telling & ~(relative < _NO_NEARER)
    has_cancelled = (relative < CANCELLATION_LIMIT) & (np.count_nonzero(lost & mimics) == 1)
    beyond_chance = spoilt_zeros | (lost & mimics & ~has_cancelled)
    may_be_chance = count < FEW and share_of(beyond_chance) <= MAX_LOST_SHARE
    return Loss(share_of(lost | spoilt_zeros), bool(may_be_chance))
