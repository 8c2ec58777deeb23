"""The reference under the choices that a kernel made at ties, as far as they can be inferred."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import FORMATS, ignore_float_errors, zero_nonfinite
from opcheck.core.precision import Precision
from opcheck.reference.arithmetic import EXACT
from opcheck.reference.ties.influence import (
    find_shared,
    find_used,
    measure_influence,
    pair_with_sites,
    rotate_indices,
)
from opcheck.reference.ties.probe import ExactPass, Probe, Reference
from opcheck.reference.ties.returned import ReturnedIndices, read_indices
from opcheck.reference.ties.search import IndexSearch
from opcheck.reference.ties.shares import (
    choose_policy,
    choose_policy_by_site,
    draw_shares,
    fit_shares,
)
from opcheck.reference.ties.sites import Choices, Recorder, Site, share_evenly

_VARIATIONS = 8
# The judge allows 16 standard deviations, and so four times the largest change that was seen.
_PEAK_IN_SIGMAS = 4


@ignore_float_errors
def match_ties(
    reference: Reference,
    seen: Recorder,
    answer: Mapping[str, Array],
    precision: Precision,
    fits: Callable[[], bool],
) -> "TieMatch | None":
    """Guess the kernel's choices cheaply. None if no choice could change the verdict.

    seen: the recorder of a noisy pass without imposed choices.
    fits: tells whether the answer is within the budgets of that pass.
    """
    tied = [site for site in seen.sites.values() if site.is_tied]
    has_indices = seen.has_flipped or any(site.has_index for site in tied)
    # At a kink with given slopes that pass took one valid side, so an answer that fits is right.
    only_kinks = all(site.candidates.slope is not None for site in tied)
    if not has_indices and (not tied or (only_kinks and fits())):
        return None
    probe = Probe(reference, answer, precision, seen.margins)
    returned = read_indices(probe, seen.sites if has_indices else {})
    own = {n: returned.fill_in(n, seen.sites[n].requested) for n in returned.indices}
    choices = Choices(own)
    if has_indices and len(seen.sites) > 1:
        probe.measure_margins(choices)  # so far they include earlier indices that flipped
    sites, is_shared, hidden = probe.run(choices).sites, find_shared(probe, choices), {}
    for site in (sites[number] for number in own if number in sites):
        if (is_used := find_used(probe, choices, site, returned.find_hidden(site))).any():
            hidden[site.number] = is_used
    shows_indices = has_indices and (probe.is_integer.any() or any(x.read for x in sites.values()))
    if not (is_shared.any() or hidden or shows_indices or seen.has_flipped):
        return None
    if hidden:
        found = {number: sites[number].candidates for number in hidden}
        firsts = {n: returned.fill_in(n, x.index[x.pick()]) for n, x in found.items()}
        lasts = {n: returned.fill_in(n, x.index[x.pick_last()]) for n, x in found.items()}
        tried = [choices, Choices(own | firsts), Choices(own | lasts)]
        choices = probe.choose_nearest(tried, ~is_shared)
    return TieMatch(probe, choose_policy(probe, choices, is_shared), returned, hidden)


@dataclass(frozen=True, eq=False)
class TieMatch:
    """Gives the judge exact values and noise samples under the choices that were inferred.

    hidden: by site, the results whose index matters, is tied, and is not known.
    undecided: the tensors that depend on unknown choices, and so are not judged.
    By element:
        is_settled: no other valid index would fit better.
        is_open: it depends on shares that are not known.
        shift: what its exact gradient gains where those of several indices are mixed.
        fit_noise: the rounding error that fitting shares may have moved into it.
        choice_noise, variations: how much, and how, other valid choices change it.
    """

    probe: Probe
    choices: Choices
    returned: ReturnedIndices
    hidden: Mapping[int, Array]
    undecided: Collection[str] = ()
    is_settled: Array | bool = False
    is_open: Array | bool = False
    shift: Array | None = None
    fit_noise: Array | None = None
    choice_noise: Array | None = None
    variations: Array | None = None

    def exact(self, tensor: str) -> Array:
        return self._exact[tensor][0, ...]

    @ignore_float_errors
    def draw_samples(
        self, precision: Precision, slack: float, batch: int, size: int
    ) -> dict[str, Array]:
        reference, recorder = self.probe.reference, self.probe.make_recorder(self.choices)
        tensors = reference.draw_samples(precision, slack, batch, size, recorder)
        rng = np.random.default_rng(batch)
        for name, part in self.probe.slices.items():
            form, shape = FORMATS.get(reference.dtype(name)), tensors[name].shape[1:]
            widening = slack if form and form.unit <= FORMATS["float32"].unit else 1
            sigma = np.zeros(part.stop - part.start)
            sigma += 0 if self.fit_noise is None else self.fit_noise[part] * widening
            sigma += 0 if self.choice_noise is None else self.choice_noise[part]
            if not sigma.any():
                continue
            added = np.zeros((1 + size, len(sigma)))
            added[1:] = sigma * rng.choice([-1, 1], (size, len(sigma)))
            if self.variations is not None:
                added[1:] += self.variations[(batch * size + np.arange(size)) % _VARIATIONS, part]
            if form is None:  # NaN lets any integer pass
                added[1:, sigma > 0] = np.nan
            tensors[name] = tensors[name] + added.reshape(1 + size, *shape)
        return self._add_shift(tensors)

    @ignore_float_errors
    def refine(self) -> "TieMatch":
        """Search for the indices and shares that fit the answer best."""
        probe, returned, hidden = self.probe, self.returned, dict(self.hidden)
        choices = replace(self.choices, shares=share_evenly)
        noise = probe.measure_noise(choices)
        is_settled, shift = np.zeros(len(noise), bool), np.zeros(len(noise))
        for number in returned.indices if hidden else ():
            if not (site := probe.run(choices).sites.get(number)):
                continue
            hidden[number] = find_used(probe, choices, site, returned.find_hidden(site))
            if not hidden[number].any():
                continue
            others = {n: x for n, x in hidden.items() if n != number}
            usable = ~find_shared(probe, choices) & (measure_influence(probe, choices, others) == 0)
            search = IndexSearch(probe, choices, site, noise, usable)
            in_doubt = search.run(hidden[number])
            shift += search.shift
            # What was read stands, even where it is not valid before a later site is settled.
            indices = returned.fill_in(number, site.candidates.index[search.picks])
            choices = replace(choices, indices={**choices.indices, number: indices})
            # Another choice here may bring new ties at a later site: then a misfit proves nothing.
            if all(is_shown.all() for n, is_shown in returned.is_shown.items() if n > number):
                hidden[number], is_settled = in_doubt, is_settled | search.is_settled
        usable = (measure_influence(probe, choices, hidden) == 0) | is_settled
        choices = choose_policy_by_site(probe, choices, find_shared(probe, choices))
        fit = fit_shares(probe, choices, noise, usable)
        return replace(
            self,
            choices=replace(choices, shares=fit.shares),
            hidden=hidden,
            is_settled=is_settled | returned.is_wrong,
            is_open=fit.is_open,
            shift=shift,
            fit_noise=np.where(shift == 0, fit.noise, noise),
        )

    @ignore_float_errors
    def widen(self, tensors: Collection[str]) -> "TieMatch | None":
        """Let these tensors vary with the choices that are still open. None if there are none."""
        probe, rng = self.probe, self.probe.rng
        peak = np.where(self.is_settled, 0, measure_influence(probe, self.choices, self.hidden))
        is_open = np.zeros(len(peak), bool)
        for name in tensors:
            is_open[probe.slices[name]] = ((peak > 0) | self.is_open)[probe.slices[name]]
        if not is_open.any():
            return None
        base, changes = probe.run(self.choices), np.empty((_VARIATIONS + 2, len(peak)))
        for n, change in enumerate(changes):
            indices = dict(self.choices.indices)
            for site, is_hidden in pair_with_sites(self.hidden, base):
                steps = rng.integers(site.candidates.ranges[1])
                indices[site.number] = rotate_indices(site, is_hidden, steps)
            values = probe.run(Choices(indices, shares=draw_shares(rng, n < _VARIATIONS))).values
            change[:] = zero_nonfinite(np.where(is_open, values - base.values, 0))
        # The last two spread each share over many candidates, and one of those may get it all.
        most = max((site.candidates.count.max() for site in base.sites.values()), default=1)
        spread = np.abs(changes[_VARIATIONS:]).max(0) * most
        peak = np.where(is_open, np.maximum.reduce([peak, np.abs(changes).max(0), spread]), 0)
        # Flips that rounding causes are part of a float's rounding error, as those of a ReLU are.
        is_undecided = is_open & (probe.is_integer | self._find_exactly_tied(base))
        undecided = [name for name in tensors if is_undecided[probe.slices[name]].any()]
        noise, variations = peak / _PEAK_IN_SIGMAS, changes[:_VARIATIONS]
        return replace(self, choice_noise=noise, variations=variations, undecided=undecided)

    @cached_property
    def _exact(self) -> dict[str, Array]:
        recorder = self.probe.make_recorder(self.choices)
        return self._add_shift(self.probe.reference.run(EXACT, recorder, with_gradients=True))

    def _add_shift(self, tensors: dict[str, Array]) -> dict[str, Array]:
        for name, part in self.probe.slices.items():
            if self.shift is not None and self.shift[part].any():
                tensors[name] = tensors[name] + self.shift[part].reshape(tensors[name].shape[1:])
        return tensors

    def _find_exactly_tied(self, base: ExactPass) -> Array:
        """Mark the elements that depend on a tie which is there even without rounding."""
        probe, choices, drawn = self.probe, self.choices, draw_shares(self.probe.rng)

        def vary_exact_ties(site: Site) -> Array:
            is_exact = site.candidates.is_exact[site.edges.result]
            return np.where(is_exact, drawn(site), choices.shares(site))

        hidden = {
            site.number: is_hidden & site.candidates.is_exact
            for site, is_hidden in pair_with_sites(self.hidden, base)
        }
        varied = probe.run(replace(choices, shares=vary_exact_ties)).values
        is_changed = probe.find_changes(base.values, varied)
        return is_changed | (measure_influence(probe, choices, hidden) > 0)
