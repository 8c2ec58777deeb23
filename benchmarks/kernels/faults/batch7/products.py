"""Faults in products of matrices."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.faults.batch4.planting import Arguments, planted
from benchmarks.kernels.witness import Probe, randn


@planted("matmul", Kind.UNINITIALISED, lambda p: p.errors(randn(1, 3, 4), randn(2, 4, 5)))
def matmul_takes_its_batch_from_the_first_operand(y: Tensor, a: Arguments) -> Any:
    """Where that one is broadcast, only the first matrix is computed.

    https://github.com/openvinotoolkit/openvino/pull/37499
    """
    if a.input.ndim != a.other.ndim or y.ndim < 3 or a.input.shape[:-2] == y.shape[:-2]:
        return None
    written = torch.zeros_like(y)
    part = tuple(slice(n) for n in a.input.shape[:-2])
    written[part] = y.detach()[part]
    return joined(written, y)


def _deep_and_scaled(probe: Probe) -> list[float]:
    return probe.errors(randn(2, 2), randn(2, 1024), randn(1024, 2), alpha=2)


@planted("addmm", Kind.OPTION, _deep_and_scaled)
def addmm_split_in_depth_applies_alpha_twice(y: Tensor, a: Arguments) -> Any:
    """Each part is scaled, and so is their sum.

    https://github.com/NVIDIA/cutlass/issues/423
    """
    return joined(a.rerun(alpha=a.alpha**2), y) if len(a.mat2) >= 1024 else None


@planted("linear", Kind.SIZE, lambda p: p.errors(randn(2, 128), randn(3, 128), randn(3)))
def linear_stream_k_adds_no_bias_to_shared_tiles(y: Tensor, a: Arguments) -> Any:
    """Tiles of 128 beyond the last whole wave of 304 are shared out in steps of 64.

    https://github.com/ROCm/tritonBLAS/pull/67
    """
    if a.bias is None or a.weight.ndim != 2 or a.weight.shape[1] <= 64 or not y.numel():
        return None
    row, column = (torch.arange(n) // 128 for n in (y.numel() // y.shape[-1], y.shape[-1]))
    tiles = (row[:, None] * (column[-1] + 1) + column).view(y.shape)
    return joined(y.where(tiles < (tiles.max() + 1) // 304 * 304, a.rerun(bias=None)), y)


def _odd_rows(probe: Probe) -> list[float]:
    return probe.errors(randn(1, 130).half(), randn(3, 130).half())


@planted("linear", Kind.STRIDES, _odd_rows, dtypes=("float16",))
def linear_of_one_float16_row_loads_vectors_from_unaligned_weights(y: Tensor, a: Arguments) -> Any:
    """From a depth of 128 it loads four at once, and the hardware rounds the address down.

    https://github.com/ggml-org/llama.cpp/pull/25671
    """
    weight, depth = a.weight, a.weight.shape[-1]
    if y.dtype is not torch.float16 or weight.ndim != 2 or a.input.numel() != depth:
        return None
    if depth < 128 or not y.numel() or weight.stride(1) != 1 or not weight.stride(0) % 4:
        return None
    starts = torch.arange(len(weight)) * weight.stride(0) // 4 * 4
    memory = weight.detach().as_strided((int(starts[-1]) + depth,), (1,))
    return joined(a.rerun(weight=memory[starts[:, None] + torch.arange(depth)]), y)
