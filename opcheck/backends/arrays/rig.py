"""What the ordeals need of a backend on arrays."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from opcheck.backends.arrays.invocation import Run, Uploaded, uploaded
from opcheck.backends.binding import Function
from opcheck.core.call import Bands, Buffer, Call, Outcome

if TYPE_CHECKING:
    from opcheck.backends.arrays.backend import ArrayBackend

_NO_STREAMS = "the backend has no streams"


@dataclass(frozen=True)
class ArrayRig:
    backend: "ArrayBackend"
    function: Function

    def start(self, call: Call) -> Run:
        return self.start_sharing([call])[0]

    def start_in_turn(self, calls: Sequence[Call]) -> Iterator[Run]:
        last: dict[str, Uploaded] = {}
        for call in calls:
            buffers = call.all_buffers.items()
            last = {name: uploaded(self.backend, b, last.get(name)) for name, b in buffers}
            yield Run(self.backend, self.function, call, last)

    def start_sharing(self, calls: Sequence[Call]) -> list[Run]:
        buffers: dict[int, Buffer] = {id(b): b for c in calls for b in c.all_buffers.values()}
        shared = {key: uploaded(self.backend, buffer) for key, buffer in buffers.items()}
        own = ({name: shared[id(b)] for name, b in call.all_buffers.items()} for call in calls)
        return [Run(self.backend, self.function, *pair) for pair in zip(calls, own, strict=True)]

    def poisoned(self, call: Call, poison: int) -> Outcome:
        run = self.start(call)
        if not run.memory(of_upstream=False):
            raise NotImplementedError("its arrays have no strides, and so no guard bands")
        with self.poisoning(poison):
            run.forward().backward()
        outcome = run.read()
        outcome.bands = Bands([], np.zeros((0, 2), int))
        return outcome

    def poisoning(self, poison: int) -> AbstractContextManager[object]:
        """Fills what the library allocates meanwhile, if it can be made to."""
        return nullcontext()

    def seed(self, number: int) -> None:
        self.backend.seed(number)

    def keep_busy(self) -> None:
        raise NotImplementedError(_NO_STREAMS)

    def side_stream(self) -> AbstractContextManager[object]:
        raise NotImplementedError(_NO_STREAMS)

    def produce_slowly(self, run: Run, of_upstream: bool, seconds: float) -> None:
        raise NotImplementedError(_NO_STREAMS)

    def stalled(self, run: Run, seconds: float) -> Outcome:
        raise NotImplementedError(_NO_STREAMS)
