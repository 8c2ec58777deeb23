"""The elements that one call of a maximum, a top-k or the like may pick for each result."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcheck.core.dtypes import Array

NO_INDEX = -1
_HUGE = 2.0**1020


class Edges(NamedTuple):
    """The ways along which tied gradients may flow, grouped by result.

    position: the result's. member: the candidate's number in `Candidates`.
    """

    position: Array
    member: Array


@dataclass(frozen=True, eq=False)
class Candidates:
    """Results are numbered by position. Position p may pick `count[p]` members from `start[p]` on.

    By member: `value` is its exact value, `row` its window or sorted row, `label` the index that
    the call returns for it, below `span`, and `place` its place in the call's flat operands, or -1
    for a constant.
    By position: `output` is its place in the flat result, and `splits` whether its candidates may
    share its gradient.

    width: so many consecutive positions lie in one row, and must pick distinct members.
    required: if they may come in any order, how many of each row's first members must be picked.
    twin: for a stable sort, the same number for members that must keep their order.
    """

    row: Array
    label: Array
    place: Array
    start: Array
    count: Array
    output: Array
    splits: Array
    span: int
    value: Array
    width: int = 1
    required: Array | None = None
    twin: Array | None = None

    @cached_property
    def reach(self) -> tuple[Array, Array]:
        """The first member that each position may pick, and how many, if the order is free."""
        if self.required is None:
            return self.start, self.count
        first = self.start[:: self.width]
        count = (self.start + self.count)[self.width - 1 :: self.width] - first
        return first.repeat(self.width), count.repeat(self.width)

    @property
    def contested(self) -> Array:
        return self.reach[1] > 1

    @property
    def is_exact(self) -> Array:
        """The positions whose tie does not rest on rounding."""
        ends = (self.start, self.start + self.count - 1)
        first, last = (self.value.take(end, mode="clip") for end in ends)
        return np.asarray((self.count > 1) & ~(first < last) & ~(first > last))

    def pick(self, labels: Array | None = None) -> Array:
        """Return a valid member for each position: the one with its label, if that is valid."""
        first, count = self.reach
        wanted = np.full(len(first), NO_INDEX) if labels is None else self._find(labels)
        valid = (first <= wanted) & (wanted < first + count)
        if self.width == 1:
            return np.where(valid, wanted, first)
        valid &= ~repeats(np.where(valid, wanted, NO_INDEX))
        wanted, valid = wanted.reshape(-1, self.width), valid.reshape(-1, self.width)
        row_start = np.arange(len(wanted))[:, None] * self.span
        if self.required is not None:
            optional = valid & (wanted - row_start >= self.required[:, None])
            valid &= ~optional | (optional.cumsum(1) <= self.width - self.required[:, None])
        taken = np.zeros(len(self.row), bool)
        taken[wanted[valid]] = True
        left = np.argsort(taken.reshape(len(wanted), -1), axis=1, kind="stable") + row_start
        filling = np.take_along_axis(left, np.maximum((~valid).cumsum(1) - 1, 0), 1)
        picks = np.where(valid, wanted, filling).ravel()
        if self.twin is not None:
            picks[np.argsort(self.twin[picks], kind="stable")] = np.arange(len(picks))
        return picks

    def pick_last(self) -> Array:
        """Return the members that a kernel picks if it prefers the last of equal elements."""
        if self.width == 1:
            return np.asarray(self.start + self.count - 1)
        mirrored = 2 * self.start + self.count - 1 - self.pick()
        return self.pick(self.label[mirrored.clip(self.start, self.start + self.count - 1)])

    def edges(self, picks: Array, most: int) -> Edges | None:
        """List every candidate of each tied result. None if there are more than `most`."""
        rank = np.arange(len(picks))
        if self.required is not None:
            rank[np.argsort(picks)] = rank.copy()
        count = np.where((self.count > 1) & self.splits, self.count, 0)[rank]
        if count.sum() > most:
            return None
        position = np.arange(len(picks)).repeat(count)
        offset = np.arange(len(position)) - (count.cumsum() - count)[position]
        return Edges(position, self.start[rank][position] + offset)

    def _find(self, labels: Array) -> Array:
        keys, order = self._by_label
        wanted = self.row[self.start] * self.span + labels
        found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        is_there = (keys[found] == wanted) & (labels >= 0) & (labels < self.span)
        return np.where(is_there, order[found], NO_INDEX)

    @cached_property
    def _by_label(self) -> tuple[Array, Array]:
        keys = self.row * self.span + self.label
        order = np.argsort(keys)
        return keys[order], order


def repeats(numbers: Array) -> Array:
    """Mark each number but -1 that has occurred before."""
    is_first = np.zeros(len(numbers), bool)
    is_first[np.unique(numbers, return_index=True)[1]] = True
    return ~is_first & (numbers != NO_INDEX)


def finite_keys(values: Array) -> Array:
    """Map values to finite ones in the same order, with NaN as the greatest."""
    scaled = values / 16 if np.abs(values[np.isfinite(values)]).max(initial=0) > _HUGE else values
    return np.nan_to_num(scaled, nan=4 * _HUGE, posinf=2 * _HUGE, neginf=-2 * _HUGE)


def find_ties(values: Array, margin: Array, result: Array, real: Array) -> Array:
    """Mark the real values along the last axis that rounding cannot tell from the result."""
    result = result[..., None]
    hits = real & ((values == result) | (np.isnan(values) & np.isnan(result)))
    if margin.any():
        # A second round, since a noisy neighbour can move the result by its own margin.
        for _ in range(2):
            slack = np.where(hits, margin, 0).max(-1, keepdims=True, initial=0)
            hits = hits | (real & (np.abs(values - result) <= margin + slack))
    return np.asarray(hits)


def list_candidates(
    hits: Array, places: Array, labels: Array, span: int, splits: Array, values: Array
) -> Candidates:
    """Describe a call that picks one of the hits along the last axis for each result."""
    count = hits.sum(-1).ravel()
    position = np.arange(len(count))
    return Candidates(
        row=position.repeat(count),
        label=np.broadcast_to(labels, hits.shape)[hits],
        place=np.broadcast_to(places, hits.shape)[hits],
        start=count.cumsum() - count,
        count=count,
        output=position,
        splits=np.ravel(splits),
        span=span,
        value=np.broadcast_to(values, hits.shape)[hits],
    )
