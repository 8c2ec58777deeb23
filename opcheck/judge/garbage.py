"""Tells an inaccurate answer from one that has nothing of the exact tensor in it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array, as_array
from opcheck.core.dtypes import FORMATS, any_nonzero, ignore_float_errors, zero_nonfinite
from opcheck.core.result import CANCELLATION_LIMIT, MAX_LOST_SHARE
from opcheck.judge.budget import Budget
from opcheck.judge.pieces import Piece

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
def measure_garbage(
    got: Array, budget: Budget, wrong: Array, before: Array | None, typical: float
) -> Garbage:
    """Compare an answer with zeros and, for state, with `before`: what it held before the call."""
    baselines = [budget.make_zeros()]
    if before is not None and budget.measure(before).used > 1:
        baselines.append(before)
    found = [_compare_with(baseline, got, budget, wrong, typical) for baseline in baselines]
    return max(found, key=lambda garbage: (garbage.share, not garbage.may_be_chance))


def holds_only_zeros(got: Array, budget: Budget) -> bool:
    """True if the answer is zero throughout, and that is too much to be chance."""
    return not any_nonzero(got != 0) and budget.list_nonzero_sizes().size >= FEW


def find_typical_size(budget: Budget) -> float:
    """Return the median magnitude of a tensor's nonzero elements."""
    sizes = budget.list_nonzero_sizes()
    # A few sums can all cancel by chance, so there the size of ordinary inputs stands in.
    return max(float(np.median(sizes)) if sizes.size else 0, float(sizes.size < FEW))


@ignore_float_errors
def normalise_errors(error: Array, exact: Array, typical: float) -> Array:
    """Divide each error by its element's size or the tensor's typical one, whichever is greater."""
    return as_array(np.abs(error) / np.maximum(np.abs(zero_nonfinite(exact)), typical))


class _Comparison(NamedTuple):
    """One piece of an answer beside a baseline.

    distance: of the baseline from the exact value.
    is_trivial: the answer is the baseline itself, or the right value negated.
    """

    distance: Array
    is_judged: Array
    is_trivial: Array


def _compare_piece(piece: Piece, baseline: Array, got: Array) -> _Comparison:
    exact, baseline, got = piece.exact, piece.take(baseline), piece.take(got)
    distance = np.abs(exact - baseline)
    is_trivial = (got == baseline) | (np.abs(got + exact) <= np.abs(exact) * _NEGATED_WITHIN)
    return _Comparison(distance, ~np.isnan(distance) & ~piece.unconstrained, is_trivial)


def _mark_distinct(baseline: Array, got: Array, budget: Budget) -> Array:
    """Mark the elements on which the baseline would be wrong."""

    def mark(share: float, piece: Piece) -> Array:
        distance, is_judged, _ = _compare_piece(piece, baseline, got)
        return as_array(is_judged & (distance > (piece.allowed * share if share else 0)))

    if any_nonzero(is_distinct := budget.assemble(partial(mark, _DISTINCT))):
        return is_distinct
    # Under a wide budget no single element may be distinct, while the whole tensor is.
    pieces = (_compare_piece(piece, baseline, got) for piece in budget.split())
    is_trivial = not any(any_nonzero(piece.is_judged & ~piece.is_trivial) for piece in pieces)
    if is_trivial or budget.measure(baseline).used > 1:
        return budget.assemble(partial(mark, 0))
    return is_distinct


def _compare_with(
    baseline: Array, got: Array, budget: Budget, wrong: Array, typical: float
) -> Garbage:
    is_distinct = _mark_distinct(baseline, got, budget)
    count = int(np.count_nonzero(is_distinct))

    def measure_share(lost: Array) -> float:
        among_distinct = np.count_nonzero(lost & is_distinct) / max(count, 1)
        return float(max(among_distinct, np.count_nonzero(lost) / lost.size))

    if budget.dtype not in FORMATS:  # an index that is off by one is no better than any other
        return Garbage(measure_share(wrong), False)
    lost, wrong_zeros, lost_trivially, cancels = (np.zeros_like(wrong) for _ in range(4))
    for piece in budget.split():
        index, own = piece.index, piece.take(got)
        distance, _, is_trivial = _compare_piece(piece, baseline, got)
        # An infinity is the right answer where the exact value overflows.
        error = np.where(np.isfinite(own) | wrong[index], np.abs(own - piece.exact), 0)
        relative = normalise_errors(error, piece.exact, typical)
        # The comparisons are negated so that a NaN counts as lost.
        lost[index] = is_distinct[index] & ~(error < distance * _NO_NEARER)
        wrong_zeros[index] = wrong[index] & ~is_distinct[index] & ~(relative < _NO_NEARER)
        if count < FEW:
            lost[index] = lost[index] & (is_trivial | ~(relative < _BEYOND_ROUNDING))
            lost_trivially[index] = lost[index] & is_trivial
            cancels[index] = relative < CANCELLATION_LIMIT
    if np.count_nonzero(lost_trivially) == 1:
        lost_trivially = lost_trivially & ~cancels
    may_be_chance = count < FEW and measure_share(wrong_zeros | lost_trivially) <= MAX_LOST_SHARE
    return Garbage(measure_share(lost | wrong_zeros), may_be_chance)
