"""Primitives that move elements about."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from opcheck.cases.sparsity import make_scatter_matrix
from opcheck.core.arrays import Array
from opcheck.core.dtypes import max_or_zero
from opcheck.reference.engine import Var, arithmetic, move_axis, using


def concat(parts: Sequence[Var], dim: int) -> Var:
    axis, count = dim % parts[0].ndim, max(len(part.samples) for part in parts)
    arrays = [
        x.samples if len(x.samples) == count else np.broadcast_to(x.samples, (count, *x.shape))
        for x in parts
    ]
    places = _slice_consecutively([part.shape[axis] for part in parts], axis)
    return Var(np.concatenate(arrays, axis + 1), *zip(parts, map(itemgetter, places), strict=True))


def split_sizes(x: Var, sizes: Sequence[int], dim: int) -> list[Var]:
    return [x[place] for place in _slice_consecutively(sizes, dim % x.ndim)]


def _slice_consecutively(sizes: Sequence[int], axis: int) -> list[Any]:
    bounds = pairwise(accumulate(sizes, initial=0))
    return [(*[slice(None)] * axis, slice(start, end)) for start, end in bounds]


def stack(parts: Sequence[Var], dim: int = 0) -> Var:
    shape, count = parts[0].shape, max(len(part.samples) for part in parts)
    samples = np.empty((count, *shape[:dim], len(parts), *shape[dim:]))
    places: list[Any] = [(*[slice(None)] * dim, index) for index in range(len(parts))]
    for place, part in zip(places, parts, strict=True):
        samples[(slice(None), *place)] = part.samples
    return Var(samples, *zip(parts, map(itemgetter, places), strict=True))


def repeat_for_steps(x: Var, times: int) -> Var:
    """Repeat `x` for each step of a loop. Kernels may sum its gradients in the storage type."""
    with using(arithmetic().summing_in_storage):
        return x.broadcast_to((times, *x.shape))


def pad(x: Var, widths: Sequence[tuple[int, int]], value: float = 0.0) -> Var:
    """Pad the last axes; `widths` gives what goes before and after on each."""
    sizes = x.shape[x.ndim - len(widths) :]
    inside: Any = (..., *(slice(lo, lo + n) for (lo, _), n in zip(widths, sizes, strict=True)))
    padded = (lo + n + hi for (lo, hi), n in zip(widths, sizes, strict=True))
    samples = np.full((*x.samples.shape[: x.samples.ndim - len(widths)], *padded), float(value))
    samples[inside] = x.samples
    return Var(samples, (x, lambda g: g[inside]))


def take(x: Var, index: Array, dim: int = 0, repeats: int = 1) -> Var:
    """Index an axis, as `np.take` does. `repeats` is for the backward pass: see `scatter_add`."""
    axis = dim % x.ndim

    def vjp(g: Var) -> Var:
        flat = g.reshape(*x.shape[:axis], index.size, *x.shape[axis + 1 :])
        return scatter_add(flat, index.ravel(), x.shape[axis], axis, repeats)

    return Var(x.samples.take(index, axis + 1), (x, vjp))


def scatter_add(x: Var, index: Array, size: int, dim: int = 0, repeats: int = 1) -> Var:
    """Add slice i along `dim` into slice `index[i]` of a result that has `size` of them.

    repeats: how often one term may recur in a sum. Equal terms round alike, so their errors add up,
    and a run of them makes a large partial sum even if the total cancels.
    """
    axis, matrix = dim % x.ndim, make_scatter_matrix(index, size)

    def add_up(samples: Array) -> Array:
        terms = move_axis(samples, axis + 1, 0)
        sums = matrix @ terms.reshape(len(index), math.prod(terms.shape[1:]))
        return move_axis(sums.reshape(size, *terms.shape[1:]), 0, axis + 1)

    samples, hits = add_up(x.samples), np.bincount(index, minlength=size)
    if max_or_zero(hits) > 1:
        count, runs = hits.reshape(size, *[1] * (x.ndim - axis - 1)), max(1, repeats / 16)
        samples = arithmetic().round_sum(
            samples, lambda: add_up(x.samples[:1] ** 2) * runs, count, gain=max(1, repeats / 2)
        )
    return Var(samples, (x, lambda g: take(g, index, axis, repeats)))


def gather(x: Var, index: Array) -> Var:
    """Pick along the last axis. `index` broadcasts against the other axes."""
    rows = np.arange(math.prod(x.shape[:-1])).reshape(*x.shape[:-1], 1)
    return take(x.flatten(), rows * x.shape[-1] + index)


def slice_along(dim: int, ndim: int, part: slice) -> tuple[slice, ...]:
    """Return the index that takes this part of one axis."""
    return (*[slice(None)] * (dim % ndim), part)
