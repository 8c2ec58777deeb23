"""Faults in scaled quantisation and in low-bit products."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import (
    as_stored,
    reread,
)
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS

_quantize = KERNELS["quantize_scaled"]


def _product(rows: int, depth: int, format: str, *blocks: Any) -> Witness:
    def witness(probe: Probe) -> list[float]:
        left, other = (
            _quantize(randn(rows, depth) * torch.rand(rows, 1), format, block) for block in blocks
        )
        return as_stored(probe, left[0], other[0].t(), left[1], other[1].t())

    return witness


_blockwise = _product(4, 256, "float8_e4m3fn", (1, 128), (128, 128))


def _has_tile_scales(a: Arguments) -> bool:
    tiles = tuple(math.ceil(n / 128) for n in a.b.shape)
    is_float8 = a.b.is_floating_point() and a.scale_b.dtype is torch.float32
    return is_float8 and a.scale_a.ndim == 2 and a.scale_b.shape == tiles


@planted("scaled_mm", Kind.SIZE, _blockwise)
def scaled_mm_in_steps_of_64_never_advances_its_scales(y: Tensor, a: Arguments) -> Any:
    """The step over the block's depth rounds to 0. Here it is the tuning for up to 64 rows.

    https://github.com/sgl-project/sglang/pull/20819
    """
    if not _has_tile_scales(a) or len(y) > 64:
        return None
    scale_a, scale_b = a.scale_a[:, :1].expand_as(a.scale_a), a.scale_b[:1].expand_as(a.scale_b)
    return a.rerun(scale_a=scale_a, scale_b=scale_b)


@planted("scaled_mm", Kind.DTYPE, _blockwise)
def scaled_mm_rounds_tile_scales_up_to_powers_of_two(y: Tensor, a: Arguments) -> Any:
    """The hardware takes only those, and the codes are not quantised again.

    https://github.com/huggingface/transformers/issues/47030
    """
    if not _has_tile_scales(a):
        return None
    return a.rerun(scale_a=a.scale_a.log2().ceil().exp2(), scale_b=a.scale_b.log2().ceil().exp2())


@planted("scaled_mm", Kind.STRIDES, _product(40, 96, "mxfp4", None, None))
def scaled_mm_steps_over_32_rows_of_mxfp4_scales_by_a_padded_width(y: Tensor, a: Arguments) -> Any:
    """The first 32 rows are right, and so is any depth that is a multiple of 256.

    https://github.com/ROCm/aiter/pull/2900
    """
    scales = a.scale_a
    if a.a.dtype is not torch.uint8 or scales.dtype is not torch.float8_e8m0fnu:
        return None
    (rows, width), stored = scales.shape, scales.view(torch.uint8).flatten()
    if rows <= 32 or not width % 8:
        return None
    shifts = torch.arange(rows)[:, None] // 32 * 32 * (-width % 8)
    places = torch.arange(rows * width).view(rows, width) + shifts
    read = F.pad(stored, (0, 1), value=127)[places.clamp(max=len(stored))]
    return a.rerun(scale_a=read.view(scales.dtype))


def _partial_group(probe: Probe) -> list[float]:
    codes = torch.randint(256, (4, 24), dtype=torch.uint8)
    return probe.errors(randn(2, 48), codes, torch.rand(4, 2))


@planted("int4_mm", Kind.STRIDES, _partial_group)
def int4_mm_mistakes_the_length_of_a_row_with_a_partial_group(y: Tensor, a: Arguments) -> Any:
    """The kernel and the packing disagree on whether the last group is padded.

    https://github.com/ROCm/hip-ep/pull/588
    """
    if not a.input.shape[1] % a.group_size:
        return None
    strides = a.scale.shape[1] * a.group_size // 2, 1
    return joined(a.rerun(weight=reread(a.weight.contiguous(), strides)), y)


def _beyond_calibration(probe: Probe) -> list[float]:
    return as_stored(probe, randn(2, 32) * 10, "nvfp4", None, torch.tensor(1e-3))


@planted("quantize_scaled", Kind.RANGE, _beyond_calibration)
def quantize_scaled_nvfp4_block_scales_overflow_to_nan(y: Any, a: Arguments) -> Any:
    """Under a static global scale they can pass 448, and the cast does not saturate.

    https://github.com/NVIDIA/Model-Optimizer/issues/1633
    """
    if a.format != "nvfp4" or a.scale is None or not a.input.numel():
        return None
    blocks = F.pad(a.input.float(), (0, -a.input.shape[1] % 16)).unflatten(1, (-1, 16))
    is_over = blocks.abs().amax(2) / 6 / a.scale > 464
    return y[0], y[1].view(torch.uint8).masked_fill(is_over, 0x7F).view(y[1].dtype), y[2]


def _transposed(probe: Probe) -> list[float]:
    return as_stored(probe, randn(256, 4).T, "float8_e4m3fn", (1, 128))


@planted("quantize_scaled", Kind.STRIDES, _transposed)
def quantize_scaled_in_float8_blocks_takes_its_input_for_contiguous(y: Any, a: Arguments) -> Any:
    """The kernels for a whole tensor and for whole rows are right.

    https://github.com/ROCm/aiter/pull/5177
    """
    if not a.format.startswith("float8") or a.block is None or -1 in a.block:
        return None
    return None if a.input.is_contiguous() else a.rerun(input=reread(a.input))


def _partial_tile(probe: Probe) -> list[float]:
    codes = randn(200, 8).to(torch.float8_e4m3fn)
    return as_stored(probe, codes, torch.tensor([[1.0], [3.0]]), "float8_e4m3fn", (128, 128))


@planted("dequantize_scaled", Kind.SIZE, _partial_tile)
def dequantize_scaled_derives_its_block_from_the_two_shapes(y: Tensor, a: Arguments) -> Any:
    """With a partial last block the quotient is too small.

    https://github.com/NVIDIA/TensorRT-Model-Connect/pull/1115
    """
    if not a.format.startswith("float8") or a.block is None or not y.numel():
        return None
    rows, columns = (
        torch.arange(n) // math.ceil(n / blocks)
        for n, blocks in zip(y.shape, a.scale.shape, strict=True)
    )
    return (a.input.double() * a.scale[rows[:, None], columns]).to(y.dtype)
