"""Pooling by `lax.reduce_window`, and by gathering where that cannot do the job."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import PerAxis, expand_tuple, require, widen

OutputSize = int | Sequence[int | None]


class _Sliding(NamedTuple):
    """Windows along one axis."""

    length: int
    size: int
    stride: int
    margin: int
    gap: int
    ceil_mode: bool

    @property
    def places(self) -> np.ndarray:
        """The input's index for each window and tap. Some lie in the padding."""
        slack = self.length + 2 * self.margin - self.gap * (self.size - 1) - 1
        require(self.size > 0 and slack >= 0, f"a kernel of {self.size} does not fit {self.length}")
        starts = np.arange(0, slack + (self.stride if self.ceil_mode else 1), self.stride)
        starts = starts[starts < self.length + self.margin] - self.margin
        return starts[:, None] + self.gap * np.arange(self.size)

    @property
    def is_real(self) -> np.ndarray:
        return (self.places >= 0) & (self.places < self.length)


def _check_extents(input: Array, rank: int) -> tuple[int, ...]:
    require(input.ndim - rank in (1, 2), f"{rank}-D pooling cannot take the shape {input.shape}")
    return input.shape[-rank:]


def _plan_sliding(input: Array, rank: int, ceil_mode: bool, *options: PerAxis) -> list[_Sliding]:
    columns = (expand_tuple(option, rank) for option in options)
    axes = zip(_check_extents(input, rank), *columns, strict=True)
    return [_Sliding._make((*axis, ceil_mode)) for axis in axes]


def _reduce_windows(x: Array, start: float, combine: Kernel, axes: list[_Sliding]) -> Array:
    outer = x.ndim - len(axes)
    widths = [(a.margin, max(int(a.places.max()) + 1 - a.length, 0)) for a in axes]
    sizes, strides = [a.size for a in axes], [a.stride for a in axes]
    return lax.reduce_window(
        x, start, combine, [1] * outer + sizes, [1] * outer + strides, [(0, 0)] * outer + widths
    )


def _plan_adaptive(
    input: Array, rank: int, output_size: OutputSize
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each axis, the index for each window and tap, and if it is in the window."""
    sizes = (output_size,) * rank if isinstance(output_size, int) else output_size
    tables = []
    for length, wanted in zip(_check_extents(input, rank), sizes, strict=True):
        count = wanted or length
        require(count > 0, f"the output's size cannot be {count}")
        edges = np.arange(count + 1)[:, None] * length
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        places = starts + np.arange((ends - starts).max())
        tables.append((places, places < ends))
    return tables


def _gather_maxima(
    input: Array, tables: list[tuple[np.ndarray, np.ndarray]], return_indices: bool
) -> Array | tuple[Array, Array]:
    rank = len(tables)
    outer, extents = input.shape[:-rank], input.shape[-rank:]
    flat_places = jnp.zeros((), int)
    for axis, (places, is_real) in enumerate(tables):
        # A tap outside its window repeats one inside.
        inside = np.where(is_real, places, np.where(is_real, places, -1).max(1, keepdims=True))
        others = [a for a in range(2 * rank) if a % rank != axis]
        flat_places = flat_places * extents[axis] + jnp.expand_dims(inside, others)
    shape = flat_places.shape[:rank]
    flat_places, flat = flat_places.reshape(math.prod(shape), -1), lax.collapse(input, len(outer))
    taps = jnp.argmax(lax.stop_gradient(flat)[..., flat_places], axis=-1)
    indices = flat_places[jnp.arange(len(flat_places)), taps]
    y = jnp.take_along_axis(widen(flat), indices, -1).astype(input.dtype).reshape(*outer, *shape)
    return (y, indices.reshape(y.shape).astype(jnp.int64)) if return_indices else y


def _max_pool(
    rank: int,
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array | tuple[Array, Array]:
    stride = stride or kernel_size
    axes = _plan_sliding(input, rank, ceil_mode, kernel_size, stride, padding, dilation)
    # `reduce_window` gives no indices, and has no gradient for dilated windows.
    if return_indices or any(axis.gap > 1 for axis in axes):
        return _gather_maxima(input, [(a.places, a.is_real) for a in axes], return_indices)
    return _reduce_windows(input, -math.inf, lax.max, axes)


def _avg_pool(
    rank: int,
    input: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    axes = _plan_sliding(input, rank, ceil_mode, kernel_size, stride or kernel_size, padding, 1)
    counted = (a.places < a.length + a.margin if count_include_pad else a.is_real for a in axes)
    counts = divisor_override or reduce(np.multiply.outer, [taps.sum(1) for taps in counted])
    sums = _reduce_windows(widen(input), 0.0, lax.add, axes)
    return (sums / jnp.asarray(counts, sums.dtype)).astype(input.dtype)


def _adaptive_max_pool(
    rank: int, input: Array, output_size: OutputSize, return_indices: bool = False
) -> Array | tuple[Array, Array]:
    return _gather_maxima(input, _plan_adaptive(input, rank, output_size), return_indices)


def _adaptive_avg_pool(rank: int, input: Array, output_size: OutputSize) -> Array:
    y, tables = widen(input), _plan_adaptive(input, rank, output_size)
    for places, is_real in tables:  # each axis moves to the end in its turn
        y = jnp.take(jnp.moveaxis(y, -rank, -1), places, -1, mode="clip").sum(-1, where=is_real)
    counts = reduce(np.multiply.outer, [is_real.sum(1) for _, is_real in tables])
    return (y / jnp.asarray(counts, y.dtype)).astype(input.dtype)


_KINDS: dict[str, Kernel] = {
    "max": _max_pool,
    "avg": _avg_pool,
    "adaptive_max": _adaptive_max_pool,
    "adaptive_avg": _adaptive_avg_pool,
}
KERNELS: dict[str, Kernel] = {
    f"{kind}_pool{rank}d": partial(pool, rank)
    for kind, pool in _KINDS.items()
    for rank in (1, 2, 3)
}
