"""The adapter for kernels on `cupy.ndarray`s: an array library with streams and an allocator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from opcheck.backends.arena import NAN_BYTE, Arena
from opcheck.backends.arrays.adapter import ArrayAdapter
from opcheck.backends.arrays.library import ArrayLibrary
from opcheck.backends.cupy import device
from opcheck.backends.cupy.streams import CupyStreams, get_spare_stream
from opcheck.core.call import Call
from opcheck.core.dtypes import FLOAT_DTYPES, Array, get_dtype_name

# This many threads and steps fill a large card for about a millisecond.
_LOAD_THREADS, _LOAD_STEPS = 2**22, 4096


class _Streams(CupyStreams):
    def launch_load(self) -> None:
        _compile_load()(device.cupy.zeros(_LOAD_THREADS, np.float32))

    def blank(self, memory: Any) -> Callable[[], object]:
        values, is_float = memory.copy(), get_dtype_name(memory.dtype) in FLOAT_DTYPES
        memory.data.memset_async(NAN_BYTE if is_float else 0, memory.nbytes)
        return partial(memory.data.copy_from_device_async, values.data, memory.nbytes)


class NdarrayAdapter(ArrayAdapter):
    poisons_allocations = True
    streams = _Streams()
    limit_memory = staticmethod(device.limit_memory)
    measure_seconds = staticmethod(device.measure_seconds)

    def __init__(self, backend: ArrayLibrary, gpu: Any) -> None:
        super().__init__(backend)
        self._gpu = gpu

    @contextmanager
    def scope(self, call: Call) -> Iterator[None]:
        """Leave the caller's current device and random state as they were."""
        random = device.cupy.random
        with self._gpu, ExitStack() as restore, super().scope(call):
            if call.is_seeded:
                restore.callback(random.set_random_state, random.get_random_state())
            yield

    def synchronize(self, after_exception: bool) -> None:
        with self._gpu:
            device.finish()

    def poison_allocations(self, arena: Arena, resizable: bool) -> AbstractContextManager[object]:
        cupy, allocate_plain = device.cupy, device.cupy.cuda.get_allocator()

        def allocate_poisoned(size: int) -> Any:
            block = allocate_plain(size)
            block.memset_async(arena.poison, size)
            return cupy.ndarray((size,), np.uint8, block)

        def allocate(size: int) -> Any:
            # A graph would replay the poison, over whatever its owner had put there since.
            if not size or device.get_stream().is_capturing():
                return allocate_plain(size)
            if arena.is_full:
                return arena.allocate(size, allocate_poisoned).data
            # On a stream of its own, the poison is there at once, whichever others are held up.
            with get_spare_stream("poison") as stream:
                block = arena.allocate(size, allocate_poisoned)
                stream.synchronize()
            return block.data

        return cupy.cuda.using_allocator(allocate)

    def count_unequal(self, bands: Sequence[Any], poison: int) -> Array:
        device.finish()  # a kernel may have written them from any stream
        return np.array([np.count_nonzero(band.get() != poison) for band in bands])


@cache
def _compile_load() -> Any:
    """Return a kernel that only takes time. It is no product, since CuPy may lack cuBLAS."""
    steps = f"float t = x; for (int k = 0; k < {_LOAD_STEPS}; k++) t = t * t - 1.5f; y = t;"
    return device.cupy.ElementwiseKernel("float32 x", "float32 y", steps, "opcheck_load")
