"""Pooling windows, fixed and adaptive, as tables of positions."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from opcheck.core.arrays import Array, Shape

PerAxis = int | tuple[int, ...]
OutputSize = int | tuple[int | None, ...]


def per_axis(value: PerAxis, rank: int) -> Shape:
    return (value,) * rank if isinstance(value, int) else value


class Windows(NamedTuple):
    """The windows along one axis. Each table is indexed by output and tap.

    places: the position that the tap reads. valid: that lies inside the input.
    counted: it lies inside the input or its padding.
    """

    places: Array
    valid: Array
    counted: Array


@lru_cache(maxsize=256)
def _slide(n: int, size: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Windows:
    last_start = n + 2 * padding - dilation * (size - 1) - 1
    starts = np.arange(0, last_start + (stride if ceil_mode else 1), stride) - padding
    places = starts[starts < n, None] + dilation * np.arange(size)
    return Windows(places, (places >= 0) & (places < n), places < n + padding)


def sliding_windows(extents: Sequence[int], ceil_mode: bool, *options: Any) -> list[Windows]:
    size, stride, padding, dilation = options
    each = (per_axis(option, len(extents)) for option in (size, stride or size, padding, dilation))
    return [_slide(n, k, s, p, d, ceil_mode) for n, k, s, p, d in zip(extents, *each, strict=True)]


def adaptive_windows(extents: Sequence[int], output_size: OutputSize) -> list[Windows]:
    sizes = (output_size,) * len(extents) if isinstance(output_size, int) else output_size
    windows = []
    for n, size in zip(extents, sizes, strict=True):
        edges = np.arange((size or n) + 1)[:, None] * n / (size or n)
        starts, ends = np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int)
        places = starts + np.arange((ends - starts).max())
        windows.append(Windows(places, places < ends, places < ends))
    return windows


def cross_tables(tables: Sequence[Array], join: Callable[[Array, Array], Array]) -> Array:
    """Combine a table for each axis into one, indexed by each axis's output and then by tap."""

    def cross(a: Array, b: Array) -> Array:
        return join(a[..., None, :, None], b[:, None, :]).reshape(*a.shape[:-1], len(b), -1)

    return reduce(cross, tables)


def locate_taps(extents: Sequence[int], windows: list[Windows]) -> tuple[Array, Array]:
    """Return each tap's offset in a flat plane, and whether it is valid. Padding lies past it."""
    scaled = [w.places * math.prod(extents[axis + 1 :]) for axis, w in enumerate(windows)]
    valid = cross_tables([w.valid for w in windows], np.logical_and)
    return np.where(valid, cross_tables(scaled, np.add), math.prod(extents)), valid
