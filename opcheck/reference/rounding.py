"""Simulates the rounding errors of a kernel with a given precision.

`dither` draws what makes the noise samples differ, `storing` rounds single values, and this module
adds sums, products and branches. `grids` holds the arithmetic on each element.

What a sample does, with u the unit roundoff:

- An arithmetic result is rounded to the storage type, so unfused 16-bit chains pass. Moves, choices
  and exact zeros are not rounded.
- A library function or a division adds 2 ulp of the compute type.
- A sum of n terms, with the total S and the sum of squares Q, adds u * sqrt(n * (S**2 / 3 + Q / 2))
  in the accumulator's u, which covers any order. For near-equal terms n / 4 replaces sqrt(n).
- Tensor cores cut their sums towards zero, so a product of depth K shrinks by a share of (0.045 +
  0.18 a) * K * 2**-25, where a is 1 for equal terms and near 0 for mixed signs. That is about what
  Hopper loses, and half of the worst case in the published models of Ampere.
- A TF32 product rounds both operands to 11 bits with a common bias, since they may be truncated.
- A step of a recurrence rounds to the grids of the step before, so an error may build up.
- A branch on a rounded value sees 8 times its error, so close calls flip in some samples.
- float64 is rounded one bit more coarsely, since the reference is as inexact as the kernel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from random import Random
from typing import Any

import numpy as np

from opcheck.cases.promotion import FIRST_RUN, LEADING
from opcheck.core.arrays import (
    Array,
    as_array,
)
from opcheck.core.dtypes import (
    FORMATS,
    HALF_DTYPES,
    Format,
    all_finite,
    any_beyond,
    any_nonzero,
    max_magnitude,
    max_or_zero,
    zero_nonfinite,
)
from opcheck.core.low_bit import LOW_BIT_FORMATS
from opcheck.core.precision import Precision
from opcheck.reference import grids
from opcheck.reference.exactness import MOST_NOISE
from opcheck.reference.storing import Storing

# In `Rounded.events`: a branch was taken on a rounded value.
BRANCHED = "branched"
# There too: a product had float8 operands.
FLOAT8_PRODUCT = "float8 product"
# A product had an operand that holds no codes, and many 16-bit values were rounded to codes.
FLOAT_OPERAND, QUANTISED = "float operand", "quantised"
# The noise covers a textbook formula, and a node stored 16-bit results.
TEXTBOOK, NARROWED = "textbook", "narrowed"

# Rounding an exponent up to this size costs no more than those ulps.
_COVERED_EXPONENT = 4
_BRANCH_NOISE_GAIN = 8
# A split product has at most this many parts. This many results are 2,048 tiles of 128 x 256,
# which fill the largest device ten times over, so an aligned product is not split into more.
_SPLIT_PARTS, _SPLIT_RESULTS = 16, 2**26
_UNSPLIT = 0, np.float64(1)
# Other lengths leave rows of 16-bit numbers misaligned, and cuBLAS may split those at any size.
_ALIGNED_LENGTH = 8
_FLOAT64_UNIT = FORMATS["float64"].unit
# Tensor cores' truncation is left out where it stays this far below the result's own rounding.
_NEGLIGIBLE = 2**-6


@dataclass(frozen=True, kw_only=True)
class Rounded(Storing):
    """The arithmetic of noise samples under one precision.

    truncates: its products may run on tensor cores. sample_unit: that of the samples' own dtype.
    """

    accumulator: Format
    matmul_input: Format | None
    partial_sums: Format | None
    truncates: bool = False
    sample_unit: float = _FLOAT64_UNIT
    is_node: bool = False
    events: set[str] = field(default_factory=set)

    @classmethod
    def from_precision(
        cls,
        precision: Precision,
        dtype: str,
        rng: Random,
        noise_samples: int,
        slack: float = 1,
        sample_unit: float = _FLOAT64_UNIT,
        first: int = 0,
    ) -> "Rounded":
        """`slack` coarsens float32 and float64 arithmetic, and never TF32 or 16-bit rounding."""
        coarsen = partial(_coarsen, slack, sample_unit)
        storage, compute = precision.storage_type(dtype), precision.compute_type(dtype)
        matmul_input = precision.matmul_input if storage == "float32" else None
        accumulator = precision.accumulator or compute
        is_narrow = bool(matmul_input) or dtype in HALF_DTYPES or storage in HALF_DTYPES
        return cls(
            rng=rng,
            noise_samples=noise_samples,
            storage=coarsen(storage),
            compute=coarsen(compute),
            accumulator=coarsen(accumulator),
            matmul_input=coarsen(matmul_input) if matmul_input else None,
            partial_sums=coarsen(precision.partial_sums) if precision.partial_sums else None,
            flush_below=FORMATS[compute].tiny if precision.flush_to_zero else 0,
            slack=slack,
            truncates=is_narrow and accumulator == "float32",
            sample_unit=sample_unit,
            first=first,
            precision=precision,
        )

    def for_node(self, dtype: str, has_products: bool = False) -> "Rounded":
        own = self.precision if has_products else replace(self.precision, accumulator=None)
        node = Rounded.from_precision(
            own, dtype, self.rng, self.noise_samples, self.slack, self.sample_unit, self.first
        )
        if node.is_16_bit:
            self.events.add(NARROWED)
        kept = ("events", "factor_signs", "is_backward", "grid_dither", "exactness")
        return replace(node, is_node=True, **{name: getattr(self, name) for name in kept})

    def round_sum(
        self,
        x: Array,
        squares: Callable[[], Array],
        count: int | Array,
        product: bool = False,
        gain: float = 1,
    ) -> Array:
        exact, unit = x[:1], self.accumulator.unit
        # As a NumPy scalar, the count is an argument of the fused kernel and not a constant in it.
        counts: Any = np.float64(count) if isinstance(count, int) else count
        counts = counts if gain == 1 else counts * gain
        terms = (exact, squares(), counts)
        parts_unit, parts = self._split_product(exact, count) if product else _UNSPLIT
        # Tensor cores keep fewer bits of a running sum than float32 does.
        own_unit = self._accumulator_unit if self.exactness else 0.0
        is_exact = self.exactness and self.exactness.spares_sum(*terms[:2], own_unit * 4**product)
        truncates = product and not is_exact and self._is_truncation_visible(counts)
        max_serial = grids.MAX_SERIAL_TERMS * gain
        grid = (*terms, unit, parts_unit, parts, truncates, self.sample_unit, max_serial)
        whole = (own_unit, MOST_NOISE if is_exact else 0.0)
        x = self._round(x, grids.find_sum_step, *grid, *whole, overwrite=True)
        if truncates:
            shrunk = grids.truncate_sum(x[1:], self._list_truncation_shares(x.ndim), *terms)
            x = self._set_noisy(x, shrunk, overwrite=True)
        del terms, grid
        # Compensated and transformed sums turn an infinity into NaN.
        if not all_finite(exact) and any_nonzero(infinite := np.isinf(exact)):
            x = self.either(x, lambda: np.where(infinite, np.nan, x))
        return self.store(x, overwrite=True)

    def is_exact_sum(self, x: Array, squares: Callable[[], Array]) -> bool:
        unit = self._accumulator_unit
        return bool(self.exactness and self.exactness.spares_sum(x[:1], squares(), unit))

    def round_matmul_operand(self, x: Array) -> Array:
        if (cut := self.matmul_input) is None:
            return x
        if self.exactness and self.exactness.spares_value(x):
            return x
        # Tensor cores may truncate, which biases every element the same way.
        bias = 1 + self._draw_shared_dither(x.ndim) * (4 * cut.unit)
        bias[0] = 1
        return self._round(x, grids.find_storage_step, x[:1], cut.tiny, cut.unit) * bias

    def requantise(self, x: Array) -> Array:
        self.events.add(FLOAT_OPERAND)
        if (name := self.precision.requantise) is None:
            return x
        # One scale for the whole tensor is the coarsest that a kernel may choose.
        form = LOW_BIT_FORMATS[name]
        scale = max_magnitude(zero_nonfinite(x[:1])) / form.largest
        least, unit = (2 * form.grid.unit * form.grid.tiny, form.grid.unit) if form.grid else (1, 0)
        return self._round(x, grids.find_code_step, x[:1], *np.array([scale * least, unit]))

    def truncate_float8_sum(self, x: Array, a: Array, b: Array, fast_accum: bool = False) -> Array:
        self.events.add(FLOAT8_PRODUCT)
        count, declared = a.shape[-1], self.precision
        run = count if fast_accum or declared.fast_accum else min(count, declared.float8_promotion)
        if not run:
            return x
        exact, shares = x[:1], self._list_truncation_shares(x.ndim)
        if _is_front_loaded(a, b) and run <= FIRST_RUN:
            # The first run loses nothing, and cuts nothing from the terms of the others.
            a, b, count = a[..., FIRST_RUN:], b[..., FIRST_RUN:, :], count - FIRST_RUN
            exact, run = a @ b, min(run, count)
        elif _is_front_loaded(a, b):
            shares = 4 * shares  # each small term loses nearly a whole last place of the first
        terms: Any = (exact, np.square(a) @ np.square(b), np.float64(count), np.float64(run))
        x = self._round(x, grids.find_float8_step, *terms)
        shrunk = grids.truncate_float8_sum(x[1:], shares, np.sign(a) @ np.sign(b), *terms)
        return self._set_noisy(x, shrunk, overwrite=True)

    def add_error(self, x: Array, scale: Callable[[], Array], relative: bool = False) -> Array:
        if relative and self.sample_unit > _FLOAT64_UNIT and self.slack == 1:
            return x  # the exponent of any finite result costs far less than its 16-bit rounding
        size = scale()
        if relative and not any_beyond(size, _COVERED_EXPONENT):
            return x
        factor = x[:1] if relative else 1.0
        return self._round(x, grids.find_error_step, size, factor, self.compute.unit)

    def spread_error(self, x: Array, factors: Sequence[Array] = ()) -> Array:
        self.allow_other_terms()
        if self.slack == 1:
            return x
        # Where every tap meets padding the result is zero, and an FFT's error is not.
        term = math.prod(map(_find_mean_size, factors)) if factors else 0
        if not (size := max(_find_mean_size(x), term)):
            return x
        # Under TF32 it is the transformed operands that are rounded, so that error is spread too.
        coarser = max(self.matmul_input.unit / self.compute.unit, 1) if self.matmul_input else 1
        return self.add_error(x, lambda: np.full_like(x[:1], size * coarser))

    def perturb(self, x: Array) -> Array:
        if len(x) == 1:
            return x
        self.events.add(BRANCHED)
        gain: Array | int = _BRANCH_NOISE_GAIN
        if self.is_node:
            # A stored value may land right on a threshold, and so flip one of two comparisons
            # there: each is perturbed independently. Whole numbers come from earlier branches.
            gain = np.sign(self._draw_shared_dither(x.ndim)) * _BRANCH_NOISE_GAIN
        return self._keep_flushed_zeros(x, x[:1], grids.amplify_error(x, x[:1], gain, self.is_node))

    def allow_textbook(self) -> bool:
        self.events.add(TEXTBOOK)
        return not self._is_stable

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

    @property
    def _accumulator_unit(self) -> float:
        """That of the accumulator without slack, or a lost term would be merely `imprecise`."""
        is_narrow = self.precision.accumulator in HALF_DTYPES
        return self.accumulator.unit / (1 if is_narrow else self.slack)

    def _split_product(self, exact: Array, count: int | Array) -> tuple[float, np.float64]:
        """Return the unit of a product's partial results, or zero, and how many there may be."""
        if not self.partial_sums:
            return _UNSPLIT
        lengths = (*exact.shape[1:][-2:], count) if isinstance(count, int) else ()
        is_aligned = all(n % _ALIGNED_LENGTH == 0 for n in lengths)
        parts = _count_parts(exact.size, self.precision.split_to_fill and is_aligned)
        return (self.partial_sums.unit, np.float64(parts)) if parts > 1 else _UNSPLIT

    def _is_truncation_visible(self, count: Array) -> bool:
        if not self.truncates:
            return False
        rounding = (self.matmul_input or self.storage).unit
        return max_or_zero(as_array(count)) * FORMATS["float32"].unit > rounding * _NEGLIGIBLE


@cache
def _coarsen(slack: float, sample_unit: float, name: str) -> Format:
    form = FORMATS[name]
    factor = slack if name in ("float32", "float64") else 1
    # In the samples' own type the reference is as inexact as the kernel, so it loses one more bit.
    return replace(form, unit=form.unit * factor * (2 if form.unit == sample_unit else 1))


def _is_front_loaded(a: Array, b: Array) -> bool:
    """True if a product has further runs after a first one that is zero but for its start."""
    rest = slice(LEADING, FIRST_RUN)
    return a.shape[-1] > FIRST_RUN and not (
        any_nonzero(a[..., rest]) or any_nonzero(b[..., rest, :])
    )


def _find_mean_size(x: Array) -> float:
    """Return the mean magnitude of the finite exact values."""
    finite = np.abs(x[0][np.isfinite(x[0])])
    return float(finite.mean()) if finite.size else 0


def _count_parts(results: int, to_fill: bool) -> int:
    """Return into how many parts a product with so many results may be split."""
    return min(_SPLIT_RESULTS // max(results, 1), _SPLIT_PARTS) if to_fill else _SPLIT_PARTS
