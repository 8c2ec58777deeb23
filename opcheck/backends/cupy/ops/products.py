"""Matrix products. Each only lines up the axes of its operands, and copies none."""

from collections.abc import Sequence

import numpy as np

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.ops.arguments import need, need_shape, wrap_axes
from opcheck.backends.cupy.ops.pointwise import as_dtype, mul
from opcheck.backends.cupy.ops.shape import permute, reshape, swap_axes, unsqueeze
from opcheck.backends.cupy.product import contract
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.core.dtypes import promote_dtypes

Contraction = int | tuple[Sequence[int], Sequence[int]]


def _contract(a: Tensor, b: Tensor, depth: int, bias: Tensor | None = None) -> Tensor:
    """Sum a * b along their last `depth` axes, which the result lacks."""
    dtype, rank = promote_dtypes(x.dtype for x in (a, b, bias) if x), max(a.ndim, b.ndim)

    def align(x: Tensor) -> Tensor:
        return reshape(as_dtype(x, dtype), (1,) * (rank - x.ndim) + x.shape)

    a, b, bias = align(a), align(b), bias and align(bias)
    free = rank - depth
    need(a.shape[free:] == b.shape[free:], f"{a.shape[free:]} cannot meet {b.shape[free:]}")
    shape = np.broadcast_shapes(a.shape[:free], b.shape[:free])
    y = record_vjps(
        contract(empty((*shape, *[1] * depth), dtype), a, b, bias),
        (a, lambda g: contract(empty(a.shape, dtype, a.order), g, b)),
        (b, lambda g: contract(empty(b.shape, dtype, b.order), a, g)),
        (bias, lambda g: g),
    )
    return reshape(y, shape)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    need(input.ndim and other.ndim, "matmul needs at least one axis on either side")
    if other.ndim == 1:
        return _contract(input, other, 1)
    if input.ndim == 1:
        return _contract(input, swap_axes(other), 1)
    return _contract(unsqueeze(input, -2), unsqueeze(swap_axes(other), -3), 1)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    need(input.ndim and weight.ndim == 2, "linear needs an input with an axis, and a matrix")
    need_shape(bias, weight.shape[:1], "bias")
    return _contract(unsqueeze(input, -2), weight, 1, bias and unsqueeze(bias, 1))


def tensordot(a: Tensor, b: Tensor, dims: Contraction = 2) -> Tensor:
    left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    need(len(left) == len(right), "both sides must name as many axes")

    def move_summed_axes_last(x: Tensor, dims: Sequence[int]) -> Tensor:
        axes = wrap_axes(dims, x.ndim)
        return permute(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])

    a, b, depth = move_summed_axes_last(a, left), move_summed_axes_last(b, right), len(left)
    free = a.ndim - depth
    a = reshape(a, (*a.shape[:free], *[1] * (b.ndim - depth), *a.shape[free:]))
    return _contract(a, b, depth)


def dot(input: Tensor, other: Tensor) -> Tensor:
    if 0 in (input.ndim, other.ndim):
        return mul(input, other)
    return tensordot(input, other, ((-1,), (max(other.ndim - 2, 0),)))


KERNELS: dict[str, Kernel] = {
    "matmul": matmul,
    "linear": linear,
    "dot": dot,
    "tensordot": tensordot,
}
