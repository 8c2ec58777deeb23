"""What the ordeals need of this backend."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from opcheck.backends import driver
from opcheck.backends.binding import Function
from opcheck.backends.cupy import device, generator, streams
from opcheck.backends.cupy.arrays import copy, fill
from opcheck.backends.cupy.bands import BAND, MOST_GUARDED, trespasses
from opcheck.backends.cupy.invocation import Run
from opcheck.backends.cupy.ops.products import matmul
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.backends.cupy.transfers import upload
from opcheck.backends.steps import NAN_BYTE, whole
from opcheck.core.call import Bands, Call, Outcome
from opcheck.core.dtypes import FLOAT_DTYPES

# A product of this size fills a large card for about a millisecond.
LOAD_SIZE = 2048


class _Arena:
    """An allocator that fills what it hands out with poison, and lays a band on either side."""

    def __init__(self, poison: int) -> None:
        self._poison = poison
        self._guarded: list[tuple[int, Tensor]] = []

    def __call__(self, size: int) -> tuple[int, object]:
        block = Tensor(
            *device.allocate_from_pool(size + 2 * BAND), "uint8", (size + 2 * BAND,), (1,)
        )
        fill(block, self._poison)
        if len(self._guarded) < MOST_GUARDED:
            self._guarded.append((size, block.strided((2, BAND), (size + BAND, 1))))
        return block.address + BAND, block

    def bands(self) -> Bands:
        contents = [staging.download(bands) for _, bands in self._guarded]
        device.wait()
        staging.deliver()
        return trespasses([size for size, _ in self._guarded], contents, self._poison)


@dataclass(frozen=True)
class CupyRig:
    function: Function

    def start(self, call: Call) -> Run:
        return Run.of(self.function, call)

    def start_in_turn(self, calls: Sequence[Call]) -> Iterator[Run]:
        sizes: dict[str, int] = {}
        for call in calls:
            for name, buffer in call.all_buffers.items():
                sizes[name] = max(sizes.get(name, 0), buffer.base.nbytes)
        slots = {name: empty((size,), "uint8") for name, size in sizes.items()}
        return (Run.of(self.function, call, slots) for call in calls)

    def start_sharing(self, calls: Sequence[Call]) -> list[Run]:
        buffers = {id(buffer): buffer for call in calls for buffer in call.all_buffers.values()}
        uploads = {key: upload(buffer) for key, buffer in buffers.items()}
        return [
            Run(self.function, call, {name: uploads[id(b)] for name, b in call.all_buffers.items()})
            for call in calls
        ]

    def poisoned(self, call: Call, poison: int) -> Outcome:
        run, arena = self.start(call), _Arena(poison)
        with device.use_allocator(arena):
            run.forward().backward()
        outcome = run.read()
        outcome.bands = arena.bands()
        return outcome

    def seed(self, number: int) -> None:
        generator.seed(number)

    def keep_busy(self) -> None:
        with streams.branched():
            x = fill(empty((LOAD_SIZE, LOAD_SIZE), "float64"), 1)
            matmul(x, x)

    def side_stream(self) -> AbstractContextManager[object]:
        return streams.on_the_side()

    def produce_slowly(self, run: Run, of_upstream: bool, seconds: float) -> None:
        tensors = [x for x in run.memory(of_upstream) if not x.on_host]
        real = [copy(empty(x.shape, x.dtype), x) for x in tensors]
        for x in tensors:
            fill(x, math.nan if x.dtype in FLOAT_DTYPES else 0)
        device.wait()
        driver.hold_up(device.get_stream().ptr, seconds)
        for x, values in zip(tensors, real, strict=True):
            copy(x, values)

    def stalled(self, run: Run, seconds: float) -> Outcome:
        device.wait()
        driver.hold_up(0, seconds)
        with device.use_allocator(_Arena(NAN_BYTE)):
            return whole(run)
