"""Moves buffers into PyTorch and tensors out of it, bit for bit."""

import warnings

import numpy as np
import torch
from torch import Tensor

from opcheck.backends.torch.staging import staging
from opcheck.call import Buffer, Entries, Returned, Sparse
from opcheck.case import CSR, ROWS
from opcheck.dtypes import Array, numpy_dtype


def upload(buffer: Buffer, device: torch.device) -> tuple[Tensor, Tensor]:
    """A private copy of the buffer's memory, and the tensor that views it."""
    if buffer.on_host:
        device = torch.device("cpu")
    elif buffer.shard:
        device = torch.device(
            "cuda", ((device.index or 0) + buffer.shard) % torch.cuda.device_count()
        )
    if buffer.entries:
        base = view = _sparse(buffer, buffer.entries, device)
    else:
        base = _copied(buffer.base, device)
        view = base.as_strided(buffer.shape, buffer.strides, buffer.offset)
    return base, view.detach().requires_grad_(buffer.needs_gradient)


def download(tensor: Tensor) -> Returned:
    """From a GPU, the values are there once its work is done, and until the next call."""
    tensor = tensor.detach()
    if tensor.layout is torch.strided:
        return download_dense(tensor)
    storage = {torch.sparse_csr: CSR}.get(tensor.layout, str(tensor.layout).removeprefix("torch."))
    if tensor.layout is not torch.sparse_coo:
        tensor = tensor.to_sparse_coo()
    elif tensor.sparse_dim() == 1:
        storage = ROWS
    entries = Entries(storage, tuple(download_dense(tensor._indices())))
    return Sparse(tuple(tensor.shape), entries, download_dense(tensor._values()))


def download_dense(tensor: Tensor) -> Array:
    host = staging.copy(tensor.detach().resolve_neg(), torch.device("cpu"))
    if host.dtype is torch.bfloat16:
        return host.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return np.asarray(host.numpy())


def _copied(array: Array, device: torch.device) -> Tensor:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return staging.copy(bits, device).view(getattr(torch, array.dtype.name))


def _sparse(buffer: Buffer, entries: Entries, device: torch.device) -> Tensor:
    values, rows = _copied(buffer.view()[entries.indices], device), entries.indices[0]
    with warnings.catch_warnings(action="ignore"):  # CSR is announced as being in beta
        if entries.storage == ROWS:
            index = _copied(rows, device)[None]
            return torch.sparse_coo_tensor(index, values, buffer.shape, is_coalesced=True)
        starts = _copied(np.searchsorted(rows, np.arange(buffer.shape[0] + 1)), device)
        columns = _copied(entries.indices[1], device)
        return torch.sparse_csr_tensor(starts, columns, values, buffer.shape)
