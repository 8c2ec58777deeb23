"""Copies to and from the GPU that do not wait for it.

Workers share a card by time slices. Every wait costs one, and so does every turn of the copy
engine, so kernels do the copying, through pinned memory that the device can address.
"""

import math

import numpy as np

from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import copy
from opcheck.backends.cupy.tensor import Tensor, dense_strides, empty
from opcheck.core.arrays import Array, Shape
from opcheck.core.dtypes import get_dtype_name, numpy_dtype

_BLOCK_BYTES = 2**24
_ALIGNMENT = 256


class _Staging:
    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self._used = 0
        self._arriving: list[tuple[Array, Array]] = []

    @property
    def is_full(self) -> bool:
        return len(self._blocks) > 1

    def reserve(self, shape: Shape, dtype: str) -> tuple[Array, Tensor]:
        """Return pinned memory as the host and the device see it, valid until `release`."""
        if device.is_capturing:
            raise RuntimeError("this op goes through the host, which a CUDA graph cannot hold")
        size = math.prod(shape) * numpy_dtype(dtype).itemsize
        if not self._blocks or self._used + size > len(self._blocks[-1]):
            length = max(size, _BLOCK_BYTES)
            memory = device.cupy.cuda.alloc_pinned_memory(length)
            self._blocks.append(np.frombuffer(memory, np.uint8, length))
            self._used = 0
        host = self._blocks[-1][self._used : self._used + size]
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        mapped = Tensor(host.ctypes.data, host, dtype, shape, dense_strides(shape))
        return host.view(numpy_dtype(dtype)).reshape(shape), mapped

    def upload(self, array: Array, target: Tensor | None = None) -> Tensor:
        host, mapped = self.reserve(array.shape, get_dtype_name(array.dtype))
        host[...] = array
        return copy(target or empty(mapped.shape, mapped.dtype), mapped)

    def download(self, x: Tensor) -> Array:
        """Start a copy to the host. The array is filled by the next `deliver`."""
        host, mapped = self.reserve(x.shape, x.dtype)
        copy(mapped, as_device_tensor(x))
        self._arriving.append((np.empty_like(host), host))
        return self._arriving[-1][0]

    def read(self, x: Tensor) -> Array:
        """Copy to the host, and wait for the values."""
        host, mapped = self.reserve(x.shape, x.dtype)
        copy(mapped, as_device_tensor(x))
        device.wait()
        return host.copy()

    def deliver(self) -> None:
        """Fill the downloaded arrays. Their copies must have finished."""
        for array, host in self._arriving:
            array[...] = host
        self._arriving = []

    def release(self) -> None:
        """Free the pinned memory for reuse. The device must be idle."""
        self._blocks, self._used = self._blocks[:1], 0


def as_device_tensor(x: Tensor) -> Tensor:
    """Let kernels use a host tensor, which is pinned. For ops that take such tensors."""
    if not x.on_host:
        return x
    view = x.alias()
    view.on_host = False
    return view


staging = _Staging()
