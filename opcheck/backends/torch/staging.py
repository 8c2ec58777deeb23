"""Copies to and from a GPU that do not wait for it.

Workers share a card by time slices, and every wait costs one. The pinned memory is never freed,
since freeing it after a kernel has lost the device would abort the process.
"""

import threading

import torch
from torch import Tensor

_BYTES = 2**24
_ALIGNMENT = 64


class _Staging(threading.local):
    def __init__(self) -> None:
        self._memory: Tensor | None = None
        self._used = 0

    def copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        crosses = {tensor.device.type, device.type} == {"cpu", "cuda"}
        size = tensor.numel() * tensor.element_size()
        if not crosses or not 0 < size <= _BYTES - self._used:
            return tensor.to(device, copy=True)
        if self._memory is None:
            self._memory = torch.empty(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        host = self._memory[self._used : self._used + size].view(tensor.dtype).view(tensor.shape)
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return host.copy_(tensor, non_blocking=True).to(device, non_blocking=True)

    def release(self) -> None:
        """Only once the device is idle, and nothing refers to the copies any more."""
        self._used = 0


staging = _Staging()
