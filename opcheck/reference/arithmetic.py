"""How results are rounded: not at all, or as a kernel of some precision might round them.

Arrays here carry a leading axis of lanes. Lane 0 is exact and each further lane is one replay.
A value that no rounding has touched has lane 0 alone.

A replay rounds to the type's real grid, shifted by a random phase. In half of the replays all
elements share the phase, so equal values get equal errors, as they do in a kernel on constant or
saturated data. In the other half each has its own, so that no two errors cancel by luck.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from random import Random
from typing import ClassVar

import numpy as np

from opcheck.core.dtypes import (
    FORMATS,
    Array,
    Format,
    Shape,
    all_finite,
    any_nonzero,
    binade,
    max_or_zero,
)
from opcheck.core.precision import Precision

BRANCHED = "branched"

_LIBRARY_ULPS = 2
# Rounding an exponent up to this size costs no more than those ulps.
_COVERED_EXPONENT = 4
_BRANCH_MARGIN = 8
# Equivalent formulas for a derivative differ by small factors in where they overflow.
_OVERFLOW_MARGIN = 8
_SPLIT_PARTS = 16
_POOL_BITS = 18
# What each term may add to the relative error of the reference's own squared sums.
_OWN_ERROR = 2.0**-51
# Grid steps are powers of two, so a noise level is on average rounded down by about this much.
_BINADE_LOSS = 1.5


class Arithmetic:
    """Exact arithmetic: float64 as NumPy does it."""

    precision = Precision()
    is_rounded: ClassVar[bool] = False

    def for_node(self, dtype: str, has_products: bool = False) -> "Arithmetic":
        """That of one node of a block. Only products use the declared accumulator."""
        return self

    def load(self, x: Array) -> Array:
        return x

    def store(self, x: Array, library: bool = False) -> Array:
        """Round a result. A library function may be a few ulp worse than a basic operation."""
        return x

    def round_constant(self, x: Array) -> Array:
        return x

    def add_error(self, x: Array, scale: Callable[[], Array], relative: bool = False) -> Array:
        """Add the error of one float32 (or float64) rounding of a number as large as `scale`."""
        return x

    def spread_error(self, x: Array) -> Array:
        """Add an error that is as large in each element as in the typical one, if imprecise."""
        return x

    def perturb(self, x: Array) -> Array:
        """The value to branch on: replays stray further, so that doubtful branches flip in some."""
        return x

    def round_sum(
        self, x: Array, squares: Callable[[], Array], count: int | Array, product: bool = False
    ) -> Array:
        """Round a sum of `count` terms, whose squares add up to `squares`."""
        return x

    def round_matmul_operand(self, x: Array) -> Array:
        return x

    def either(self, x: Array, other: Callable[[], Array]) -> Array:
        """Where the maths leaves a choice, half of the replays take the other valid answer."""
        return x

    def rarely(self, x: Array, other: Array) -> Array:
        """One replay in eight takes the other valid answer."""
        return x

    def choose_randomly(self, chosen: Array, tied: Array) -> Array:
        """Where a choice is tied, each replay tosses a coin for each candidate."""
        return chosen

    def jitter(self, x: Array, share: float) -> Array:
        """Each replay moves each value by up to this share of it, which breaks ties at random."""
        return x

    def mirror_errors(self, x: Array) -> Array:
        """Half of the replays err the other way, so an error no longer cancels its own cause."""
        return x

    def flush_subnormals(self, x: Array) -> Array:
        """Let subnormal results be zero, as they are when a formula's denominator overflows."""
        return x

    def repeat_dither(self, steps: range) -> Iterator[int]:
        """Each step of a loop rounds to the same grids, so an error may recur and build up."""
        return iter(steps)

    def find_overflows(self, x: Array) -> Array:
        """Where an exact value is too large to be stored, or is NaN."""
        return ~np.isfinite(x)

    @property
    def backward(self) -> "Arithmetic":
        return self

    @property
    def with_wide_range(self) -> "Arithmetic":
        return self

    @property
    def in_accumulator(self) -> "Arithmetic":
        return self

    @property
    def summing_in_storage(self) -> "Arithmetic":
        return self


EXACT = Arithmetic()


