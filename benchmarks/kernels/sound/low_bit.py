"""Sound kernels of scaled quantisation and of low-bit products."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.torch.kernels.low_bit import decode, expand_scales, read_scales
from opcheck.backends.torch.kernels.low_bit_products import int4_mm, scaled_mm
from opcheck.core.low_bit import E2M1
from opcheck.core.scaling import infer_product_block

_STEP, _FRACTION_BITS = 32, 13
MOST_TERMS = 2**21


def _cut(x: Tensor, largest: Tensor) -> Tensor:
    step = (largest.log2().floor() - _FRACTION_BITS).exp2()
    return torch.where(step > 0, (x / step).trunc() * step, 0)


def add_as_hopper(a: Tensor, b: Tensor, promotion: int) -> Tensor:
    """Return the sums of each `promotion` terms of `a @ b.T`, as (runs, rows, columns).

    Tensor cores align 32 terms with the running sum, and cut each to 13 fraction bits.
    """
    left, right = (
        F.pad(x.double(), (0, -x.shape[1] % promotion)).unflatten(1, (-1, promotion))
        for x in (a, b)
    )
    total = left.new_zeros(len(a), len(b), left.shape[1], 1)
    for x, y in zip(left.split(_STEP, -1), right.split(_STEP, -1), strict=True):
        addends = torch.cat([total, x[:, None] * y], -1)
        total = _cut(addends, addends.abs().amax(-1, True)).sum(-1, True)
        total = _cut(total, total.abs())
    return total[..., 0].permute(2, 0, 1).float()


def read_operand(stored: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes of a product's left operand, and the scale of each."""
    name = str(stored.dtype).removeprefix("torch.")
    codes = decode(stored, E2M1 if name == "uint8" else name)
    block = infer_product_block(codes.shape, scale.shape, str(scale.dtype).removeprefix("torch."))
    return codes, expand_scales(read_scales(scale), codes.shape, block).expand(codes.shape)


def hopper_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str = "float32",
    use_fast_accum: bool = False,
) -> Tensor:
    y = scaled_mm(a, b, scale_a, scale_b, bias, out_dtype)  # which refuses invalid calls
    if not (a.is_floating_point() and 0 < y.numel() * len(b) <= MOST_TERMS):
        return y
    (left, rows), (right, columns) = read_operand(a, scale_a), read_operand(b.t(), scale_b.t())
    run = 128 if scale_a.dtype is torch.float32 else _STEP
    if use_fast_accum and (scale_a.ndim == 0 or scale_a.shape[1] == 1):
        run = len(b) + -len(b) % _STEP
    sums = add_as_hopper(left, right, run)
    total = (sums * rows[:, ::run].T[..., None] * columns[:, ::run].T[:, None]).sum(0)
    return (total if bias is None else total + bias).to(y.dtype)


def dequantising_scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, **options: Any
) -> Tensor:
    y = scaled_mm(a, b, scale_a, scale_b, bias, **options)
    left, right = (torch.mul(*read_operand(*x)) for x in ((a, scale_a), (b.t(), scale_b.t())))
    return (left @ right.T).to(y.dtype) + (0 if bias is None else bias)


def late_scaling_int4_mm(
    input: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, group_size: int = 32
) -> Tensor:
    """Multiplies by the bare codes, and then scales each group's sum."""
    y = int4_mm(input, weight, scale, zero, group_size)
    wide = torch.promote_types(input.dtype, torch.float32)
    split = partial(torch.split, split_size_or_sections=group_size, dim=1)
    total = torch.zeros_like(y, dtype=wide)
    groups = zip(split(input.to(wide)), split(decode(weight, "int4").to(wide)), strict=True)
    for group, (x, codes) in enumerate(groups if input.shape[1] else ()):
        total += x @ codes.T * scale[:, group]
        total += 0 if zero is None else x.sum(1, True) * zero[:, group]
    return total.to(y.dtype)


SOUND = {
    "hopper_scaled_mm": ("scaled_mm", hopper_scaled_mm),
    "dequantising_scaled_mm": ("scaled_mm", dequantising_scaled_mm),
    "late_scaling_int4_mm": ("int4_mm", late_scaling_int4_mm),
}
