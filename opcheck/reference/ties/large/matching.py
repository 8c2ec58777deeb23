"""A large case's reference under the choices that a kernel made, as far as they can be inferred.

An answer passes only under valid choices. Where none that was tried fits, and others remain, it is
not judged. Ties that only rounding makes, and that the answer does not show, are rounding error.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_nonzero, ignore_float_errors, max_or_zero, to_float64
from opcheck.core.precision import Precision
from opcheck.reference.ties.large.probe import LargeProbe, Reference, Tensors
from opcheck.reference.ties.large.returned import REFUSALS, read_indices
from opcheck.reference.ties.large.search import search_site, vary
from opcheck.reference.ties.large.sites import Choice, Imposed, TiedRows

# Each of these costs passes of its own. More sites, as a loop has, get only the common policies.
_MAX_SEARCHED = 12
# The policies of so many sites are tried in every combination, since one may hide another's.
_MAX_COMBINED = 2
_VARIATIONS = 8


class SiteKind(NamedTuple):
    has_index: bool
    is_rounded: bool


@ignore_float_errors
def match_large_ties(
    reference: Reference,
    sites: Mapping[int, SiteKind],
    answer: Mapping[str, Array],
    precision: Precision,
    fits: Callable[[], bool],
) -> "LargeMatch | None":
    """Infer the kernel's choices. None if the reference's own stand.

    sites: those of the passes so far. fits: tells whether the answer is within their budgets.
    """
    # Among rounded values the noise samples pick other elements, so fitting those proves little.
    is_rounded = any(site.is_rounded for site in sites.values())
    if not sites or (not is_rounded and fits()):
        return None
    probe = LargeProbe(reference, answer, precision)
    imposed = read_indices(probe, Imposed(), [n for n, site in sites.items() if site.has_index])
    match = LargeMatch(probe, sites, imposed)
    match = match.infer([n for n, x in sites.items() if x.is_rounded and n not in imposed.returned])
    if match.imposed.returned or any(any_nonzero(x.pinned) for x in match.imposed.choices.values()):
        return match
    if fits():
        return None
    match = match.refine()
    return match if match.imposed.returned or match.imposed.choices else None


@dataclass(frozen=True, eq=False)
class LargeMatch:
    """Gives the judge exact values and noise samples under the choices that were inferred.

    is_closed, is_settled: as in `Found`. The first is by site.
    peaks: by tensor, how much the other valid choices change each element.
    """

    probe: LargeProbe
    sites: Mapping[int, SiteKind]
    imposed: Imposed
    is_closed: Mapping[int, Array] = field(default_factory=dict)
    is_settled: Tensors = field(default_factory=dict)
    peaks: Tensors = field(default_factory=dict)
    is_refined: bool = False

    @property
    def undecided(self) -> Collection[str]:
        return self.peaks.keys()

    def exact(self, tensor: str) -> Array:
        return self.probe.reference.compute_exact(tensor, self.imposed)

    @ignore_float_errors
    def draw_sample(self, precision: Precision, slack: float, number: int) -> dict[str, Array]:
        tensors = self.probe.reference.draw_sample(precision, slack, number, self.imposed)
        for name, peak in self.peaks.items():
            exact, noisy = tensors[name][:1], tensors[name][-1:]
            peak = peak.reshape(exact.shape).astype(exact.dtype)
            if name in self.probe.integers:  # NaN lets any integer pass
                noisy = np.where(peak > 0, np.nan, noisy)
            else:  # other choices may scale a whole tensor
                noisy = noisy + np.copysign(peak, exact) * (-1.0) ** number
            tensors[name] = np.concatenate([exact, noisy])
        return tensors

    @ignore_float_errors
    def refine(self) -> "LargeMatch":
        """Look at every site: at kinks, at exact values, and at the gradients of known indices."""
        return self if self.is_refined else self.infer(self.sites, is_refined=True)

    def infer(self, numbers: Collection[int], is_refined: bool = False) -> "LargeMatch":
        """Infer the choices at these sites. Returns itself if there is nothing new to try."""
        probe, imposed = self.probe, Imposed(self.imposed.returned)
        tied = probe.list_ties(imposed, numbers)
        is_chain = sum(ties.index is not None for ties in tied.values()) > 1
        if tied.keys() <= self.imposed.choices.keys() and not is_chain:
            return self
        hidden = [n for n, ties in tied.items() if ties.index is not None][-_MAX_SEARCHED:]
        traced = read_indices(probe, imposed, hidden, traces=True)
        if traced is not imposed:
            imposed, tied = traced, probe.list_ties(traced, numbers)
        return _Inference(probe, self.sites, imposed, tied).run(is_refined)

    @ignore_float_errors
    def widen(self, tensors: Collection[str]) -> "LargeMatch | None":
        """Let these tensors vary with the choices that are still open. None if there are none."""
        probe, choices = self.probe, self.imposed.choices
        is_open = {n: rows for n in choices if any_nonzero(rows := self._find_open(n))}
        if not (is_open and tensors):
            return None
        counts = {
            n: choices[n].ties.count[choices[n].ties.to_results(x)] for n, x in is_open.items()
        }
        most = max(int(x.max()) for x in counts.values())
        base = {name: x for name, x in probe.run(self.imposed).items() if name in tensors}
        peaks = {name: np.zeros_like(x) for name, x in base.items()}

        def add(change: Callable[[Choice], Choice], gain: int = 1) -> list[str]:
            """Raise the peaks to a variation's, and return the tensors that it changes anew."""
            varied = {
                n: choices[n].take(change(replace(choices[n], pinned=rows)), rows)
                for n, rows in is_open.items()
            }
            values, grown = probe.run(self.imposed.choose(varied)), []
            for name, peak in peaks.items():
                size = np.nan_to_num(np.abs(values[name] - base[name]), nan=1.0, posinf=1.0) * gain
                size = np.where(probe.find_changes(name, base[name], values[name]), size, 0)
                grown += [name] * any_nonzero((size > 0) & (peak == 0))
                peaks[name] = np.maximum(peak, size)
            return grown

        for seed in range(2):  # one of the candidates that these spread a share over may get it all
            add(lambda choice, seed=seed: choice.share_randomly(seed), most)  # type: ignore[misc]
        grown = []
        for steps in range(1, min(most, _VARIATIONS + 1)):
            grown = add(lambda choice, steps=steps: choice.rotate(steps))  # type: ignore[misc]
        has_more = most > _VARIATIONS + 1 and any(
            choices[n].ties.index is not None for n in is_open
        )
        for name, peak in peaks.items():
            if has_more:  # the candidates that were left out may change any element by as much
                peak = np.where(
                    (peak > 0) | (name in grown), np.full_like(peak, max_or_zero(peak)), 0
                )
            peaks[name] = np.where(self.is_settled[name], 0, peak) if self.is_settled else peak
        peaks = {name: peak for name, peak in peaks.items() if any_nonzero(peak)}
        return replace(self, peaks=peaks) if peaks else None

    def _find_open(self, number: int) -> Array:
        """Mark the rows in which the kernel may have made a choice that no noise sample makes."""
        choice = self.imposed.choices[number]
        ties, is_closed = choice.ties, self.is_closed.get(number)
        rows = choice.pinned | ties.is_exact | (ties.required is not None)
        # Two indices may fit a row's own elements alike, and still differ elsewhere.
        return rows if is_closed is None or ties.index is not None else rows & ~is_closed


