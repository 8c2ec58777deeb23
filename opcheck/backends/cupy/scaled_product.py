"""Launches the products of codes with scales: `wgmma_product.cu` and `scaled_product.cu`."""

from typing import Any, NamedTuple

from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import convert, copy, zeros
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.layout import VECTOR_BYTES
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype
from opcheck.core.arrays import Shape

_WGMMA_ARCHITECTURE = "sm_90"
_PLAIN_SIDE, _SIDE, _STAGES = 64, 128, 4
# Tiles of twice the rows are faster, once there are about enough of them to fill a card.
_LEAST_TALL_TILES = 96
# For the scales, the bias and alignment.
_SPARE_SHARED_BYTES = 8 * 1024


class ScaledOperand(NamedTuple):
    """Codes in lines along the depth, and a scale for each tile of (lines, values).

    A uint8 holds two values in e2m1.
    """

    codes: Tensor
    scales: Tensor
    tile: Shape

    @property
    def lines(self) -> int:
        return self.codes.shape[0]

    @property
    def depth(self) -> int:
        return self.codes.shape[1] * (2 if self.codes.dtype == "uint8" else 1)

    def describe(self, scale_dtype: str) -> list[Any]:
        scales = convert(self.scales, scale_dtype)
        steps = scales.strides[0], scales.strides[1] if scales.shape[1] > 1 else 0
        return [self.codes, self.lines, self.codes.strides, scales, self.tile, steps]


def multiply_scaled(
    left: ScaledOperand, right: ScaledOperand, bias: Tensor | None, dtype: str
) -> Tensor:
    out, wide = empty((left.lines, right.lines), dtype), get_compute_dtype(dtype)
    types = f"{left.codes.dtype}, {right.codes.dtype}, {dtype}"
    if _suits_wgmma(left) and _suits_wgmma(right) and wide == "float32":
        left, right = _align(left), _align(right)
        by_step = max(left.scales.shape[1], right.scales.shape[1]) > 1
        bands = 2 if _count_blocks(out, 2 * _SIDE, _SIDE) >= _LEAST_TALL_TILES else 1
        entry = f"wgmma_product<{types}, {by_step:d}, {bands}, {_STAGES}>"
        source, blocks = (
            Source("wgmma_product.cu", entry),
            _count_blocks(out, bands * _SIDE, _SIDE),
        )
        shared = _STAGES * (bands + 1) * _SIDE**2 + _SPARE_SHARED_BYTES
    else:
        source = Source("scaled_product.cu", f"scaled_product<{types}>")
        blocks, shared = _count_blocks(out, _PLAIN_SIDE, _PLAIN_SIDE), 0
    bias = bias and convert(bias, wide)
    operands = (left.describe(wide), right.describe(wide), left.depth)
    device.launch(source, blocks, *operands, bias, bias and bias.strides[0], out, shared=shared)
    return out


def _count_blocks(out: Tensor, rows: int, columns: int) -> int:
    return -(-out.shape[0] // rows) * -(-out.shape[1] // columns)


def _suits_wgmma(x: ScaledOperand) -> bool:
    has_steady_scales = x.scales.shape[1] == 1 or x.tile[1] == _SIDE
    fills_bytes = x.codes.dtype != "uint8"
    has_wgmma = device.get_architecture() == _WGMMA_ARCHITECTURE
    return fills_bytes and has_steady_scales and x.depth > 0 and has_wgmma


def _align(x: ScaledOperand) -> ScaledOperand:
    """Lay the codes out in whole, aligned chunks along the depth, copying only if they must be."""
    codes, spare = x.codes, -x.depth % VECTOR_BYTES
    if codes.strides[1] == 1 and not (spare or (codes.address | codes.strides[0]) % VECTOR_BYTES):
        return x
    aligned = (zeros if spare else empty)((x.lines, x.depth + spare), codes.dtype)
    copy(aligned[:, : x.depth], codes)
    return x._replace(codes=aligned)
