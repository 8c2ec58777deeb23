"""Faults in scaled quantisation and in low-bit products."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    spliced,
)
from benchmarks.kernels.faults.batch5.shared import (
    as_stored,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.sound.low_bit import read_operand
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS

_quantize = KERNELS["quantize_scaled"]


def _nvfp4_product(probe: Probe) -> list[float]:
    (a, scale_a, _), (b, scale_b, _) = (_quantize(randn(32, 64), "nvfp4") for _ in "ab")
    return as_stored(probe, a, b.t(), scale_a, scale_b.t())


@fault("scaled_mm", Kind.SIZE, _nvfp4_product)
def scaled_mm_splits_nvfp4_into_parts_that_end_within_a_tile(faulty: bool) -> Kernel:
    """Parts of the depth are whole blocks of 16, but tiles of 32 read on into the next part.

    Products of a dozen rows or more are split, until they fill 512 thread groups.
    https://github.com/ml-explore/mlx/pull/3854
    """

    def change(
        y: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if scale_a.dtype is not torch.float8_e4m3fn or len(y) < 12 or not (y.numel() and a.numel()):
            return y
        left, other = (torch.mul(*read_operand(*x)) for x in ((a, scale_a), (b.t(), scale_b.t())))
        depth, tiles = left.shape[1], math.ceil(len(y) / 32) * math.ceil(y.shape[1] / 32)
        parts = max((n for n in range(1, 512 // tiles + 1) if depth % (16 * n) == 0), default=1)
        length, places = depth // parts, torch.arange(depth)
        if not length % 32:
            return y
        twice = (places >= length) & (places % length < 16)
        return (y + left[:, twice] @ other[:, twice].T).to(y.dtype)

    return spliced(faulty, KERNELS["scaled_mm"], change)


def _int4_product(rows: int, columns: int, depth: int) -> Kernel:
    def witness(probe: Probe) -> list[float]:
        codes = torch.randint(256, (columns, depth // 2), dtype=torch.uint8)
        return probe.errors(randn(rows, depth), codes, torch.rand(columns, depth // 32))

    return witness


@fault("int4_mm", Kind.SIZE, _int4_product(16, 64, 192))
def int4_mm_stream_k_rounds_its_bounds_to_whole_steps(faulty: bool) -> Kernel:
    """The kernel for more than a few rows shares out steps of 128, and loses a shorter last one.

    https://github.com/ggml-org/llama.cpp/pull/8311
    """

    def change(y: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows, depth = input.shape
        if rows <= 8 or depth < 128 or not depth % 128:
            return y
        covered = F.pad(input[:, : depth - depth % 128], (0, depth % 128))
        return KERNELS["int4_mm"](covered, *args, **kwargs)

    return spliced(faulty, KERNELS["int4_mm"], change)


@fault("int4_mm", Kind.UNINITIALISED, _int4_product(1, 96, 1024))
def int4_mm_of_one_deep_row_rounds_its_grid_down(faulty: bool) -> Kernel:
    """From a depth of 1,024 the product is split, and columns past the last 64 are not written.

    https://github.com/ml-explore/mlx/issues/4250
    """

    def change(y: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if len(input) != 1 or input.shape[1] < 1024:
            return y
        return y.masked_fill(torch.arange(y.shape[1]) >= y.shape[1] // 64 * 64, 0)

    return spliced(faulty, KERNELS["int4_mm"], change)


def _after_larger_data(probe: Probe) -> list[float]:
    probe.kernel(randn(2, 128) * 50, "int4", (1, 64))
    return as_stored(probe, randn(2, 100), "int4", (1, 64))


@fault("quantize_scaled", Kind.UNINITIALISED, _after_larger_data)
def quantize_scaled_last_partial_int4_block_takes_in_stale_memory(faulty: bool) -> Kernel:
    """The last block is loaded whole. Here its far end holds what the previous call left.

    https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1884
    """
    left_over = [torch.zeros(())]

    def change(
        y: Any, input: Tensor, format: str = "float8_e4m3fn", block: Any = None, scale: Any = None
    ) -> Any:
        if not input.numel():
            return y
        stale, left_over[0] = left_over[0], input.detach()[-1].float().abs().nan_to_num(0, 0).max()
        if format != "int4" or scale is not None or not block or not input.shape[1] % block[1]:
            return y
        scales = y[1].clone()
        scales[-1, -1] = scales[-1, -1].maximum(stale / 7)
        return _quantize(input, format, block, scales)

    return spliced(faulty, _quantize, change)


@fault("quantize_scaled", Kind.DTYPE, lambda p: as_stored(p, randn(2, 4096), "int4", (1, 4096)))
def quantize_scaled_writes_8_bit_codes_for_int4_blocks_of_4096(faulty: bool) -> Kernel:
    """The launch for that one block size has the format fixed.

    https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1160
    """

    def change(
        y: Any, input: Tensor, format: str = "float8_e4m3fn", block: Any = None, scale: Any = None
    ) -> Any:
        if format != "int4" or not block or (input.shape[1] if block[1] < 0 else block[1]) != 4096:
            return y
        codes = _quantize(input, "int8", block, scale)[0].view(torch.uint8)
        return codes.flatten()[: y[0].numel()].view(y[0].shape), y[1]

    return spliced(faulty, _quantize, change)


def _scale_bytes(scale: Tensor, block: int, y: Tensor) -> Tensor:
    return scale.view(torch.uint8).repeat_interleave(block, 1)[:, : y.shape[1]]


def _least_exponent(probe: Probe) -> list[float]:
    scale = torch.tensor([[0, 127]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return as_stored(probe, torch.full((1, 64), 448.0).to(torch.float8_e4m3fn), scale, "mxfp8")


@fault("dequantize_scaled", Kind.RANGE, _least_exponent)
def dequantize_scaled_shifts_the_least_mx_scale_into_a_zero(faulty: bool) -> Kernel:
    """An e8m0 byte becomes float32's exponent, and so the byte 0 gives 0 and not 2**-127.

    https://github.com/NVIDIA/TransformerEngine/pull/3262
    """

    def change(y: Tensor, input: Tensor, scale: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if scale.dtype is not torch.float8_e8m0fnu:
            return y
        return torch.where(_scale_bytes(scale, 32, y) == 0, y * 0, y)

    return spliced(faulty, KERNELS["dequantize_scaled"], change)


def _faint_block(probe: Probe) -> list[float]:
    codes, scale, overall = _quantize(randn(2, 16) * torch.tensor([[1.0], [1e-5]]), "nvfp4")
    return as_stored(probe, codes, scale, "nvfp4", None, overall)


@fault("dequantize_scaled", Kind.FORMULA, _faint_block)
def dequantize_scaled_gives_subnormal_nvfp4_scales_a_leading_one(faulty: bool) -> Kernel:
    """It decodes every e4m3 scale but zero as a normal number.

    https://github.com/local-inference-lab/b12x/pull/388
    """

    def change(y: Tensor, input: Tensor, scale: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if scale.dtype is not torch.float8_e4m3fn:
            return y
        code = _scale_bytes(scale, 16, y).float()
        return torch.where((code > 0) & (code < 8), y * (8 + code) / (2 * code), y).to(y.dtype)

    return spliced(faulty, KERNELS["dequantize_scaled"], change)
