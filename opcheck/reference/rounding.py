"""Simulates the rounding errors of a kernel with a given precision.

A noise sample rounds to the type's real grid, shifted by a random dither. In the first half of the
samples all elements share one dither, so equal values get equal errors, as they do in a kernel on
constant or saturated data. In the other half each element has its own, so that no two errors
cancel by luck.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from random import Random
from typing import ClassVar

import numpy as np

from opcheck.core.arrays import Array, Shape
from opcheck.core.dtypes import FORMATS, Format, all_finite, any_nonzero, binade, max_or_zero
from opcheck.core.precision import Precision
from opcheck.reference.arithmetic import Arithmetic

# In `Rounded.events`: a branch was taken on a rounded value.
BRANCHED = "branched"

_LIBRARY_ULPS = 2
# Rounding an exponent up to this size costs no more than those ulps.
_COVERED_EXPONENT = 4
_BRANCH_NOISE_GAIN = 8
# Equivalent formulas for a derivative differ by small factors in where they overflow.
_OVERFLOW_MARGIN = 8
_SPLIT_PARTS = 16
_POOL_BITS = 18
# What each term may add to the relative error of the reference's own squared sums.
_OWN_ERROR = 2.0**-51
# Grid steps are powers of two, so a noise level is on average rounded down by about this much.
_BINADE_LOSS = 1.5


@dataclass(frozen=True)
class Rounded(Arithmetic):
    """Arithmetic that draws `noise_samples` noise samples side by side, from one random stream."""

    is_rounded: ClassVar[bool] = True
    rng: Random
    noise_samples: int
    storage: Format
    compute: Format
    accumulator: Format
    matmul_input: Format | None
    partial_sums: Format | None
    flush_below: float
    slack: float
    precision: Precision = field(default_factory=Precision)
    is_backward: bool = False
    is_node: bool = False
    events: set[str] = field(default_factory=set)

    @classmethod
    def from_precision(
        cls, precision: Precision, dtype: str, rng: Random, noise_samples: int, slack: float = 1
    ) -> "Rounded":
        """`slack` coarsens float32 and float64 arithmetic, and never TF32 or 16-bit rounding."""
        coarsen = partial(_coarsen, slack)
        storage, compute = precision.storage_type(dtype), precision.compute_type(dtype)
        matmul_input = precision.matmul_input if storage == "float32" else None
        return cls(
            rng,
            noise_samples,
            storage=coarsen(storage),
            compute=coarsen(compute),
            accumulator=coarsen(precision.accumulator or compute),
            matmul_input=coarsen(matmul_input) if matmul_input else None,
            partial_sums=coarsen(precision.partial_sums) if precision.partial_sums else None,
            flush_below=FORMATS[compute].tiny if precision.flush_to_zero else 0,
            slack=slack,
            precision=precision,
        )

    def for_node(self, dtype: str, has_products: bool = False) -> "Rounded":
        own = self.precision if has_products else replace(self.precision, accumulator=None)
        node = Rounded.from_precision(own, dtype, self.rng, self.noise_samples, self.slack)
        return replace(node, events=self.events, is_node=True, is_backward=self.is_backward)

    def load(self, x: Array) -> Array:
        return self._flush(x, self.flush_below) if self.flush_below else x

    def store(self, x: Array, library: bool = False) -> Array:
        unit = self.storage.unit + library * 2 * _LIBRARY_ULPS * self.compute.unit
        exact = x[:1]
        size = binade(exact)
        # The sign makes rounding symmetric about zero, and leaves exact zeros alone.
        step = np.maximum(size, self.storage.tiny)
        step *= 2 * unit
        step *= np.sign(exact)
        x = self.load(self._round_to_grid(x, step))
        limit = self.storage.largest / _OVERFLOW_MARGIN
        if self.is_backward and max_or_zero(size) > limit:
            # The textbook formula for this derivative overflows here, so no answer is wrong.
            return self.either(x, lambda: np.where(size > limit, np.nan, x))
        return x

    def round_constant(self, x: Array) -> Array:
        return x if _is_representable(x.item(), self.storage.unit) else self.store(x)

    def round_sum(
        self, x: Array, squares: Callable[[], Array], count: int | Array, product: bool = False
    ) -> Array:
        exact, sum_of_squares = x[:1], squares()
        square, unit = np.square(exact), self.accumulator.unit
        # The RMS of a running sum, in any order of the terms.
        running = np.sqrt(square / 3 + sum_of_squares / 2)
        # Terms that agree to within the running sum's ulp all round the same way.
        tolerance = (2 * unit * count) ** 2 + _OWN_ERROR * (count + 32)
        alike = count * sum_of_squares - square <= tolerance * square
        roundings = np.sqrt(count)
        if any_nonzero(alike):
            roundings = np.where(alike, np.maximum(roundings, count / 4), roundings)
        noise = unit * roundings * running
        if product and self.partial_sums:
            parts = np.sqrt(np.minimum(count, _SPLIT_PARTS))
            noise = np.hypot(noise, self.partial_sums.unit * parts * running)
        x = self._round_to_grid(x, np.copysign(binade(noise), exact) * (2 * _BINADE_LOSS))
        infinite = np.isinf(exact)
        if any_nonzero(infinite):  # compensated and transformed sums turn an infinity into NaN
            x = self.either(x, lambda: np.where(infinite, np.nan, x))
        return self.store(x)

    def round_matmul_operand(self, x: Array) -> Array:
        if self.matmul_input is None:
            return x
        # Tensor cores may truncate, which biases every element the same way.
        bias = 1 + self._draw_shared_dither(x.ndim) * (4 * self.matmul_input.unit)
        bias[0] = 1
        return self._round_to_grid(x, self.matmul_input.ulp(x[:1]) * np.sign(x[:1])) * bias

    def add_error(self, x: Array, scale: Callable[[], Array], relative: bool = False) -> Array:
        size = scale()
        if relative and not any_nonzero(np.abs(size) > _COVERED_EXPONENT):
            return x
        noise = size * self.compute.unit
        noise = noise * x[:1] if relative else noise
        # A subnormal noise has no binade, and still counts beside a tiny float64.
        step = np.maximum(binade(noise), np.minimum(np.abs(noise), FORMATS["float64"].tiny))
        return self._round_to_grid(x, step * (2 * _BINADE_LOSS))

    def spread_error(self, x: Array) -> Array:
        if self.slack == 1 or not (finite := np.abs(x[0][np.isfinite(x[0])])).size:
            return x
        # Under TF32 it is the transformed operands that are rounded, so that error is spread too.
        coarser = max(self.matmul_input.unit / self.compute.unit, 1) if self.matmul_input else 1
        return self.add_error(x, lambda: np.full(x[:1].shape, finite.mean() * coarser))

    def perturb(self, x: Array) -> Array:
        if len(x) == 1:
            return x
        self.events.add(BRANCHED)
        error = x - x[:1]
        if self.is_node:
            # A stored value may land right on a threshold, and so flip one of two comparisons
            # there: each is perturbed independently. Whole numbers come from earlier branches.
            gain = np.sign(self._draw_shared_dither(x.ndim)) * _BRANCH_NOISE_GAIN
            perturbed = np.where(x == np.rint(x), x, x[:1] + gain * error)
        else:
            perturbed = x[:1] + _BRANCH_NOISE_GAIN * error
        perturbed = self._keep_flushed_zeros(x, perturbed)
        return perturbed if all_finite(error) else np.where(np.isfinite(error), perturbed, x)

    def either(self, x: Array, other: Callable[[], Array]) -> Array:
        return np.where(_mark_every(2, 1 + self.noise_samples, x.ndim), other(), x)

    def rarely(self, x: Array, other: Array) -> Array:
        return np.where(_mark_every(8, 1 + self.noise_samples, x.ndim), other, x)

    def choose_randomly(self, chosen: Array, tied: Array) -> Array:
        if not any_nonzero(tied):
            return chosen
        self.events.add(BRANCHED)
        coins = self._draw_dither((1 + self.noise_samples, *chosen.shape[1:])) > 0
        samples = np.where(tied, coins, chosen)
        samples[0] = chosen[0]
        return samples

    def jitter(self, x: Array, share: float) -> Array:
        self.events.add(BRANCHED)
        samples = x * (1 + 2 * share * self._draw_dither((1 + self.noise_samples, *x.shape[1:])))
        samples[0] = x[0]
        return samples

    def mirror_errors(self, x: Array) -> Array:
        other = x[:1] - (x - x[:1])
        return self.either(x, lambda: np.where(np.isfinite(other), other, x)) if x[1:].size else x

    def flush_subnormals(self, x: Array) -> Array:
        # Vectorised exponentials compute half of their result first, and may flush that.
        return self._flush(x, max(self.storage.tiny, 2 * self.compute.tiny))

    def repeat_dither(self, steps: range) -> Iterator[int]:
        start = self.rng.getstate()
        for step in steps:
            self.rng.setstate(start)
            yield step

    def find_overflows(self, x: Array) -> Array:
        return ~(np.abs(x) <= self.storage.largest)

    @cached_property
    def backward(self) -> "Rounded":
        return replace(self, is_backward=True)

    @cached_property
    def with_wide_range(self) -> "Rounded":
        return replace(self, storage=replace(self.compute, unit=self.storage.unit))

    @cached_property
    def in_accumulator(self) -> "Rounded":
        return replace(self, storage=self.accumulator)

    @cached_property
    def summing_in_storage(self) -> "Rounded":
        return replace(self, accumulator=self.storage)

    def _flush(self, x: Array, below: float) -> Array:
        small = (np.abs(x) < below) & (x != 0)
        return self.either(x, lambda: np.where(small, x * 0, x)) if any_nonzero(small) else x

    def _draw_dither(self, shape: Shape) -> Array:
        count, pool = _get_pool(shape)
        start = int(self.rng.random() * (len(pool) - count))
        return pool[start : start + count].reshape(shape)

    def _draw_shared_dither(self, ndim: int) -> Array:
        return self._draw_dither((1 + self.noise_samples,) + (1,) * (ndim - 1))

    def _round_to_grid(self, x: Array, step: Array) -> Array:
        """Round each noise sample to a dithered grid. A zero or non-finite step changes nothing."""
        # One array goes from the position on the grid to the rounding error, in place.
        error = x / step
        in_place = error if len(error) > 1 else None
        error = np.add(error, self._draw_shared_dither(x.ndim), out=in_place)
        independent = error[1 + self.noise_samples // 2 :]
        independent += self._draw_dither(independent.shape)
        error -= np.rint(error)
        error *= step
        error[0] = 0
        if not all_finite(error):
            error[~np.isfinite(error)] = 0
        # Subtracting keeps the sign of a zero.
        return self._keep_flushed_zeros(x, np.subtract(x, error, out=error))

    def _keep_flushed_zeros(self, x: Array, noisy: Array) -> Array:
        """Keep noise off flushed values, since a pole or a test for zero sees an exact zero."""
        return np.where((x == 0) & (x[:1] != 0), x, noisy) if self.flush_below else noisy


@cache
def _coarsen(slack: float, name: str) -> Format:
    # The float64 reference is as inexact as the kernel, so that type loses one more bit.
    factor = {"float32": slack, "float64": 2 * slack}.get(name, 1)
    return replace(FORMATS[name], unit=FORMATS[name].unit * factor)


@cache
def _mark_every(period: int, samples: int, ndim: int) -> Array:
    """Return a mask of the samples 1, 1 + period, and so on."""
    return np.arange(samples).reshape(-1, *[1] * (ndim - 1)) % period == 1


def _is_representable(number: float, unit: float) -> bool:
    """True if a constant needs no rounding. A long mantissa, such as pi's, was rounded already."""
    return not math.isfinite(number) or (math.frexp(number)[0] / max(unit, 2.0**-24)).is_integer()


@lru_cache(maxsize=1024)
def _get_pool(shape: Shape) -> tuple[int, Array]:
    """Return the shape's size, and a pool of at least twice as many dither values."""
    count = math.prod(shape)
    return count, _fill_pool(max(count.bit_length() + 1, _POOL_BITS))


@cache
def _fill_pool(bits: int) -> Array:
    """Draw dither ahead of time. Fresh draws would double the cost of a noise sample."""
    return np.random.default_rng(bits).uniform(-0.5, 0.5, 2**bits)
