"""Copies to and from a GPU that do not wait for it.

Workers share a card by time slices. Every wait costs one, and so does every turn of the copy
engine, so kernels do the copying, through pinned memory. That is never freed, since freeing it
after a kernel has lost the device would abort the process.
"""

import threading
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from opcheck.core.arrays import Array
from opcheck.core.torch.array import BITS

_BYTES = 2**24
_ALIGNMENT = 64


def view_bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    place = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=place), device=device)


class _Staging(threading.local):
    """A thread's pinned memory. Tensors pass through it as integers, so that every bit stays."""

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._used = 0
        self._arriving: list[tuple[Array, Array]] = []

    def upload(self, bits: Array, device: torch.device) -> Tensor:
        if not self._takes(bits.nbytes, device):
            return torch.from_numpy(bits).to(device, copy=True)
        host, mapped = self._reserve(bits.size, bits.itemsize)
        host[:] = bits.ravel()
        return (mapped if bits.ndim == 1 else mapped.view(bits.shape)).add(0)

    def download(self, bits: Tensor) -> Array:
        """Start a copy to the host. From a GPU, the array is filled by `release`."""
        if not self._takes(bits.nbytes, bits.device):
            return bits.to("cpu", copy=True).numpy()
        host, mapped = self._reserve(bits.numel(), bits.itemsize)
        torch.add(bits, 0, out=mapped.view(bits.shape))
        array = np.empty(bits.shape, host.dtype)
        self._arriving.append((array.reshape(-1), host))
        return array

    def mark(self, device: torch.device) -> Array | None:
        """Return a flag that turns true once the stream gets this far, readable after any crash."""
        if not self._takes(1, device):
            return None
        host, mapped = self._reserve(1, 1)
        host[0] = 0
        mapped.fill_(1)
        return host

    def release(self) -> None:
        """Fill the downloads and free the memory for reuse. The device must be idle."""
        for array, host in self._arriving:
            array[:] = host
        self._used, self._arriving = 0, []

    def _takes(self, size: int, device: torch.device) -> bool:
        if self._device is None and device.type == "cuda":
            self._pinned = torch.empty(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            with torch.cuda.device(device):
                mapped = view_bytes_at(self._pinned.data_ptr(), _BYTES, device)
            self._device = device
            self._views = {
                size: (self._pinned.view(bits).numpy(), mapped.view(bits))
                for size, bits in BITS.items()
            }
            self._is_mapped = mapped.data_ptr() == self._pinned.data_ptr()
        return device == self._device and self._is_mapped and 0 < size <= _BYTES - self._used

    def _reserve(self, count: int, itemsize: int) -> tuple[Array, Tensor]:
        """Return a piece of the pinned memory, as the host sees it and as the device does."""
        host, mapped = self._views[itemsize]
        start = self._used // itemsize
        self._used += -(-count * itemsize // _ALIGNMENT) * _ALIGNMENT
        return host[start : start + count], mapped[start : start + count]


staging = _Staging()
