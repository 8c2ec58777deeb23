"""Kernels on `cupy.ndarray`s."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opcheck.backends.arena import NAN_BYTE, Arena
from opcheck.backends.arrays.adapter import ArrayAdapter
from opcheck.backends.arrays.backend import ArrayBackend
from opcheck.backends.cupy import device
from opcheck.backends.cupy.streams import CupyStreams, get_spare_stream
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Call
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec

_DEVICE = re.compile(r"cuda(:[0-9]{1,4})?")
# `cupy.array` copies through pinned memory, which CuPy then keeps.
_MOST_PINNED_BYTES = 2**26
# This many threads and steps fill a large card for about a millisecond.
_LOAD_THREADS, _LOAD_STEPS = 2**22, 4096


class CupyBackend(ArrayBackend):
    """Give a subclass a `name` and its `ops`. bfloat16 is that of ml_dtypes.

    device: such as "cuda:1". With None or "cuda" it is the current one.
    """

    device: str | None = None

    def missing(self) -> str | None:
        named = "cuda" if self.device is None else self.device
        if not (isinstance(named, str) and _DEVICE.fullmatch(named)):
            return (
                f"CuPy's arrays cannot be on {named!r}. Use 'cuda' or one such as 'cuda:1', "
                "or NumPy's arrays for a CPU"
            )
        if device.cupy is None:
            return device.explain_absence()
        try:
            if self._gpu.id >= device.cupy.cuda.runtime.getDeviceCount():
                return f"CuPy sees no GPU {named}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
            with self._gpu:
                device.cupy.zeros(1).get()
        except Exception as error:
            return device.explain_unusable(error)
        return None

    def setup(self) -> None:
        self._gpu.use()
        device.set_up()

    def environment(self) -> dict[str, str]:
        cuda = device.cupy.cuda.runtime.runtimeGetVersion()
        with self._gpu:
            return {
                "cupy": device.cupy.__version__,
                "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
                "device": device.get_properties()["name"].decode(),
            }

    def precision(self, op: OpSpec, dtype: str) -> Precision:
        """Declare flush-to-zero: CuPy compiles every kernel with -ftz=true, a RawKernel too."""
        return Precision(flush_to_zero=True)

    def card(self) -> str:
        with self._gpu:
            return device.read_card_uuid()

    def measure_free_memory(self) -> int:
        with self._gpu:
            return device.measure_free_memory()

    def upload(self, array: Array) -> Any:
        with self._gpu:
            if array.nbytes < _MOST_PINNED_BYTES:
                return device.cupy.array(array)
            tensor = device.cupy.empty(array.shape, array.dtype)
            tensor.set(array)
            return tensor

    def download(self, tensor: Any) -> Array:
        return tensor.get()

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, device.cupy.ndarray) and value.device.id == self._gpu.id

    def view(self, memory: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        size = memory.itemsize
        start = memory.data + offset * size if memory.size else memory.data
        return device.cupy.ndarray(shape, memory.dtype, start, tuple(s * size for s in strides))

    def seed(self, number: int) -> None:
        """Seed the functions of `cupy.random`."""
        with self._gpu:
            device.cupy.random.set_random_state(device.cupy.random.RandomState(number))

    @cached_property
    def _adapter(self) -> ArrayAdapter:
        return NdarrayAdapter(self, self._gpu)

    @cached_property
    def _gpu(self) -> Any:
        index = (self.device or "").partition(":")[2]
        return device.cupy.cuda.Device(int(index) if index else None)


class _Streams(CupyStreams):
    def launch_load(self) -> None:
        _compile_load()(device.cupy.zeros(_LOAD_THREADS, np.float32))

    def blank(self, memory: Any) -> Callable[[], object]:
        values, is_float = memory.copy(), get_dtype_name(memory.dtype) in FLOAT_DTYPES
        memory.data.memset_async(NAN_BYTE if is_float else 0, memory.nbytes)
        return partial(memory.data.copy_from_device_async, values.data, memory.nbytes)


class NdarrayAdapter(ArrayAdapter):
    """Adds what CuPy allows: streams, a hook in its allocator, and timing by events."""

    poisons_allocations = True
    streams = _Streams()
    limit_memory = staticmethod(device.limit_memory)
    measure_seconds = staticmethod(device.measure_seconds)

    def __init__(self, backend: CupyBackend, gpu: Any) -> None:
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
