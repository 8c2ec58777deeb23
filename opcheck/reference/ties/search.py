"""Infers the indices that a kernel does not return, from what it computed with them.

A *unit* is a row of a top-k, or one position in it. All units try their alternatives at once. An
element that only one unit changes is that unit's evidence, and the alternative that fits it wins.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from opcheck.core.dtypes import Array, max_or_zero
from opcheck.reference.ties.candidates import NO_INDEX
from opcheck.reference.ties.probe import FITS, Probe
from opcheck.reference.ties.sites import Choices, Site

# Each costs a pass, and for a row a few more to tell which row changed what.
MOST_CANDIDATES, _MOST_ARRANGEMENTS = 256, 64
_NOBODY, _SEVERAL = -1, -2


class Found(NamedTuple):
    """is_open: the positions that the answer leaves in doubt.

    is_settled: the elements that no other valid choice would fit better.
    shift: what gradients gain where the kernel mixes those of several valid indices.
    """

    labels: Array
    is_open: Array
    is_settled: Array
    shift: Array


class _Evidence(NamedTuple):
    """cost and fits: by alternative and unit. owner: by element."""

    cost: Array
    fits: Array
    owner: Array


class Search:
    """For one site. usable: the elements that no other open choice changes."""

    def __init__(
        self, probe: Probe, choices: Choices, site: Site, noise: Array, usable: Array
    ) -> None:
        self._probe, self._choices, self._noise, self._usable = probe, choices, noise, usable
        self._candidates, self._picks = site.candidates, site.picks
        self._site, self._shift = site, np.zeros(len(probe.got))
        self._is_settled = np.zeros(len(probe.got), bool)
        self._options: dict[int, list[int]] = {}

    def run(self, is_open: Array) -> Found:
        found = self._candidates
        unit = np.where(is_open, np.arange(len(is_open)) // found.width, _NOBODY)
        alternatives, is_complete = self._list_arrangements(is_open)
        if found.width > 1 and not is_complete.all():
            is_open = is_open & ~self._match_positions(is_open)
            unit = np.where(is_open, unit, _NOBODY)
            alternatives, is_complete = self._list_arrangements(is_open)
        if is_open.any():
            evidence = self._weigh(alternatives, unit, by_position=False)
            best = evidence.cost.argmin(0)[unit[is_open]]
            self._picks = self._picks.copy()
            self._picks[is_open] = alternatives[best, is_open]
            self._is_settled |= (evidence.owner >= 0) & is_complete[evidence.owner.clip(0)]
            is_open = is_open & ~(is_complete & (evidence.fits.sum(0) == 1))[unit]
        return Found(found.label[self._picks], is_open, self._is_settled, self._shift)

    def _list_arrangements(self, is_open: Array) -> tuple[Array, Array]:
        """Return each row's valid members by alternative, and whether its list is complete."""
        found, picks = self._candidates, self._picks
        first, counts = found.reach
        if found.width == 1:
            steps = np.arange(min(counts[is_open].max(), MOST_CANDIDATES))[:, None]
            members = np.where(steps < counts, first + (picks - first + steps) % counts, NO_INDEX)
            return np.where(is_open, members, NO_INDEX), counts <= MOST_CANDIDATES
        alternatives = np.full((_MOST_ARRANGEMENTS, len(picks)), NO_INDEX)
        is_complete = np.ones(len(picks) // found.width, bool)
        for row in np.unique(np.flatnonzero(is_open) // found.width):
            own = np.arange(row * found.width, (row + 1) * found.width)
            free = own[is_open[own]]
            listed = [tuple(picks[free])]
            if len(free) <= _MOST_ARRANGEMENTS:
                options = [
                    self._options.get(p) or range(first[p], first[p] + counts[p]) for p in free
                ]
                steps_left = iter(range(_MOST_ARRANGEMENTS**2))
                others = (x for x in _arrange(options, (), steps_left) if x != listed[0])
                listed += islice(others, _MOST_ARRANGEMENTS)
                is_complete[row] = len(listed) <= _MOST_ARRANGEMENTS and any(
                    True for _ in steps_left
                )
            else:
                is_complete[row] = False
            alternatives[: len(listed), free] = listed[:_MOST_ARRANGEMENTS]
        return alternatives[(alternatives != NO_INDEX).any(1)], is_complete

    def _match_positions(self, is_open: Array) -> Array:
        """Give each position the member that its own elements show. Return the certain ones."""
        first, counts = self._candidates.reach
        steps = np.arange(min(counts[is_open].max(), MOST_CANDIDATES))[:, None]
        members = first + (self._picks - first + steps) % counts
        members = np.where(is_open & (steps < counts), members, NO_INDEX)
        unit = np.where(is_open, np.arange(len(is_open)), _NOBODY)
        cost, fits, owner = self._weigh(members, unit, by_position=True)
        members[0], cost[0] = self._picks, np.where(is_open, cost[0], 0)
        step, position = np.nonzero(members != NO_INDEX)
        # Whole numbers, on which the matching is sure to end. A change must gain something.
        weights = np.rint(64 * np.log1p(cost[step, position])) + 1 + (step > 0)
        shape = len(is_open), len(self._candidates.label)
        graph = csr_array((weights, (position, members[step, position])), shape)
        graph.indices, graph.indptr = graph.indices.astype("int32"), graph.indptr.astype("int32")
        matched = min_weight_full_bipartite_matching(graph)[1]
        self._picks = self._candidates.pick(self._candidates.label[matched])
        is_complete = counts <= MOST_CANDIDATES
        self._is_settled |= (owner >= 0) & is_complete[owner.clip(0)]
        is_certain = is_open & is_complete & (fits.sum(0) == 1)
        for p in np.flatnonzero(is_open & is_complete & ~is_certain).tolist():
            self._options[p] = members[fits[:, p], p].tolist()
        return np.asarray(is_certain)

    def _weigh(self, alternatives: Array, unit: Array, by_position: bool) -> _Evidence:
        """Score each unit's alternatives on its own elements. The first is the current one."""
        probe, runs = self._probe, self._run(alternatives, by_position)
        base = next(runs)
        owner, times = np.full(len(base), _NOBODY), np.zeros(len(base), int)
        exists = np.zeros((len(alternatives), len(unit)), bool)
        changes: list[tuple[Array, Array]] = []
        for members, has in zip(alternatives, exists, strict=True):
            has[unit[members != NO_INDEX]] = True
            values = next(runs) if changes else base
            changed = probe.find_changes(base, values)
            # What one position alone has changed twice is something that it gathers.
            is_known = (owner == _SEVERAL) | (by_position & (times >= 2))
            if (changed & ~is_known).any():
                found = self._trace(members, unit, by_position, base, values)
                is_new = (owner == _NOBODY) | (owner == found)
                owner = np.where(found == _NOBODY, owner, np.where(is_new, found, _SEVERAL))
                times += changed
            changes.append((np.flatnonzero(changed), values[changed]))
        owner[~self._usable] = _SEVERAL
        private, units = (
            np.flatnonzero(owner >= 0),
            len(unit) // (1 if by_position else self._candidates.width),
        )
        cost, fits = np.full((len(alternatives), units), np.inf), exists[:, :units].copy()
        shown = np.empty((len(alternatives), len(private)))
        for index, (elements, changed_to) in enumerate(changes):
            values = base.copy()
            values[elements] = changed_to
            shown[index] = values[private]
            errors = probe.measure_errors(values[private], self._noise, private)
            cost[index, fits[index]] = np.bincount(owner[private], errors**2, units)[fits[index]]
            fits[index, owner[private][errors > FITS]] = False
        for misfit in np.flatnonzero(exists[:, :units].any(0) & ~fits.any(0) & (not by_position)):
            own = owner[private] == misfit
            valid = shown[exists[:, misfit]][:, own]
            self._mix(private[own], valid, shown[cost[:, misfit].argmin(), own])
        fits[cost.argmin(0), np.arange(units)] = True
        return _Evidence(cost, fits, owner)

    def _mix(self, elements: Array, alternatives: Array, best: Array) -> None:
        """Mix the gradients of the alternatives that give the same outputs, as at any kink."""
        probe, is_gradient = self._probe, self._probe.is_gradient[elements]
        is_alike = np.isclose(alternatives[:, ~is_gradient], best[~is_gradient], 2.0**-40, 0).all(1)
        at, gradients = elements[is_gradient], alternatives[is_alike][:, is_gradient]
        if len(gradients) < 2 or not len(at) or not np.isfinite(gradients + probe.got[at]).all():
            return
        scale = max_or_zero(np.abs(gradients))
        matrix = np.vstack([gradients.T, np.full(len(gradients), scale)])
        weights = nnls(matrix, np.append(probe.got[at], scale))[0]
        if weights.any():
            self._shift[at] = weights @ gradients / weights.sum() - best[is_gradient]

    def _trace(
        self, members: Array, unit: Array, by_position: bool, base: Array, full: Array
    ) -> Array:
        """Return the unit that changes each element.

        Each unit takes part in another half of the passes, so the passes that change an element
        spell its unit. Those of two units are more than half.
        """
        units, changed = np.unique(unit[members != NO_INDEX]), self._probe.find_changes(base, full)
        if len(units) == 1:
            return np.where(changed, units[0], _NOBODY)
        bits = next(n for n in count(2) if math.comb(n, n // 2) >= len(units))
        codes = np.flatnonzero(np.bitwise_count(np.arange(2**bits)) == bits // 2)[: len(units)]
        spelt, is_mixed = np.zeros(len(base), int), np.zeros(len(base), bool)
        halves = (np.isin(unit, units[codes >> bit & 1 == 1]) for bit in range(bits))
        runs = self._run((np.where(half, members, NO_INDEX) for half in halves), by_position)
        for bit, values in enumerate(runs):
            moved = self._probe.find_changes(base, values)
            spelt |= moved.astype(int) << bit
            is_mixed |= moved & self._probe.find_changes(full, values)
        at = np.minimum(np.searchsorted(codes, spelt), len(codes) - 1)
        found = np.where((codes[at] == spelt) & ~is_mixed, units[at], _SEVERAL)
        return np.where(changed | (spelt > 0), found, _NOBODY)

    def _run(self, tried: Iterable[Array], by_position: bool) -> Iterator[Array]:
        """Yield the values under each of these members, with the current ones in place of -1.

        A position on its own may take the member of another, and so is judged on outputs alone.
        """
        probe, choices, found = self._probe, self._choices, self._candidates
        labels = (found.label[np.where(x == NO_INDEX, self._picks, x)] for x in tried)
        if by_position or found.required is None:
            return probe.try_labels(choices, self._site, labels, with_gradients=not by_position)
        # In any order, which results share a gradient depends on the indices.
        each = ({**choices.labels, self._site.number: x} for x in labels)
        return (probe.run(replace(choices, labels=x)).values for x in each)


def _arrange(
    options: list[list[int] | range], chosen: tuple[int, ...], steps_left: Iterator[int]
) -> Iterator[tuple[int, ...]]:
    """Yield each way to give distinct members to the positions, until the steps run out."""
    if len(chosen) == len(options):
        yield chosen
        return
    for member, _ in zip(options[len(chosen)], steps_left, strict=False):
        if member not in chosen:
            yield from _arrange(options, (*chosen, member), steps_left)


def find_used(probe: Probe, choices: Choices, site: Site, is_open: Array, base: Array) -> Array:
    """Return the open positions whose index reaches the answer, as the first few of a sort may."""
    found = site.candidates
    first, counts = found.reach
    column = np.arange(len(is_open)) % found.width

    def matter(positions: Array) -> bool:
        others = (first + (site.picks - first + 1) % counts, first, first + counts - 1)
        tried = (found.label[np.where(is_open & positions, x, site.picks)] for x in others)
        runs = probe.try_labels(choices, site, (x for x in tried if (x != site.labels).any()))
        return any(probe.find_changes(base, values).any() for values in runs)

    if not (is_open.any() and matter(is_open)):
        return np.zeros_like(is_open)
    end = bisect_left(range(found.width), True, 1, key=lambda n: not matter(column >= n))
    start = bisect_left(range(end - 1), True, key=lambda n: matter(column <= n))
    return np.asarray(is_open & (start <= column) & (column < end))


def sweep(site: Site, is_open: Array, rng: np.random.Generator | None = None) -> Iterator[Array]:
    """Yield labels in which each open position meets each candidate, or endless random ones."""
    found = site.candidates
    first, counts = found.reach
    steps = count() if rng else range(1, min(counts[is_open].max(initial=0), MOST_CANDIDATES))
    for step in steps:
        shift = rng.integers(counts) if rng else step
        members = np.where(is_open, first + (site.picks - first + shift) % counts, site.picks)
        yield found.label[members]
