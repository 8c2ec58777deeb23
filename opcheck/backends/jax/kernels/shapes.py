"""Ops that move elements, and pick or add them by index."""

import math
from collections.abc import Sequence
from itertools import starmap, zip_longest
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, wrap_axis

Bounds = Sequence[int | None]
_PADDING = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _flatten(input: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    start, end = wrap_axis(start_dim, input.ndim), wrap_axis(end_dim, input.ndim)
    require(start <= end, f"start_dim {start_dim} lies after end_dim {end_dim}")
    return lax.collapse(jnp.atleast_1d(input), start, end + 1)


def _squeeze(input: Array, dim: int | Sequence[int] | None = None) -> Array:
    if dim is None:
        return jnp.squeeze(input)
    axes = [wrap_axis(d, input.ndim) for d in ([dim] if isinstance(dim, int) else dim)]
    return jnp.squeeze(input, [axis for axis in axes if input.shape[axis : axis + 1] == (1,)])


def _flip(input: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(jnp.atleast_1d(input), dims).reshape(input.shape)


def _slice(input: Array, begin: Bounds, end: Bounds, step: Bounds = ()) -> Array:
    return input[tuple(starmap(slice, zip_longest(begin, end, step)))]


def _slice_like(input: Array, like: Array, dims: Sequence[int] | None = None) -> Array:
    for dim in range(input.ndim) if dims is None else dims:
        input = lax.slice_in_dim(input, 0, like.shape[dim], axis=wrap_axis(dim, input.ndim))
    return input


def _split(tensor: Array, sections: int | Sequence[int], dim: int = 0) -> Sequence[Array]:
    if isinstance(size := sections, int):
        length = tensor.shape[dim]
        return lax.split(
            tensor, [min(size, length - at) for at in range(0, length or 1, size)], dim
        )
    return lax.split(tensor, size, dim)


def _index_select(input: Array, dim: int, index: Array) -> Array:
    require(index.ndim <= 1, f"the index must be a vector, not of shape {index.shape}")
    return jnp.take(input, index, dim)


def _index_add(input: Array, dim: int, index: Array, source: Array, alpha: float = 1) -> Array:
    place = (*[slice(None)] * wrap_axis(dim, input.ndim), index)
    return input.at[place].add(source if alpha == 1 else source * alpha)


def _pad(input: Array, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Array:
    widths = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (input.ndim - len(widths)) + widths
    if mode == "constant":
        return lax.pad(input, jnp.asarray(value or 0, input.dtype), [(*w, 0) for w in widths])
    fits = all(max(w) < max(n, 1) for w, n in zip(widths, input.shape, strict=True))
    require(fits or mode != "reflect", f"{pad} reflects beyond the shape {input.shape}")
    return jnp.pad(input, widths, _PADDING[mode])


def _depth_to_space(input: Array, block: int, order: str = "dcr") -> Array:
    n, depth, h, w = input.shape
    c = depth // block**2
    if order == "dcr":
        y = input.reshape(n, block, block, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = input.reshape(n, c, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(n, c, h * block, w * block)


def _space_to_depth(input: Array, block: int, order: str = "dcr") -> Array:
    n, c, h, w = input.shape
    y = input.reshape(n, c, h // block, block, w // block, block)
    y = y.transpose((0, 3, 5, 1, 2, 4) if order == "dcr" else (0, 1, 3, 5, 2, 4))
    return y.reshape(n, math.prod(y.shape[1:4]), *y.shape[4:])


KERNELS: dict[str, Kernel] = {
    "reshape": jnp.reshape,
    "flatten": _flatten,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "permute": jnp.transpose,
    "flip": _flip,
    "slice": _slice,
    "slice_like": _slice_like,
    "broadcast_like": lambda input, like: jnp.broadcast_to(input, like.shape),
    "cat": jnp.concatenate,
    "split": _split,
    "index_select": _index_select,
    "index_add": _index_add,
    "pad": _pad,
    "depth_to_space": _depth_to_space,
    "space_to_depth": _space_to_depth,
}
