"""What the ordeals need of kernels on `cupy.ndarray`s."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np

from opcheck.backends import driver
from opcheck.backends.arrays.invocation import Run
from opcheck.backends.arrays.rig import ArrayRig
from opcheck.backends.cupy import device, streams
from opcheck.backends.cupy.bands import BAND, MOST_GUARDED, trespasses
from opcheck.backends.steps import NAN_BYTE, whole
from opcheck.core.call import Bands, Call, Outcome
from opcheck.core.dtypes import FLOAT_DTYPES, Array, get_dtype_name

# This many threads and steps fill a large card for about a millisecond.
_LOAD_THREADS, _LOAD_STEPS = 2**22, 4096


class _Arena:
    """An allocator that fills what it hands out with poison, and lays a band on either side."""

    def __init__(self, poison: int) -> None:
        self._poison, self._allocate = poison, device.cupy.cuda.get_allocator()
        self._guarded: list[tuple[int, Any]] = []

    def __call__(self, size: int) -> Any:
        # A graph would replay the poison, over whatever its owner had put there since.
        if not size or device.get_stream().is_capturing():
            return self._allocate(size)
        if len(self._guarded) == MOST_GUARDED:
            return self._filled(size) + BAND
        # On a stream of its own, the poison is there at once, whichever others are held up.
        with streams.spare("poison") as stream:
            block = self._filled(size)
            stream.synchronize()
        self._guarded.append((size, block))
        return block + BAND

    def serving(self) -> AbstractContextManager[object]:
        return device.cupy.cuda.using_allocator(self)

    def bands(self) -> Bands:
        device.finish()
        contents = [_both_bands(size, block) for size, block in self._guarded]
        return trespasses([size for size, _ in self._guarded], contents, self._poison)

    def _filled(self, size: int) -> Any:
        block = self._allocate(size + 2 * BAND)
        block.memset_async(self._poison, size + 2 * BAND)
        return block


class NdarrayRig(ArrayRig):
    def poisoned(self, call: Call, poison: int) -> Outcome:
        run, arena = self.start(call), _Arena(poison)
        with arena.serving():
            run.forward().backward()
        outcome = run.read()
        outcome.bands = arena.bands()
        return outcome

    def keep_busy(self) -> None:
        with streams.branched():
            _load()(device.cupy.zeros(_LOAD_THREADS, np.float32))

    def side_stream(self) -> AbstractContextManager[object]:
        return streams.on_the_side()

    def produce_slowly(self, run: Run, of_upstream: bool, seconds: float) -> None:
        arrays = [x for x in run.memory(of_upstream) if x.size]
        real = [x.copy() for x in arrays]
        for x in arrays:
            x.data.memset_async(
                NAN_BYTE if get_dtype_name(x.dtype) in FLOAT_DTYPES else 0, x.nbytes
            )
        device.wait()
        driver.hold_up(device.get_stream().ptr, seconds)
        for x, values in zip(arrays, real, strict=True):
            x.data.copy_from_device_async(values.data, x.nbytes)

    def stalled(self, run: Run, seconds: float) -> Outcome:
        device.wait()
        driver.hold_up(0, seconds)
        with _Arena(NAN_BYTE).serving():
            return whole(run)


def _both_bands(size: int, block: Any) -> Array:
    bands = np.empty((2, BAND), np.uint8)
    for band, start in zip(bands, (block, block + BAND + size), strict=True):
        start.copy_to_host(band.ctypes.data, BAND)
    return bands


@cache
def _load() -> Any:
    """No matrix product, since CuPy can be installed without cuBLAS."""
    steps = f"float t = x; for (int k = 0; k < {_LOAD_STEPS}; k++) t = t * t - 1.5f; y = t;"
    return device.cupy.ElementwiseKernel("float32 x", "float32 y", steps, "opcheck_load")
