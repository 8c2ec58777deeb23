"""The base classes for kernels on NumPy's arrays and on any other library's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from opcheck.backends.arena import Arena
from opcheck.backends.arrays.adapter import ArrayAdapter
from opcheck.backends.arrays.library import ArrayLibrary
from opcheck.backends.execution import execute
from opcheck.backends.heap import can_poison_heap, poison_heap
from opcheck.backends.timing import measure_host_seconds
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Buffer, Call, Outcome

# NumPy keeps this many freed buffers of each size below this, where glibc never sees them.
_CACHED_BUFFERS, _SMALL_BYTES = 7, 1024


class ArrayBackend(ArrayLibrary):
    """Give a subclass a `name`, its `ops`, and the methods `upload`, `download` and `is_tensor`."""

    def captures(self) -> Sequence[str]:
        return []

    def execute(self, call: Call) -> Outcome:
        return execute(self._adapter, call)

    @cached_property
    def _adapter(self) -> ArrayAdapter:
        return ArrayAdapter(self)


class NumpyBackend(ArrayBackend):
    """Give a subclass a `name` and its `ops`. bfloat16 is that of ml_dtypes."""

    def environment(self) -> dict[str, str]:
        return {"numpy": np.__version__, "device": "cpu"}

    def upload(self, array: Array) -> Array:
        return array.copy()

    def download(self, tensor: Array) -> Array:
        return np.array(tensor)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def view(self, memory: Array, shape: Shape, strides: Shape, offset: int) -> Array:
        return Buffer(memory, shape, strides, offset).view()

    def seed(self, number: int) -> None:
        np.random.seed(number)

    @cached_property
    def _adapter(self) -> ArrayAdapter:
        return NumpyAdapter(self)


class NumpyAdapter(ArrayAdapter):
    """Adds what only NumPy's arrays allow: poison from `malloc`, and timing by the host's clock."""

    poisons_allocations = True
    measure_seconds = staticmethod(measure_host_seconds)

    @contextmanager
    def scope(self, call: Call) -> Iterator[None]:
        """Leave the caller's random state as it was, and expect overflows and NaN."""
        state = np.random.get_state() if call.is_seeded else None
        try:
            with np.errstate(all="ignore"), super().scope(call):
                yield
        finally:
            if state:
                np.random.set_state(state)

    @contextmanager
    def poison_allocations(self, arena: Arena, resizable: bool) -> Iterator[None]:
        if not can_poison_heap():
            raise NotImplementedError(
                "NumPy's memory can be poisoned only under glibc's malloc. Run this case on Linux"
            )
        for size in range(1, _SMALL_BYTES):
            _ = [np.full(size, arena.poison, np.uint8) for _ in range(_CACHED_BUFFERS)]
        del _
        with poison_heap(arena.poison):
            yield
