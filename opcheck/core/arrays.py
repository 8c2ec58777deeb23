"""Arrays that lie on a device and behave as NumPy's, so that the same code serves both.

A small case keeps its data, its reference and its judge in NumPy arrays. A large one keeps them on
the device of its inputs. `core/torch` implements this module's types for PyTorch.
"""

import math
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ParamSpec, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

# A NumPy array, or a `DeviceArray`.
Array = NDArray[Any]
Shape = tuple[int, ...]
P = ParamSpec("P")

# A case is large once it has a tensor with more elements than this.
LARGE_ELEMENTS = 2**18
# Temporary arrays of this many elements stay in a processor's cache.
HOST_PIECE = 2**18


class Device(Protocol):
    """Makes the arrays of a large case.

    piece_size: how many elements to work on at once, where temporary arrays would be too large.
    """

    @property
    def piece_size(self) -> int: ...

    def put(self, values: Array) -> Array:
        """Return the values on this device. An array that is there already is not copied."""

    def draw_normal(self, shape: Shape, dtype: DTypeLike, seed: int) -> Array: ...

    def draw_uniform(self, shape: Shape, dtype: DTypeLike, seed: int) -> Array:
        """Draw from [0, 1)."""


class DeviceArray(NDArrayOperatorsMixin):
    """An array that NumPy's functions hand over to, through NumPy's own dispatch protocols.

    It never moves to the host unasked: `np.asarray` refuses it. Make new ones with `np.zeros_like`
    or NumPy's `like=` argument. A NumPy operand is copied to the device.
    """

    __slots__ = ()

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("an array on a device was given to NumPy. Call to_host() if that is meant")

    @property
    def device(self) -> Device:
        raise NotImplementedError

    def to_host(self) -> Array:
        raise NotImplementedError

    def as_strided(self, shape: Shape, strides: Shape, offset: int) -> Array:
        raise NotImplementedError

    def any(self) -> Any:
        raise NotImplementedError

    def max_magnitude(self) -> float:
        """Return the greatest absolute value, without a temporary array. A NaN wins."""
        raise NotImplementedError

    def binade(self) -> Array:
        raise NotImplementedError

    def run_elementwise(self, function: Callable[..., Array], args: tuple[Any, ...]) -> Array:
        raise NotImplementedError


def get_device(values: object) -> Device | None:
    """Return the device of an array, or None for one of NumPy's."""
    return values.device if isinstance(values, DeviceArray) else None


def to_host(values: Array) -> Array:
    return values.to_host() if isinstance(values, DeviceArray) else values


def move_to(device: Device | None, values: Array) -> Array:
    return device.put(values) if device else to_host(values)


def as_array(values: Any) -> Array:
    """Like `np.asarray`, for the scalars that NumPy makes of 0-d arrays. Device arrays stay."""
    array: Any = values if isinstance(values, DeviceArray) else np.asarray(values)
    return array


def view_bits(values: Array) -> Array:
    """View an array as integers of its own width, which compare as the bits do."""
    return values.view(f"i{values.itemsize}")


def split_into_pieces(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Yield indices that cut an array into blocks of at most `most` elements, in memory order."""
    if math.prod(shape) <= most:
        yield ()
    elif (inner := math.prod(shape[1:])) <= most:
        step = most // inner
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))
    else:
        for start in range(shape[0]):
            own = slice(start, start + 1)
            yield from ((own, *rest) for rest in split_into_pieces(shape[1:], most))


def elementwise(function: Callable[P, Array]) -> Callable[P, Array]:
    """Mark a function whose result depends on its array arguments element by element.

    On a GPU it is compiled into one kernel, and on a CPU it runs in pieces, so it needs no large
    temporary array. Arguments that are no arrays or NumPy scalars are compiled in. On a device its
    result is of floats. It may ask `any_nonzero` and `all_finite` only to skip idle work.
    """

    @wraps(function)
    def run(*args: Any) -> Array:
        for x in args:
            if isinstance(x, DeviceArray):
                return x.run_elementwise(function, args)
        return function(*args)  # type: ignore[call-arg]

    return run  # type: ignore[return-value]
