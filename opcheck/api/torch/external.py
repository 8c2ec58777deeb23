"""Notices the code in a model that computes without calling PyTorch's Python functions."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves

from opcheck.api.torch.state import is_plain

Where = TypeVar("Where")

# Triton, CuPy and NumPy get a tensor's memory through these.
_EXITS = ("data_ptr", "numpy", "__array__", "__dlpack__")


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

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else PyTorch imports Dynamo on the first call."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        returned, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        has_data = any(isinstance(x, Tensor) and x.numel() for x in tree_leaves((args, kwargs)))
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
