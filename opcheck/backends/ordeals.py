"""The sequences of runs behind the determinism, memory and replay checks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from time import perf_counter
from typing import Any, Protocol, Self, TypeVar

from opcheck.core.call import Call, Outcome
from opcheck.core.case import CHANGES, MICRO_BATCHES, SEQUENCES, STEPS, TWICE

# A stream waits this many times as long as the host needs to launch the kernel, within limits.
_DELAY_FACTOR, _LEAST_DELAY, _MOST_DELAY = 3, 0.015, 0.2
NAN_BYTE = 0xFF


class Run(Protocol):
    """One run of a call, in steps between which other things may happen."""

    def forward(self) -> Self: ...

    def backward(self) -> Self: ...

    def read(self) -> Outcome: ...


R = TypeVar("R", bound=Run)


class Rig(Protocol[R]):
    """What the ordeals need of a library, for one kernel."""

    def start(self, call: Call) -> R:
        """Uploads the call's tensors."""

    def start_in_turn(self, calls: Sequence[Call]) -> Iterator[R]:
        """Each into the memory of the one before, which must have been read by then."""

    def start_sharing(self, calls: Sequence[Call]) -> list[R]:
        """A buffer that several of them hold is uploaded once."""

    def poisoned(self, call: Call, poison: int) -> Outcome:
        """A whole run, with poison in what it allocates and guard bands around that."""

    def seed(self, number: int) -> None: ...

    def keep_busy(self) -> None:
        """Starts other work from the moment at which this stream's next kernel can start."""

    def side_stream(self) -> AbstractContextManager[object]:
        """Makes another stream the current one. At the end, it waits for both."""

    def produce_slowly(self, run: R, of_upstream: bool, seconds: float) -> None:
        """Until the stream gets that far, the tensors hold NaN, or zero if they are integers."""

    def stalled(self, run: R, seconds: float) -> Outcome:
        """The rest of a run, in poisoned memory, while the default stream is held up."""


def runs_of(rig: Rig[R], call: Call) -> list[Outcome]:
    if call.ordeal:
        return _ORDEALS[call.ordeal](rig, call)
    outcomes = []
    for seed in call.seeds:
        if seed is not None:
            rig.seed(seed)
        poison = call.poison
        outcomes.append(whole(rig.start(call)) if poison is None else rig.poisoned(call, poison))
    return outcomes


def whole(run: Run) -> Outcome:
    return run.forward().backward().read()


def _busy(rig: Rig[R], call: Call) -> list[Outcome]:
    """One quiet run, and the others beside another stream's work."""
    outcomes = [whole(rig.start(call))]
    for _ in call.seeds[1:]:
        run = rig.start(call)
        rig.keep_busy()
        run.forward()
        if call.upstream:
            rig.keep_busy()
        outcomes.append(run.backward().read())
    return outcomes


def _held(rig: Rig[R], call: Call) -> list[Outcome]:
    """A run; the same tensors after later calls; and a run that the other call came in between."""
    assert call.other is not None
    first, interleaved, other = rig.start(call), rig.start(call), rig.start(call.other)
    before = whole(first)
    interleaved.forward()
    other.forward().backward()
    return [before, first.read(), interleaved.backward().read()]


def _alternating(rig: Rig[R], call: Call) -> list[Outcome]:
    """The other call and this one, twice, in the same memory. This one's outcomes come first."""
    assert call.other is not None
    outcomes = list(map(whole, rig.start_in_turn([call.other, call] * 2)))
    return outcomes[1::2] + outcomes[::2]


def _on_side_stream(rig: Rig[R], call: Call) -> list[Outcome]:
    """A usual run, and on a side stream: a plain one, one whose data comes late, and one while
    the default stream waits. Work on the wrong stream comes too early in one, or too late.
    """
    outcomes = [whole(rig.start(call))]
    with rig.side_stream():
        warm, late, stalled = rig.start(call), rig.start(call), rig.start(call)
        began = perf_counter()
        warm.forward().backward()
        delay = min(max(_DELAY_FACTOR * (perf_counter() - began), _LEAST_DELAY), _MOST_DELAY)
        outcomes.append(warm.read())

        rig.produce_slowly(late, False, delay)
        late.forward()
        if call.upstream:
            rig.produce_slowly(late, True, delay)
        outcomes.append(late.backward().read())
        outcomes.append(rig.stalled(stalled, delay))
    return outcomes


def _in_steps(rig: Rig[R], call: Call) -> list[Outcome]:
    rig.seed(call.seeds[0] or 0)
    if call.ordeal in (STEPS, CHANGES):
        return list(map(whole, rig.start_in_turn(call.steps)))
    mode = MICRO_BATCHES if call.ordeal == MICRO_BATCHES else call.mode
    runs = rig.start_sharing([replace(step, mode=mode) for step in call.steps])
    for run in runs:
        run.forward() if call.ordeal == TWICE else run.forward().backward()
    return [(run.backward() if call.ordeal == TWICE else run).read() for run in runs]


_ORDEALS: dict[str, Callable[[Rig[Any], Call], list[Outcome]]] = {
    "busy": _busy,
    "held": _held,
    "alternating": _alternating,
    "side_stream": _on_side_stream,
    **dict.fromkeys(SEQUENCES, _in_steps),
}
