"""Faults in scaled quantisation and in low-bit products."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.splicing import joined, spliced
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    is_power_of_two,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import as_stored
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS

_quantize = KERNELS["quantize_scaled"]


def _product(rows: int, columns: int, depth: int, *scheme: Any, **options: Any) -> Witness:
    def witness(probe: Probe) -> list[float]:
        left, other = (_quantize(randn(n, depth), *scheme) for n in (rows, columns))
        return as_stored(probe, left[0], other[0].t(), left[1], other[1].t(), **options)

    return witness


@planted("scaled_mm", Kind.RANGE, _product(4, 4, 128, out_dtype="float16"))
def scaled_mm_narrows_its_sums_to_float16_before_it_scales_them(y: Tensor, a: Arguments) -> Any:
    """Only the overflow is planted, for the scales that the epilogue applies.

    https://github.com/vllm-project/vllm/pull/37135
    """
    scales = torch.atleast_2d(a.scale_a, a.scale_b.t())
    if y.dtype is not torch.float16 or not a.a.is_floating_point():
        return None
    if any(x.dtype is not torch.float32 or x.shape[1] != 1 for x in scales):
        return None
    sums = (a.a.float() @ a.b.float()).half()
    return sums.where(sums.isinf(), y)


@planted("scaled_mm", Kind.STRIDES, _product(128, 256, 256, "float8_e4m3fn", (128, 128)))
def scaled_mm_takes_the_depth_of_tile_scales_for_padded_to_four(y: Tensor, a: Arguments) -> Any:
    """The library steps by a multiple of four from one column of scales to the next.

    https://github.com/pytorch/ao/pull/4229
    """
    deep, across = tiles = tuple(math.ceil(n / 128) for n in a.b.shape)
    if a.scale_b.dtype is not torch.float32 or a.scale_b.shape != tiles or not deep % 4:
        return None
    stored = F.pad(a.scale_b.t().flatten(), (0, across * (-deep % 4)))
    return a.rerun(scale_b=stored.view(across, deep + -deep % 4)[:, :deep].t())


def _faint_weights(probe: Probe) -> list[float]:
    left = _quantize(randn(2, 32), "nvfp4")
    other = _quantize(randn(2, 32) / 50, "nvfp4", None, torch.tensor(1.0))
    return as_stored(probe, left[0], other[0].t(), left[1], other[1].t(), out_dtype="bfloat16")


@planted("scaled_mm", Kind.RANGE, _faint_weights)
def scaled_mm_in_bfloat16_loses_the_weights_small_nvfp4_scales(y: Tensor, a: Arguments) -> Any:
    """Widening assumes a leading bit that the subnormal scales lack, and they underflow.

    https://github.com/vllm-project/vllm/pull/34577
    """
    if y.dtype is not torch.bfloat16 or a.scale_b.dtype is not torch.float8_e4m3fn:
        return None
    scales = a.scale_b.float()
    return a.rerun(scale_b=scales.masked_fill(scales < 2**-6, 0).to(a.scale_b.dtype))


def _after_a_deeper_product(probe: Probe) -> list[float]:
    _product(2, 8, 1024, "mxfp4")(probe)
    return _product(2, 8, 768, "mxfp4")(probe)


@fault("scaled_mm", Kind.UNINITIALISED, _after_a_deeper_product)
def scaled_mm_of_few_mxfp4_rows_adds_splits_that_never_ran(faulty: bool) -> Kernel:
    """Splits of 256 are summed up to a power of two. The rest hold the last call's result.

    https://github.com/ROCm/aiter/issues/3737
    """
    left_over = [torch.zeros(1)]

    def change(y: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not y.numel():
            return y
        stale, left_over[0] = left_over[0], y.detach().flatten().clone()
        if a.dtype is not torch.uint8 or scale_a.dtype is not torch.float8_e8m0fnu:
            return y
        if len(y) > 16 or is_power_of_two(math.ceil(2 * a.shape[1] / 256)):
            return y
        return (y + stale[torch.arange(y.numel()) % len(stale)].view(y.shape)).to(y.dtype)

    return spliced(faulty, KERNELS["scaled_mm"], change)


def _one_row(depth: int, group: int, dtype: torch.dtype) -> Witness:
    def witness(probe: Probe) -> list[float]:
        codes = torch.randint(256, (8, depth // 2), dtype=torch.uint8)
        scales = torch.rand(8, depth // group).to(dtype)
        return probe.errors(randn(1, depth, dtype=dtype), codes, scales, None, group)

    return witness


@planted("int4_mm", Kind.SIZE, _one_row(512, 64, torch.bfloat16), dtypes=("bfloat16",))
def int4_mm_of_one_bfloat16_row_sums_only_eight_lanes(y: Tensor, a: Arguments) -> Any:
    """The compiler chose a narrower subgroup for this type. Each lane has 32 terms of 1,024.

    https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1932
    """
    rows, depth = a.input.shape
    if y.dtype is not torch.bfloat16 or rows != 1 or depth <= 256:
        return None
    return joined(a.rerun(input=a.input.masked_fill(torch.arange(depth) % 1024 >= 256, 0)), y)


@planted("int4_mm", Kind.SIZE, _one_row(128, 64, torch.float32))
def int4_mm_of_one_row_has_one_group_for_a_whole_tile(y: Tensor, a: Arguments) -> Any:
    """Groups narrower than the tile of 128 take the first one's scale and zero.

    https://github.com/naver-aics/lut-gemm/issues/4
    """
    if len(y) != 1 or a.group_size >= 128:
        return None
    first = torch.arange(a.scale.shape[1]) * a.group_size // 128 * 128 // a.group_size
    zero = None if a.zero is None else a.zero[:, first]
    return joined(a.rerun(scale=a.scale[:, first], zero=zero), y)


@planted("quantize_scaled", Kind.FORMULA, lambda p: as_stored(p, randn(4, 64), "mxfp4"))
def quantize_scaled_divides_mxfp4_by_a_scale_that_is_no_power_of_two(y: Any, a: Arguments) -> Any:
    """The codes are for the exact scale, and the rounded one is stored.

    https://github.com/kekzl/imp/pull/250
    """
    if a.format != "mxfp4" or not a.input.numel():
        return None
    width = a.input.shape[1]
    blocks = F.pad(a.input.float(), (0, -width % 32)).unflatten(1, (-1, 32))
    steps = (blocks / blocks.abs().amax(2, True) * 6).nan_to_num(0)
    return a.rerun(input=steps.flatten(1)[:, :width])[0], y[1]
