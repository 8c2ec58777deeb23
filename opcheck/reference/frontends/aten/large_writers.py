"""Lists the writers of a large call's repeated places on its device, and imposes their winners."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opcheck.core.arrays import Array
from opcheck.core.torch.array import to_tensor, wrap
from opcheck.reference.ties.large.sites import Errors, LargePass, TiedRows


class LargeWriters:
    """A `LargeSite` whose results are the `size` places of a target.

    A place's index says which of its writers wins, from 0 for the first.
    places, values: the flat place and the exact value of each write.
    """

    has_index, is_rounded = True, False

    def __init__(self, name: str, size: int, places: Tensor, values: Tensor) -> None:
        self._name, self._size, self._values = name, size, values
        ordered, self._order = places.sort(stable=True)
        self._places, self._group, self._count = ordered.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        self._start = self._count.cumsum(0) - self._count

    @property
    def has_repeats(self) -> bool:
        return len(self._places) < len(self._order)

    def find_winners(self, current: LargePass | None) -> Tensor:
        """Return for each write the one that wins its place: the last, unless the pass says."""
        index = last = self._count - 1
        if current and (made_up := current.imposed.unchecked.get(current.number)) is not None:
            index = to_tensor(made_up)[self._places].long()
        elif current and (choice := current.imposed.choices.get(current.number)):
            # A choice may change the reference's control flow, and so make this another call.
            ties = choice.ties
            if ties.index is not None and (ties.name, ties.size) == (self._name, self._size):
                places, pinned = (to_tensor(x).long() for x in choice.list_indices())
                at = torch.searchsorted(self._places, places).clamp_(max=len(last) - 1)
                is_written = self._places[at] == places
                index = last.index_put((at[is_written],), pinned[is_written])
        winners = self._order[self._start + index.minimum(last)][self._group]
        return torch.empty_like(winners).index_put_((self._order,), winners)

    def rank(self) -> None:
        return None

    def measure_errors(self) -> list[Errors]:
        return []

    def list_ties(self, errors: Sequence[Errors]) -> TiedRows | None:
        """List the places that get different values."""
        values = self._values[self._order]
        first = values[self._start][self._group]
        differs = (values != first) & ~(values.isnan() & first.isnan())
        is_tied = torch.zeros_like(self._count, dtype=torch.bool)
        is_tied.index_fill_(0, self._group[differs], True)
        if not len(count := self._count[is_tied]):
            return None
        start, row = count.cumsum(0) - count, torch.repeat_interleave(count)
        index = torch.arange(len(row), device=row.device) - start[row]
        always = torch.ones_like(count, dtype=torch.bool)
        by_result = self._places[is_tied], start, count, start + count - 1
        return TiedRows(  # type: ignore[misc]  # mypy cannot count the mapped arrays
            self._name,
            self._size,
            1,
            *map(wrap, (*by_result, index, index, always, ~always)),  # type: ignore[arg-type]
            rivals=_Rivals(values[is_tied[self._group]], row, start),
        )


class _Rivals(NamedTuple):
    """The value and the row of each candidate, and each row's first candidate."""

    values: Tensor
    row: Tensor
    start: Tensor

    def find_nearest(self, got: Array) -> Array:
        return self._find_least(self._measure(to_tensor(got)))

    def find_farthest(self, picks: Array) -> Array:
        return self._find_least(-self._measure(self.values[to_tensor(picks)]))

    def _measure(self, by_row: Tensor) -> Tensor:
        own, values = by_row[self.row], self.values
        is_same = (own == values) | (own.isnan() & values.isnan())
        return (own * 1.0 - values * 1.0).abs().nan_to_num_(torch.inf).masked_fill_(is_same, 0)

    def _find_least(self, keys: Tensor) -> Array:
        order = keys.argsort(stable=True)
        return wrap(order[self.row[order].argsort(stable=True)][self.start])
