"""Runs the reference under chosen indices and shares, and compares it with a kernel's answer."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from opcheck.core.dtypes import FORMATS, Array, max_or_zero
from opcheck.core.errors import Unmodelled
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT, SECOND_GRADIENT
from opcheck.reference.ties.sites import Choices, Margins, Recorder, Site

# Above the noise of float64 sums whose terms come in another order.
_UNCHANGED = 2.0**-44
# An error of so many standard deviations fits, as in the judge.
FITS = 16
_FAR = 1e6
_REPLAYS = 8
# A pass costs little more for several lanes than for one.
_MOST_LANES, _ELEMENTS_AT_ONCE = 32, 2**18


class Reference(Protocol):
    has_branches: bool
    is_block: bool

    def dtype(self, tensor: str) -> str: ...

    def initial_value(self, tensor: str) -> Array | None: ...

    def run(self, recorder: Recorder, with_gradients: bool) -> dict[str, Array]: ...

    def draw_samples(
        self, precision: Precision, slack: float, batch: int, size: int, recorder: Recorder
    ) -> dict[str, Array]: ...


class Run(NamedTuple):
    values: Array
    sites: dict[int, Site]


class Probe:
    """Holds all tensors of an answer end to end, as `got`. The masks are over those elements."""

    def __init__(
        self,
        reference: Reference,
        answer: Mapping[str, Array],
        precision: Precision,
        margins: dict[int, Margins],
    ) -> None:
        self.reference, self.margins, self._precision = reference, margins, precision
        self._answer, ends = answer, np.cumsum([x.size for x in answer.values()])
        self.slices = {
            name: slice(end - x.size, end)
            for (name, x), end in zip(answer.items(), ends, strict=True)
        }
        self.got = np.concatenate([x.ravel() for x in answer.values()])
        self.is_gradient = self._fill([name.startswith(GRADIENT) for name in answer])
        self.is_second = self._fill([name.startswith(SECOND_GRADIENT) for name in answer])
        self.is_integer = self._fill([reference.dtype(name) not in FORMATS for name in answer])
        # Most steps begin with the run of the choices so far.
        self.run = lru_cache(4)(self._run)
        self.lanes_at_once = max(_REPLAYS, min(_MOST_LANES, _ELEMENTS_AT_ONCE // len(self.got)))
        self._has_lanes: dict[int, bool] = {}
        self.rng = np.random.default_rng(0)

    def recorder(self, choices: Choices) -> Recorder:
        return Recorder(choices, self.margins, self.reference.is_block)

    def _run(self, choices: Choices, with_gradients: bool = True) -> Run:
        """Compute exactly. Gradients that are left out are NaN, and so count nowhere."""
        recorder = self.recorder(choices)
        tensors = self.reference.run(recorder, with_gradients and bool(self.is_gradient.any()))
        return Run(self._join(tensors, 1)[0], recorder.sites)

    def run_lanes(self, choices: Choices, count: int, with_gradients: bool = True) -> Array:
        """Compute exactly, with so many lanes of pushes or indices."""
        with_gradients &= bool(self.is_gradient.any())
        return self._join(self.reference.run(self.recorder(choices), with_gradients), count)

    def try_labels(
        self, choices: Choices, site: Site, tried: Iterable[Array], with_gradients: bool = True
    ) -> Iterator[Array]:
        """Yield the values under each of these indices at one site, whether valid or not."""
        left, has_lanes = iter(tried), self._allows_lanes(choices, site)
        while batch := list(islice(left, self.lanes_at_once if has_lanes else 1)):
            # Calls further on look for their ties in the first lane.
            samples = np.array([site.labels] * has_lanes + batch)
            changed = replace(choices, unchecked={site.number: samples})
            yield from self.run_lanes(changed, len(samples), with_gradients)[has_lanes:]

    def _allows_lanes(self, choices: Choices, site: Site) -> bool:
        """False if later choices depend on the site's, or Python code reads its indices."""
        later = [x for n, x in self.run(choices).sites.items() if n > site.number]
        if any(x.has_index or x.is_tied for x in later):
            return False
        if site.number not in self._has_lanes:
            other = site.candidates.label[site.candidates.pick_last()]
            other = (
                site.candidates.label[site.candidates.pick()]
                if (other == site.labels).all()
                else other
            )
            alone = self.run(replace(choices, unchecked={site.number: other}), False).values
            both = replace(choices, unchecked={site.number: np.array([site.labels, other])})
            try:
                is_alike = not self.find_changes(alone, self.run_lanes(both, 2, False)[1]).any()
            except Unmodelled:  # a shape depends on the indices
                is_alike = False
            self._has_lanes[site.number] = is_alike
        return self._has_lanes[site.number]

    def measure_margins(self, choices: Choices) -> None:
        recorder = Recorder(choices, None, self.reference.is_block)
        self.reference.draw_samples(self._precision, 1, 0, _REPLAYS, recorder)
        self.margins = recorder.margins
        self.run.cache_clear()

    def measure_noise(self, choices: Choices) -> Array:
        """Return the standard deviation of each element's rounding error. It is 0 for integers."""
        samples = self.reference.draw_samples(
            self._precision, 1, 0, _REPLAYS, self.recorder(choices)
        )
        noise = np.zeros(len(self.got))
        for name, part in self.slices.items():
            if form := FORMATS.get(self.reference.dtype(name)):
                strays = np.nan_to_num(samples[name] - samples[name][:1], posinf=0, neginf=0)
                spread = np.hypot.reduce(strays).ravel() / math.sqrt(_REPLAYS)
                ulp = form.ulp(np.nan_to_num(self.got[part], posinf=0, neginf=0))
                noise[part] = np.maximum(spread, ulp / math.sqrt(12))
        return noise

    def find_changes(self, before: Array, after: Array) -> Array:
        """Mark the elements that differ by more than float64's own noise."""
        size = np.where(self.is_integer | ~np.isfinite(before), 0, np.abs(before))
        for name, part in self.slices.items():
            if name.startswith(GRADIENT):  # these often cancel, as through softmax's peak
                size[part] = max_or_zero(size[part])
        is_same = (np.abs(after - before) <= _UNCHANGED * size) | _same(before, after)
        return np.asarray(~is_same & (~self.is_gradient | np.isfinite(before + after)))

    def measure_errors(self, values: Array, unit: Array, at: Array | slice = slice(None)) -> Array:
        """Return how far the answer is from these values of the elements `at`, in their units."""
        got = self.got[at]
        errors = np.minimum(np.nan_to_num(np.abs(got - values) / unit[at], nan=_FAR), _FAR)
        return np.where(
            _same(got, values) | (self.is_gradient[at] & ~np.isfinite(values)), 0, errors
        )

    def measure_distance(self, values: Array, among: Array) -> float:
        """Return a rough measure of how badly these values fit, which needs no replay."""
        size = np.where(self.is_integer, 1, np.abs(self.got) + np.abs(values))
        return float(self.measure_errors(values, size)[among].clip(max=1).sum())

    def _fill(self, flags: list[bool]) -> Array:
        return np.repeat(flags, [x.size for x in self._answer.values()])

    def _join(self, tensors: Mapping[str, Array], samples: int) -> Array:
        values = np.full((samples, len(self.got)), np.nan)
        for name, part in self.slices.items():
            if name in tensors and tensors[name].shape[1:] == self._answer[name].shape:
                values[:, part] = tensors[name].reshape(len(tensors[name]), -1)
        return values


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))
