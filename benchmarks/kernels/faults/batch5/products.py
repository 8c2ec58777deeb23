"""Faults in matrix products."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    joined,
    spliced,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    reread,
    right,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS


@fault("matmul", Kind.SIZE, lambda p: p.errors(*torch.ones(2, 2**17, 1, 1)), dtypes=("float32",))
def matmul_computes_only_65535_matrices_of_a_batch(faulty: bool) -> Kernel:
    """The batch is a dimension of the grid, and the matrices past its limit stay zero.

    https://github.com/tensorflow/tensorflow/issues/29374
    """

    def change(y: Tensor, input: Tensor, other: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2]).numel()
        if batch <= 65535 or other.ndim < 3 or y.dtype is not torch.float32 or not y.numel():
            return y
        written = y.detach().reshape(batch, -1).clone()
        written[65535:] = 0
        return joined(written.view(y.shape), y)

    return changed(faulty, "matmul", change)


@fault("addmm", Kind.RAGGED, lambda p: p.errors(randn(2, 2), randn(2, 0), randn(0, 2), beta=2.0))
def addmm_without_depth_copies_its_input_unscaled(faulty: bool) -> Kernel:
    """The short cut for empty factors forgets beta.

    https://github.com/ml-explore/mlx/issues/2698
    """

    def change(y: Tensor, input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Tensor:
        return y if mat1.shape[1] else joined(input.expand(y.shape), y)

    return changed(faulty, "addmm", change)


@fault("linear", Kind.STRIDES, lambda p: p.errors(randn(2, 8), randn(12, 8)[::2]))
def linear_fast_path_takes_its_weight_for_contiguous(faulty: bool) -> Kernel:
    """It hands the weight's address to a library, without its strides.

    https://github.com/pytorch/pytorch/pull/161641
    """

    def change(y: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        if weight.is_contiguous():
            return y
        return joined(right("linear")(input, reread(weight), bias), y)

    return changed(faulty, "linear", change)


def _long_prefill(probe: Probe) -> list[float]:
    offs = torch.tensor([20_000, 32_801], dtype=torch.int32)
    return probe.errors(randn(32_801, 8), randn(2, 8, 8), offs=offs)


@fault("grouped_mm", Kind.OFFSETS, _long_prefill)
def grouped_mm_counts_the_remaining_rows_in_16_bits(faulty: bool) -> Kernel:
    """With a partial last tile, a tile that has 32,768 rows or more after its start stores none.

    https://github.com/ml-explore/mlx/pull/3922
    """

    def change(y: Tensor, mat_a: Tensor, mat_b: Tensor, offs: Any = None) -> Tensor:
        if (mat_a.ndim, mat_b.ndim) != (2, 3) or not len(y) % 64 or len(y) < 2**15:
            return y
        remaining = (len(y) - torch.arange(len(y)) // 32 * 32).short()
        return joined(y.masked_fill(remaining[:, None] <= 0, 0), y)

    return spliced(faulty, KERNELS["grouped_mm"], change)
