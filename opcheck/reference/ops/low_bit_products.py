"""Products of quantised matrices."""

import math
from dataclasses import replace

import numpy as np

from opcheck.cases.promotion import FRONT_LOADED
from opcheck.cases.space import Option, Params, Size, space
from opcheck.cases.sweeps import MANY_TILES
from opcheck.core.case import Arguments
from opcheck.core.dtypes import NARROW_DTYPES
from opcheck.core.low_bit import E2M1, E8M0
from opcheck.core.operand import Operand
from opcheck.core.scaling import (
    E4M3,
    E5M2,
    PRODUCT_BLOCK,
    Block,
    Scheme,
    count_blocks,
    infer_product_block,
)
from opcheck.core.tiling import batched
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import Var, align, arithmetic, using
from opcheck.reference.ops.common import get_init_scale
from opcheck.reference.ops.low_bit import expand_scales, read_codes
from opcheck.reference.ops.low_bit_cases import make_codes, make_scales
from opcheck.reference.primitives.allowances import add_error, store
from opcheck.reference.primitives.codes import add_float8_error

OPERANDS = {
    "e4m3": (Scheme(E4M3), Scheme(E4M3)),
    "e5m2_e4m3": (Scheme(E5M2), Scheme(E4M3)),
    "e4m3_e5m2": (Scheme(E4M3), Scheme(E5M2)),
    "int8": (Scheme("int8"),) * 2,
    "mxfp8": (Scheme(E4M3, E8M0, (1, 32)),) * 2,
    "mxfp4": (Scheme(E2M1, E8M0, (1, 32)),) * 2,
    "nvfp4": (Scheme(E2M1, E4M3, (1, 16)),) * 2,
}
# The blocks of `a`, and of `b` transposed.
SCALES: dict[str, tuple[Block, Block]] = {
    "tensor": (None, None),
    "row": ((1, -1), (1, -1)),
    "row_tensor": ((1, -1), None),
    "group": ((1, PRODUCT_BLOCK), (1, PRODUCT_BLOCK)),
    "block": ((1, PRODUCT_BLOCK), (PRODUCT_BLOCK, PRODUCT_BLOCK)),
}
_SWEPT_SCALES = {"tensor_row": SCALES["row_tensor"][::-1], "block_group": SCALES["block"][::-1]}


def _transpose(matrix: Operand, column_major: bool = False) -> Operand:
    prepare = matrix.prepare
    assert prepare is not None
    geometry = ((1, max(matrix.shape[1], 1)), 0) if column_major else None
    return replace(
        matrix,
        shape=matrix.shape[::-1],
        prepare=lambda x, rng: prepare(x, rng).T,
        geometry=geometry,
    )


@space(
    m=Size(5, most=1025),
    k=Size(256, most=2**14 + 1, step=32),
    n=Size(16, most=1025, step=16),
    operands=Option(*OPERANDS),
    scales=Option(*SCALES, sweep=(*_SWEPT_SCALES,)),
    codes=Option("normal", "positive", "wide", "extreme", apart=(FRONT_LOADED,)),
    bias=Option(False, True),
    fast=Option(False, True),
    column_major=Option(True, False),
    scale_range=Option("narrow", sweep=("faint",)),
    invalid={
        "inner_size": lambda p: {"b": make_codes((p.k + 32, p.n), E4M3)},
        "scale_shape": lambda p: {"scale_a": make_scales((p.m + 1, 1), "float32", 1)},
        "bias_size": lambda p: {"bias": Operand((p.n + 1,), "constant")},
    },
    large=batched("a", dtype="bfloat16"),
    typical=(
        # Libraries choose a tile by the number of rows.
        {"m": (1, 16, 17, 64, 130), "k": (256, 384), "n": (128, 144, 256), "scales": [*SCALES]},
        {
            "m": (1, 4, 16),
            "k": (1024, 2080),
            "n": (48,),
            "operands": ("e4m3", "int8", "mxfp4", "nvfp4"),
        },
        {"m": (MANY_TILES,), "k": (32,), "n": (144,)},
        {"operands": ("mxfp8", "mxfp4", "nvfp4"), "scale_range": ("faint",)},
    ),
)
def scaled_mm_cases(p: Params) -> Arguments | None:
    schemes = OPERANDS[p.operands]
    if (schemes[0].block and p.scales != "tensor") or (p.fast and schemes[0].dtype == "int8"):
        return None
    if p.fast and schemes[0].block:
        return None
    if p.codes == FRONT_LOADED and schemes[0].dtype not in NARROW_DTYPES:
        return None
    k = p.k + p.k % 2 * schemes[0].is_packed
    tensors: list[Operand] = []
    blocks = (SCALES | _SWEPT_SCALES)[p.scales]
    for rows, scheme, block in zip((p.m, p.n), schemes, blocks, strict=True):
        # Even the sums of the largest codes stay within float16's range.
        typical = 1 / scheme.largest / math.sqrt(math.sqrt(max(k, 1)))
        count = count_blocks((rows, k), scheme.block or block)
        spread = "narrow" if tensors else p.scale_range
        scales = make_scales(count, scheme.scales, typical * (1 + 3 * scheme.is_packed), spread)
        tensors += [make_codes((rows, k), scheme.codes, p.codes), scales]
    a, scale_a, b, scale_b = tensors
    return {
        "a": a,
        "b": _transpose(b, p.column_major),
        "scale_a": scale_a,
        "scale_b": _transpose(scale_b),
        **({"bias": Operand((p.n,), "constant")} if p.bias else {}),
        "out_dtype": p.dtype,
        **({"use_fast_accum": True} if p.fast else {}),
    }


