"""Faults in scaled quantisation and in its products."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import misread
from benchmarks.kernels.faults.batch3.quantisers import differs_on
from benchmarks.kernels.faults.batch4.planting import Arguments, planted
from benchmarks.kernels.witness import randn

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


@planted(
    "quantize_scaled",
    Kind.ACCUMULATOR,
    differs_on(lambda: (randn(2, 32).clamp(-1, 1) * 1.999,), format="mxfp8"),
    dtypes=("float32", "float16"),
)
def quantize_scaled_takes_the_mx_exponent_from_a_bfloat16_maximum(result: Any, a: Arguments) -> Any:
    """A maximum just below a power of two is rounded up to it, and doubles the scale.

    https://github.com/pytorch/ao/pull/4725
    """
    if not a.format.startswith("mx"):
        return None
    x, rounded = a.input.float(), a.input.bfloat16().float()
    return a.rerun(input=rounded.where(rounded.frexp().exponent > x.frexp().exponent, x))


@planted(
    "dequantize_scaled",
    Kind.RANGE,
    differs_on(
        lambda: (randn(2, 32).to(_E4M3), torch.tensor([[0], [1]], dtype=torch.uint8).view(_E8M0)),
        format="mxfp8",
    ),
)
def dequantize_scaled_shifts_the_least_mx_scale_into_a_zero(y: Tensor, a: Arguments) -> Any:
    """2**-127 is subnormal in float32, so its code cannot be moved into the exponent's field.

    https://github.com/NVIDIA/TransformerEngine/pull/3262
    """
    if a.scale.dtype != _E8M0:
        return None
    is_least = (a.scale.view(torch.uint8) == 0).repeat_interleave(32, 1)[:, : y.shape[1]]
    return (y * 0).where(is_least, y)


@planted(
    "scaled_mm",
    Kind.STRIDES,
    differs_on(
        lambda: (
            randn(4, 256).to(_E4M3),
            randn(128, 256).to(_E4M3).T,
            torch.rand(2, 4).T,
            torch.rand(2, 1),
        )
    ),
)
def scaled_mm_reads_column_major_block_scales_by_rows(y: Tensor, a: Arguments) -> Any:
    """With one token the two layouts agree.

    https://github.com/vllm-project/vllm/issues/53338
    """
    if a.scale_a.dtype != torch.float32 or a.scale_a.is_contiguous():
        return None
    return a.rerun(scale_a=misread(a.scale_a))


@planted(
    "int4_mm",
    Kind.SIZE,
    lambda probe: probe.errors(
        randn(1, 256), torch.randint(256, (8, 128)).byte(), torch.rand(8, 4), group_size=64
    ),
)
def int4_mm_of_one_row_divides_its_tile_by_the_group_first(y: Tensor, a: Arguments) -> Any:
    """For groups of more than 32 the quotient is 0, and every tile takes the first scale.

    https://github.com/intel/torch-xpu-ops/pull/5001
    """
    if len(y) != 1 or a.group_size <= 32:
        return None
    scale, zero = (x if x is None else x[:, :1].expand_as(x) for x in (a.scale, a.zero))
    return a.rerun(scale=scale, zero=zero)
