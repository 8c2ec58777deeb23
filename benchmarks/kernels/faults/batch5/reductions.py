"""Faults in reductions and scans."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import is_dense
from benchmarks.kernels.faults.batch1.splicing import (
    joined,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    is_column_major,
    list_axes,
    reread,
    reverse_axes,
    right,
)
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import randn


@fault("softmax", Kind.STRIDES, lambda p: p.errors(randn(4, 4)[:, :2], -1))
def softmax_takes_sliced_rows_for_packed_ones(faulty: bool) -> Kernel:
    """It asks only whether the last axis has a stride of 1, and misses gaps between rows.

    https://github.com/ml-explore/mlx/issues/657
    """

    def change(y: Tensor, input: Tensor, dim: int) -> Tensor:
        is_last = input.ndim > 1 and dim % input.ndim == input.ndim - 1
        if not (is_last and input.stride(-1) == 1) or is_dense(input) or 0 in input.stride():
            return y
        return joined(right("softmax")(reread(input), dim), y)

    return changed(faulty, "softmax", change)


@fault("log_softmax", Kind.SIZE, lambda p: p.errors(randn(2, 100_001), -1))
def log_softmax_of_very_long_rows_takes_one_logarithm_too_many(faulty: bool) -> Kernel:
    """A last axis of more than 100,000 has a kernel of its own, with a stray logarithm.

    https://github.com/PaddlePaddle/Paddle/pull/53654
    """

    def change(y: Tensor, input: Tensor, dim: int) -> Tensor:
        if not y.numel() or not y.ndim or dim % y.ndim != y.ndim - 1 or y.shape[-1] <= 100_000:
            return y
        shifted = wide(input) - input.amax(-1, True)
        return joined((shifted - shifted.logsumexp(-1, True).log()).to(y.dtype), y)

    return changed(faulty, "log_softmax", change)


@fault("logsumexp", Kind.NONFINITE, lambda p: p.errors(torch.tensor([[math.inf, 2, 3]]), 1))
def logsumexp_subtracts_an_infinite_maximum(faulty: bool) -> Kernel:
    """A row that holds +inf gives NaN.

    https://github.com/ml-explore/mlx/issues/576
    """

    def change(y: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return joined(y.masked_fill(y == math.inf, math.nan), y)

    return changed(faulty, "logsumexp", change)


@fault("sum", Kind.STRIDES, lambda p: p.errors(reverse_axes(randn(30, 20, 10)), 0))
def sum_of_column_major_input_writes_its_results_in_that_order(faulty: bool) -> Kernel:
    """Over leading axes it writes one result after the other, into a row-major output.

    https://github.com/cupy/cupy/pull/4062
    """

    def change(y: Tensor, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        axes = list_axes(input, dim)
        if input.ndim < 3 or not is_column_major(input) or axes != list(range(len(axes))):
            return y
        return joined(reverse_axes(y).reshape(y.shape), y)

    return changed(faulty, "sum", change)


@fault("amax", Kind.SIZE, lambda p: p.errors(randn(1, 1, 2, 8, 4), 2))
def amax_of_five_axes_splits_its_index_by_the_wrong_sizes(faulty: bool) -> Kernel:
    """Strided reductions have an indexer for each rank up to 4, and a faulty general one.

    https://github.com/huggingface/candle/pull/3873
    """

    def change(y: Tensor, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        if input.ndim < 5 or not input.numel():
            return y
        axes = list_axes(input, dim)
        moved = input.detach().movedim(axes, list(range(-len(axes), 0)))
        if moved.is_contiguous():
            return y
        return joined(reverse_axes(moved).reshape(y.numel(), -1).amax(1).view(y.shape), y)

    return changed(faulty, "amax", change)


@fault("cumsum", Kind.SIZE, lambda p: p.errors(randn(2, 256, 256), 0))
def cumsum_launches_nothing_for_more_than_65535_columns(faulty: bool) -> Kernel:
    """The axes after the scanned one make the grid's second dimension, which has a limit.

    https://github.com/PaddlePaddle/Paddle/pull/43722
    """

    def change(y: Tensor, input: Tensor, dim: int) -> Tensor:
        columns = y.shape[dim % max(y.ndim, 1) + 1 :].numel()
        return joined(torch.zeros_like(y), y) if columns > 65535 else y

    return changed(faulty, "cumsum", change)


@fault("argmax", Kind.STRIDES, lambda p: p.errors(torch.tensor([[3.0, 4], [1, 2]]).T))
def argmax_of_a_whole_column_major_tensor_counts_in_memory_order(faulty: bool) -> Kernel:
    """It sorts the axes by stride, which is harmless for every reduction but one of indices.

    https://github.com/cupy/cupy/issues/4061
    """

    def change(y: Tensor, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        is_struck = dim is None and is_column_major(input)
        return right("argmax")(reverse_axes(input), None, keepdim) if is_struck else y

    return changed(faulty, "argmax", change)
