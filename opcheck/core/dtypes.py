"""Element types by name, and the grids on which floating-point numbers lie."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")

_EXPONENT_BITS = np.array(0x7FF << 52, np.int64)
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)

# A decorator, for arithmetic in which overflows and NaN are expected.
quietly = np.errstate(all="ignore")


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, in Python."""
    return dtype.name


def some(values: Array) -> bool:
    """`values.any()`. This and the next two avoid NumPy's reductions, which are slow to start."""
    return bool(np.count_nonzero(values))


def all_finite(values: Array) -> bool:
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)


def peak(sizes: Array) -> float:
    """The greatest of some magnitudes: NaN if one is, and zero if there are none."""
    return sizes.item(sizes.argmax()) if sizes.size else 0.0


def binade(values: Array) -> Array:
    """The power of two at or below each float64 magnitude; infinity where it is not finite."""
    return (np.asarray(values).view(_INT64) & _EXPONENT_BITS).view(_FLOAT64)


@dataclass(frozen=True)
class Format:
    """A floating-point type: its unit roundoff, smallest normal and largest finite value."""

    unit: float
    tiny: float
    largest: float

    def ulp(self, values: Array) -> Array:
        return np.maximum(binade(values), self.tiny) * (2 * self.unit)

    @quietly
    def round(self, values: Array) -> Array:
        """Round float64 values once, to nearest even. NumPy's bfloat16 cast rounds twice."""
        step = self.ulp(values)
        rounded = np.rint(values / step) * step
        if peak(np.abs(rounded)) <= self.largest:
            return np.asarray(rounded)
        rounded = np.where(np.isfinite(values), rounded, values)
        return np.where(np.abs(rounded) > self.largest, rounded * np.inf, rounded)


def _format_of(name: str) -> Format:
    info = ml_dtypes.finfo(numpy_dtype(name))
    return Format(float(info.eps) / 2, float(info.tiny), float(info.max))


FORMATS = {name: _format_of(name) for name in FLOATS}
FORMATS["tf32"] = Format(2.0**-11, FORMATS["float32"].tiny, FORMATS["float32"].largest)


def widened(array: Array) -> Array:
    """Any array as float64. Signalling NaNs in a kernel's output must not raise a warning."""
    is_wide = type(array) is np.ndarray and array.dtype == _FLOAT64
    return array if is_wide else _cast(array, _FLOAT64)


def narrowed(values: Array, dtype: str) -> Array:
    """Float64 values, rounded once to `dtype`."""
    if dtype == "bfloat16":
        values = FORMATS[dtype].round(values)
    return _cast(values, numpy_dtype(dtype))


@quietly
def _cast(values: Array, dtype: np.dtype[Any]) -> Array:
    return np.array(values, dtype)
