"""Fills the memory that a kernel gets with poison, and lays guard bands round what it allocates."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcheck.backends.heap import poison_heap
from opcheck.backends.torch.staging import bytes_at
from opcheck.backends.torch.tensors import download_dense
from opcheck.core.call import Bands

# A multiple of every alignment that an allocator gives.
_BAND = 1024
_CHUNK = 2**18
# An unrolled recurrence allocates thousands of times, and in the same few places.
_MOST_GUARDED = 128
_internals: Any = torch._C
# A key that nothing else uses. Unlike a dispatch mode, it reaches into native kernels and custom
# ops, and makes neither them nor torch.compile take another path.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _internals._dispatch_key_parse(_KEY_NAME)


class Arena:
    """Memory that is handed out once, so that whatever lies between two allocations is a band."""

    # Not thread-local, since autograd runs a GPU's backward pass on a thread of its own.
    current: "Arena | None" = None
    _turn = threading.RLock()

    def __init__(self, poison: int, device: torch.device) -> None:
        self._poison, self._device = poison, device
        self._free: dict[object, Tensor] = {}
        self._allocations: list[str] = []
        self._bands: list[Tensor] = []

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Whatever `empty` and its kin allocate, in Python or in C++."""
        _register()
        with Arena._turn, _internals._IncludeDispatchKeyGuard(_KEY):
            Arena.current = self
            try:
                yield
            finally:
                Arena.current = None

    def rehomed(self, tensor: Tensor) -> Tensor:
        if not self._takes(tensor):
            return tensor
        size = tensor.untyped_storage().nbytes()
        span = _BAND + -(-size // _BAND) * _BAND
        # A chunk is filled on the stream that uses it.
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        free = self._free.get(stream)
        if free is None or len(free) < span + _BAND:
            length = max(_CHUNK, span + _BAND)
            free = torch.full((length,), self._poison, dtype=torch.uint8, device=tensor.device)
        self._free[stream], start = free[span + _BAND :], int(free.storage_offset()) + _BAND
        self._bands += [free[:_BAND], free[_BAND + size : 2 * _BAND + size]]
        self._allocations.append(f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}")
        memory = free.untyped_storage()[start : start + size]
        return tensor.set_(memory, 0, tensor.shape, tensor.stride())

    def bands(self) -> Bands:
        if not self._bands:
            return Bands([], np.zeros((0, 2), int))
        written = (torch.stack(self._bands) != self._poison).sum(1)
        return Bands(self._allocations, download_dense(written.view(-1, 2)))

    def _takes(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or not tensor.numel():
            return False
        if tensor.device != self._device or len(self._allocations) == _MOST_GUARDED:
            return False
        return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def poisoned_allocator(poison: int, device: torch.device) -> AbstractContextManager[None]:
    """For the memory that bypasses `empty`, such as the outputs of PyTorch's pointwise kernels."""
    if device.type == "cuda":
        poison_cached_blocks(poison, device)
    return poison_heap(poison) if device.type == "cpu" else nullcontext()


def poison_cached_blocks(poison: int, device: torch.device) -> None:
    """Those that PyTorch's allocator would hand out next on the current stream."""
    own = (device.index, torch.cuda.current_stream(device).cuda_stream, (0, 0))
    segments = []
    with suppress(RuntimeError):  # other allocators keep no such record
        segments = torch.cuda.memory_snapshot()
    for segment in segments:
        if (segment["device"], segment["stream"], tuple(segment["segment_pool_id"])) != own:
            continue
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                bytes_at(block["address"], block["size"], device).fill_(poison)


@cache
def _register() -> list[torch.library.Library]:
    """The registrations last as long as these objects."""
    others, aten = (torch.library.Library(space, "IMPL", _KEY_NAME) for space in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel)
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        aten.impl(op, partial(_allocate, op))
    return [others, aten]


def _allocate(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    with _internals._ExcludeDispatchKeyGuard(_internals.DispatchKeySet(_KEY)):
        tensor = op(*args, **kwargs)
        is_traced = _internals._len_torch_dispatch_stack() > 0
        return tensor if is_traced or Arena.current is None else Arena.current.rehomed(tensor)
