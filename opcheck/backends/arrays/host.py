"""Kernels on NumPy arrays."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from opcheck.backends.arrays.backend import ArrayBackend
from opcheck.backends.arrays.rig import ArrayRig
from opcheck.backends.binding import Function
from opcheck.backends.heap import can_poison_heap, poison_heap
from opcheck.core.call import Buffer, Call, Outcome
from opcheck.core.dtypes import Array, Shape

# NumPy keeps this many freed buffers of each size below this, where glibc never sees them.
_CACHED, _SMALL = 7, 1024


class _Rig(ArrayRig):
    @contextmanager
    def poisoning(self, poison: int) -> Iterator[None]:
        if not can_poison_heap():
            raise NotImplementedError(
                "NumPy's memory can be poisoned only under glibc's malloc. Run this case on Linux"
            )
        for size in range(1, _SMALL):
            _ = [np.full(size, poison, np.uint8) for _ in range(_CACHED)]
        del _
        with poison_heap(poison):
            yield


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

    def execute(self, call: Call) -> Outcome:
        """It leaves the caller's random state as it was, and expects overflows and NaN."""
        state = np.random.get_state() if call.is_seeded else None
        try:
            with np.errstate(all="ignore"):
                return super().execute(call)
        finally:
            if state:
                np.random.set_state(state)

    def _rig(self, function: Function) -> ArrayRig:
        return _Rig(self, function)
