"""The table of dtypes, the groups that follow from it, and rounding to each floating-point type.

To add a dtype, add a row to `DTYPE_TABLE`. Code elsewhere asks a group and lists no names.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from opcheck.core.arrays import Array, DeviceArray, as_array


class DType(NamedTuple):
    """The properties of one element type.

    kind: a "narrow" float holds quantised values. Nothing is computed in it, it has no gradient,
        and it is judged in codes.
    tested: "default" if runs have cases of this dtype unasked, "named" if a user must name it, and
        "never" if it only occurs as one of the tensors in a case of another dtype.
    """

    kind: Literal["float", "narrow", "integer", "bool"]
    bits: int
    tested: Literal["default", "named", "never"]


# Earlier rows win in type promotion. Runs and reports keep this order too.
DTYPE_TABLE = {
    "float64": DType("float", 64, "default"),
    "float32": DType("float", 32, "default"),
    "float16": DType("float", 16, "default"),
    "bfloat16": DType("float", 16, "default"),
    "float8_e4m3fn": DType("narrow", 8, "never"),
    "float8_e5m2": DType("narrow", 8, "never"),
    "float8_e8m0fnu": DType("narrow", 8, "never"),
    "int64": DType("integer", 64, "default"),
    "int32": DType("integer", 32, "default"),
    "int16": DType("integer", 16, "never"),
    "int8": DType("integer", 8, "never"),
    "uint8": DType("integer", 8, "never"),
    "bool": DType("bool", 8, "default"),
}


def _select(wanted: Callable[[DType], bool]) -> tuple[str, ...]:
    return tuple(name for name, row in DTYPE_TABLE.items() if wanted(row))


# What a tensor is.
ALL_DTYPES = tuple(DTYPE_TABLE)
FLOAT_DTYPES = _select(lambda row: row.kind == "float")
HALF_DTYPES = _select(lambda row: row.kind == "float" and row.bits == 16)
NARROW_DTYPES = _select(lambda row: row.kind == "narrow")
INTEGER_DTYPES = _select(lambda row: row.kind == "integer")
INDEX_DTYPES = _select(lambda row: row.kind == "integer" and row.bits >= 32)
# NumPy lacks these, and the package ml_dtypes supplies them.
ML_DTYPES = tuple(name for name in ALL_DTYPES if hasattr(ml_dtypes, name))
# What a user may name as the dtype under test.
TESTABLE_DTYPES = _select(lambda row: row.tested != "never")
TESTABLE_FLOATS = _select(lambda row: row.tested != "never" and row.kind == "float")
# What is tested when nobody names a dtype.
DEFAULT_DTYPES = _select(lambda row: row.tested == "default")
DEFAULT_FLOATS = _select(lambda row: row.tested == "default" and row.kind == "float")
DEFAULT_INTEGERS = _select(lambda row: row.tested == "default" and row.kind == "integer")
DEFAULT_NUMBERS = DEFAULT_FLOATS + DEFAULT_INTEGERS

_EXPONENT_BITS = np.array(0x7FF << 52, np.int64)
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)

# A decorator, for arithmetic in which overflows and NaN are expected.
ignore_float_errors = np.errstate(all="ignore")


def promote_dtypes(dtypes: Iterable[str]) -> str:
    """Return the dtype that PyTorch gives a result of tensors with these dtypes."""
    given = set(dtypes)
    if given.issuperset(HALF_DTYPES):  # neither can hold the other
        given.add("float32")
    return min(given, key=ALL_DTYPES.index)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the dtype's name. Cached, since `dtype.name` is slow."""
    return dtype.name


# The next three avoid NumPy's reductions, whose start-up cost dominates on small arrays.


def any_nonzero(values: Array) -> bool:
    return bool(values.any() if isinstance(values, DeviceArray) else np.count_nonzero(values))


def all_finite(values: Array) -> bool:
    if isinstance(values, DeviceArray):
        return math.isfinite(values.max_magnitude())
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)


def max_or_zero(magnitudes: Array) -> float:
    """Return the greatest value: NaN if there is one, and zero for an empty array."""
    if isinstance(magnitudes, DeviceArray):
        return magnitudes.max_magnitude()
    return magnitudes.item(magnitudes.argmax()) if magnitudes.size else 0.0


def max_magnitude(values: Array) -> float:
    """Return the greatest absolute value, as `max_or_zero` does. On a device it is one pass."""
    return max_or_zero(values if isinstance(values, DeviceArray) else np.abs(values))


def any_beyond(values: Array, limit: float) -> bool:
    """True if some magnitude is over the limit. On a device that mostly takes one pass."""
    if isinstance(values, DeviceArray) and not math.isnan(most := values.max_magnitude()):
        return most > limit
    return any_nonzero(np.abs(values) > limit)


def equal_or_nan(a: Array, b: Array) -> Array:
    """Mark the elements that are equal, or both NaN."""
    return (a == b) | (np.isnan(a) & np.isnan(b))


def zero_nonfinite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def binade(values: Array) -> Array:
    """Return the power of two at or below each float64 magnitude, or infinity if not finite."""
    if isinstance(values, DeviceArray):  # there they may be float32
        return values.binade()
    return (np.asarray(values).view(_INT64) & _EXPONENT_BITS).view(_FLOAT64)


@dataclass(frozen=True)
class Format:
    """A floating-point format: its unit roundoff, smallest normal and largest finite value."""

    unit: float
    tiny: float
    largest: float

    def ulp(self, values: Array) -> Array:
        return np.maximum(binade(values), self.tiny) * (2 * self.unit)

    @ignore_float_errors
    def round(self, values: Array) -> Array:
        """Round float64 values to this format, to nearest even, and keep them as float64."""
        step = self.ulp(values)
        rounded = np.rint(values / step) * step
        if max_or_zero(np.abs(rounded)) <= self.largest:
            return as_array(rounded)
        rounded = np.where(np.isfinite(values), rounded, values)
        return np.where(np.abs(rounded) > self.largest, rounded * np.inf, rounded)


@cache
def read_format(name: str) -> Format:
    info = ml_dtypes.finfo(numpy_dtype(name))
    return Format(float(info.eps) / 2, float(info.tiny), float(info.max))


FORMATS = {name: read_format(name) for name in FLOAT_DTYPES}
# Products round their operands to TF32, but no tensor is stored in it, so it has no row.
FORMATS["tf32"] = Format(2.0**-11, FORMATS["float32"].tiny, FORMATS["float32"].largest)


def to_float64(array: Array) -> Array:
    """Convert any array to float64, with no warning for a kernel's signalling NaNs."""
    if isinstance(array, DeviceArray):
        return array.astype(_FLOAT64, copy=False)
    is_float64 = type(array) is np.ndarray and array.dtype == _FLOAT64
    return array if is_float64 else _cast(array, _FLOAT64)


def round_to(values: Array, dtype: str) -> Array:
    """Convert values to `dtype`, rounding only once."""
    # The casts of ml_dtypes round to float32 first.
    if dtype in ML_DTYPES and values.dtype == _FLOAT64:
        values = read_format(dtype).round(values)
    return _cast(values, numpy_dtype(dtype))


@ignore_float_errors
def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    return values.astype(dtype) if isinstance(values, DeviceArray) else np.array(values, dtype)
