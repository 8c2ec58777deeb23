"""The cases of scaled quantisation, and the codes and scales that low-bit products also take."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from opcheck.cases.promotion import FRONT_LOADED, draw_front_loaded
from opcheck.cases.space import Calls, Option, Params, Size, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import NARROW_DTYPES, numpy_dtype, to_float64
from opcheck.core.low_bit import E8M0, LOW_BIT_FORMATS, encode_nibbles, pack_nibbles
from opcheck.core.operand import Operand
from opcheck.core.scaling import E4M3, SCHEMES, Block, Scheme, count_blocks, get_scheme
from opcheck.core.tiling import batched

BLOCKS: dict[str, Block] = {
    "tensor": None,
    "row": (1, -1),
    "group": (1, 128),
    "short_group": (1, 32),
    "block": (128, 128),
    "column": (-1, 1),
}
_SWEPT_BLOCKS: dict[str, Block] = {
    f"{rows}x{columns}": (rows, columns)
    for rows, columns in (
        *((1, 2**k) for k in (4, 6, 8, 9, 10, 11, 12)),
        (2, 64),
        (32, 32),
        (128, 1),
    )
}
_SCALES = Option(*BLOCKS, sweep=(*_SWEPT_BLOCKS,))
_TYPICAL: tuple[Calls, ...] = (
    # Libraries instantiate a kernel for each pair of a format and a block size.
    *(
        {"rows": (2,), "format": (name,), "scales": [*_SWEPT_BLOCKS][:7], "cols": (4096, 4160)}
        for name in ("int8", "int4")
    ),
    # Several blocks along both axes.
    {"rows": (130, 256), "cols": (160, 256), "scales": ("block", "128x1", "32x32")},
)
_ROWS, _COLUMNS = Size(5, most=1025), Size(256, step=32)


def make_codes(shape: Shape, codes: str, spread: str = "normal") -> Operand:
    """Describe a matrix of codes. 4-bit ones are packed along the last axis."""
    scheme = Scheme(codes)
    stored = (shape[0], shape[1] // 2) if scheme.is_packed else shape

    def prepare(_: Array, rng: Generator) -> Array:
        values = LOW_BIT_FORMATS[codes].round(_draw_codes(shape, scheme, spread, rng))
        if spread == "every" and codes in NARROW_DTYPES:  # NaN and infinity among them
            values = to_float64(rng.integers(0, 256, shape, np.uint8).view(numpy_dtype(codes)))
        return pack_nibbles(encode_nibbles(values, codes)) if scheme.is_packed else values

    return Operand(stored, dtype=scheme.dtype, prepare=prepare, requires_grad=False)


def _draw_codes(shape: Shape, scheme: Scheme, spread: str, rng: Generator) -> Array:
    largest = scheme.largest
    if spread == FRONT_LOADED:
        return to_float64(draw_front_loaded(shape, -1, scheme.codes, rng))
    if spread == "positive":
        return rng.uniform(0.5, 1, shape) * largest
    if spread == "extreme":  # sums of their products overflow narrow accumulators
        return np.where(rng.random(shape) < 0.9, -2 * largest, largest)
    if spread in ("wide", "every"):  # down to the subnormal numbers
        grid = LOW_BIT_FORMATS[scheme.codes].grid
        least = grid.tiny * grid.unit if grid else 0.5
        sizes = np.exp2(rng.uniform(np.log2(least), np.log2(largest) + 0.5, shape))
        return sizes * rng.choice([-1, 1], shape)
    return rng.standard_normal(shape) * largest / 3


def make_scales(shape: Shape, dtype: str, typical: float, spread: str = "narrow") -> Operand:
    """Describe scales that differ enough for a neighbour's to show.

    spread: "wide" ones reach down to e4m3's subnormal numbers and zero, and "faint" ones are all
        small. "signed" ones may be negative or zero.
    """
    low, high = {"wide": (-17, 2), "faint": (-8, -5)}.get(spread, (-2, 2))

    def prepare(_: Array, rng: Generator) -> Array:
        scales = np.asarray(typical * np.exp2(rng.uniform(low, high, shape)))
        if spread == "signed":
            scales = scales * rng.choice([-1, -1, 0, 1], shape)
        return LOW_BIT_FORMATS[dtype].round(scales) if dtype in LOW_BIT_FORMATS else scales

    return Operand(shape, "constant", dtype, prepare=prepare)


def _select_scheme(p: Params) -> tuple[Scheme, Shape, Arguments] | None:
    block = (BLOCKS | _SWEPT_BLOCKS)[p.scales]
    if block and SCHEMES[p.format].block:
        return None
    scheme = get_scheme(p.format, block)
    named = {"format": p.format} if p.format != E4M3 else {}
    shape = (p.rows, p.cols + p.cols % 2 * scheme.is_packed)
    return scheme, shape, named | ({"block": block} if block else {})


def _shape_data(kind: str, scheme: Scheme, x: Array, rng: Generator) -> Array:
    if kind == "zeros":  # whole rows, and whole groups within the others
        is_kept = np.arange(x.shape[1]) // 128 % 2 == 1
        return x * (rng.random((len(x), 1)) < 0.6) * (is_kept | (rng.random((len(x), 1)) < 0.5))
    if kind == "outliers":  # the rest of their blocks become subnormal codes, or zeros
        return x * np.where(rng.random(x.shape) < 0.01, np.exp2(rng.uniform(4, 12, x.shape)), 1)
    if kind == "levels":  # so far apart that the least NVFP4 scales are subnormal
        return x * np.exp2(np.arange(x.shape[1]) // 32 * 7 % 20 - 8.0)
    if kind == "powers":  # each block's greatest value is a power of two, or lies just below one
        return x.clip(-1, 1) * np.resize([1, 2 - 2**-7, 4, 1.75], (len(x), 1))
    if kind == "negative":
        return -np.abs(x)
    if kind == "ties":  # halfway between two codes, under any scale that is a power of two
        form = LOW_BIT_FORMATS[scheme.codes]
        codes = form.round(_draw_codes(x.shape, scheme, "wide", rng))
        halves = codes + (form.grid.ulp(codes) if form.grid else 1) / 2 * np.sign(codes)
        halves[:, ::16] = scheme.largest
        return np.clip(halves, -scheme.largest, scheme.largest) / 4
    if kind == "nonfinite" and x.size:
        x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
    return x


@space(
    rows=_ROWS,
    cols=_COLUMNS,
    format=Option(*SCHEMES),
    scales=_SCALES,
    static=Option(False, True),
    data=Option(
        "normal",
        "zeros",
        "outliers",
        "ties",
        "negative",
        apart=("nonfinite",),
        sweep=("levels", "powers"),
    ),
    # Libraries put the floor of a dynamic scale anywhere up to 1e-4, so no block is that small.
    values=("broad", "flat"),
    invalid={
        "format": lambda p: {"format": "float8"},
        "rank": lambda p: {"input": Operand((2, 4, 32), requires_grad=False)},
        "odd_length": lambda p: {"input": Operand((4, 31), requires_grad=False), "format": "int4"},
        "scale_shape": lambda p: {"block": (1, 128), "scale": make_scales((2, 7), "float32", 1)},
    },
    large=batched("input", scales="group", dtype="bfloat16"),
    typical=(*_TYPICAL, {"format": [*SCHEMES], "data": ("levels", "powers")}),
)
def quantize_scaled_cases(p: Params) -> Arguments | None:
    if not (selected := _select_scheme(p)):
        return None
    scheme, shape, arguments = selected
    is_static = p.static or p.data == "nonfinite"
    if is_static and scheme.scales == E8M0:
        return None
    if p.data == "nonfinite" and (scheme.dtype not in NARROW_DTYPES or p.static):
        return None
    if is_static:
        # Some of the ordinary values saturate under it.
        is_global = scheme.scales == E4M3
        typical = 1 / scheme.largest / (LOW_BIT_FORMATS[E4M3].largest if is_global else 1)
        count = () if is_global else count_blocks(shape, scheme.block)
        exact = Operand(count, "constant", "float32", domain=(0.25, 0.25))
        is_tied = p.data == "ties"
        arguments["scale"] = exact if is_tied else make_scales(count, "float32", 2 * typical)
    prepare = None if p.data == "normal" else partial(_shape_data, p.data, scheme)
    return {"input": Operand(shape, prepare=prepare, requires_grad=False), **arguments}


@space(
    rows=_ROWS,
    cols=_COLUMNS,
    format=Option(*SCHEMES),
    scales=_SCALES,
    codes=Option("normal", "every", rare=("extreme_scales",)),
    scale_range=Option("narrow", sweep=("wide",)),
    invalid={
        "format": lambda p: {"format": "float8"},
        "dtype": lambda p: {"format": "int8"},
        "scale_shape": lambda p: {"block": (1, 128), "scale": make_scales((2, 7), "float32", 1)},
    },
    large=batched("input"),
    typical=(*_TYPICAL, {"format": [*SCHEMES], "scale_range": ("wide",)}),
)
def dequantize_scaled_cases(p: Params) -> Arguments | None:
    if not (selected := _select_scheme(p)):
        return None
    scheme, shape, arguments = selected
    has_global = scheme.scales == E4M3
    typical = 32 if has_global else 1 / scheme.largest
    if has_global:
        arguments["global_scale"] = make_scales((), "float32", 1 / typical / scheme.largest)
    scales = make_scales(count_blocks(shape, scheme.block), scheme.scales, typical, p.scale_range)
    if p.codes == "extreme_scales":  # the least is a subnormal number in float32
        if scheme.scales != E8M0 or p.dtype == "float16":
            return None
        scales = replace(
            scales, prepare=lambda x, _: np.resize(np.exp2([-127, 118, -126]), x.shape)
        )
    return {
        "input": make_codes(shape, scheme.codes, p.codes),
        "scale": scales,
        **arguments,
        "out_dtype": p.dtype,
    }
