"""Runs the reference under chosen indices and shares, and compares it with a kernel's answer."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, islice, pairwise, starmap
from typing import NamedTuple, Protocol

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import FORMATS, equal_or_nan, max_or_zero, zero_nonfinite
from opcheck.core.errors import Unmodelled
from opcheck.core.precision import Precision
from opcheck.core.result import GRADIENT, SECOND_GRADIENT
from opcheck.reference.arithmetic import EXACT, Arithmetic
from opcheck.reference.definition import Op
from opcheck.reference.ties.sites import Choices, Margins, Recorder, Site

# An error of so many standard deviations fits, as in the judge.
FIT_LIMIT = 16
# Above the noise of float64 sums whose terms come in another order.
_UNCHANGED = 2.0**-44
MAX_ERROR = 1e6
_NOISE_SAMPLES = 8
# A pass costs little more for several variants than for one.
_MAX_VARIANTS, _ELEMENTS_AT_ONCE = 32, 2**18


class Reference(Protocol):
    """What a probe needs of an `Evaluation`."""

    op: Op
    has_many_near_ties: bool

    def dtype(self, tensor: str) -> str: ...

    def run(
        self, rounding: Arithmetic, recorder: Recorder, with_gradients: bool
    ) -> dict[str, Array]: ...

    def draw_samples(
        self, precision: Precision, slack: float, batch: int, size: int, recorder: Recorder
    ) -> dict[str, Array]: ...


class ExactPass(NamedTuple):
    values: Array
    sites: dict[int, Site]


class Probe:
    """Compares passes of the reference with one answer.

    `got` holds the answer's tensors end to end. Every mask and array of values is laid out so.
    """

    def __init__(
        self,
        reference: Reference,
        answer: Mapping[str, Array],
        precision: Precision,
        margins: dict[int, Margins],
    ) -> None:
        self.reference, self.answer = reference, answer
        self._precision, self._margins = precision, margins
        sizes = [x.size for x in answer.values()]
        bounds = pairwise(accumulate(sizes, initial=0))
        self.slices = dict(zip(answer, starmap(slice, bounds), strict=True))
        self.got = np.concatenate([x.ravel() for x in answer.values()])
        self.is_gradient = np.repeat([name.startswith(GRADIENT) for name in answer], sizes)
        self.is_second = np.repeat([name.startswith(SECOND_GRADIENT) for name in answer], sizes)
        self.is_integer = np.repeat([reference.dtype(n) not in FORMATS for n in answer], sizes)
        # Most steps begin with the pass under the choices so far.
        self.run = lru_cache(4)(self._run)
        fitting = _ELEMENTS_AT_ONCE // len(self.got)
        self.variants_at_once = max(_NOISE_SAMPLES, min(_MAX_VARIANTS, fitting))
        self._can_batch: dict[int, bool] = {}
        self.rng = np.random.default_rng(0)

    def make_recorder(self, choices: Choices) -> Recorder:
        return Recorder(choices, self._margins, self.reference.has_many_near_ties)

    def _run(self, choices: Choices, with_gradients: bool = True, variants: int = 0) -> ExactPass:
        """Compute exactly. With `variants` of impulses or indices, the values have a row for each.

        Gradients that are left out are NaN, and so count nowhere.
        """
        recorder = self.make_recorder(choices)
        with_gradients &= bool(self.is_gradient.any())
        tensors = self.reference.run(EXACT, recorder, with_gradients)
        values = np.full((variants or 1, len(self.got)), np.nan)
        for name, part in self.slices.items():
            if name in tensors and tensors[name].shape[1:] == self.answer[name].shape:
                values[:, part] = tensors[name].reshape(len(tensors[name]), -1)
        return ExactPass(values if variants else values[0], recorder.sites)

    def run_variants(self, choices: Choices, count: int, with_gradients: bool = True) -> Array:
        return self._run(choices, with_gradients, count).values

    def try_indices(
        self, choices: Choices, site: Site, tried: Iterable[Array], with_gradients: bool = True
    ) -> Iterator[Array]:
        """Yield the values under each of these indices at one site, whether valid or not."""
        remaining, is_batched = iter(tried), self._allows_batches(choices, site)
        while batch := list(islice(remaining, self.variants_at_once if is_batched else 1)):
            # Later calls look for their ties in the first variant.
            variants = np.array([site.indices] * is_batched + batch)
            changed = replace(choices, unchecked={site.number: variants})
            yield from self.run_variants(changed, len(variants), with_gradients)[is_batched:]

    def _allows_batches(self, choices: Choices, site: Site) -> bool:
        """False if later choices depend on the site's, or Python code reads its indices."""
        later = [x for n, x in self.run(choices).sites.items() if n > site.number]
        if any(x.has_index or x.is_tied for x in later):
            return False
        if site.number not in self._can_batch:
            other = site.candidates.index[site.candidates.pick_last()]
            if (other == site.indices).all():
                other = site.candidates.index[site.candidates.pick()]
            alone = self.run(replace(choices, unchecked={site.number: other}), False).values
            both = replace(choices, unchecked={site.number: np.array([site.indices, other])})
            try:
                is_alike = not self.find_changes(alone, self.run_variants(both, 2, False)[1]).any()
            except Unmodelled:  # a shape depends on the indices
                is_alike = False
            self._can_batch[site.number] = is_alike
        return self._can_batch[site.number]

    def measure_margins(self, choices: Choices) -> None:
        recorder = Recorder(choices, None, self.reference.has_many_near_ties)
        self.reference.draw_samples(self._precision, 1, 0, _NOISE_SAMPLES, recorder)
        self._margins = recorder.margins
        self.run.cache_clear()

    def measure_noise(self, choices: Choices) -> Array:
        """Return the standard deviation of each element's rounding error. It is 0 for integers."""
        recorder, noise = self.make_recorder(choices), np.zeros(len(self.got))
        samples = self.reference.draw_samples(self._precision, 1, 0, _NOISE_SAMPLES, recorder)
        for name, part in self.slices.items():
            if form := FORMATS.get(self.reference.dtype(name)):
                errors = zero_nonfinite(samples[name] - samples[name][:1])
                rms = np.hypot.reduce(errors).ravel() / math.sqrt(_NOISE_SAMPLES)
                ulp = form.ulp(zero_nonfinite(self.got[part]))
                noise[part] = np.maximum(rms, ulp / math.sqrt(12))
        return noise

    def find_changes(self, before: Array, after: Array) -> Array:
        """Mark the elements that differ by more than float64's own noise."""
        size = np.where(self.is_integer | ~np.isfinite(before), 0, np.abs(before))
        for name, part in self.slices.items():
            if name.startswith(GRADIENT):  # these often cancel, as through softmax's maximum
                size[part] = max_or_zero(size[part])
        is_same = (np.abs(after - before) <= _UNCHANGED * size) | equal_or_nan(before, after)
        return np.asarray(~is_same & (~self.is_gradient | np.isfinite(before + after)))

    def measure_errors(self, values: Array, unit: Array, at: Array | slice = slice(None)) -> Array:
        """Return how far the answer is from these values of the elements `at`, in their units."""
        got = self.got[at]
        errors = np.fmin(np.abs(got - values) / unit[at], MAX_ERROR)
        is_right = equal_or_nan(got, values) | (self.is_gradient[at] & ~np.isfinite(values))
        return np.where(is_right, 0, errors)

    def choose_nearest(self, tried: Sequence[Choices], among: Array) -> Choices:
        """Return the choices that fit these elements best, by a measure that needs no noise."""
        distances = []
        for choices in tried:
            values = self.run(choices).values
            size = np.where(self.is_integer, 1, np.abs(self.got) + np.abs(values))
            distances.append(self.measure_errors(values, size)[among].clip(max=1).sum())
            if not distances[-1]:
                break
        return tried[int(np.argmin(distances))]
