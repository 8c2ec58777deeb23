"""Moves buffers into PyTorch and tensors out of it, bit for bit."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.backends.torch.staging import BITS, staging
from opcheck.core.call import Buffer, Call, Entries, Returned, Sparse
from opcheck.core.dtypes import Array, get_dtype_name, numpy_dtype
from opcheck.core.operand import CSR, ROWS


def upload(buffer: Buffer, device: torch.device) -> tuple[Tensor, Tensor]:
    """A private copy of the buffer's memory, or of a sparse one's values, and the tensor on it."""
    device = _home(buffer, device)
    if buffer.entries:
        sparse = _sparse(buffer, buffer.entries, device)
        values = sparse._values() if buffer.entries.storage == ROWS else sparse.values()
        return values, sparse.detach().requires_grad_(buffer.needs_gradient)
    base = _copied(buffer.base, device)
    return base, _viewed(base, buffer)


class Slots:
    """Uploads into the same memory for each name, and keeps the very same tensor where it can."""

    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self._calls, self._device = calls, device
        self._last: dict[str, tuple[Buffer, Tensor, Tensor]] = {}
        self._memory: dict[str, Tensor] = {}

    def upload(self, name: str, buffer: Buffer) -> tuple[Tensor, Tensor]:
        if buffer.entries:
            return upload(buffer, self._device)
        device = _home(buffer, self._device)
        if name not in self._memory or self._memory[name].device != device:
            size = max(call.all_buffers.get(name, buffer).base.nbytes for call in self._calls)
            self._memory[name] = torch.empty(size, dtype=torch.uint8, device=device)
            self._last.pop(name, None)
        last = self._last.get(name)
        # A kernel may move a tensor elsewhere, as cuDNN's layers do with their weights.
        if last and _form(last[0]) == _form(buffer) and _shares_memory(*last[1:]):
            _, base, view = last
            view.grad = None
            is_there = not last[0].is_state and last[0].base.tobytes() == buffer.base.tobytes()
        else:
            base = self._memory[name][: buffer.base.nbytes].view(_dtype(buffer.base))
            view, is_there = _viewed(base, buffer), False
        # If the data stays, so does its version. It is restored anyway, in case a kernel wrote it.
        (base.data if is_there else base).copy_(_copied(buffer.base, device))
        self._last[name] = buffer, base, view
        return base, view


class Shared:
    """Uploads each buffer once, however many calls hold it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._uploaded = device, dict[int, tuple[Tensor, Tensor]]()

    def upload(self, name: str, buffer: Buffer) -> tuple[Tensor, Tensor]:
        if id(buffer) not in self._uploaded:
            self._uploaded[id(buffer)] = upload(buffer, self._device)
        return self._uploaded[id(buffer)]


def download(tensor: Tensor) -> Returned:
    """From a GPU, the values are there once the staging memory is released."""
    if tensor.layout is torch.strided:
        return download_dense(tensor)
    tensor = tensor.detach()
    storage = {torch.sparse_csr: CSR}.get(tensor.layout, str(tensor.layout).removeprefix("torch."))
    if tensor.layout is not torch.sparse_coo:
        tensor = tensor.to_sparse_coo()
    elif tensor.sparse_dim() == 1:
        storage = ROWS
    entries = Entries(storage, tuple(download_dense(tensor._indices())))
    return Sparse(tuple(tensor.shape), entries, download_dense(tensor._values()))


def download_dense(tensor: Tensor) -> Array:
    if tensor.is_complex():
        return tensor.numpy(force=True).copy()
    bits = tensor.detach().resolve_neg().view(BITS[tensor.itemsize])
    return staging.download(bits).view(_numpy_dtype(tensor.dtype))


def _home(buffer: Buffer, device: torch.device) -> torch.device:
    if buffer.on_host:
        return torch.device("cpu")
    if buffer.shard:
        return torch.device(
            "cuda", ((device.index or 0) + buffer.shard) % torch.cuda.device_count()
        )
    return device


def _viewed(base: Tensor, buffer: Buffer) -> Tensor:
    view = base.as_strided(buffer.shape, buffer.strides, buffer.offset)
    return view.detach().requires_grad_(buffer.needs_gradient)


def _form(b: Buffer) -> tuple[object, ...]:
    return b.base.dtype, b.base.size, b.shape, b.strides, b.offset, b.needs_gradient


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _dtype(array: Array) -> torch.dtype:
    return getattr(torch, get_dtype_name(array.dtype))


def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return numpy_dtype(str(dtype).removeprefix("torch."))


def _copied(array: Array, device: torch.device) -> Tensor:
    return staging.upload(array.view(f"i{array.itemsize}"), device).view(_dtype(array))


def _sparse(buffer: Buffer, entries: Entries, device: torch.device) -> Tensor:
    values, rows = _copied(buffer.view()[entries.indices], device), entries.indices[0]
    with warnings.catch_warnings(action="ignore"):  # CSR is announced as being in beta
        if entries.storage == ROWS:
            index = _copied(rows, device)[None]
            return torch.sparse_coo_tensor(index, values, buffer.shape, is_coalesced=True)
        starts = _copied(np.searchsorted(rows, np.arange(buffer.shape[0] + 1)), device)
        columns = _copied(entries.indices[1], device)
        return torch.sparse_csr_tensor(starts, columns, values, buffer.shape)
