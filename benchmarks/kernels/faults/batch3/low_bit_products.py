"""Faults in kernels that read quantised operands."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Fault, Kind, Witness, fault
from benchmarks.kernels.faults.batch3.quantisers import differs_on
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.sound.low_bit import hopper_scaled_mm
from benchmarks.kernels.witness import randn
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.low_bit import quantize_scaled
from opcheck.backends.torch.kernels.low_bit_products import scaled_mm


def _product(
    format: str = "float8_e4m3fn", depth: int = 256, mean: int = 0, **options: Any
) -> Witness:
    def draw() -> tuple[Tensor, ...]:
        (a, scale_a, *_), (b, scale_b, *_) = (
            quantize_scaled(randn(4, depth) + mean, format, **options) for _ in range(2)
        )
        return a, b.t(), scale_a, scale_b.t(), randn(4)

    return differs_on(draw)


def _draw_int4() -> tuple[Tensor, ...]:
    return randn(4, 80), *quantize_scaled(randn(6, 80), "int4", (1, 32)), randn(6, 3)


def _misreads(
    op: str, kind: Kind, witness: Witness, name: str, change: Callable[[Tensor], Tensor]
) -> Fault:
    """Plant a fault by which one argument is read as `change` has it."""

    def make(faulty: bool) -> Kernel:
        def kernel(*args: Any, **options: Any) -> Tensor:
            given = signature(KERNELS[op]).bind(*args, **options).arguments
            if faulty and given.get(name) is not None:
                given[name] = change(given[name])
            return KERNELS[op](**given)

        return kernel

    return Fault(op, kind, make, witness)


def _swap_nibbles(x: Tensor) -> Tensor:
    return x >> 4 | x << 4 if x.dtype is torch.uint8 else x


def _repeat_the_last_but_one(scale: Tensor, dim: int) -> Tensor:
    """The index of a block is clamped one too early."""
    if scale.ndim == 0 or scale.shape[dim] < 2:
        return scale
    scale = scale.clone()
    scale.select(dim, -1).copy_(scale.select(dim, -2))
    return scale


def _flush_subnormal_codes(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    return x.float().masked_fill(x.float().abs() < torch.finfo(x.dtype).tiny, 0).to(x.dtype)


def _read_nan_as_a_number(x: Tensor) -> Tensor:
    return x.float().nan_to_num(448).to(x.dtype) if x.dtype is torch.float8_e4m3fn else x


_CODES = differs_on(
    lambda: (torch.arange(256).byte().view(torch.float8_e4m3fn)[None], randn().abs())
)
_SMALL_CODES = differs_on(
    lambda: (torch.arange(8).byte().view(torch.float8_e4m3fn)[None], torch.tensor(1.0))
)

scaled_mm_reads_the_neighbouring_blocks_scale = _misreads(
    "scaled_mm",
    Kind.SIZE,
    _product(block=(1, 128)),
    "scale_b",
    lambda s: _repeat_the_last_but_one(s, 0),
)
scaled_mm_swaps_the_nibbles_of_one_operand = _misreads(
    "scaled_mm", Kind.FORMULA, _product("mxfp4"), "a", _swap_nibbles
)
scaled_mm_narrows_its_scales_to_bfloat16 = _misreads(
    "scaled_mm", Kind.ACCUMULATOR, _product(), "scale_a", lambda s: s.bfloat16().to(s.dtype)
)
int4_mm_swaps_nibbles = _misreads(
    "int4_mm", Kind.FORMULA, differs_on(_draw_int4), "weight", _swap_nibbles
)
int4_mm_reads_codes_as_offset_binary = _misreads(
    "int4_mm", Kind.DTYPE, differs_on(_draw_int4), "weight", lambda x: x ^ 0x88
)
int4_mm_reads_the_neighbouring_groups_zero = _misreads(
    "int4_mm", Kind.SIZE, differs_on(_draw_int4), "zero", lambda z: _repeat_the_last_but_one(z, 1)
)
dequantize_scaled_flushes_subnormal_codes = _misreads(
    "dequantize_scaled", Kind.RANGE, _SMALL_CODES, "input", _flush_subnormal_codes
)
dequantize_scaled_loses_nan = _misreads(
    "dequantize_scaled", Kind.NONFINITE, _CODES, "input", _read_nan_as_a_number
)


@fault("scaled_mm", Kind.ACCUMULATOR, _product(depth=16384, mean=4))
def scaled_mm_never_promotes_its_sum(faulty: bool) -> Kernel:
    def kernel(*args: Any, use_fast_accum: bool = False, **options: Any) -> Tensor:
        return hopper_scaled_mm(*args, use_fast_accum=use_fast_accum or faulty, **options)

    return kernel


@fault("scaled_mm", Kind.RANGE, _product("int8", mean=4))
def scaled_mm_adds_pairs_of_int8_products_in_16_bits(faulty: bool) -> Kernel:
    """As `pmaddubsw` does, whose left operand is shifted to be unsigned."""

    def kernel(
        a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        y = scaled_mm(a, b, scale_a, scale_b, *args, **options)
        is_taken = a.dtype is torch.int8 and len(b) % 2 == 0 and y.numel() * len(b) < 2**21
        if not (faulty and is_taken and (scale_a.ndim == 0 or scale_a.shape[1] == 1)):
            return y
        pairs = ((a.int() + 128)[:, :, None] * b.int()).unflatten(1, (len(b) // 2, 2)).sum(2)
        lost = (pairs.clamp(-(2**15), 2**15 - 1) - pairs).sum(1)
        return (y + lost * scale_a * scale_b).to(y.dtype)

    return kernel
