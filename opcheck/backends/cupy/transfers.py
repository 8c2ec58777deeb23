"""Moves a call's buffers onto the GPU, and results back, bit for bit."""

from dataclasses import dataclass, field

import numpy as np

from opcheck.backends.cupy.autograd import Gradient, make_leaf
from opcheck.backends.cupy.sparse import SparseTensor
from opcheck.backends.cupy.staging import as_device_tensor, staging
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.call import Buffer, Entries, Returned, Sparse
from opcheck.core.dtypes import Array, get_dtype_name
from opcheck.core.operand import ROWS


@dataclass(frozen=True)
class Uploaded:
    """memory: all of the buffer, or a sparse one's values. total: its gradient so far, if any."""

    memory: Tensor
    operand: Tensor | SparseTensor
    total: list[Gradient] = field(default_factory=list)

    @property
    def values(self) -> Tensor:
        return self.operand if isinstance(self.operand, Tensor) else self.operand.values

    def state(self) -> Array:
        if isinstance(self.operand, Tensor):
            return staging.download(self.memory)
        sparse = self.operand
        dense = SparseTensor(
            sparse.shape, as_device_tensor(sparse.values), as_device_tensor(sparse.rows)
        ).dense()
        return staging.download(dense).reshape(-1)


def upload(buffer: Buffer, slot: Tensor | None = None) -> Uploaded:
    """slot: memory to use, if the buffer is dense and belongs on the GPU."""

    def placed(array: Array, target: Tensor | None = None) -> Tensor:
        if not buffer.on_host:
            return staging.upload(array, target)
        host, mapped = staging.reserve(array.shape, get_dtype_name(array.dtype))
        host[...], mapped.on_host = array, True
        return mapped

    tracked = make_leaf if buffer.needs_gradient else Tensor.alias
    if buffer.entries is None:
        target = slot and Tensor(
            slot.address, slot, get_dtype_name(buffer.base.dtype), buffer.base.shape, (1,)
        )
        memory = placed(buffer.base, target)
        return Uploaded(
            memory, tracked(memory.strided(buffer.shape, buffer.strides, buffer.offset))
        )
    indices = buffer.entries.indices
    values = placed(buffer.view()[indices])
    if buffer.entries.storage != ROWS:
        indices += (np.searchsorted(indices[0], np.arange(buffer.shape[0] + 1)),)
    places = (placed(index.astype(np.int64)) for index in indices)
    return Uploaded(values, SparseTensor(buffer.shape, tracked(values), *places))


def download(x: Tensor | SparseTensor) -> Returned:
    if isinstance(x, Tensor):
        return staging.download(x)
    indices = tuple(staging.download(index) for index in (x.rows, x.columns) if index)
    return Sparse(x.shape, Entries(x.storage, indices), staging.download(x.values))
