"""Faults in reductions, softmax and scans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.parts import Kernel, forward_by, rounded_once, wide
from benchmarks.kernels.witness import randn
from opcheck.backends.torch.kernels import KERNELS

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(d % x.ndim for d in dims) if x.ndim else []


def _rows(x: Tensor, dim: Dims) -> Tensor:
    """The reduced axes, merged into the last one."""
    axes = _axes(x, dim)
    if not axes:
        return x.reshape(1)
    return x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))


@fault(
    "sum",
    Kind.STRIDES,
    lambda probe: probe.errors(randn(3, 4, 8)[..., :5], (1, 2)),
)
def sum_merges_the_last_two_axes_across_gaps_between_rows(faulty: bool) -> Kernel:
    """Only when some other axis is kept."""
    right = rounded_once(KERNELS["sum"])

    def value(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        axes, rank = _axes(input, dim), input.ndim
        merges = len(axes) < rank and axes[-2:] == [rank - 2, rank - 1]
        if merges and input.stride(-1) == 1 and input.stride(-2) > input.shape[-1]:
            input = input.as_strided(input.shape, (*input.stride()[:-2], input.shape[-1], 1))
        return right(input, dim, keepdim)

    def graph(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return right(input, dim, keepdim)

    return forward_by(value, graph) if faulty else graph


@fault(
    "mean",
    Kind.RANGE,
    lambda probe: probe.errors(randn(8192, dtype=torch.float16) + 20),
    dtypes=("float16",),
)
def mean_stores_the_sums_of_a_split_row_in_float16(faulty: bool) -> Kernel:
    """Rows of over 4,096 are split, and the workspace has the output's type."""

    def right(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return rounded_once(KERNELS["mean"])(input, dim, keepdim)

    def value(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        y, rows = right(input, dim, keepdim), _rows(input, dim)
        if rows.shape[-1] <= 4096:
            return y
        sums = torch.stack([part.sum(-1) for part in rows.double().split(4096, -1)])
        return (sums.to(y.dtype).double().sum(0) / rows.shape[-1]).reshape(y.shape)

    return forward_by(value, right) if faulty else right


def _var(input: Tensor, dim: Dims = None, **options: Any) -> Tensor:
    return rounded_once(KERNELS["var"])(input, dim, **options)


@fault(
    "var",
    Kind.CANCELLATION,
    lambda probe: probe.errors(randn(4, 3000) + 1000, 1),
    dtypes=("float32", "float16", "bfloat16"),
)
def var_merges_blocks_by_their_squared_means(faulty: bool) -> Kernel:
    """Each block of 1,024 is centred, so shorter rows are right."""

    def value(input: Tensor, dim: Dims = None, *, correction: float = 1, **options: Any) -> Tensor:
        y, rows = _var(input, dim, correction=correction, **options), wide(_rows(input, dim))
        if (count := rows.shape[-1]) <= 1024 or not y.numel():
            return y
        blocks = rows.split(1024, -1)
        within = sum(b.var(-1, correction=0) * b.shape[-1] for b in blocks)
        between = sum(b.mean(-1) ** 2 * b.shape[-1] for b in blocks) - rows.mean(-1) ** 2 * count
        return ((within + between.clamp(min=0)) / max(count - correction, 0)).reshape(y.shape)

    return forward_by(value, _var) if faulty else _var


@fault(
    "var",
    Kind.OPTION,
    lambda probe: probe.errors(randn(4, 6).requires_grad_(), 1, correction=2),
    dtypes=("float32", "float16", "bfloat16"),
)
def var_gradient_takes_the_correction_as_a_flag(faulty: bool) -> Kernel:
    """It is right for corrections of 0 and 1."""

    def graph(input: Tensor, dim: Dims = None, *, correction: float = 1, **options: Any) -> Tensor:
        return _var(input, dim, correction=int(correction != 0), **options)

    return forward_by(_var, graph) if faulty else _var


@fault(
    "logsumexp",
    Kind.NONFINITE,
    lambda probe: probe.errors(torch.cat([torch.full((2, 256), -torch.inf), randn(2, 9)], 1), 1),
)
def logsumexp_rescales_by_nan_after_a_masked_first_block(faulty: bool) -> Kernel:
    """The running maximum is still -inf after 256 elements. Wholly masked rows are guarded."""
    right = rounded_once(KERNELS["logsumexp"])

    def value(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
        y = right(input, dim, keepdim)
        masked = _rows(input, dim)[..., :256].isneginf().all(-1).reshape(y.shape)
        return y.masked_fill(masked & y.isfinite(), torch.nan)

    return forward_by(value, right) if faulty else right


@fault("softmax", Kind.RANGE, lambda probe: probe.errors(randn(2, 37) - 120, -1))
def softmax_counts_the_zeros_of_a_partial_vector_in_its_maximum(faulty: bool) -> Kernel:
    """The shift is then too small for a row that is far below zero, which underflows."""
    right = rounded_once(KERNELS["softmax"])

    def value(input: Tensor, dim: int) -> Tensor:
        y = right(input, dim)
        if _axes(input, dim) != [input.ndim - 1] or input.shape[-1] < 16:
            return y
        top = input.amax(-1, keepdim=True)
        terms = wide(input).exp()
        unshifted = (top < 0) & bool(input.shape[-1] % 16)
        return torch.where(unshifted, terms / terms.sum(-1, keepdim=True), y)

    return forward_by(value, right) if faulty else right


@fault(
    "cumsum",
    Kind.SIZE,
    lambda probe: probe.errors(torch.ones(2100, 2, dtype=torch.int32), 0),
    dtypes=("int32", "int64"),
)
def cumsum_down_columns_carries_only_the_previous_block(faulty: bool) -> Kernel:
    """It shows from the third block of 1,024 on, along any axis but the last."""

    def kernel(input: Tensor, dim: int) -> Tensor:
        y = input.cumsum(dim)
        if faulty and input.ndim > 1 and dim % input.ndim < input.ndim - 1:
            totals = y.movedim(dim, 0).clone()
            for start in range(2048, len(totals), 1024):
                y.movedim(dim, 0)[start : start + 1024] -= totals[start - 1025]
        return y

    return kernel


@fault(
    "amax",
    Kind.DTYPE,
    lambda probe: probe.errors(-torch.tensor([[2**40, 2**35]]), 1),
    dtypes=("int32", "int64"),
)
def amax_of_int64_starts_from_the_lowest_int32(faulty: bool) -> Kernel:
    def kernel(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        y = torch.amax(input, () if dim is None else dim, keepdim)
        return y.clamp(min=-(2**31)) if faulty and y.dtype is torch.int64 else y

    return kernel
