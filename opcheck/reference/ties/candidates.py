"""The elements that one call of a maximum, a top-k or the like may pick for each result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import equal_or_nan

NO_INDEX = -1
_HUGE = 2.0**1020


class Edges(NamedTuple):
    """The pairs of a tied result and a candidate that may get its gradient, ordered by result."""

    result: Array
    candidate: Array


@dataclass(frozen=True, eq=False)
class Candidates:
    """The candidates of one site. Result r may pick one of `count[r]` of them, from `start[r]` on.

    By candidate:
        row: its window, or its row of a sort.
        index: what the call returns for it, which is below `extent`.
        offset: where it lies in the call's operands, flat and end to end. -1 for a constant.
        slope: at a kink, the derivative on its side. Elsewhere that is 1.
        stable_group: in a stable sort, the same for candidates that must keep their order.
    By result:
        output: where it lies in the call's flat output.
        shares_gradient: whether its candidates may share its gradient.
        is_exact: whether it is tied even without rounding.

    width: so many consecutive results lie in one row, and must pick distinct candidates.
    required: if those may come in any order, how many of each row's first candidates they include.
    """

    row: Array
    index: Array
    offset: Array
    extent: int
    start: Array
    count: Array
    output: Array
    shares_gradient: Array
    is_exact: Array
    width: int = 1
    required: Array | None = None
    stable_group: Array | None = None
    slope: Array | None = None

    @cached_property
    def ranges(self) -> tuple[Array, Array]:
        """`start` and `count`, widened to all of a row's results if those may come in any order."""
        if self.required is None:
            return self.start, self.count
        first = self.start[:: self.width]
        count = (self.start + self.count)[self.width - 1 :: self.width] - first
        return first.repeat(self.width), count.repeat(self.width)

    @property
    def has_choice(self) -> Array:
        return self.ranges[1] > 1

    def pick(self, indices: Array | None = None) -> Array:
        """Return a valid candidate for each result: the one with its index, if that is valid."""
        first, count = self.ranges
        wanted = np.full(len(first), NO_INDEX) if indices is None else self._look_up(indices)
        valid = (first <= wanted) & (wanted < first + count)
        if self.width == 1:
            return np.where(valid, wanted, first)
        valid &= ~mark_repeats(np.where(valid, wanted, NO_INDEX))
        wanted, valid = wanted.reshape(-1, self.width), valid.reshape(-1, self.width)
        row_start = np.arange(len(wanted))[:, None] * self.extent
        if self.required is not None:
            optional = valid & (wanted - row_start >= self.required[:, None])
            valid &= ~optional | (optional.cumsum(1) <= self.width - self.required[:, None])
        taken = np.zeros(len(self.row), bool)
        taken[wanted[valid]] = True
        unused = np.argsort(taken.reshape(len(wanted), -1), axis=1, kind="stable") + row_start
        substitutes = np.take_along_axis(unused, np.maximum((~valid).cumsum(1) - 1, 0), 1)
        picks = np.where(valid, wanted, substitutes).ravel()
        if self.stable_group is not None:
            picks[np.argsort(self.stable_group[picks], kind="stable")] = np.arange(len(picks))
        return picks

    def pick_last(self) -> Array:
        """Return the candidates that a kernel picks if it prefers the last of equal elements."""
        last = self.start + self.count - 1
        if self.width == 1:
            return np.asarray(last)
        return self.pick(self.index[(self.start + last - self.pick()).clip(self.start, last)])

    def rotate(self, picks: Array, steps: Array | int) -> Array:
        """Move each result's pick on by so many candidates, wrapping round within its range."""
        first, count = self.ranges
        return np.asarray(first + (picks - first + steps) % count)

    def list_edges(self, picks: Array, limit: int) -> Edges | None:
        """List every candidate of each tied result. None if there are more than `limit`."""
        rank = np.arange(len(picks))
        if self.required is not None:
            rank[np.argsort(picks)] = rank.copy()
        count = np.where((self.count > 1) & self.shares_gradient, self.count, 0)[rank]
        if count.sum() > limit:
            return None
        result = np.arange(len(picks)).repeat(count)
        nth = np.arange(len(result)) - (count.cumsum() - count)[result]
        return Edges(result, self.start[rank][result] + nth)

    def _look_up(self, indices: Array) -> Array:
        """Return the candidate with each result's index, or -1 if its row has none."""
        keys, order = self._sorted_keys
        wanted = self.row[self.start] * self.extent + indices
        found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        is_there = (keys[found] == wanted) & (indices >= 0) & (indices < self.extent)
        return np.where(is_there, order[found], NO_INDEX)

    @cached_property
    def _sorted_keys(self) -> tuple[Array, Array]:
        keys = self.row * self.extent + self.index
        order = np.argsort(keys)
        return keys[order], order