def _scale_rows(stored: Var, scale: Var, name: str) -> Var:
    dtypes = call_context.get().dtypes
    codes = read_codes(stored, Scheme(E2M1 if dtypes[name] == "uint8" else dtypes[name]))
    block = infer_product_block(codes.shape, scale.shape, dtypes[f"scale_{name}"])
    return Var(np.multiply(*align(codes, expand_scales(scale, codes.shape, block))))


@op(
    "low-bit",
    scaled_mm_cases,
    result_dtype=lambda case: case.arguments.get("out_dtype", "float32"),
    not_covered=("a float8 result", "swizzled scales"),
)
def scaled_mm(
    a: Var,
    b: Var,
    scale_a: Var,
    scale_b: Var,
    bias: Var | None = None,
    out_dtype: str = "float32",
    use_fast_accum: bool = False,
) -> Var:
    """`(a · scale_a) @ (b · scale_b) + bias` in float32, as `torch._scaled_mm`, with no gradients.

    `a` is (M, K) and `b` is (K, N). Both are float8, or int8, or uint8 with two e2m1 codes along K
    in each byte. A scale is 0-d, or a matrix with one element for each block of its operand.
    Float32 scales cover a row of `a` or a column of `b`, or 128 of its elements, or 128 by 128.
    Those of e8m0 cover 32 elements along K, and those of e4m3 cover 16.

    Float8 products may be [added up as tensor cores do](low-bit.md), and with `use_fast_accum`
    their sum need never move to float32.
    """
    left = _scale_rows(a, scale_a, "a")
    right = _scale_rows(b.mT, scale_b.mT if scale_b.ndim else scale_b, "b").mT
    # Whatever the result's dtype, narrow operands may go through tensor cores.
    with using(arithmetic().for_node("bfloat16", has_products=True).in_accumulator):
        product = left @ right
        if call_context.get().dtypes["a"] in NARROW_DTYPES:
            product = add_float8_error(product, left, right, use_fast_accum)
        # Each of the two scales costs a rounding.
        product = store(store(product))
    return store(product) + bias if bias else store(product)


@space(
    m=Size(5, most=1025),
    k=Size(256, most=2**14 + 1, step=128),
    n=Size(16, most=1025, step=16),
    group=Option(32, 64, 128, 256, sweep=(16, 512, 1024), refusable=True),
    zero=Option(True, False),
    codes=Option("normal", "positive", "extreme"),
    scale_range=Option("narrow", sweep=("signed",)),
    values=("positive", "large", "tiny", "nan"),
    invalid={
        "inner_size": lambda p: {"weight": make_codes((p.n, p.k + 32), "int4")},
        "scale_shape": lambda p: {"scale": Operand((p.n, 1), "constant")},
    },
    large=batched("input", dtype="bfloat16"),
    typical=(
        {"m": (1, 2, 4, 8, 16), "k": (1024, 1152), "n": (64, 80)},
        {"m": (17, 32, 64, 130), "k": (256, 384), "n": (128, 144, 256)},
        {"m": (MANY_TILES,), "k": (128,), "n": (144,)},
    ),
)
def int4_mm_cases(p: Params) -> Arguments:
    k = p.k + p.k % 2
    count, typical = count_blocks((p.n, k), (1, p.group)), get_init_scale(k) / 4
    return {
        "input": Operand((p.m, k), requires_grad=False),
        "weight": make_codes((p.n, k), "int4", p.codes),
        "scale": make_scales(count, p.dtype, typical, p.scale_range),
        **({"zero": Operand(count, "constant", scale=typical)} if p.zero else {}),
        **({"group_size": p.group} if p.group != 32 else {}),
    }


@op("low-bit", int4_mm_cases)
def int4_mm(
    input: Var, weight: Var, scale: Var, zero: Var | None = None, group_size: int = 32
) -> Var:
    """`input @ (codes · scale + zero).T`, as `torch._weight_int4pack_mm`, with no gradients.

    `weight` is (N, K / 2), and holds int4 codes as `quantize_scaled` packs them. `scale` and `zero`
    have the input's dtype, and one column for every `group_size` codes of a row.
    """
    codes, block = read_codes(weight, Scheme("int4")), (1, group_size)
    # A kernel may multiply by unsigned codes, and take their offset of 8 back from the sum.
    codes = add_error(codes, lambda: np.full(codes.samples[:1].shape, 8.0))
    values = codes * expand_scales(scale, codes.shape, block)
    return input @ (values + expand_scales(zero, codes.shape, block) if zero else values).mT
