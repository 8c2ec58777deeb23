"""What the ordeals need of PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from opcheck.backends.binding import Function
from opcheck.backends.steps import NAN_BYTE, whole
from opcheck.backends.torch import streams
from opcheck.backends.torch.invocation import Run
from opcheck.backends.torch.poison import Arena, poison_cached_blocks, poisoned_allocator
from opcheck.backends.torch.tensors import Shared, Slots
from opcheck.core.call import Call, Outcome


@dataclass(frozen=True)
class TorchRig:
    function: Function
    device: torch.device

    def start(self, call: Call) -> Run:
        return Run(self.function, call, self.device)

    def start_in_turn(self, calls: Sequence[Call]) -> Iterator[Run]:
        slots = Slots(calls, self.device)
        return (Run(self.function, call, self.device, slots) for call in calls)

    def start_sharing(self, calls: Sequence[Call]) -> list[Run]:
        shared = Shared(self.device)
        return [Run(self.function, call, self.device, shared) for call in calls]

    def poisoned(self, call: Call, poison: int) -> Outcome:
        outcome = self._poisoned(call, poison, guarded=True)
        # An allocation between bands cannot grow, which a kernel has every right to ask of it.
        if outcome.error and "not resizable" in outcome.error.message:
            outcome = self._poisoned(call, poison, guarded=False)
        return outcome

    def seed(self, number: int) -> None:
        torch.default_generator.manual_seed(number)
        if self.device.type != "cpu":
            with torch.accelerator.device_index(self.device.index):
                torch.get_device_module(self.device).manual_seed(number)

    def keep_busy(self) -> None:
        streams.keep_busy(self.device)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        side = streams.side_stream(self.device)
        side.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(side):
            yield
        # Work that comes too late must still find its tensors alive.
        for stream in (side, torch.cuda.default_stream(self.device)):
            streams.wait_for(stream)

    def produce_slowly(self, run: Run, of_upstream: bool, seconds: float) -> None:
        streams.produce_slowly(run.memory(of_upstream), streams.side_stream(self.device), seconds)

    def stalled(self, run: Run, seconds: float) -> Outcome:
        poison_cached_blocks(NAN_BYTE, self.device)
        streams.wait_for(streams.side_stream(self.device))
        streams.hold_up(torch.cuda.default_stream(self.device), seconds)
        return whole(run)

    def _poisoned(self, call: Call, poison: int, guarded: bool) -> Outcome:
        run, arena = self.start(call), Arena(poison, self.device)
        with poisoned_allocator(poison, self.device), arena.serving() if guarded else nullcontext():
            run.forward().backward()
        outcome = run.read()
        outcome.bands = arena.bands()
        return outcome
