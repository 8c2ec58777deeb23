"""Primitives that move elements about."""

import math
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from opcheck.dtypes import Array
from opcheck.reference.engine import Var, arithmetic, using


def concat(parts: Sequence[Var], dim: int) -> Var:
    axis, lanes = dim % parts[0].ndim, max(len(part.lanes) for part in parts)
    ends = np.cumsum([part.shape[axis] for part in parts])

    def piece(end: int, length: int, g: Var) -> Var:
        return g[(*[slice(None)] * axis, slice(end - length, end))]

    return Var(
        np.concatenate([np.broadcast_to(p.lanes, (lanes, *p.shape)) for p in parts], axis + 1),
        *((p, partial(piece, end, p.shape[axis])) for p, end in zip(parts, ends, strict=True)),
    )


def stack(parts: Sequence[Var], dim: int = 0) -> Var:
    shape = parts[0].shape
    lanes = np.empty(
        (max(len(part.lanes) for part in parts), *shape[:dim], len(parts), *shape[dim:])
    )
    places: list[Any] = [(*[slice(None)] * dim, index) for index in range(len(parts))]
    for place, part in zip(places, parts, strict=True):
        lanes[(slice(None), *place)] = part.lanes
    return Var(lanes, *zip(parts, map(itemgetter, places), strict=True))


def reused(x: Var, times: int) -> Var:
    """`x` for each of several steps, whose gradients a kernel may add up in the storage type."""
    with using(arithmetic().summing_in_storage):
        return x.broadcast_to((times, *x.shape))


def pad(x: Var, widths: Sequence[tuple[int, int]], value: float = 0.0) -> Var:
    """Pad the last axes; `widths` gives what goes before and after on each."""
    sizes = x.shape[x.ndim - len(widths) :]
    inside: Any = (..., *(slice(lo, lo + n) for (lo, _), n in zip(widths, sizes, strict=True)))
    padded = (lo + n + hi for (lo, hi), n in zip(widths, sizes, strict=True))
    lanes = np.full((*x.lanes.shape[: x.lanes.ndim - len(widths)], *padded), value)
    lanes[inside] = x.lanes
    return Var(lanes, (x, lambda g: g[inside]))


def gather(x: Var, index: Array) -> Var:
    """Pick along the last axis. `index` broadcasts against the other axes."""
    rows = np.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1)
    flat = rows * x.shape[-1] + index

    def add_up(terms: Array) -> Array:
        sums = [np.bincount(flat.ravel(), lane.ravel(), x.exact.size) for lane in terms]
        return np.reshape(sums, (len(terms), *x.shape)).astype(np.float64)

    def pull(g: Var) -> Var:
        hits = add_up(np.ones_like(g.lanes[:1]))
        return Var(arithmetic().total(add_up(g.lanes), lambda: add_up(g.lanes[:1] ** 2), hits))

    return Var(x.lanes.reshape(len(x.lanes), x.exact.size)[:, flat], (x, pull))
