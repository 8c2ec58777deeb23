"""The formats of quantised values: rounding to them, and their codes in packed bytes."""

from dataclasses import dataclass

import numpy as np

from opcheck.core.arrays import Array, as_array
from opcheck.core.dtypes import NARROW_DTYPES, Format, binade, ignore_float_errors, read_format

E2M1, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"
# Two codes of these share a byte.
PACKED_FORMATS = (E2M1, "int4")


@dataclass(frozen=True)
class LowBitFormat:
    """A format's range and grid. overflow: what lies past the range if a cast does not saturate."""

    least: float
    largest: float
    grid: Format | None = None
    overflow: float | None = None

    @ignore_float_errors
    def round(self, values: Array, saturate: bool = True) -> Array:
        """Round to the nearest value, and at a tie to the even code. NaN stays NaN."""
        if saturate or self.overflow is None:
            values = np.clip(values, self.least, self.largest)
        step = np.maximum(binade(values), self.grid.tiny) * (2 * self.grid.unit) if self.grid else 1
        rounded = np.where(np.isinf(values), values, np.rint(values / step) * step)
        if saturate or self.overflow is None:
            return as_array(rounded)
        return np.where(np.abs(rounded) > self.largest, rounded * self.overflow, rounded)


def _describe_float(name: str) -> LowBitFormat:
    grid = read_format(name)
    overflow = {"float8_e4m3fn": np.nan, "float8_e5m2": np.inf}.get(name)
    return LowBitFormat(grid.tiny if name == E8M0 else -grid.largest, grid.largest, grid, overflow)


LOW_BIT_FORMATS = {
    **{name: _describe_float(name) for name in (*NARROW_DTYPES, E2M1)},
    "int8": LowBitFormat(-128, 127),
    "int4": LowBitFormat(-8, 7),
}

# What follows holds whole numbers in floats, as the reference does, and so suits any array.


def encode_nibbles(values: Array, name: str) -> Array:
    """Return the codes, from 0 to 15, of values that a 4-bit format holds."""
    if name != E2M1:
        return np.where(values < 0, values + 16, values)
    size = np.abs(values)
    return as_array(
        np.minimum(np.minimum(2 * size, size + 2), size / 2 + 4) + np.signbit(values) * 8
    )


def decode_nibbles(codes: Array, name: str) -> Array:
    if name != E2M1:
        return np.where(codes < 8, codes, codes - 16)
    index = np.where(codes < 8, codes, codes - 8)
    size = np.maximum(np.maximum(index / 2, index - 2), 2 * index - 8)
    return np.where(codes < 8, size, -size)


def split_bytes(packed: Array) -> tuple[Array, Array]:
    """Return each byte's low and high nibble."""
    high = np.floor(packed / 16)
    return packed - 16 * high, high


def pack_nibbles(codes: Array) -> Array:
    """Pack codes in pairs along the last axis, with element 2i in the low nibble."""
    return as_array(codes[..., 0::2] + 16 * codes[..., 1::2])


def unpack_nibbles(packed: Array) -> Array:
    pairs = np.concatenate([nibble[..., None] for nibble in split_bytes(packed)], -1)
    return pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1])
