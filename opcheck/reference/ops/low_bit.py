"""Scaled quantisation to 8 and 4 bits, and back."""

import numpy as np

from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Case
from opcheck.core.dtypes import FORMATS, binade
from opcheck.core.low_bit import (
    E8M0,
    LOW_BIT_FORMATS,
    decode_nibbles,
    encode_nibbles,
    pack_nibbles,
    unpack_nibbles,
)
from opcheck.core.scaling import (
    E4M3,
    LEAST_AMAX,
    SCHEMES,
    Block,
    Scheme,
    count_blocks,
    get_scheme,
    resolve_block,
)
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, align, using
from opcheck.reference.ops.low_bit_cases import dequantize_scaled_cases, quantize_scaled_cases
from opcheck.reference.primitives.allowances import either, store
from opcheck.reference.primitives.choices import apply_step, where
from opcheck.reference.primitives.codes import in_float32, round_to_codes


def read_codes(stored: Var, scheme: Scheme) -> Var:
    if not scheme.is_packed:
        return stored
    return Var(decode_nibbles(unpack_nibbles(stored.samples), scheme.codes))


def expand_scales(scale: Var, shape: Shape, block: Block) -> Var:
    """Repeat each block's scale for its elements."""
    if not scale.ndim:
        return scale
    rows, columns = (
        np.arange(n) // k for n, k in zip(shape, resolve_block(shape, block), strict=True)
    )
    return Var(scale.samples[:, rows[:, None], columns])


def _find_amax(x: Var, block: Block) -> Array:
    sizes, counts = np.abs(x.samples), count_blocks(x.shape, block)
    if not x.size:
        return np.zeros((1, *counts))
    for axis, step in enumerate(resolve_block(x.shape, block), 1):
        sizes = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[axis], step), axis)
    return sizes.reshape(len(sizes), *counts)


def _fit_scale(x: Var, block: Block, largest: float) -> Var:
    return Var(np.maximum(_find_amax(x, block), LEAST_AMAX)) / largest


def _free_for_zeros(scale: Var, x: Var, block: Block) -> Var:
    """Accept up to 1 as the scale of a block of zeros, since libraries differ and none is wrong."""
    is_zero = _find_amax(x, block)[0] == 0
    return either(scale, lambda: where(is_zero, np.array(1.0), scale)) if is_zero.any() else scale


def _divide(x: Var, scale: Var) -> Var:
    """Divide, with no error where a float32 meets a power of two, so that a tie stays a tie."""
    top, bottom = align(x, scale)
    is_exact = (binade(bottom) == bottom).all(0) & (FORMATS["float32"].round(top[0]) == top[0])
    return where(is_exact, Var(top / bottom), x / scale)


def _get_scheme_of(case: Case) -> Scheme:
    return SCHEMES[case.arguments.get("format", E4M3)]


@op(
    "low-bit",
    quantize_scaled_cases,
    outputs=("output", "output_scale", "global_scale"),
    result_dtype=lambda case: ((scheme := _get_scheme_of(case)).dtype, scheme.scales, "float32"),
    packed_results=lambda case: (
        {"output": scheme.codes} if (scheme := _get_scheme_of(case)).is_packed else {}
    ),
)
def quantize_scaled(
    input: Var, format: str = E4M3, block: Block = None, scale: Var | None = None
) -> tuple[Var, ...]:
    """Divides a matrix by scales in float32, rounds to nearest even and saturates.

    `format` is `"float8_e4m3fn"`, `"float8_e5m2"`, `"int8"`, `"int4"`, `"mxfp8"`, `"mxfp4"` or
    `"nvfp4"`. It returns the codes and the scales. Two 4-bit codes share a uint8, with the even
    column in the low nibble, and int4 is in two's complement.

    `block` gives the rows and columns that share a scale, where -1 is a whole axis, and the last
    block may be short. Without it there is one 0-d scale. As in vLLM, a static `scale` is used and
    returned, and a dynamic one is the float32 `max(amax, 1e-10) / largest code`. A block of zeros
    may have any scale from there to 1.

    The MX formats follow the OCP specification: 32 columns share the e8m0 scale
    `2**(floor(log2(amax)) - emax)`. In NVFP4, 16 share the e4m3 scale `amax / 6 / global_scale`,
    and are zeros if that rounds to 0. Its `global_scale` is a third result: `scale`, or else the
    dynamic scale for a largest code of 448 · 6.
    """
    scheme, rest, is_dynamic = get_scheme(format, block), [], scale is None
    with using(in_float32()):
        if scheme.scales == E8M0:
            powers = apply_step(binade, Var(_find_amax(input, scheme.block))).samples
            powers /= binade(np.array(scheme.largest))
            scale = divisor = Var(LOW_BIT_FORMATS[E8M0].round(powers))
        elif scheme.scales == E4M3:
            overall = scale or _fit_scale(
                input, None, LOW_BIT_FORMATS[E4M3].largest * scheme.largest
            )
            wanted = Var(_find_amax(input, scheme.block)) / scheme.largest / overall
            scale, rest = round_to_codes(wanted, E4M3), [overall]
            divisor = where(Var(scale.samples == 0), np.array(np.inf), scale * overall)
        else:
            scale = divisor = scale or _fit_scale(input, scheme.block, scheme.largest)
        steps = _divide(input, expand_scales(divisor, input.shape, scheme.block))
        codes = round_to_codes(steps, scheme.codes)
    if is_dynamic or rest:
        scale = _free_for_zeros(scale, input, scheme.block)
    if is_dynamic:
        rest = [_free_for_zeros(overall, input, None) for overall in rest]
    if scheme.is_packed:
        codes = Var(pack_nibbles(encode_nibbles(codes.samples, scheme.codes)))
    return codes, scale, *rest


@op(
    "low-bit",
    dequantize_scaled_cases,
    result_dtype=lambda c: c.arguments.get("out_dtype", "float32"),
)
def dequantize_scaled(
    input: Var,
    scale: Var,
    format: str = E4M3,
    block: Block = None,
    global_scale: Var | None = None,
    out_dtype: str = "float32",
) -> Var:
    """Multiplies the results of `quantize_scaled` in float32. `out_dtype` is a dtype's name."""
    scheme = get_scheme(format, block)
    codes = read_codes(input, scheme)
    with using(in_float32()):
        scale = scale * global_scale if global_scale else scale
        values = codes * expand_scales(scale, codes.shape, scheme.block)
    return store(values)
