"""Tells an inaccurate answer from one that has nothing of the exact tensor in it."""

from typing import NamedTuple

import numpy as np

from opcheck.dtypes import FORMATS, Array, quietly
from opcheck.judge.budget import Budget

# With fewer elements than this, all of a tensor's sums can cancel by chance.
FEW = 16
# An element is lost if its error is this share of the error that zero would have, or more.
_NO_NEARER = 0.995
# An element tells zeros from the answer if it is this share of its allowance away from zero.
_TELLING = 1 / 4
# Among few elements, a smaller relative error may be the rounding of a sum that cancels.
_BEYOND_ROUNDING = 1 / 4
# A sum that cancels to less than this may come out as exactly zero in a 16-bit accumulator.
CANCELLED = 1 / 64
_NEGATED_WITHIN = 1 / 64


class Loss(NamedTuple):
    """How much of an answer is no nearer to the exact tensor than zeros are.

    share: of the elements that are wrong, or on which zeros would be.
    may_be_chance: there are few of those, and they are neither zeros nor the answer negated.
    """

    share: float
    may_be_chance: bool


@quietly
def measure_loss(got: Array, budget: Budget, wrong: Array, before: Array | None) -> Loss:
    """Compare an answer with zeros and, for state, with `before`: what it held before the call."""
    starts = [np.zeros_like(budget.exact)]
    if before is not None and budget.measure(before).used > 1:
        starts.append(before)
    losses = [_loss_against(start, got, budget, wrong) for start in starts]
    return max(losses, key=lambda loss: (loss.share, not loss.may_be_chance))


@quietly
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
    judged = ~np.isnan(distance) & ~budget.free
    telling = judged & (distance > budget.allowed * _TELLING)
    if not telling.any() and budget.measure(start).used > 1:
        telling = judged & (distance > 0)
    counted = np.count_nonzero(telling | wrong)
    if budget.dtype not in FORMATS:  # an index that is off by one is no better than any other
        return Loss(np.count_nonzero(wrong & (got != exact)) / max(counted, 1), False)

    # The comparisons are negated so that a NaN counts as lost.
    relative = relative_errors(error, exact)
    mimics = (got == start) | (np.abs(got + exact) <= np.abs(exact) * _NEGATED_WITHIN)
    lost = telling & ~(error < distance * _NO_NEARER)
    if counted < FEW:
        lost &= mimics | ~(relative < _BEYOND_ROUNDING)
    lost |= wrong & ~telling & ~(relative < _NO_NEARER)
    beyond_chance = lost & mimics & ~(relative < CANCELLED)
    may_be_chance = counted < FEW and 2 * np.count_nonzero(beyond_chance) <= counted
    return Loss(np.count_nonzero(lost) / max(counted, 1), bool(may_be_chance))
