"""The tied rows of a large case's sites, and the choices that a pass is to make at them."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from opcheck.core.arrays import Array, get_device
from opcheck.reference.ties.candidates import Edges


class Ranking(NamedTuple):
    """One call that picks indices along an axis, such as an argmax, a top-k or a max pooling.

    keys: the samples of what it ranks. indices: its exact result, with that axis kept.
    is_sorted: the order of its results is fixed. is_stable: so is that of equal keys.
    is_in_window: if each result has a window of its own, marks the indices that lie in theirs.
    """

    keys: Array
    indices: Array
    axis: int
    is_sorted: bool
    is_stable: bool
    is_in_window: Callable[[Array], Array] | None


class Rivals(Protocol):
    """Picks one writer in each row by its value."""

    def find_nearest(self, got: Array) -> Array:
        """Pick those that are nearest to these values."""

    def find_farthest(self, picks: Array) -> Array:
        """Pick those that differ most from these picks."""


@dataclass(frozen=True, eq=False)
class TiedRows:
    """The rows of one site that have a choice. Each has `width` results, which pick candidates.

    By result:
        output: where it lies in the call's flat output, which has `size` elements.
        start, count: it may pick so many candidates from this one on. own: the reference's pick.
    By candidate, as in `Candidates`: `index`, `offset` and `slope`.
    By row:
        is_exact: its ties are there even without rounding. is_noisy: its values are rounded.
        required: if its results may come in any order, the first candidate that may be left out.

    index is None if the call returns none, or if the kernel's are known.
    edges is None if the call has no gradient, or if they are too many.
    rivals is None unless the candidates are the writers of a repeated index.
    """

    name: str
    size: int
    width: int
    output: Array
    start: Array
    count: Array
    own: Array
    index: Array | None
    offset: Array
    is_exact: Array
    is_noisy: Array
    edges: Edges | None = None
    slope: Array | None = None
    required: Array | None = None
    rivals: Rivals | None = None

    @property
    def rows(self) -> int:
        return len(self.is_exact)

    @cached_property
    def moves(self) -> Array:
        """By row, the number of pairs of a tied result and one of its candidates."""
        return self.sum_by_row(np.where(self.count > 1, self.count, 0))

    @cached_property
    def is_pair(self) -> Array:
        """Mark the rows that have just two valid picks."""
        most = self.count.reshape(-1, self.width).max(1)
        return (most == 2) & ((self.moves == 2) | ((self.moves == 4) & self._shares_one_range))

    @property
    def _shares_one_range(self) -> Array:
        start, is_tied = (x.reshape(-1, self.width) for x in (self.start, self.count > 1))
        last = np.where(is_tied, start, 0).max(1, keepdims=True)
        return (~is_tied | (start == last)).all(1)

    def sum_by_row(self, by_result: Array) -> Array:
        return by_result.reshape(-1, self.width).sum(1)

    def sum_by_result(self, by_edge: Array) -> Array:
        assert self.edges
        return np.bincount(self.edges.result, by_edge, len(self.output))

    def to_results(self, by_row: Array) -> Array:
        return np.broadcast_to(by_row[:, None], (self.rows, self.width)).ravel()

    def to_edges(self, by_row: Array) -> Array:
        assert self.edges
        return self.to_results(by_row)[self.edges.result]

    def list_in_order(self) -> Array:
        """Return the picks of a kernel that prefers the first of equal elements."""
        if self.width == 1:
            return self.start
        first = self.start.reshape(-1, self.width)[:, :1]
        return (first + np.arange(self.width, like=first)).ravel()

    def list_in_reverse(self) -> Array:
        """Return the picks of a kernel that prefers the last. They are valid at exact ties."""
        first, end = self.list_in_order(), self.start + self.count - 1
        if self.required is None:
            return np.where(self.to_results(self.is_exact), self.start + end - first, self.own)
        required = self.to_results(self.required)
        return np.where(first < required, first, required + end - first)


@dataclass(frozen=True, eq=False)
class Choice:
    """What one site is to choose in the rows that are `pinned`. The others are left to it.

    picks: a candidate for each result. shares: each edge's share of its result's gradient.
    """

    ties: TiedRows
    pinned: Array
    picks: Array
    shares: Array | None

    @classmethod
    def from_picks(cls, ties: TiedRows, pinned: Array, picks: Array) -> "Choice":
        """Give each gradient whole to the picked candidate."""
        if not (edges := ties.edges):
            return cls(ties, pinned, picks, None)
        return cls(ties, pinned, picks, (edges.candidate == picks[edges.result]).astype(np.float64))

    def share_by(self, weights: Array) -> "Choice":
        """Split each gradient in proportion to these weights, or as before if all are zero."""
        assert self.ties.edges
        assert self.shares is not None
        total = self.ties.sum_by_result(weights)[self.ties.edges.result]
        return replace(self, shares=np.where(total > 0, weights / total, self.shares))

    def share_evenly(self) -> "Choice":
        return self if self.shares is None else self.share_by(np.ones_like(self.shares))

    def share_randomly(self, seed: int) -> "Choice":
        if self.shares is None or not (device := get_device(self.shares)):
            return self
        return self.share_by(device.draw_uniform(self.shares.shape, "float64", seed) + 0.1)

    def rotate(self, steps: int) -> "Choice":
        """Move each pick on by so many candidates. Picks of one row may then repeat."""
        ties = self.ties
        picks = ties.start + (self.picks - ties.start + steps) % ties.count
        return Choice.from_picks(ties, self.pinned, picks)

    def take(self, other: "Choice", rows: Array) -> "Choice":
        """Return this choice with the other's in these rows."""
        ties, shares = self.ties, self.shares
        if shares is not None and other.shares is not None:
            shares = np.where(ties.to_edges(rows), other.shares, shares)
        picks = np.where(ties.to_results(rows), other.picks, self.picks)
        return Choice(ties, np.where(rows, other.pinned, self.pinned), picks, shares)

    def list_indices(self) -> tuple[Array, Array]:
        """Return where the pinned results lie in the output, and their indices."""
        assert self.ties.index is not None
        results = np.flatnonzero(self.ties.to_results(self.pinned))
        return self.ties.output[results], self.ties.index[self.picks[results]]

    def list_flows(self) -> tuple[Array, Array, Array]:
        """Return the output, the offset and the factor of each edge that carries a gradient."""
        ties = self.ties
        assert ties.edges
        assert self.shares is not None
        is_used = ties.to_edges(self.pinned) & (self.shares != 0)
        if ties.index is not None:  # the call itself sends a whole gradient to its index
            is_pick = ties.edges.candidate == self.picks[ties.edges.result]
            is_used &= (ties.sum_by_result(np.abs(self.shares - is_pick * 1.0)) > 0)[
                ties.edges.result
            ]
        used = np.flatnonzero(is_used)
        candidate, factor = ties.edges.candidate[used], self.shares[used]
        factor = factor if ties.slope is None else factor * ties.slope[candidate]
        return ties.output[ties.edges.result[used]], ties.offset[candidate], factor


