"""PyTorch's low-bit products and fake quantisers, in steps that take any shape and device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.core.errors import Unmodelled
from opcheck.core.low_bit import E2M1, decode_nibbles
from opcheck.reference.frontends.aten.footprint import size_watcher
from opcheck.reference.frontends.aten.shadow_storage import PAIRS, ShadowStorage

aten: Any = torch.ops.aten
_DEQUANTISE = "Multiply each operand by its scales in float32, and then use @"
# By the dtype of a block's scale, the block's length: that of the MX formats, and NVFP4's.
_BLOCKS = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}
# Such scales are stored in tiles of this many rows and blocks. Float32 ones have square blocks.
_TILE_ROWS, _TILE_BLOCKS = 128, 4
# In `F.ScalingType`, the recipes from this one on have blocks of 128.
_FIRST_OF_128 = 4


def multiply_integers(shadows: ShadowStorage, a: Tensor, b: Tensor) -> Tensor:
    """Run `_int_mm`, which is exact."""
    if not (
        a.ndim == b.ndim == 2 and a.dtype in (torch.int8, torch.uint8) and b.dtype is torch.int8
    ):
        raise TypeError("torch._int_mm takes an int8 or uint8 matrix, and an int8 one")
    if watcher := size_watcher.get():
        watcher(max(a.numel(), b.numel(), len(a) * b.shape[1]), shadows)
    rows = shadows.read(a) @ shadows.read(b)
    is_tested = any(shadow.is_tested for shadow in map(shadows.find, (a, b)) if shadow)
    return shadows.create(rows[0], torch.int32, rows, is_tested)


def _multiply_scaled(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,  # PyTorch ignores it too
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,  # only the kernel's `Precision` declares that
) -> Tensor:
    scale_b = scale_b if scale_b.dtype in _BLOCKS else scale_b.t()
    return _finish(_scale(a, [scale_a]) @ _scale(b.t(), [scale_b]).t(), bias, out_dtype or a.dtype)


def _multiply_by_recipes(
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    is_tiled = scale_a[0].dtype not in _BLOCKS or (any(swizzle_a) and any(swizzle_b))
    if max(*recipe_a, *recipe_b) >= _FIRST_OF_128 or contraction_dim or not is_tiled:
        raise Unmodelled("scaled_mm with these recipes", _DEQUANTISE)
    scale_b = [x if x.dtype in _BLOCKS else x.t() for x in scale_b]
    return _finish(_scale(a, scale_a) @ _scale(b.t(), scale_b).t(), bias, out_dtype or a.dtype)


def _finish(y: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    y = y if bias is None else y + bias
    if dtype.itemsize == 1:
        y = y.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return y.to(dtype)


def _scale(codes: Tensor, scales: Sequence[Tensor]) -> Tensor:
    """Return the values of a matrix whose rows are summed over."""
    x = _decode_pairs(codes) if codes.dtype is PAIRS else codes.float()
    for scale in scales:
        x = x * _spread(scale, *x.shape)
    return x


def _decode_pairs(pairs: Tensor) -> Tensor:
    packed = pairs.view(torch.uint8).long()
    table = torch.tensor(decode_nibbles(np.arange(16.0), E2M1), dtype=torch.float32)
    return table[torch.stack([packed & 15, packed >> 4], -1).flatten(1)]


def _spread(scale: Tensor, rows: int, depth: int) -> Tensor:
    """Return scales that broadcast over a matrix."""
    if block := _BLOCKS.get(scale.dtype):
        down, across = math.ceil(rows / _TILE_ROWS), math.ceil(depth / block / _TILE_BLOCKS)
        tiles = scale.float().reshape(down, across, 32, _TILE_ROWS // 32, _TILE_BLOCKS)
        scale = tiles.permute(0, 3, 2, 1, 4).reshape(down * _TILE_ROWS, -1)
        return scale[:rows].repeat_interleave(block, 1)[:, :depth]
    if scale.numel() == 1 or scale.shape == (rows, 1):
        return scale.reshape(-1, 1)
    down, across = math.ceil(rows / _TILE_ROWS), math.ceil(depth / _TILE_ROWS)
    if scale.shape not in ((rows, across), (down, across)):
        raise ValueError(f"scales of {list(scale.shape)} do not fit a matrix of {[rows, depth]}")
    scale = scale if len(scale) == rows else scale.repeat_interleave(_TILE_ROWS, 0)[:rows]
    return scale.repeat_interleave(_TILE_ROWS, 1)[:, :depth]


def _fake_quantise(
    x: Tensor, scale: Any, zero: Any, least: int, most: int
) -> tuple[Tensor, Tensor]:
    """Return the values, and the mask of those that were not saturated."""
    codes = (x.to(torch.promote_types(x.dtype, torch.float32)) / scale).round() + zero
    values = (codes.clamp(least, most) - zero) * scale
    return values.to(x.dtype), (least <= codes) & (codes <= most)


def _fake_quantise_if(x: Tensor, scale: Tensor, zero: Tensor, is_on: Tensor, *limits: int) -> Any:
    return _fake_quantise(x, scale.view(()), zero.view(()), *limits) if is_on else NotImplemented


def _fake_quantise_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, least: int, most: int
) -> Any:
    if zero.is_floating_point():  # PyTorch adds such a one before it rounds
        return NotImplemented
    shape = [-1 if n == axis % x.ndim else 1 for n in range(x.ndim)]
    return _fake_quantise(x, scale.view(shape), zero.view(shape), least, most)


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten._scaled_mm.default: _multiply_scaled,
    aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantise,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _fake_quantise_if,
    aten.fake_quantize_per_channel_affine_cachemask.default: _fake_quantise_channels,
}
if hasattr(aten, "_scaled_mm_v2"):
    FORMULAS[aten._scaled_mm_v2.default] = _multiply_by_recipes
