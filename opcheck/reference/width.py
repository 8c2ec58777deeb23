"""Chooses the dtype that a large case's samples are held in. It depends on the case alone.

A 16-bit kernel gets float32 if each input's largest magnitude lies within 2**-20 and 2**20 and
nothing is float64. The noise of float32 steps is then doubled, since the reference is as inexact
there as the kernel.
"""

from collections.abc import Iterable

from opcheck.core.arrays import Array, Device, move_to
from opcheck.core.dtypes import FORMATS, get_dtype_name, max_magnitude, numpy_dtype

# Within this factor of 1, the squares of products neither overflow float32 nor vanish in it.
_ORDINARY_RANGE = 2.0**20


def fits_float32(inputs: Iterable[Array]) -> bool:
    """True if float32 is wide enough to judge a 16-bit kernel on these inputs."""
    floats = [x for x in inputs if get_dtype_name(x.dtype) in FORMATS]
    return all(x.itemsize < 8 and _is_ordinary(x) for x in floats)


def _is_ordinary(x: Array) -> bool:
    # Infinities, and the least value of a type, are what masks are made of.
    most = max_magnitude(x)
    is_mask = most >= FORMATS[get_dtype_name(x.dtype)].largest
    return is_mask or most == 0 or 1 / _ORDINARY_RANGE < most < _ORDINARY_RANGE


def to_samples(values: Array, device: Device | None, dtype: str) -> Array:
    """Return a tensor as one exact row, in `dtype`. Integers are always carried in float64."""
    is_float = get_dtype_name(values.dtype) in FORMATS
    wanted = numpy_dtype(dtype if is_float else "float64")
    return move_to(device, values).astype(wanted, copy=False)[None]
