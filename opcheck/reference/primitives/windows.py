"""Pooling windows, fixed and adaptive, as tables of positions."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from opcheck.core.dtypes import Array, Shape

PerAxis = int | tuple[int, ...]
OutputSize = int | tuple[int | None, ...]


def per_axis(value: PerAxis, rank: int) -> Shape:
    return (value,) * rank if isinstance(value, int) else value


class Windows(NamedTuple):
    """Along one axis, by output and tap. counted: inside the input or its padding."""

    places: Array
    real: Array
    counted: Array


@lru_cache(maxsize=256)
def _fixed(n: int, size: int, step: int, margin: int, gap: int, ceil_mode: bool) -> Windows:
    room = n + 2 * margin - gap * (size - 1) - 1
    starts = np.arange(0, room + (step if ceil_mode else 1), step) - margin
    places = starts[starts < n, None] + gap * np.arange(size)
    return Windows(places, (places >= 0) & (places < n), places < n + margin)


def sliding_windows(extents: Sequence[int], ceil_mode: bool, *options: Any) -> list[Windows]:
    size, stride, padding, dilation = options
    each = (per_axis(option, len(extents)) for option in (size, stride or size, padding, dilation))
    return [_fixed(n, k, s, p, d, ceil_mode) for n, k, s, p, d in zip(extents, *each, strict=True)]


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
    """One table for all axes, indexed by each axis's output, then by tap."""

    def both(a: Array, b: Array) -> Array:
        return join(a[..., None, :, None], b[:, None, :]).reshape(*a.shape[:-1], len(b), -1)

    return reduce(both, tables)


def tap_places(extents: Sequence[int], windows: list[Windows]) -> tuple[Array, Array]:
    """Return each tap's place in a flat plane, and whether it is real. Padding lies past it."""
    scaled = [w.places * math.prod(extents[axis + 1 :]) for axis, w in enumerate(windows)]
    real = cross_tables([w.real for w in windows], np.logical_and)
    return np.where(real, cross_tables(scaled, np.add), math.prod(extents)), real
