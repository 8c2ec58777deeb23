"""Quantisation to 8 bits, and back."""

import jax.numpy as jnp
from jax import Array, lax

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, widen


def _quantize(
    input: Array, low: Array | None = None, high: Array | None = None, dtype: str = "int8"
) -> tuple[Array, Array, Array]:
    require(dtype in ("int8", "uint8"), f"dtype must be int8 or uint8, not {dtype!r}")
    if low is None or high is None:
        low, high = input.min(), input.max()
    if dtype == "int8":
        high = jnp.maximum(abs(low), abs(high))
        low, shifted, span, least, most = -high, widen(input), widen(high), -127, 127
    else:
        shifted, span, least, most = widen(input) - widen(low), widen(high) - widen(low), 0, 255
    steps = jnp.clip(shifted * jnp.where(span > 0, most / span, 0), least, most)
    return lax.round(steps, lax.RoundingMethod.AWAY_FROM_ZERO).astype(dtype), low, high


def _dequantize(input: Array, low: Array, high: Array) -> Array:
    if input.dtype == jnp.int8:
        return (input * (widen(jnp.maximum(abs(low), abs(high))) / 127)).astype(low.dtype)
    return (input * ((widen(high) - widen(low)) / 255) + widen(low)).astype(low.dtype)


KERNELS: dict[str, Kernel] = {"quantize": _quantize, "dequantize": _dequantize}
