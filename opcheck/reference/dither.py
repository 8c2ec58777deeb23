"""What makes noise samples differ: their dithers, and which of them take another valid answer.

A noise sample rounds to the type's real grid, shifted by a random dither. In the first half of the
samples all elements share one dither, so equal values get equal errors, as they do in a kernel on
constant or saturated data. In the other half each element has its own, so that no two errors
cancel by luck.

A small case draws its samples side by side in NumPy arrays, and a large one draws them one at a
time on its device.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from random import Random
from typing import ClassVar

import numpy as np

from opcheck.core.arrays import (
    Array,
    Shape,
    get_device,
)
from opcheck.reference.arithmetic import Arithmetic

# A single noise sample plays the part of one in a batch of this many.
CYCLE = 8
_POOL_BITS = 18


@dataclass(frozen=True, kw_only=True)
class Dithered(Arithmetic):
    """Draws for `noise_samples` noise samples side by side, from one random stream.

    first: the number of the first of these samples, if they are drawn on a device.
    """

    is_rounded: ClassVar[bool] = True
    rng: Random
    noise_samples: int
    first: int = 0

    def either(self, x: Array, other: Callable[[], Array]) -> Array:
        return np.where(self._mark(2, x), other(), x)

    def rarely(self, x: Array, other: Array) -> Array:
        return np.where(self._mark(CYCLE, x), other, x)

    def mirror_errors(self, x: Array) -> Array:
        other = x[:1] - (x - x[:1])
        return self.either(x, lambda: np.where(np.isfinite(other), other, x)) if x[1:].size else x

    def repeat_dither(self, steps: range) -> Iterator[int]:
        start = self.rng.getstate()
        for step in steps:
            self.rng.setstate(start)
            yield step

    def _mark(self, period: int, x: Array) -> Array:
        return _mark_every(period, self.first, self.noise_samples, x.ndim)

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


@cache
def _mark_every(period: int, first: int, noise_samples: int, ndim: int) -> Array:
    """Return a mask of the rows of the noise samples 0, `period`, and so on."""
    marked = np.arange(first - 1, first + noise_samples) % period == 0
    marked[0] = False
    return marked.reshape(-1, *[1] * (ndim - 1))


def _draw_host_grid(rng: Random, count: int, shape: Shape) -> tuple[Array, Array]:
    """Draw what `Dithered._draw_grid` would, with what depends on the shape worked out once."""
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
