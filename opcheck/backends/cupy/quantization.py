"""Launches `quantize.cu`: the scales of a matrix's tiles, and its codes."""

import math
from itertools import product
from typing import Any

from opcheck.backends.cupy.arrays import copy, zeros
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import launch, launch_each
from opcheck.backends.cupy.formulas import reduce_terms
from opcheck.backends.cupy.layout import VECTOR_BYTES, next_power_of_two
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.core.arrays import Shape
from opcheck.core.low_bit import E2M1, E8M0
from opcheck.core.scaling import E4M3, E5M2, Block, Scheme, count_blocks, resolve_block

_FILE = "quantize.cu"
_CODES = {
    E4M3: f"Float8Codes<{E4M3}>",
    E5M2: f"Float8Codes<{E5M2}>",
    E2M1: "E2m1Codes",
    "int8": "IntegerCodes<8>",
    "int4": "IntegerCodes<4>",
}
_WIDTH, _WARP, _LEAST_THREADS, _MOST_LANES = 16, 32, 128, 512
# Vectors that a thread keeps in its registers.
_USUALLY_HELD, _MOST_HELD = 2, 4


def quantize_tiles(
    x: Tensor, scheme: Scheme, global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales. Tiles that fit into registers are read only once."""
    height, width = tile = resolve_block(x.shape, scheme.block)
    across = next_power_of_two(width // _WIDTH)
    vectors = next_power_of_two(height) * across
    if vectors > _MOST_LANES * _MOST_HELD or not (x.size and _allows_vectors(x, tile)):
        scales = choose_scales(x, scheme.block, scheme.scales, scheme.largest, global_scale)
        return quantize_by_scales(x, scheme, scales, global_scale), scales

    codes, scales = (
        _allocate_codes(x, scheme),
        empty(count_blocks(x.shape, scheme.block), scheme.scales),
    )
    matrix = _describe(x, tile, scales, global_scale, codes)
    rule = _name_scales(scheme.scales, scheme.largest)
    types = f"{x.dtype}, {_CODES[scheme.codes]}, {rule}"
    lie_end_to_end = width == vectors * _WIDTH and x.shape[1] % width == 0 and x.is_dense()
    if lie_end_to_end and vectors <= _WARP:
        step = _choose_width(x, tile, scheme)
        entry = f"quantize_groups<{types}, {step}, {width // step}>"
        launch_each(Source(_FILE, entry), x.size // step, matrix)
        return codes, scales
    lanes = min(max(vectors // _USUALLY_HELD, 1), _MOST_LANES)
    threads = max(lanes, _LEAST_THREADS)
    launch(
        Source(_FILE, f"quantize_tiles<{types}, {_WIDTH}, {vectors // lanes}>"),
        -(-scales.size * lanes // threads),
        *(matrix, scales.size, lanes.bit_length() - 1, across.bit_length() - 1),
        threads=threads,
    )
    return codes, scales


def choose_scales(
    x: Tensor, block: Block, dtype: str, largest: float, global_scale: Tensor | None = None
) -> Tensor:
    """Return the scales under which each block's greatest magnitude becomes about `largest`."""
    scales = empty(count_blocks(x.shape, block), dtype)
    tile = resolve_block(x.shape, block)
    peaks = _find_peaks(x, tile) if x.size else zeros(scales.shape, "float32")
    source = Source(_FILE, f"choose_scales<{_name_scales(dtype, largest)}>")
    launch_each(source, scales.size, peaks, global_scale, scales, scales.size)
    return scales


def quantize_by_scales(
    x: Tensor, scheme: Scheme, scales: Tensor, global_scale: Tensor | None = None
) -> Tensor:
    codes, tile = _allocate_codes(x, scheme), resolve_block(x.shape, scheme.block)
    by_column = tile[1] == 1 and scales.address % VECTOR_BYTES == 0 and _allows_vectors(x, x.shape)
    width = _WIDTH if by_column else _choose_width(x, tile, scheme)
    types = f"{x.dtype}, {_CODES[scheme.codes]}, {scales.dtype}"
    entry = f"quantize_by_scales<{types}, {width}, {by_column:d}>"
    matrix = _describe(x, tile, scales, global_scale, codes)
    launch_each(Source(_FILE, entry), x.size // width, matrix)
    return codes


def _name_scales(dtype: str, largest: float) -> str:
    if dtype == E8M0:
        return f"MxScales<{int(math.log2(largest))}>"
    return "NvScales" if dtype == E4M3 else f"FloatScales<{int(largest)}>"


def _allocate_codes(x: Tensor, scheme: Scheme) -> Tensor:
    return empty((x.shape[0], x.shape[1] // (1 + scheme.is_packed)), scheme.dtype)


def _allows_vectors(x: Tensor, tile: Shape) -> bool:
    is_aligned = x.address % VECTOR_BYTES == x.strides[0] * x.itemsize % VECTOR_BYTES == 0
    return is_aligned and x.strides[1] == 1 and x.shape[1] % _WIDTH == tile[1] % _WIDTH == 0


def _choose_width(x: Tensor, tile: Shape, scheme: Scheme) -> int:
    """Return a thread's elements. With the least bytes for each, more must share its overhead."""
    if not _allows_vectors(x, tile):
        return 1 + scheme.is_packed
    is_light = scheme.is_packed and x.itemsize == 2
    return 2 * _WIDTH if is_light and math.gcd(x.shape[1], tile[1]) % (2 * _WIDTH) == 0 else _WIDTH


def _describe(x: Tensor, tile: Shape, *tensors: Tensor | None) -> list[Any]:
    return [x, x.shape, x.strides, tile, -(-x.shape[1] // tile[1]), *tensors]


def _find_peaks(x: Tensor, tile: Shape) -> Tensor:
    """Return each tile's greatest magnitude. Short tiles at the edges are reduced apart."""
    peaks, (rows, columns) = empty(count_blocks(x.shape, (tile[0], tile[1])), "float32"), x.strides
    for (top, down, height), (left, across, width) in product(*map(_split_axis, x.shape, tile)):
        tiles = x[top * tile[0] :, left * tile[1] :].strided(
            (down, height, across, width), (height * rows, rows, width * columns, columns)
        )
        found = reduce_terms(["fabs(x)"], (1, 3), "Max", x=tiles)[0][:, 0, :, 0]
        if found.shape == peaks.shape and found.is_dense():
            return found
        copy(peaks[top : top + down, left : left + across], found)
    return peaks


def _split_axis(length: int, side: int) -> list[tuple[int, int, int]]:
    """List the runs of equal tiles: the first one's number, their count, and their side."""
    whole, rest = divmod(length, side)
    return [(0, whole, side), *[(whole, 1, rest)] * bool(rest)]