class _Inference:
    """Goes through the tied sites, and first through those whose indices change an output."""

    def __init__(
        self,
        probe: LargeProbe,
        sites: Mapping[int, SiteKind],
        imposed: Imposed,
        tied: dict[int, TiedRows],
    ) -> None:
        self._probe, self._sites, self._imposed, self._tied = probe, sites, imposed, tied
        self._tries_all = False
        self._is_closed: dict[int, Array] = {}
        self._is_settled: dict[str, Array] = {}
        self._reach = self._find_reach() if len(tied) <= _MAX_SEARCHED else {}

    def run(self, is_refined: bool) -> LargeMatch:
        waiting = list(self._tied)
        for number in filter(self._steers, list(self._reach)):
            self._choose_policies([number])
            is_final = not any(self._is_hidden(n) for n in self._sites if n > number)
            # A flip that leads to further flips has more outcomes than the noise samples show.
            self._tries_all |= is_refined and not is_final
            self._search(number, is_final)
            waiting.remove(number)
            if later := [n for n in waiting if n > number]:  # their values may now be others
                self._tied = {n: x for n, x in self._tied.items() if n not in later}
                self._tied |= self._probe.list_ties(self._imposed, later)
                waiting = [n for n in waiting if n in self._tied]
        self._choose_policies(waiting)
        for number in (n for n in waiting if n in self._reach):
            self._search(number, is_final=True)
        found = self._imposed, self._is_closed, self._is_settled
        return LargeMatch(self._probe, self._sites, *found, is_refined=is_refined)

    def _is_hidden(self, number: int) -> bool:
        return self._sites[number].has_index and number not in self._imposed.returned

    def _find_reach(self) -> dict[int, dict[str, Array]]:
        """Mark the elements that each site's ties may change, whatever the other sites' shares."""
        probe, reach = self._probe, {}
        spread = {
            n: Choice.from_picks(x, np.ones_like(x.is_exact), x.own).share_evenly()
            for n, x in self._tied.items()
        }
        # Indices are left to each site, since they would hide what an earlier site does to it.
        shared = {n: replace(x, ties=replace(x.ties, index=None)) for n, x in spread.items()}
        base = probe.run(self._imposed.choose(shared)) if spread else {}
        for number, choice in spread.items():
            values = probe.run(self._imposed.choose(shared | {number: vary(choice)}))
            if probe.has_changed(base, values):
                reach[number] = {n: probe.find_changes(n, base[n], x) for n, x in values.items()}
        return reach

    def _steers(self, number: int) -> bool:
        """True if another of the site's indices changes an output, and so maybe a later site."""
        ties, probe = self._tied.get(number), self._probe
        if not ties or ties.index is None or number == max(self._sites):
            return False
        zeros = np.zeros_like(ties.index, dtype=np.float64, shape=(ties.size,))
        made_up = replace(self._imposed, unchecked={number: zeros})
        try:
            return probe.has_changed(probe.run(self._imposed, False), probe.run(made_up, False))
        except REFUSALS:
            return True

    def _choose_policies(self, numbers: list[int]) -> None:
        """Give the exact ties of each site the common policy that fits best."""
        groups = defaultdict[object, list[int]](list)
        for number in numbers:
            ties = self._tied[number]
            self._imposed = self._imposed.choose({number: next(self._list_policies(number))})
            has_effect = number in self._reach or len(self._tied) > _MAX_SEARCHED
            if has_effect and (any_nonzero(ties.is_exact) or ties.required is not None):
                groups[number if number in self._reach else ties.name].append(number)
        lists = list(groups.values())
        is_combined = len(lists) <= _MAX_COMBINED
        for combined in [lists] * bool(lists) if is_combined else [[x] for x in lists * 2]:
            counts = [sum(1 for _ in self._list_policies(group[0])) for group in combined]
            best, least = self._imposed, np.inf
            for nths in product(*map(range, counts)):
                imposed = self._imposed.choose(
                    {
                        n: next(islice(self._list_policies(n), nth, None), self._imposed.choices[n])
                        for group, nth in zip(combined, nths, strict=True)
                        for n in group
                    }
                )
                if (distance := self._probe.measure_distance(imposed)) < least:
                    best, least = imposed, distance
            self._imposed = best

    def _list_policies(self, number: int) -> Iterator[Choice]:
        """Yield what kernels commonly choose at exact ties, the reference's own way first."""
        ties = self._tied[number]
        # Noise samples break a tie between rounded values, unless it is pinned.
        is_broken = ties.is_exact & ties.is_noisy
        if self._sites[number].has_index or not any_nonzero(is_broken):
            yield Choice.from_picks(ties, is_broken, ties.own)
        if ties.edges:
            yield Choice.from_picks(ties, ties.is_exact, ties.own).share_evenly()
        yield Choice.from_picks(ties, ties.is_exact, ties.list_in_order())
        yield Choice.from_picks(ties, ties.is_exact, ties.list_in_reverse())
        for got in self._probe.got.values():  # a tensor that was written to shows the winners
            if ties.rivals and got.size == ties.size:
                picks = ties.rivals.find_nearest(to_float64(got[ties.output]))
                yield Choice.from_picks(ties, ties.is_exact, picks)
        # Where the order is free, an output that follows the values shows it.
        for got in self._probe.got.values() if ties.required is not None else ():
            if got.size == ties.size:
                values = to_float64(got[ties.output]).reshape(-1, ties.width)
                own = ties.own.reshape(values.shape)
                ranked = np.take_along_axis(own, np.argsort(own), 1)
                for sign in (-1.0, 1.0):
                    picks = np.take_along_axis(ranked, np.argsort(np.argsort(values * sign)), 1)
                    yield Choice.from_picks(ties, ties.is_exact, picks.ravel())

    def _search(self, number: int, is_final: bool) -> None:
        own, others = self._reach[number], [x for n, x in self._reach.items() if n != number]
        is_shared = {name: np.zeros_like(x) for name, x in own.items()}
        for name, reach in product(own, others):
            is_shared[name] |= reach[name]
        is_alone = is_final and any(any_nonzero(x & ~is_shared[name]) for name, x in own.items())
        if not (is_alone or self._tries_all or any_nonzero(self._tied[number].is_exact)):
            return
        flags = is_final, self._tries_all
        if found := search_site(self._probe, self._imposed, number, is_shared, *flags):
            self._imposed = self._imposed.choose({number: found.choice})
            self._is_closed[number] = found.is_closed
            for name, is_settled in found.is_settled.items():
                self._is_settled[name] = is_settled | self._is_settled.get(name, False)
