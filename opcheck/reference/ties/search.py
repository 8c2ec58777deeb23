"""Infers the indices that a kernel does not return, from what it computed with them.

A *unit* is a row of a top-k, or one result in it. All units try their alternatives at once. An
element that only one unit changes is that unit's evidence, and the alternative that fits it wins.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from opcheck.core.arrays import Array
from opcheck.core.dtypes import max_or_zero
from opcheck.reference.ties.candidates import NO_INDEX
from opcheck.reference.ties.probe import FIT_LIMIT, Probe
from opcheck.reference.ties.sites import Choices, Site

# Each costs a pass, and for a row a few more to tell which row changed what.
MAX_CANDIDATES, _MAX_ARRANGEMENTS = 256, 64
# In place of the unit that changes an element.
_NOBODY, _SEVERAL = -1, -2


class _Evidence(NamedTuple):
    """How well each alternative explains the kernel's answer.

    cost, fits: by alternative and unit, the squared error and whether it is within budget.
    owner: by element of the answer, its unit.
    """

    cost: Array
    fits: Array
    owner: Array


class IndexSearch:
    """The search at one site. `usable` marks the elements that no other open choice changes.

    After `run`, `picks` are the candidates that fit best, `is_settled` marks the elements that no
    other valid choice would fit better, and `shift` is what gradients gain where the kernel mixes
    those of several valid indices.
    """

    def __init__(
        self, probe: Probe, choices: Choices, site: Site, noise: Array, usable: Array
    ) -> None:
        self._probe, self._choices, self._noise, self._usable = probe, choices, noise, usable
        self._site, self._candidates, self.picks = site, site.candidates, site.picks.copy()
        self.is_settled, self.shift = np.zeros(len(probe.got), bool), np.zeros(len(probe.got))
        self._shortlists: dict[int, list[int]] = {}

    def run(self, is_open: Array) -> Array:
        """Search at these results, and return those that the answer leaves in doubt."""
        width = self._candidates.width
        alternatives, is_complete = self._list_arrangements(is_open)
        if width > 1 and not is_complete.all():
            is_open = is_open & ~self._match_results(is_open)
            alternatives, is_complete = self._list_arrangements(is_open)
        if not is_open.any():
            return is_open
        unit = np.where(is_open, np.arange(len(is_open)) // width, _NOBODY)
        cost, fits, owner = self._weigh(alternatives, unit, by_result=False)
        self.picks[is_open] = alternatives[cost.argmin(0)[unit[is_open]], is_open]
        self.is_settled |= (owner >= 0) & is_complete[owner.clip(0)]
        return np.asarray(is_open & ~(is_complete & (fits.sum(0) == 1))[unit])

    def _list_candidates(self, is_open: Array) -> tuple[Array, Array]:
        """Return each open result's candidates by alternative, and whether its list is complete."""
        counts = self._candidates.ranges[1]
        steps = np.arange(min(counts[is_open].max(), MAX_CANDIDATES))[:, None]
        rotated = self._candidates.rotate(self.picks, steps)
        return np.where(is_open & (steps < counts), rotated, NO_INDEX), counts <= MAX_CANDIDATES

    def _list_arrangements(self, is_open: Array) -> tuple[Array, Array]:
        """Return each row's valid picks by alternative, and whether its list is complete."""
        width, (first, counts) = self._candidates.width, self._candidates.ranges
        if width == 1:
            return self._list_candidates(is_open)
        alternatives = np.full((_MAX_ARRANGEMENTS, len(is_open)), NO_INDEX)
        is_complete = np.ones(len(is_open) // width, bool)
        for row in np.unique(np.flatnonzero(is_open) // width):
            free = row * width + np.flatnonzero(is_open[row * width :][:width])
            listed, is_complete[row] = [tuple(self.picks[free])], False
            if len(free) <= _MAX_ARRANGEMENTS:
                options = [
                    self._shortlists.get(r) or range(first[r], first[r] + counts[r]) for r in free
                ]
                steps_left = iter(range(_MAX_ARRANGEMENTS**2))
                others = (x for x in _arrange(options, (), steps_left) if x != listed[0])
                listed += islice(others, _MAX_ARRANGEMENTS)
                has_steps_left = next(steps_left, None) is not None
                is_complete[row] = len(listed) <= _MAX_ARRANGEMENTS and has_steps_left
            alternatives[: len(listed), free] = listed[:_MAX_ARRANGEMENTS]
        return alternatives[(alternatives != NO_INDEX).any(1)], is_complete

    def _match_results(self, is_open: Array) -> Array:
        """Give each result the candidate that its own elements show. Return the certain ones."""
        tried, is_complete = self._list_candidates(is_open)
        unit = np.where(is_open, np.arange(len(is_open)), _NOBODY)
        cost, fits, owner = self._weigh(tried, unit, by_result=True)
        tried[0], cost[0] = self.picks, np.where(is_open, cost[0], 0)
        step, result = np.nonzero(tried != NO_INDEX)
        # Whole numbers, on which the matching is sure to end. A change must gain something.
        weights = np.rint(64 * np.log1p(cost[step, result])) + 1 + (step > 0)
        shape = len(is_open), len(self._candidates.index)
        graph = csr_array((weights, (result, tried[step, result])), shape)
        graph.indices, graph.indptr = graph.indices.astype("int32"), graph.indptr.astype("int32")
        matched = min_weight_full_bipartite_matching(graph)[1]
        self.picks = self._candidates.pick(self._candidates.index[matched])
        self.is_settled |= (owner >= 0) & is_complete[owner.clip(0)]
        is_certain = is_open & is_complete & (fits.sum(0) == 1)
        for r in np.flatnonzero(is_open & is_complete & ~is_certain).tolist():
            self._shortlists[r] = tried[fits[:, r], r].tolist()
        return np.asarray(is_certain)

    def _weigh(self, alternatives: Array, unit: Array, by_result: bool) -> _Evidence:
        """Score each unit's alternatives on its own elements. The first is the current one."""
        owner, shown = self._gather_evidence(alternatives, unit, by_result)
        private = np.flatnonzero(owner >= 0)
        units = len(unit) // (1 if by_result else self._candidates.width)
        exists = (alternatives != NO_INDEX).reshape(len(alternatives), units, -1).any(-1)
        cost, fits = np.full(exists.shape, np.inf), exists.copy()
        for n, values in enumerate(shown):
            errors = self._probe.measure_errors(values, self._noise, private)
            cost[n, exists[n]] = np.bincount(owner[private], errors**2, units)[exists[n]]
            fits[n, owner[private][errors > FIT_LIMIT]] = False
        for misfit in () if by_result else np.flatnonzero(exists.any(0) & ~fits.any(0)):
            own = owner[private] == misfit
            valid = shown[exists[:, misfit]][:, own]
            self._mix(private[own], valid, shown[cost[:, misfit].argmin(), own])
        fits[cost.argmin(0), np.arange(units)] = True
        return _Evidence(cost, fits, owner)

    def _gather_evidence(
        self, alternatives: Array, unit: Array, by_result: bool
    ) -> tuple[Array, Array]:
        """Return each element's unit, and by alternative the values of those that have just one."""
        runs = self._run(alternatives, by_result)
        base = next(runs)
        owner, times = np.full(len(base), _NOBODY), np.zeros(len(base), int)
        changes: list[tuple[Array, Array]] = []
        for picks, values in zip(alternatives[1:], runs, strict=True):
            changed = self._probe.find_changes(base, values)
            # What one result alone has changed twice is something that it gathers.
            is_known = (owner == _SEVERAL) | (by_result & (times >= 2))
            if (changed & ~is_known).any():
                found = self._trace(picks, unit, by_result, base, values)
                is_new = (owner == _NOBODY) | (owner == found)
                owner = np.where(found == _NOBODY, owner, np.where(is_new, found, _SEVERAL))
                times += changed
            changes.append((np.flatnonzero(changed), values[changed]))
        owner[~self._usable] = _SEVERAL
        shown = [base[owner >= 0]]
        for elements, changed_to in changes:
            values = base.copy()
            values[elements] = changed_to
            shown.append(values[owner >= 0])
        return owner, np.array(shown)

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
            self.shift[at] = weights @ gradients / weights.sum() - best[is_gradient]

    def _trace(self, picks: Array, unit: Array, by_result: bool, base: Array, full: Array) -> Array:
        """Return the unit that changes each element from `base` to `full`.

        Each unit takes part in a different half of the passes, so the passes that change an element
        spell its unit's code. An element of two units changes in more than half.
        """
        units, changed = np.unique(unit[picks != NO_INDEX]), self._probe.find_changes(base, full)
        if len(units) == 1:
            return np.where(changed, units[0], _NOBODY)
        bits = next(n for n in count(2) if math.comb(n, n // 2) >= len(units))
        codes = np.flatnonzero(np.bitwise_count(np.arange(2**bits)) == bits // 2)[: len(units)]
        spelt, is_mixed = np.zeros(len(base), int), np.zeros(len(base), bool)
        halves = (np.isin(unit, units[codes >> bit & 1 == 1]) for bit in range(bits))
        runs = self._run((np.where(half, picks, NO_INDEX) for half in halves), by_result)
        for bit, values in enumerate(runs):
            moved = self._probe.find_changes(base, values)
            spelt |= moved.astype(int) << bit
            is_mixed |= moved & self._probe.find_changes(full, values)
        at = np.minimum(np.searchsorted(codes, spelt), len(codes) - 1)
        found = np.where((codes[at] == spelt) & ~is_mixed, units[at], _SEVERAL)
        return np.where(changed | (spelt > 0), found, _NOBODY)

    def _run(self, tried: Iterable[Array], by_result: bool) -> Iterator[Array]:
        """Yield the values under each of these picks, with the current ones in place of -1.

        A result on its own may take the pick of another, and so is judged on outputs alone.
        """
        probe, choices, candidates = self._probe, self._choices, self._candidates
        indices = (candidates.index[np.where(x == NO_INDEX, self.picks, x)] for x in tried)
        if by_result or candidates.required is None:
            return probe.try_indices(choices, self._site, indices, with_gradients=not by_result)
        # Where the order is free, which results share a gradient depends on the indices.
        each = ({**choices.indices, self._site.number: x} for x in indices)
        return (probe.run(replace(choices, indices=x)).values for x in each)


def _arrange(
    options: list[list[int] | range], chosen: tuple[int, ...], steps_left: Iterator[int]
) -> Iterator[tuple[int, ...]]:
    """Yield each way to give distinct candidates to the results, until the steps run out."""
    if len(chosen) == len(options):
        yield chosen
        return
    for candidate, _ in zip(options[len(chosen)], steps_left, strict=False):
        if candidate not in chosen:
            yield from _arrange(options, (*chosen, candidate), steps_left)
