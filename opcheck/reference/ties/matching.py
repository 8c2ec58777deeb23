"""The reference under the choices that a kernel made at ties, as far as they can be inferred."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np

from opcheck.core.dtypes import FORMATS, Array, ignore_float_errors
from opcheck.core.precision import Precision
from opcheck.reference.ties.candidates import NO_INDEX
from opcheck.reference.ties.probe import Probe, Reference, Run
from opcheck.reference.ties.returned import Reading, read_indices
from opcheck.reference.ties.search import MOST_CANDIDATES, Search, find_used, sweep
from opcheck.reference.ties.shares import draw_shares, fit_shares, impose
from opcheck.reference.ties.sites import POLICIES, Choices, Recorder, Site, share_evenly

_VARIATIONS = 8
# The judge allows 16 standard deviations, and so four times the largest change that was seen.
_PEAK_IN_SIGMAS = 4
_MOST_SITES_TRIED_SINGLY = 16


@ignore_float_errors
def follow(
    reference: Reference, seen: Recorder, answer: Mapping[str, Array], precision: Precision
) -> "Following | None":
    """Guess the kernel's choices cheaply. None if no choice could change the answer.

    seen: the recorder of a replay without imposed choices.
    """
    has_indices = seen.has_flipped or any(s.has_index and s.is_tied for s in seen.sites.values())
    if not (has_indices or any(site.is_tied for site in seen.sites.values())):
        return None
    probe = Probe(reference, answer, precision, seen.margins)
    reading = read_indices(probe, seen.sites if has_indices else {})
    own = {number: seen.sites[number].wanted for number in reading.labels}
    choices = Choices(_complete(reading, own))
    if has_indices and len(seen.sites) > 1:
        probe.measure_margins(choices)  # so far they include earlier indices that flipped
    base = probe.run(choices)
    is_shared = _find_shared(probe, choices, base.values)
    hidden = {n: _find_hidden(base.sites[n], reading) for n in own.keys() & base.sites.keys()}
    hidden = {
        n: find_used(probe, choices, base.sites[n], x, base.values) for n, x in hidden.items()
    }
    hidden = {number: hidden[number] for number in sorted(hidden) if hidden[number].any()}
    if not (
        is_shared.any() or hidden or (has_indices and probe.is_integer.any()) or seen.has_flipped
    ):
        return None
    if hidden:
        found = {number: base.sites[number].candidates for number in hidden}
        firsts = {number: x.label[x.pick()] for number, x in found.items()}
        lasts = {number: x.label[x.pick_last()] for number, x in found.items()}
        tried = [Choices(_complete(reading, own | labels)) for labels in ({}, firsts, lasts)]
        choices = _choose(probe, tried, ~is_shared)
    if is_shared.any():
        choices = _choose(probe, [replace(choices, shares=x) for x in POLICIES], is_shared)
    return Following(probe, choices, reading, hidden)


@dataclass(frozen=True, eq=False)
class Following:
    """An oracle for the judge.

    hidden: by site, the positions whose index matters, is tied, and is not known.
    is_settled: the elements that no other valid index would fit better.
    is_open: those that depend on shares which are not known.
    shift: what the exact gradients gain where those of several indices are mixed.
    noise: of each element, beyond its rounding. fit_noise is the part that grows with that.
    samples: changes that other valid choices make, which the replays take in turn.
    undecided: the tensors that are therefore not judged.
    """

    probe: Probe
    choices: Choices
    reading: Reading
    hidden: Mapping[int, Array]
    is_settled: Array = field(default_factory=lambda: np.array(False))
    is_open: Array = field(default_factory=lambda: np.array(False))
    shift: Array | None = None
    fit_noise: Array | None = None
    noise: Array | None = None
    variations: Array | None = None
    undecided: Collection[str] = ()

    @property
    def has_branches(self) -> bool:
        return self.probe.reference.has_branches

    def dtype(self, tensor: str) -> str:
        return self.probe.reference.dtype(tensor)

    def initial_value(self, tensor: str) -> Array | None:
        return self.probe.reference.initial_value(tensor)

    def exact(self, tensor: str) -> Array:
        return self._exact[tensor][0, ...]

    def follow(self, answer: Mapping[str, Array], precision: Precision) -> None:
        """Its choices are made."""

    @cached_property
    def _exact(self) -> dict[str, Array]:
        return self._shifted(self.probe.reference.run(self.probe.recorder(self.choices), True))

    def _shifted(self, tensors: dict[str, Array]) -> dict[str, Array]:
        for name, part in self.probe.slices.items():
            if self.shift is not None and self.shift[part].any():
                tensors[name] = tensors[name] + self.shift[part].reshape(tensors[name].shape[1:])
        return tensors

    @ignore_float_errors
    def draw_samples(
        self, precision: Precision, slack: float, batch: int, size: int
    ) -> dict[str, Array]:
        recorder = self.probe.recorder(self.choices)
        tensors = self.probe.reference.draw_samples(precision, slack, batch, size, recorder)
        rng = np.random.default_rng(batch)
        for name, part in self.probe.slices.items():
            form, shape = FORMATS.get(self.dtype(name)), tensors[name].shape[1:]
            widening = slack if form and form.unit <= FORMATS["float32"].unit else 1
            sigma = np.zeros(part.stop - part.start)
            sigma += 0 if self.fit_noise is None else self.fit_noise[part] * widening
            sigma += 0 if self.noise is None else self.noise[part]
            if not sigma.any():
                continue
            added = np.zeros((1 + size, len(sigma)))
            added[1:] = sigma * rng.choice([-1, 1], (size, len(sigma)))
            if self.variations is not None:
                added[1:] += self.variations[(batch * size + np.arange(size)) % _VARIATIONS, part]
            if form is None:  # NaN lets any integer pass
                added[1:, sigma > 0] = np.nan
            tensors[name] = tensors[name] + added.reshape(1 + size, *shape)
        return self._shifted(tensors)

    @ignore_float_errors
    def refine(self) -> "Following":
        """Search for the indices and shares that fit the answer best."""
        probe, choices = self.probe, replace(self.choices, shares=share_evenly)
        noise, hidden = probe.measure_noise(choices), dict(self.hidden)
        is_settled, shift = np.zeros(len(noise), bool), np.zeros(len(noise))
        indexed = sorted(self.reading.labels)
        for number in indexed if hidden else ():
            base = probe.run(choices)
            if not (site := base.sites.get(number)):
                continue
            is_open = _find_hidden(site, self.reading)
            hidden[number] = find_used(probe, choices, site, is_open, base.values)
            if not hidden[number].any():
                continue
            others = {n: x for n, x in hidden.items() if n != number}
            doubt = _find_shared(probe, choices, base.values) | (_sweep(probe, choices, others) > 0)
            found = Search(probe, choices, site, noise, ~doubt).run(hidden[number])
            shift += found.shift
            # What was read stands, even where it is not valid before a later site is settled.
            shown = self.reading.is_shown[number]
            labels = np.where(shown, self.reading.labels[number], found.labels)
            choices = replace(choices, labels={**choices.labels, number: labels})
            # Another choice here may bring new ties at a later site: then a misfit proves nothing.
            if all(self.reading.is_shown[n].all() for n in indexed if n > number):
                hidden[number], is_settled = found.is_open, is_settled | found.is_settled
        usable = (_sweep(probe, choices, hidden) == 0) | is_settled
        fit = fit_shares(probe, self._choose_policies(choices), noise, usable)
        return replace(
            self,
            choices=replace(choices, shares=fit.shares),
            hidden=hidden,
            is_settled=is_settled | self.reading.is_wrong,
            is_open=fit.is_open,
            shift=shift,
            fit_noise=np.where(shift == 0, fit.noise, noise),
        )

    @ignore_float_errors
    def widen(self, tensors: Collection[str]) -> "Following | None":
        """Let these tensors vary with the choices that are still open. None if there are none."""
        probe, rng = self.probe, self.probe.rng
        peak = np.where(self.is_settled, 0, _sweep(probe, self.choices, self.hidden))
        is_open = np.zeros(len(peak), bool)
        for name in tensors:
            is_open[probe.slices[name]] = ((peak > 0) | self.is_open)[probe.slices[name]]
        if not is_open.any():
            return None
        base = probe.run(self.choices)
        drawn = {n: sweep(base.sites[n], x, rng) for n, x in self.hidden.items() if n in base.sites}
        variations = np.empty((_VARIATIONS + 2, len(peak)))
        for index, variation in enumerate(variations):
            labels = {**self.choices.labels, **{n: next(x) for n, x in drawn.items()}}
            values = probe.run(Choices(labels, shares=draw_shares(rng, index < _VARIATIONS))).values
            variation[:] = np.nan_to_num(
                np.where(is_open, values - base.values, 0), posinf=0, neginf=0
            )
        # A share that is spread over many candidates may also go to one of them.
        most = max((site.candidates.count.max() for site in base.sites.values()), default=1)
        spread = np.abs(variations[_VARIATIONS:]).max(0) * most
        peak = np.where(is_open, np.maximum.reduce([peak, np.abs(variations).max(0), spread]), 0)
        # Flips that rounding causes are part of a float's rounding error, as those of a ReLU are.
        is_undecided = is_open & (probe.is_integer | self._find_exactly_tied(base))
        undecided = [name for name in tensors if is_undecided[probe.slices[name]].any()]
        noise = peak / _PEAK_IN_SIGMAS
        return replace(self, noise=noise, variations=variations[:_VARIATIONS], undecided=undecided)

    def _find_exactly_tied(self, base: Run) -> Array:
        """Mark the elements that depend on a tie which is there even without rounding."""
        probe, choices, drawn = self.probe, self.choices, draw_shares(self.probe.rng)

        def at_exact_ties(site: Site) -> Array:
            is_exact = site.candidates.is_exact[site.edges.position]
            return np.where(is_exact, drawn(site), choices.shares(site))

        hidden = {
            number: is_open & site.candidates.is_exact
            for number, is_open in self.hidden.items()
            if (site := base.sites.get(number)) and len(is_open) == len(site.picks)
        }
        moved = probe.run(replace(choices, shares=at_exact_ties)).values
        return probe.find_changes(base.values, moved) | (_sweep(probe, choices, hidden) > 0)

    def _choose_policies(self, choices: Choices) -> Choices:
        """Give each site the usual way of sharing that fits best, since each has its own kernel."""
        probe, base = self.probe, self.probe.run(choices)
        is_shared = _find_shared(probe, choices, base.values)
        if not is_shared.any():
            return choices
        choices = _choose(probe, [replace(choices, shares=x) for x in POLICIES], is_shared)
        sites = [site for site in base.sites.values() if site.upstream is not None]
        for site in islice(sites, _MOST_SITES_TRIED_SINGLY) if sites[1:] else ():
            tried = [impose({site.number: x(site)}, choices.shares) for x in POLICIES]
            choices = _choose(
                probe, [choices, *(replace(choices, shares=x) for x in tried)], is_shared
            )
        return choices


def _complete(reading: Reading, others: Mapping[int, Array | None]) -> dict[int, Array]:
    """Return the indices that were read, and the other ones at the positions that do not show."""
    labels = {}
    for number, read in reading.labels.items():
        other, is_shown = others[number], reading.is_shown[number]
        labels[number] = np.where(is_shown, read, NO_INDEX if other is None else other)
    return labels


def _find_hidden(site: Site, reading: Reading) -> Array:
    is_shown = reading.is_shown[site.number]
    is_alike = len(is_shown) == len(site.picks)
    return site.candidates.contested & ~is_shown if is_alike else site.candidates.contested


def _find_shared(probe: Probe, choices: Choices, base: Array) -> Array:
    """Mark the elements that depend on the shares."""
    if not probe.is_gradient.any():
        return probe.is_gradient
    return probe.find_changes(
        base, probe.run(replace(choices, shares=draw_shares(probe.rng))).values
    )


def _choose(probe: Probe, tried: list[Choices], among: Array) -> Choices:
    """Return the choices that fit best. The first that fit exactly end the search."""
    distances = []
    for choices in tried:
        distances.append(probe.measure_distance(probe.run(choices).values, among))
        if not distances[-1]:
            break
    return tried[int(np.argmin(distances))]


def _sweep(probe: Probe, choices: Choices, hidden: Mapping[int, Array]) -> Array:
    """Return the most that another index at the hidden positions changes each element."""
    peak = np.zeros(len(probe.got))
    base = probe.run(choices) if any(x.any() for x in hidden.values()) else None
    for number, is_open in hidden.items():
        if not (base and (site := base.sites.get(number)) and len(is_open) == len(site.picks)):
            continue
        for values in probe.try_labels(choices, site, sweep(site, is_open)):
            change = np.nan_to_num(np.abs(values - base.values), nan=1, posinf=1)
            peak = np.maximum(peak, np.where(probe.find_changes(base.values, values), change, 0))
        if site.candidates.reach[1][is_open].max(initial=0) > MOST_CANDIDATES:
            for part in probe.slices.values():  # the candidates that were left out may be anywhere
                peak[part] = peak[part].max()
    return peak