class Errors(NamedTuple):
    """What the noise samples so far did to one operand.

    greatest: each element's largest error. total: the sum of its samples with a shared dither,
    which is equal for values that were computed alike, and so tie in a kernel too.
    """

    greatest: Array
    total: Array


class LargeSite(Protocol):
    """One call that picks among values or has kinks, while its pass is at it.

    is_rounded: it picks among rounded values, so that near ones tie too.
    """

    @property
    def has_index(self) -> bool: ...

    @property
    def is_rounded(self) -> bool: ...

    def rank(self) -> Ranking | None: ...

    def measure_errors(self) -> list[Errors]:
        """Return what this noise sample does to each operand."""

    def list_ties(self, errors: Sequence[Errors]) -> TiedRows | None:
        """List the tied rows, if there are any. Exact operands need no errors."""


@dataclass(frozen=True, eq=False)
class Imposed:
    """What a pass is to do. The mappings are by site number.

    returned: gives all of a site's indices from its ranking, which it need not ask for.
    unchecked: indices that are used as they are and leave the values alone, to trace where they go.
    observe: is given each site's number and call.
    """

    returned: Mapping[int, Callable[[Callable[[], Ranking]], Array]] = field(default_factory=dict)
    choices: Mapping[int, Choice] = field(default_factory=dict)
    unchecked: Mapping[int, Array] = field(default_factory=dict)
    observe: Callable[[int, LargeSite], None] | None = None

    def choose(self, choices: Mapping[int, Choice]) -> "Imposed":
        return replace(self, choices={**self.choices, **choices})


@dataclass
class LargePass:
    """One forward pass, and the number of the site that it has come to."""

    imposed: Imposed
    number: int = -1


current_pass = ContextVar[LargePass | None]("current_pass", default=None)
