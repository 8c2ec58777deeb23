"""Scaled quantisation, composed of PyTorch's casts and integer operations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.state_spaces import require_shape
from opcheck.core.low_bit import E2M1, E8M0
from opcheck.core.scaling import (
    E4M3,
    LEAST_AMAX,
    RANGES,
    Block,
    Scheme,
    count_blocks,
    get_scheme,
    resolve_block,
)

_E8M0_BIAS, _FLOAT32_FRACTION_BITS = 127, 23


def decode(stored: Tensor, codes: str) -> Tensor:
    """Return the float32 values of a matrix of codes."""
    scheme = Scheme(codes)
    if stored.dtype != getattr(torch, scheme.dtype) or stored.ndim != 2:
        raise ValueError(f"codes of {codes} must be a matrix of {scheme.dtype}")
    if not scheme.is_packed:
        return stored.float()
    nibbles = torch.stack([stored & 15, stored >> 4], -1).flatten(1).float()
    if codes != E2M1:
        return nibbles.where(nibbles < 8, nibbles - 16)
    index = nibbles % 8
    size = (index / 2).maximum(index - 2).maximum(2 * index - 8)
    return size.where(nibbles < 8, -size)


def _encode(steps: Tensor, scheme: Scheme) -> Tensor:
    steps = steps.clamp(*RANGES[scheme.codes])  # PyTorch's casts may overflow to NaN
    if scheme.codes == E2M1:
        size = steps.abs()
        index = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4)
        steps = index + 8 * steps.signbit()
    elif scheme.codes.startswith("int"):
        steps = steps.round()
    if not scheme.is_packed:
        return steps.to(getattr(torch, scheme.dtype))
    nibbles = (steps % 16).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def read_scales(scale: Tensor) -> Tensor:
    if scale.dtype is not torch.float8_e8m0fnu:
        return scale.float()
    return scale.view(torch.uint8).to(torch.float32).sub(_E8M0_BIAS).exp2()


def expand_scales(scale: Tensor, shape: torch.Size, block: Block) -> Tensor:
    """Repeat each block's scale for its elements."""
    require_shape("the scales", scale, *count_blocks(shape, block))
    if block is None:
        return scale
    rows, columns = resolve_block(shape, block)
    return scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def _find_amax(x: Tensor, block: Block) -> Tensor:
    counts, (rows, columns) = count_blocks(x.shape, block), resolve_block(x.shape, block)
    if not x.numel():
        return x.new_zeros(counts)
    padded = F.pad(x.abs(), (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3)).view(counts)


def _fit_scale(x: Tensor, block: Block, largest: float) -> Tensor:
    return _find_amax(x, block).clamp(LEAST_AMAX) / largest


def quantize_scaled(
    input: Tensor, format: str = E4M3, block: Block = None, scale: Tensor | None = None
) -> tuple[Tensor, ...]:
    scheme, x, rest = get_scheme(format, block), input.float(), []
    if x.ndim != 2 or (scheme.is_packed and x.shape[1] % 2):
        raise ValueError("input must be a matrix, and have an even number of columns for 4 bits")
    if scheme.scales == E8M0:
        if scale is not None:
            raise ValueError(f"{format} takes no static scale")
        exponents = _find_amax(x, scheme.block).view(torch.int32) >> _FLOAT32_FRACTION_BITS
        exponents = (exponents - int(math.log2(scheme.largest))).clamp(0)
        scale = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
        # The least scale is a subnormal float32, which may be flushed, but its inverse is not.
        inverse = (2 * _E8M0_BIAS - exponents) << _FLOAT32_FRACTION_BITS
        steps = x * expand_scales(inverse.view(torch.float32), x.shape, scheme.block)
    elif scheme.scales == E4M3:
        largest = Scheme(E4M3).largest * scheme.largest
        require_shape("scale", scale)
        rest = [_fit_scale(x, None, largest) if scale is None else scale.clone()]
        scale = _encode(_find_amax(x, scheme.block) / scheme.largest / rest[0], Scheme(E4M3))
        divisor = expand_scales(scale.float() * rest[0], x.shape, scheme.block)
        steps = (x / divisor).where(divisor != 0, 0)
    else:
        scale = _fit_scale(x, scheme.block, scheme.largest) if scale is None else scale.clone()
        steps = x / expand_scales(scale, x.shape, scheme.block)
    return _encode(steps, scheme), scale, *rest


def dequantize_scaled(
    input: Tensor,
    scale: Tensor,
    format: str = E4M3,
    block: Block = None,
    global_scale: Tensor | None = None,
    out_dtype: str = "float32",
) -> Tensor:
    scheme, dtype = get_scheme(format, block), getattr(torch, out_dtype)
    wide = torch.promote_types(dtype, torch.float32)
    codes, scale = decode(input, scheme.codes), read_scales(scale).to(wide)
    scale = scale if global_scale is None else scale * global_scale
    return (codes.to(wide) * expand_scales(scale, codes.shape, scheme.block)).to(dtype)


LOW_BIT: dict[str, Kernel] = {
    "quantize_scaled": quantize_scaled,
    "dequantize_scaled": dequantize_scaled,
}
