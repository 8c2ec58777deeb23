"""The sequences of runs behind the determinism and memory checks. Each gives its runs' outcomes."""

from collections.abc import Callable
from contextlib import nullcontext
from time import perf_counter
from typing import Protocol

import torch

from opcheck.backends.torch import streams
from opcheck.backends.torch.invocation import Run
from opcheck.backends.torch.poison import Arena, poison_cached_blocks, poisoned_allocator
from opcheck.backends.torch.tensors import Slots
from opcheck.call import Call, Outcome

# A stream waits this many times as long as the host needs to launch the kernel, within limits.
_DELAY_FACTOR, _LEAST_DELAY, _MOST_DELAY = 3, 0.015, 0.2
_NAN = 0xFF


class Start(Protocol):
    def __call__(self, call: Call, slots: Slots | None = None) -> Run: ...


def once(start: Start, call: Call, device: torch.device) -> Outcome:
    if call.poison is None:
        return start(call).whole()
    outcome = _poisoned(start(call), call.poison, device, guarded=True)
    # An allocation between bands cannot grow, which a kernel has every right to ask of it.
    if outcome.trouble and "not resizable" in outcome.trouble.message:
        outcome = _poisoned(start(call), call.poison, device, guarded=False)
    return outcome


def busy(start: Start, call: Call, device: torch.device) -> list[Outcome]:
    """One quiet run, and the others beside another stream's work."""
    outcomes = [start(call).whole()]
    for _ in call.seeds[1:]:
        run = start(call)
        streams.keep_busy(device)
        run.forward()
        if call.upstream:
            streams.keep_busy(device)
        outcomes.append(run.backward().read())
    return outcomes


def held(start: Start, call: Call, device: torch.device) -> list[Outcome]:
    """A run; the same tensors after later calls; and a run that the other call came in between."""
    assert call.other is not None
    first, interleaved, other = start(call), start(call), start(call.other)
    before = first.whole()
    interleaved.forward()
    other.forward().backward()
    return [before, first.read(), interleaved.backward().read()]


def alternating(start: Start, call: Call, device: torch.device) -> list[Outcome]:
    """The other call and this one, twice, in the same memory. This one's outcomes come first."""
    assert call.other is not None
    calls = [call.other, call] * 2
    slots = Slots(calls, device)
    outcomes = [start(each, slots).whole() for each in calls]
    return outcomes[1::2] + outcomes[::2]


def on_side_stream(start: Start, call: Call, device: torch.device) -> list[Outcome]:
    """A usual run, and on a side stream: a plain one, one whose data comes late, and one while
    the default stream waits. Work on the wrong stream comes too early in one, or too late.
    """
    usual, side = torch.cuda.current_stream(device), streams.side_stream(device)
    outcomes = [start(call).whole()]
    side.wait_stream(usual)
    with torch.cuda.stream(side):
        warm, late, stalled = start(call), start(call), start(call)
        began = perf_counter()
        warm.forward().backward()
        delay = min(max(_DELAY_FACTOR * (perf_counter() - began), _LEAST_DELAY), _MOST_DELAY)
        outcomes.append(warm.read())

        streams.produce_slowly(late.memory(of_upstream=False), side, delay)
        late.forward()
        if call.upstream:
            streams.produce_slowly(late.memory(of_upstream=True), side, delay)
        outcomes.append(late.backward().read())

        poison_cached_blocks(_NAN, device)
        streams.wait_for(side)
        streams.hold_up(torch.cuda.default_stream(device), delay)
        outcomes.append(stalled.whole())
    # Work that comes too late must still find its tensors alive.
    for stream in (side, torch.cuda.default_stream(device)):
        streams.wait_for(stream)
    return outcomes


ORDEALS: dict[str, Callable[[Start, Call, torch.device], list[Outcome]]] = {
    "busy": busy,
    "held": held,
    "alternating": alternating,
    "side_stream": on_side_stream,
}


def _poisoned(run: Run, poison: int, device: torch.device, guarded: bool) -> Outcome:
    arena = Arena(poison, device)
    with poisoned_allocator(poison, device), arena.serving() if guarded else nullcontext():
        run.forward().backward()
    outcome = run.read()
    outcome.bands = arena.bands()
    return outcome