class Ties(NamedTuple):
    """Masks of the values that tie with a result: within rounding error, and exactly."""

    near: Array
    exact: Array


def find_ties(values: Array, margin: Array, result: Array, valid: Array | bool = True) -> Ties:
    """Compare the valid values along the last axis with the result that was picked from them."""
    result = result[..., None]
    near = exact = valid & equal_or_nan(values, result)
    if margin.any():
        # Two rounds, since a noisy neighbour can move the result by its own margin.
        for _ in range(2):
            slack = np.where(near, margin, 0).max(-1, keepdims=True, initial=0)
            near = near | (valid & (np.abs(values - result) <= margin + slack))
    return Ties(near, exact)


def list_candidates(
    ties: Ties,
    offsets: Array,
    shares_gradient: Array,
    indices: Array | None = None,
    extent: int = 0,
) -> Candidates:
    """Describe a site that picks one value along the last axis, by default indexed along it."""
    hits, count = ties.near, ties.near.sum(-1).ravel()
    if indices is None:
        indices, extent = np.arange(hits.shape[-1]), hits.shape[-1]
    return Candidates(
        row=np.arange(len(count)).repeat(count),
        index=np.broadcast_to(indices, hits.shape)[hits],
        offset=np.broadcast_to(offsets, hits.shape)[hits],
        extent=extent,
        start=count.cumsum() - count,
        count=count,
        output=np.arange(len(count)),
        shares_gradient=np.ravel(shares_gradient),
        is_exact=ties.exact.sum(-1).ravel() > 1,
    )


def list_ranges(low: Array, high: Array, extent: int, is_exact: bool = False) -> Candidates:
    """Describe a site that picks, for each result, any index from `low` up to below `high`."""
    count = high - low
    start, row = count.cumsum() - count, np.arange(len(count)).repeat(count)
    return Candidates(
        row=row,
        index=np.arange(len(row)) + (low - start)[row],
        offset=np.full(len(row), -1),
        extent=extent,
        start=start,
        count=count,
        output=np.arange(len(count)),
        shares_gradient=np.zeros(len(count), bool),
        is_exact=is_exact & (count > 1),
    )


def number_elements(shape: Sequence[int]) -> Array:
    """Return each element's offset in a contiguous tensor of this shape."""
    return np.arange(math.prod(shape)).reshape(shape)


def number_operands(operands: Sequence[Any], shape: Sequence[int]) -> list[Array]:
    """Return the `Candidates.offset` of each operand's elements, broadcast to `shape`."""
    starts = accumulate((math.prod(x.shape) for x in operands), initial=0)
    return [
        np.broadcast_to(start + number_elements(x.shape) if x.requires_grad else -1, shape)
        for x, start in zip(operands, starts, strict=False)
    ]


def mark_repeats(numbers: Array) -> Array:
    """Mark each number but -1 that has occurred before."""
    is_first = np.zeros(len(numbers), bool)
    is_first[np.unique(numbers, return_index=True)[1]] = True
    return ~is_first & (numbers != NO_INDEX)


def make_sort_keys(values: Array) -> Array:
    """Map values to finite ones in the same order, with NaN as the greatest."""
    scaled = values / 16 if np.abs(values[np.isfinite(values)]).max(initial=0) > _HUGE else values
    return np.nan_to_num(scaled, nan=4 * _HUGE, posinf=2 * _HUGE, neginf=-2 * _HUGE)
