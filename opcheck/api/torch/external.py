"""Notices the code in a model that computes without calling PyTorch's Python functions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _python_dispatch as dispatch

from opcheck.api.torch.tensors import is_plain, list_tensors

Where = TypeVar("Where")

# Triton, CuPy and NumPy get a tensor's memory through these.
_EXITS = ("data_ptr", "numpy", "__array__", "__dlpack__")
# A prime, so that a tensor's own rows do not line up with a checksum's.
_ROW_WORDS = 4099


class ExternalWatch(dispatch.TorchDispatchMode, Generic[Where]):
    """Notes a Triton launch, a C++ extension or TorchScript, by the traces that each leaves.

    It is paused within every recorded call, so an ATen call that it meets comes from such code.

    layers: for each trace, what `locate` returned there.
    """

    def __init__(self, locate: Callable[[], Where]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: list[Where] = []
        self._locate = locate
        # Memory that no recorded call has written, and whether it began as zeros.
        self._blank = WeakKeyDictionary[UntypedStorage, tuple[Where, bool]]()
        self._checksums = WeakKeyDictionary[UntypedStorage, int]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, or PyTorch would import Dynamo on the first call."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        returned, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        has_data = any(x.numel() for x in list_tensors((args, kwargs)))
        if not self.note_allocation(name, returned) and has_data and not func.is_view:
            self.layers += [self._locate()] if isinstance(returned, Tensor | tuple | list) else []
        return returned

    def paused(self) -> AbstractContextManager[Any]:
        is_on_top = dispatch._get_current_dispatch_mode() is self
        return dispatch._pop_mode_temporarily() if is_on_top else nullcontext()

    def note_function(self, name: str) -> None:
        self.layers += [self._locate()] if name in _EXITS else []

    def note_allocation(self, name: str, returned: object) -> bool:
        """Return whether the function of this name allocates, and if so, watch its memory."""
        kind = name.removeprefix("new_").partition("_")[0]
        if kind in ("empty", "zeros") and isinstance(returned, Tensor) and is_plain(returned):
            self._blank[returned.untyped_storage()] = self._locate(), kind == "zeros"
        return kind in ("empty", "zeros")

    def note_writes(self, tensors: Iterable[Tensor]) -> None:
        for x in filter(is_plain, tensors):
            self._blank.pop(x.untyped_storage(), None)

    def note_reads(self, tensors: Iterable[Tensor]) -> None:
        """Whatever blank memory holds when it is read, external code has put there."""
        for x in filter(is_plain, tensors):
            if x.numel() and (found := self._blank.pop(x.untyped_storage(), None)):
                where, began_as_zeros = found
                self.layers += [where] if not began_as_zeros or x.count_nonzero() else []

    def note_changes(self, tensors: Iterable[Tensor]) -> None:
        """Note memory that has changed since it was last seen, as by a write through a pointer."""
        with self.paused(), torch._C.DisableTorchFunction():
            for storage in _list_storages(tensors):
                now = _compute_checksum(storage)
                if self._checksums.get(storage, now) != now:
                    self.layers.append(self._locate())
                self._checksums[storage] = now

    def accept_changes(self, tensors: Iterable[Tensor]) -> None:
        """Take the tensors' values as a recorded call's own work."""
        for storage in _list_storages(tensors):
            self._checksums[storage] = _compute_checksum(storage)

    def get_checksum(self, x: Tensor) -> int | None:
        """Return the checksum that the tensor's memory had when it was last seen."""
        return next(map(self._checksums.get, _list_storages([x])), None)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for storage in _list_storages(tensors):
            self._checksums.pop(storage, None)


def _list_storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    with torch._C.DisableTorchFunction():
        return {x.untyped_storage() for x in tensors if is_plain(x)}


def _compute_checksum(storage: UntypedStorage) -> int:
    """Add up the memory by rows and by columns, so that words which move show too."""
    dtype = torch.uint8 if storage.nbytes() % 4 else torch.int32
    words = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
    if whole := len(words) // _ROW_WORDS * _ROW_WORDS:
        rows = words[:whole].view(-1, _ROW_WORDS)
        # These sums wrap round, since a wider type would need a copy.
        words = torch.cat([rows.sum(0, dtype=dtype), rows.sum(1, dtype=dtype), words[whole:]])
    return hash(words.cpu().numpy().tobytes())
