"""Quantisation with scales, and products of quantised matrices."""

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import convert, make_dense
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.quantization import choose_scales, quantize_by_scales, quantize_tiles
from opcheck.backends.cupy.scaled_product import ScaledOperand, multiply_scaled
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.low_bit import E8M0, LOW_BIT_FORMATS
from opcheck.core.scaling import (
    E4M3,
    E5M2,
    Block,
    count_blocks,
    get_scheme,
    infer_product_block,
    resolve_block,
)

_KINDS_OF_CODES = ({E4M3, E5M2}, {"int8"}, {"uint8"})


def quantize_scaled(
    input: Tensor, format: str = E4M3, block: Block = None, scale: Tensor | None = None
) -> tuple[Tensor, ...]:
    scheme = get_scheme(format, block)
    need(input.ndim == 2, f"input must be a matrix, and has the shape {input.shape}")
    need(input.dtype in FLOAT_DTYPES, f"input must be floating-point, not {input.dtype}")
    need(not (scheme.is_packed and input.shape[1] % 2), f"{format} needs rows of an even length")
    need(not (scale and scheme.scales == E8M0), f"{format} takes no static scale")
    x = convert(input, "float32") if input.dtype == "float64" else input
    scale = scale and make_dense(convert(scale, "float32"))
    if scheme.scales == E4M3:
        need_shape(scale, (), "scale")
        largest = LOW_BIT_FORMATS[E4M3].largest * scheme.largest
        scale = scale or choose_scales(x, None, "float32", largest)
        return *quantize_tiles(x, scheme, scale), scale
    if scale is None:
        return quantize_tiles(x, scheme)
    need_shape(scale, count_blocks(x.shape, scheme.block), "scale")
    return quantize_by_scales(x, scheme, scale), scale


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str = "float32",
    use_fast_accum: bool = False,
) -> Tensor:
    """`use_fast_accum` allows a less accurate sum, and changes nothing here."""
    need(a.ndim == b.ndim == 2, f"a and b must be matrices, not {a.shape} and {b.shape}")
    need(a.shape[1] == b.shape[0], f"the shapes {a.shape} and {b.shape} cannot be multiplied")
    need(
        any({a.dtype, b.dtype} <= kind for kind in _KINDS_OF_CODES),
        f"a and b must both be float8, int8 or uint8, not {a.dtype} and {b.dtype}",
    )
    need(out_dtype in FLOAT_DTYPES, f"out_dtype must be a floating-point type, not {out_dtype}")
    need_shape(bias, b.shape[1:], "bias")
    right = _pair_with_scales(_transpose(b), _transpose(scale_b))
    return multiply_scaled(_pair_with_scales(a, scale_a), right, bias, out_dtype)


def _transpose(x: Tensor) -> Tensor:
    return x.permute(range(x.ndim)[::-1])


def _pair_with_scales(codes: Tensor, scales: Tensor) -> ScaledOperand:
    x = ScaledOperand(codes, scales if scales.ndim else scales[None, None], ())
    block = infer_product_block((x.lines, x.depth), scales.shape, scales.dtype)
    return x._replace(tile=resolve_block((x.lines, x.depth), block))


KERNELS: dict[str, Kernel] = {"quantize_scaled": quantize_scaled, "scaled_mm": scaled_mm}
