"""Ops that reshape, cut and join tensors. Most give views."""

import math
from collections.abc import Callable, Sequence
from itertools import starmap, zip_longest

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import (
    concat,
    copy,
    replace_axis,
    split_views,
    view_or_copy,
    zeros,
)
from opcheck.backends.cupy.autograd import record_joint_vjp, record_vjps
from opcheck.backends.cupy.ops.arguments import Axes, need, wrap_axes, wrap_axis
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.core.arrays import Shape
from opcheck.core.dtypes import promote_dtypes

Bounds = Sequence[int | None]


def reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    known, before = math.prod(n for n in shape if n != -1), input.shape
    full = tuple(input.size // known if n == -1 and known else n for n in shape)
    fits = list(shape).count(-1) <= 1 and min(full, default=0) >= 0
    need(fits and math.prod(full) == input.size, f"{before} cannot take the shape {tuple(shape)}")
    return record_vjps(view_or_copy(input, full), (input, lambda g: view_or_copy(g, before)))


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input.shape or (1,)
    start, stop = wrap_axis(start_dim, input.ndim), wrap_axis(end_dim, input.ndim) + 1
    need(start < stop, "start_dim comes after end_dim")
    return reshape(input, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def squeeze(input: Tensor, dim: Axes = None) -> Tensor:
    axes = wrap_axes(dim, input.ndim)
    return reshape(input, [n for axis, n in enumerate(input.shape) if n != 1 or axis not in axes])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    axis = wrap_axis(dim, input.ndim + 1)
    return reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    need(len(dims) == input.ndim, f"dims must name all {input.ndim} axes")
    axes = wrap_axes(dims, input.ndim)
    back = [axes.index(axis) for axis in range(input.ndim)]
    return record_vjps(input.permute(axes), (input, lambda g: g.permute(back)))


def swap_axes(x: Tensor, a: int = -2, b: int = -1) -> Tensor:
    axes = list(range(x.ndim))
    axes[a], axes[b] = axes[b], axes[a]
    return permute(x, axes)


def _take_view(x: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    shape = x.shape

    def vjp(g: Tensor) -> Tensor:
        whole = zeros(shape, g.dtype)
        copy(view(whole), g)
        return whole

    return record_vjps(view(x), (x, vjp))


def slice_axes(input: Tensor, begin: Bounds, end: Bounds, step: Bounds = ()) -> Tensor:
    index = tuple(starmap(slice, zip_longest(begin, end, step)))
    need(len(index) <= input.ndim, f"there are {len(index)} bounds for {input.ndim} axes")
    return _take_view(input, lambda x: x[index])


def slice_like(input: Tensor, like: Tensor, dims: Axes = None) -> Tensor:
    ends = list(input.shape)
    for dim in range(input.ndim) if dims is None else [dims] if isinstance(dims, int) else dims:
        axis, wanted = wrap_axis(dim, input.ndim), like.shape[wrap_axis(dim, like.ndim)]
        need(wanted <= ends[axis], f"`like` is longer than the input along axis {dim}")
        ends[axis] = wanted
    return slice_axes(input, (), ends)


def broadcast_to(input: Tensor, shape: Shape) -> Tensor:
    return record_vjps(input.broadcast(shape), (input, lambda g: g))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    need(tensors and tensors[0].ndim, "cat needs tensors with at least one axis")
    axis = wrap_axis(dim, tensors[0].ndim)
    others = {replace_axis(x.shape, axis, 0) for x in tensors}
    need(len(others) == 1, "the other axes must be equal")
    y = concat(tensors, axis, promote_dtypes(x.dtype for x in tensors))
    sizes = [x.shape[axis] for x in tensors]
    return record_joint_vjp([y], tensors, lambda g: split_views(g, sizes, axis))[0]


def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> list[Tensor]:
    axis = wrap_axis(dim, tensor.ndim)
    sizes, length = split_size_or_sections, tensor.shape[axis]
    if isinstance(sizes, int):
        need(sizes > 0, "the size of the pieces must be positive")
        sizes = [min(sizes, length - start) for start in range(0, length or 1, sizes)]
    need(sum(sizes) == length and min(sizes) >= 0, f"the sections must add up to {length}")
    parts = split_views(tensor, sizes, axis)

    def vjp(*upstream: Tensor | None) -> list[Tensor]:
        pairs = zip(upstream, parts, strict=True)
        return [concat([g or zeros(part.shape, part.dtype) for g, part in pairs], axis)]

    return record_joint_vjp(parts, [tensor], vjp)


def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    axes = wrap_axes(dims, input.ndim)
    index = tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(input.ndim))
    y = copy(empty(input.shape, input.dtype), input[index])
    return record_vjps(y, (input, lambda g: g[index]))


def depth_to_space(input: Tensor, block: int, order: str = "dcr") -> Tensor:
    n, depth, h, w = input.shape
    need(block > 0 and depth % block**2 == 0, "the channels must be a multiple of block squared")
    c = depth // block**2
    if _is_dcr(order):
        y = permute(reshape(input, (n, block, block, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        y = permute(reshape(input, (n, c, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    return reshape(y, (n, c, h * block, w * block))


def space_to_depth(input: Tensor, block: int, order: str = "dcr") -> Tensor:
    n, c, h, w = input.shape
    need(block > 0 and h % block == w % block == 0, "height and width must be multiples of block")
    y = reshape(input, (n, c, h // block, block, w // block, block))
    y = permute(y, (0, 3, 5, 1, 2, 4) if _is_dcr(order) else (0, 1, 3, 5, 2, 4))
    return reshape(y, (n, c * block**2, h // block, w // block))


def _is_dcr(order: str) -> bool:
    need(order in ("dcr", "crd"), f"order must be 'dcr' or 'crd', not {order!r}")
    return order == "dcr"


_NAMED_AS_OPS: list[Kernel] = [reshape, flatten, squeeze, unsqueeze, permute, slice_like, cat]
_NAMED_AS_OPS += [split, flip, depth_to_space, space_to_depth]
KERNELS: dict[str, Kernel] = {
    **{kernel.__name__: kernel for kernel in _NAMED_AS_OPS},
    "slice": slice_axes,
    "broadcast_like": lambda input, like: broadcast_to(input, like.shape),
}
