"""Simulates the rounding errors of a kernel with a given precision.

A noise sample rounds to the type's real grid, shifted by a random dither. In the first half of the
samples all elements share one dither, so equal values get equal errors, as they do in a kernel on
constant or saturated data. In the other half each element has its own, so that no two errors
cancel by luck.

A small case draws its samples side by side in NumPy arrays, and a large one draws them one at a
time on its device. `grids` holds the arithmetic on each element.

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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from random import Random
from typing import Any, ClassVar

import numpy as np

from opcheck.cases.promotion import FIRST_RUN, LEADING
from opcheck.core.arrays import (
    HOST_PIECE,
    Array,
    Shape,
    as_array,
    get_device,
    split_into_pieces,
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
from opcheck.core.noise_samples import mark_constant_errors
from opcheck.core.precision import Inside, Precision
from opcheck.reference import grids
from opcheck.reference.arithmetic import Arithmetic
from opcheck.reference.constants import bound_factor_error, is_representable
from opcheck.reference.exactness import MOST_NOISE, Exactness
from opcheck.reference.host_grids import store_ordinary

# In `Rounded.events`: a branch was taken on a rounded value.
BRANCHED = "branched"
# There too: a product had float8 operands.
FLOAT8_PRODUCT = "float8 product"
# A product had an operand that holds no codes, and many 16-bit values were rounded to codes.
FLOAT_OPERAND, QUANTISED = "float operand", "quantised"
# The noise covers a textbook formula, and a node stored 16-bit results.
TEXTBOOK, NARROWED = "textbook", "narrowed"

_LIBRARY_ULPS = 2
# Rounding an exponent up to this size costs no more than those ulps.
_COVERED_EXPONENT = 4
_BRANCH_NOISE_GAIN = 8
# Equivalent formulas for a derivative differ by small factors in where they overflow.
_OVERFLOW_MARGIN = 8
# A split product has at most this many parts. This many results are 2,048 tiles of 128 x 256,
# which fill the largest device ten times over, so an aligned product is not split into more.
_SPLIT_PARTS, _SPLIT_RESULTS = 16, 2**26
# Other lengths leave rows of 16-bit numbers misaligned, and cuBLAS may split those at any size.
_ALIGNED_LENGTH = 8
_POOL_BITS = 18
# Rounding has few temporary arrays, so it takes this many of a device's pieces at once.
_PIECES_AT_ONCE = 8
_FLOAT64_UNIT = FORMATS["float64"].unit
# A single noise sample plays the part of one in a batch of this many.
CYCLE = 8
# Tensor cores' truncation is left out where it stays this far below the result's own rounding.
_NEGLIGIBLE = 2**-6


@dataclass(frozen=True)
class Rounded(Arithmetic):
    """Arithmetic that draws `noise_samples` noise samples side by side, from one random stream.

    truncates: its products may run on tensor cores. sample_unit: that of the samples' own dtype.
    first: the number of the first of these samples, if they are drawn on a device.
    grid_dither: the shared dither of every stored result. By default each draws its own.
    exactness: given if the data are a few whole numbers, whose sums may be exact.
    """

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
    truncates: bool = False
    sample_unit: float = _FLOAT64_UNIT
    first: int = 0
    grid_dither: Array | None = None
    precision: Precision = field(default_factory=Precision)
    is_backward: bool = False
    is_node: bool = False
    events: set[str] = field(default_factory=set)
    factor_signs: dict[float, Array] = field(default_factory=dict)
    exactness: Exactness | None = None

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
            rng,
            noise_samples,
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

    def fix_grid(self) -> "Rounded":
        return replace(self, grid_dither=self._draw_shared_dither(1))

    def load(self, x: Array) -> Array:
        if self.exactness:
            self.exactness.require_whole(x[:1])
        return self._flush(x, self.flush_below) if self.flush_below else x

    def store(self, x: Array, library: bool = False, overwrite: bool = False) -> Array:
        if self.exactness:
            self.exactness.require_whole(x[:1])
            if self.is_16_bit and not library and self.exactness.spares_value(x):
                return x
        if overwrite and x.size > _PIECES_AT_ONCE * HOST_PIECE and (pieces := _list_pieces(x)):
            on_one_grid = self.fix_grid() if self.grid_dither is None else self
            for piece in pieces:
                x[piece] = on_one_grid.store(x[piece], library, overwrite)
            return x
        # Slack would stretch a 16-bit grid, and a second rounding would then shift all elements.
        step = self.compute.unit / (self.slack if self.is_16_bit else 1)
        unit = self.storage.unit + library * 2 * _LIBRARY_ULPS * step
        dither = self._draw_grid(x, self.grid_dither)
        if type(x) is np.ndarray and x.size and x.itemsize == 8 and not self.flush_below:
            tiny, most = self.storage.tiny, self.storage.largest / _OVERFLOW_MARGIN
            if (quick := store_ordinary(x, *dither, tiny, unit, most, overwrite)) is not None:
                return quick
        may_overflow = self.is_backward and not self._is_stable
        limit = np.float64(self.storage.largest / _OVERFLOW_MARGIN) if may_overflow else None
        grid: Any = (x[:1], np.float64(self.storage.tiny), np.float64(unit))
        stored = grids.store(_get_noisy(x), *dither, self._mark(2, x)[1:], limit, *grid)
        return self.load(self._set_noisy(x, stored, overwrite))

    def round_constant(self, x: Array) -> Array:
        if x.item() % 1:
            self.allow_other_terms()
        return x if is_representable(x.item(), self.storage.unit) else self.store(x)

    def round_factor(self, x: Array, divides: bool = False) -> Array:
        number, form = abs(x.item()), self.storage
        if divides or number % 1:
            self.allow_other_terms()
        is_ordinary = form.tiny <= number <= min(1 / form.tiny, form.largest / _OVERFLOW_MARGIN)
        if not (self.is_16_bit and is_ordinary) or is_representable(number, form.unit):
            return self.round_constant(x)
        factor = 1 / number if divides else number
        # On one grid a constant errs the same way wherever it is used, forward and backward.
        known = {} if self.grid_dither is None else self.factor_signs
        signs = known.setdefault(factor, np.sign(self._draw_shared_dither(1)))
        is_off = np.append(False, mark_constant_errors(self.noise_samples, self._count_shared()))
        return x * (1 + is_off * signs * bound_factor_error(factor, form.unit))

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
        lengths = (*exact.shape[1:][-2:], count) if isinstance(count, int) else ()
        is_aligned = all(n % _ALIGNED_LENGTH == 0 for n in lengths)
        parts = np.float64(_count_parts(exact.size, self.precision.split_to_fill and is_aligned))
        parts_unit = self.partial_sums.unit if product and self.partial_sums and parts > 1 else 0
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

    def allow_other_terms(self) -> None:
        if self.exactness:
            self.exactness.is_possible = False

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

    def add_operand_error(self, x: Array, sizes: Array) -> Array:
        grid: Any = (x[:1], sizes, np.float64(self.storage.unit))
        return self._set_noisy(
            x, grids.add_operand_error(_get_noisy(x), *self._draw_grid(x), *grid)
        )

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

    def either(self, x: Array, other: Callable[[], Array]) -> Array:
        return np.where(self._mark(2, x), other(), x)

    def allow_textbook(self) -> bool:
        self.events.add(TEXTBOOK)
        return not self._is_stable

    def rarely(self, x: Array, other: Array) -> Array:
        return np.where(self._mark(CYCLE, x), other, x)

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

    @property
    def is_16_bit(self) -> bool:
        return self.storage.unit > self.compute.unit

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

    @cached_property
    def _is_stable(self) -> bool:
        return isinstance(self.precision, Inside) and self.precision.is_stable

    def _flush(self, x: Array, below: float) -> Array:
        noisy, is_other = _get_noisy(x), self._mark(2, x)[1:]
        flushed = grids.flush(noisy, is_other, np.float64(below)) if is_other.any() else noisy
        return x if flushed is noisy else np.concatenate([x[:1], flushed])

    def _mark(self, period: int, x: Array) -> Array:
        return _mark_every(period, self.first, self.noise_samples, x.ndim)

    def _is_truncation_visible(self, count: Array) -> bool:
        if not self.truncates:
            return False
        rounding = (self.matmul_input or self.storage).unit
        return max_or_zero(as_array(count)) * FORMATS["float32"].unit > rounding * _NEGLIGIBLE

    def _list_truncation_shares(self, ndim: int) -> Array:
        """Spread the samples evenly over the range of what tensor cores lose."""
        shares = (np.arange(self.first, self.first + self.noise_samples) % 4 + 0.5) / 4
        return shares.reshape(-1, *[1] * (ndim - 1))

    def _draw_dither(self, shape: Shape) -> Array:
        count, pool = _get_pool(shape)
        start = int(self.rng.random() * (len(pool) - count))
        return pool[start : start + count].reshape(shape)

    def _draw_shared_dither(self, ndim: int) -> Array:
        return self._draw_dither((1 + self.noise_samples,) + (1,) * (ndim - 1))

    def _round(
        self, x: Array, find_step: Callable[..., Array], *args: object, overwrite: bool = False
    ) -> Array:
        """Round each noise sample to a dithered grid, whose step is `find_step(*args)`."""
        rounded = grids.round_to_grid(_get_noisy(x), *self._draw_grid(x), find_step, *args)
        return self._set_noisy(x, rounded, overwrite)

    def _count_shared(self) -> int:
        """Count the samples up to the first with its own dither. Negative if that came earlier."""
        count = self.noise_samples
        return count // 2 if count >= CYCLE else CYCLE // 2 - self.first % CYCLE

    def _draw_grid(self, x: Array, fixed: Array | None = None) -> tuple[Array, Array]:
        """Return the noise samples' shared dither, and each element's own."""
        count, shape = self.noise_samples, x.shape[1:]
        if fixed is None and count >= CYCLE and type(x) is np.ndarray:
            return _draw_host_grid(self.rng, count, shape)
        shared = self._draw_shared_dither(x.ndim) if fixed is None else fixed
        shared = shared[1:].reshape(-1, *[1] * len(shape))
        without_own = max(self._count_shared(), 0)
        if without_own >= count:
            return shared, np.zeros((1,) * x.ndim)
        if (device := get_device(x)) is None:
            return shared, self._draw_dither((count - without_own, *shape))
        own = device.draw_uniform((count, *shape), x.dtype, self.rng.getrandbits(63))
        own[:without_own] = 0
        return shared, own

    def _set_noisy(self, x: Array, noisy: Array, overwrite: bool = False) -> Array:
        """Return the exact row of `x` with these noisy rows, in its own memory if `overwrite`."""
        if self.flush_below:
            noisy = self._keep_flushed_zeros(_get_noisy(x), x[:1], noisy)
        if not (overwrite and len(x) > 1 and type(x) is type(noisy)):
            return np.concatenate([x[:1], noisy])
        x[1:] = noisy
        return x

    def _keep_flushed_zeros(self, x: Array, exact: Array, noisy: Array) -> Array:
        """Keep noise off flushed values, since a pole or a test for zero sees an exact zero."""
        return np.where((x == 0) & (exact != 0), x, noisy) if self.flush_below else noisy


@cache
def _coarsen(slack: float, sample_unit: float, name: str) -> Format:
    form = FORMATS[name]
    factor = slack if name in ("float32", "float64") else 1
    # In the samples' own type the reference is as inexact as the kernel, so it loses one more bit.
    return replace(form, unit=form.unit * factor * (2 if form.unit == sample_unit else 1))


@cache
def _mark_every(period: int, first: int, noise_samples: int, ndim: int) -> Array:
    """Return a mask of the rows of the noise samples 0, `period`, and so on."""
    marked = np.arange(first - 1, first + noise_samples) % period == 0
    marked[0] = False
    return marked.reshape(-1, *[1] * (ndim - 1))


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


def _list_pieces(x: Array) -> list[tuple[slice, ...]]:
    """List the pieces in which to round samples on a device, or none if they go as a whole."""
    device = get_device(x)
    if not device or len(x) == 1 or x.size <= (most := _PIECES_AT_ONCE * device.piece_size):
        return []
    return [(slice(None), *piece) for piece in split_into_pieces(x.shape[1:], most // len(x))]


def _get_noisy(x: Array) -> Array:
    """Return the noisy rows. Where there are none yet, they start from the exact one."""
    return x[1:] if len(x) > 1 else x


def _draw_host_grid(rng: Random, count: int, shape: Shape) -> tuple[Array, Array]:
    """Draw what `Rounded._draw_grid` would, with what depends on the shape worked out once."""
    small, shared_shape, pool, size, own_shape = _plan_host_grid(count, shape)
    first = 1 + int(rng.random() * (len(small) - count - 1))
    start = int(rng.random() * (len(pool) - size))
    shared, own = small[first : first + count], pool[start : start + size]
    return shared.reshape(shared_shape), own.reshape(own_shape)


@lru_cache(maxsize=1024)
def _plan_host_grid(count: int, shape: Shape) -> tuple[Array, Shape, Array, int, Shape]:
    own_shape = (count - count // 2, *shape)
    size, pool = _get_pool(own_shape)
    return _get_pool((1 + count,))[1], (count, *[1] * len(shape)), pool, size, own_shape


@lru_cache(maxsize=1024)
def _get_pool(shape: Shape) -> tuple[int, Array]:
    """Return the shape's size, and a pool of at least twice as many dither values."""
    count = math.prod(shape)
    return count, _fill_pool(max(count.bit_length() + 1, _POOL_BITS))


@cache
def _fill_pool(bits: int) -> Array:
    """Draw dither ahead of time. Fresh draws would double the cost of a noise sample."""
    return np.random.default_rng(bits).uniform(-0.5, 0.5, 2**bits)