@dataclass(frozen=True)
class Rounded(Arithmetic):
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
        form = partial(_coarsened, slack)
        storage, compute = precision.storage_type(dtype), precision.compute_type(dtype)
        cut = precision.matmul_input if storage == "float32" else None
        return cls(
            rng,
            noise_samples,
            storage=form(storage),
            compute=form(compute),
            accumulator=form(precision.accumulator or compute),
            matmul_input=form(cut) if cut else None,
            partial_sums=form(precision.partial_sums) if precision.partial_sums else None,
            flush_below=FORMATS[compute].tiny if precision.flush_to_zero else 0,
            slack=slack,
            precision=precision,
        )

    def for_node(self, dtype: str, has_products: bool = False) -> "Rounded":
        own = self.precision if has_products else replace(self.precision, accumulator=None)
        rules = Rounded.from_precision(own, dtype, self.rng, self.noise_samples, self.slack)
        return replace(rules, events=self.events, is_node=True, is_backward=self.is_backward)

    def load(self, x: Array) -> Array:
        return self._flushed(x, self.flush_below) if self.flush_below else x

    def store(self, x: Array, library: bool = False) -> Array:
        unit = self.storage.unit + library * 2 * _LIBRARY_ULPS * self.compute.unit
        exact = x[:1]
        size = binade(exact)
        # The sign makes rounding symmetric about zero, and leaves exact zeros alone.
        step = np.maximum(size, self.storage.tiny)
        step *= 2 * unit
        step *= np.sign(exact)
        x = self.load(self._snapped(x, step))
        limit = self.storage.largest / _OVERFLOW_MARGIN
        if self.is_backward and max_or_zero(size) > limit:
            # The textbook formula for this derivative overflows here, so no answer is wrong.
            return self.either(x, lambda: np.where(size > limit, np.nan, x))
        return x

    def round_constant(self, x: Array) -> Array:
        return x if _is_exact(x.item(), self.storage.unit) else self.store(x)

    def add_error(self, x: Array, scale: Callable[[], Array], relative: bool = False) -> Array:
        size = scale()
        if relative and not any_nonzero(np.abs(size) > _COVERED_EXPONENT):
            return x
        noise = size * self.compute.unit
        noise = noise * x[:1] if relative else noise
        # A subnormal noise has no binade, and still counts beside a tiny float64.
        step = np.maximum(binade(noise), np.minimum(np.abs(noise), FORMATS["float64"].tiny))
        return self._snapped(x, step * (2 * _BINADE_LOSS))

    def spread_error(self, x: Array) -> Array:
        if self.slack == 1 or not (finite := np.abs(x[0][np.isfinite(x[0])])).size:
            return x
        # Under TF32 it is the transformed operands that are cut, so that error is spread too.
        coarser = max(self.matmul_input.unit / self.compute.unit, 1) if self.matmul_input else 1
        return self.add_error(x, lambda: np.full(x[:1].shape, finite.mean() * coarser))

    def perturb(self, x: Array) -> Array:
        if len(x) == 1:
            return x
        self.events.add(BRANCHED)
        stray = x - x[:1]
        strayed = x[:1] + _BRANCH_MARGIN * stray
        if self.is_node:
            # A stored value may land right on a threshold, and so flip one of two branches there:
            # each strays to a side of its own. A whole number is an earlier branch's, and stays.
            either_way = x[:1] + np.sign(self._shared_phases(x.ndim)) * _BRANCH_MARGIN * stray
            strayed = np.where(x == np.rint(x), x, either_way)
        strayed = self._with_flushed_zeros(x, strayed)
        return strayed if all_finite(stray) else np.where(np.isfinite(stray), strayed, x)

    def round_sum(
        self, x: Array, squares: Callable[[], Array], count: int | Array, product: bool = False
    ) -> Array:
        exact, sum_of_squares = x[:1], squares()
        square, unit = np.square(exact), self.accumulator.unit
        # The mean square of a running sum, in any order of the terms.
        running = np.sqrt(square / 3 + sum_of_squares / 2)
        # Terms that agree to within the running sum's ulp all round the same way.
        doubt = (2 * unit * count) ** 2 + _OWN_ERROR * (count + 32)
        alike = count * sum_of_squares - square <= doubt * square
        roundings = np.sqrt(count)
        if any_nonzero(alike):
            roundings = np.where(alike, np.maximum(roundings, count / 4), roundings)
        noise = unit * roundings * running
        if product and self.partial_sums:
            parts = np.sqrt(np.minimum(count, _SPLIT_PARTS))
            noise = np.hypot(noise, self.partial_sums.unit * parts * running)
        x = self._snapped(x, np.copysign(binade(noise), exact) * (2 * _BINADE_LOSS))
        infinite = np.isinf(exact)
        if any_nonzero(infinite):  # compensated and transformed sums turn an infinity into NaN
            x = self.either(x, lambda: np.where(infinite, np.nan, x))
        return self.store(x)

    def round_matmul_operand(self, x: Array) -> Array:
        if self.matmul_input is None:
            return x
        # Tensor cores may truncate, which biases every element the same way.
        bias = 1 + self._shared_phases(x.ndim) * (4 * self.matmul_input.unit)
        bias[0] = 1
        return self._snapped(x, self.matmul_input.ulp(x[:1]) * np.sign(x[:1])) * bias

    def either(self, x: Array, other: Callable[[], Array]) -> Array:
        return np.where(_odd_lanes(1 + self.noise_samples, x.ndim), other(), x)

    def rarely(self, x: Array, other: Array) -> Array:
        samples = np.arange(1 + self.noise_samples).reshape(-1, *[1] * (x.ndim - 1))
        return np.where(samples % 8 == 1, other, x)

    def choose_randomly(self, chosen: Array, tied: Array) -> Array:
        if not any_nonzero(tied):
            return chosen
        self.events.add(BRANCHED)
        samples = np.where(
            tied, self._phases((1 + self.noise_samples, *chosen.shape[1:])) > 0, chosen
        )
        samples[0] = chosen[0]
        return samples

    def jitter(self, x: Array, share: float) -> Array:
        self.events.add(BRANCHED)
        samples = x * (1 + 2 * share * self._phases((1 + self.noise_samples, *x.shape[1:])))
        samples[0] = x[0]
        return samples

    def mirror_errors(self, x: Array) -> Array:
        other = x[:1] - (x - x[:1])
        return self.either(x, lambda: np.where(np.isfinite(other), other, x)) if x[1:].size else x

    def flush_subnormals(self, x: Array) -> Array:
        # Vectorised exponentials compute half of their result first, and may flush that.
        return self._flushed(x, max(self.storage.tiny, 2 * self.compute.tiny))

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

    def _flushed(self, x: Array, below: float) -> Array:
        small = (np.abs(x) < below) & (x != 0)
        return self.either(x, lambda: np.where(small, x * 0, x)) if any_nonzero(small) else x

    def _phases(self, shape: Shape) -> Array:
        count, pool = _pool_for(shape)
        start = int(self.rng.random() * (len(pool) - count))
        return pool[start : start + count].reshape(shape)

    def _shared_phases(self, ndim: int) -> Array:
        return self._phases((1 + self.noise_samples,) + (1,) * (ndim - 1))

    def _snapped(self, x: Array, step: Array) -> Array:
        """Round each replay to a shifted grid. A zero or non-finite step changes nothing."""
        position = x / step
        in_place = position if len(position) > 1 else None
        position = np.add(position, self._shared_phases(x.ndim), out=in_place)
        independent = position[1 + self.noise_samples // 2 :]
        independent += self._phases(independent.shape)
        position -= np.rint(position)
        position *= step
        position[0] = 0
        if not all_finite(position):
            position[~np.isfinite(position)] = 0
        # Subtracting keeps the sign of a zero.
        return self._with_flushed_zeros(x, np.subtract(x, position, out=position))

    def _with_flushed_zeros(self, x: Array, moved: Array) -> Array:
        """What a flush has made zero is exactly so, as a pole or a test for zero shows."""
        return np.where((x == 0) & (x[:1] != 0), x, moved) if self.flush_below else moved


@cache
def _coarsened(slack: float, name: str) -> Format:
    # The float64 reference is as inexact as the kernel, so that type gets one more bit.
    factor = {"float32": slack, "float64": 2 * slack}.get(name, 1)
    return replace(FORMATS[name], unit=FORMATS[name].unit * factor)


@cache
def _odd_lanes(samples: int, ndim: int) -> Array:
    return np.arange(samples).reshape(-1, *[1] * (ndim - 1)) % 2 == 1


def _is_exact(number: float, unit: float) -> bool:
    """Pi fits a float64 only because it was rounded already, so long mantissas never count."""
    return not math.isfinite(number) or (math.frexp(number)[0] / max(unit, 2.0**-24)).is_integer()


@lru_cache(maxsize=1024)
def _pool_for(shape: Shape) -> tuple[int, Array]:
    """How many phases that is, and a pool of at least twice as many."""
    count = math.prod(shape)
    return count, _pool(max(count.bit_length() + 1, _POOL_BITS))


@cache
def _pool(bits: int) -> Array:
    """Phases are cut from this, since drawing them would double the cost of a replay."""
    return np.random.default_rng(bits).uniform(-0.5, 0.5, 2**bits)
