"""Quantisation to 8 bits, and back."""

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import view_or_copy
from opcheck.backends.cupy.formulas import evaluate, reduce_terms
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.tensor import Tensor

_EXTENT = "larger(fabs(low), fabs(high))"
# By dtype: the ends of the range, the level of x, and the value of the level x.
_SCHEMES = {
    "int8": (
        (f"-{_EXTENT}", _EXTENT),
        "high == 0 ? 0 : round(clamp(x * (127 / high), T(-127), T(127)))",
        f"x * ({_EXTENT} / 127)",
    ),
    "uint8": (
        ("low", "high"),
        "high == low ? 0 : round(clamp((x - low) * (255 / (high - low)), T(0), T(255)))",
        "x * ((high - low) / 255) + low",
    ),
}


def _get_scheme(
    dtype: str, low: Tensor | None, high: Tensor | None
) -> tuple[tuple[str, str], str, str]:
    need(dtype in _SCHEMES, f"the levels must be int8 or uint8, not {dtype}")
    need_shape(low, (), "low")
    need_shape(high, (), "high")
    return _SCHEMES[dtype]


def quantize(
    input: Tensor, low: Tensor | None = None, high: Tensor | None = None, dtype: str = "int8"
) -> tuple[Tensor, Tensor, Tensor]:
    ends, level, _ = _get_scheme(dtype, low, high)
    if low is None or high is None:
        need(input.size, "an empty tensor has no range")
        extremes = reduce_terms(["-x", "x"], range(input.ndim), "Max", x=input)
        minus_low, high = (view_or_copy(x, ()) for x in extremes)
        low = evaluate("-x", minus_low.dtype, x=minus_low)
    least, most = (evaluate(end, input.dtype, low=low, high=high) for end in ends)
    return evaluate(level, dtype, x=input, low=least, high=most), least, most


def dequantize(input: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return evaluate(_get_scheme(input.dtype, low, high)[2], low.dtype, x=input, low=low, high=high)


KERNELS: dict[str, Kernel] = {"quantize": quantize, "dequantize": dequantize}
