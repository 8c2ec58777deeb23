"""Plays a call's steps on any library. `core/steps.py` says what each step means."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from time import perf_counter
from typing import Any, Protocol, Self, TypeVar, assert_never

from opcheck.core import steps
from opcheck.core.call import Call, Outcome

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
    """What the steps need of a library, for one kernel."""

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


def whole(run: Run) -> Outcome:
    return run.forward().backward().read()


def combine_extremes(counts: Sequence[int], run: Callable[[int], list[Outcome]]) -> Outcome:
    named = (zip(steps.name_extremes(count), run(count), strict=True) for count in counts)
    outcome = Outcome.combine({name: end for pairs in named for name, end in pairs})
    outcome.timings = outcome.all_runs[0].timings
    return outcome


def play(adapter: Rig[Any], call: Call) -> Outcome:
    """Take the call's steps, or make one run if it has none."""
    if call.poison is not None:
        return adapter.poisoned(call, call.poison)
    if not call.steps:
        return adapter.start(call).forward().backward().read()
    player = _Player(adapter, call)
    with player.scope:
        for step in call.steps:
            player.take(step)
    return Outcome.combine(player.outcomes)


class _Player:
    """The state that lasts from step to step."""

    def __init__(self, adapter: Rig[Any], call: Call) -> None:
        self.scope = ExitStack()
        self.outcomes: dict[str, Outcome] = {}
        self._adapter, self._call = adapter, call
        self._runs: dict[str, Run] = {}
        self._pools: dict[steps.Memory, Iterator[Run]] = {}
        self._delay = _LEAST_DELAY

    def take(self, step: steps.Step) -> None:
        adapter, runs = self._adapter, self._runs
        match step:
            case steps.Upload(run):
                runs[run] = self._upload(step)
            case steps.Forward(run):
                runs[run].forward()
            case steps.Backward(run):
                runs[run].backward()
            case steps.Read(run, name):
                self.outcomes[name or run] = runs[run].read()
            case steps.Release(run):
                del runs[run]
            case steps.Seed(number):
                adapter.seed(number)
            case steps.KeepBusy():
                adapter.keep_busy()
            case steps.UseSideStream():
                self.scope.enter_context(adapter.side_stream())
            case steps.TimeLaunch(run):
                began = perf_counter()
                runs[run].forward().backward()
                delay = _DELAY_FACTOR * (perf_counter() - began)
                self._delay = min(max(delay, _LEAST_DELAY), _MOST_DELAY)
            case steps.DelayInputs(run, upstream):
                if self._call.upstream or not upstream:
                    adapter.produce_slowly(runs[run], upstream, self._delay)
            case steps.RunStalled(run):
                self.outcomes[run] = adapter.stalled(runs[run], self._delay)
            case _:
                assert_never(step)

    def _upload(self, step: steps.Upload) -> Any:
        adapter, call = self._adapter, self._call
        if step.memory == "own":
            return adapter.start(call.get_call(step))
        if step.memory not in self._pools:  # the adapter lays out the memory of all at once
            uploads = (each for each in call.steps if isinstance(each, steps.Upload))
            calls = [call.get_call(each) for each in uploads if each.memory == step.memory]
            start = adapter.start_in_turn if step.memory == "reused" else adapter.start_sharing
            self._pools[step.memory] = iter(start(calls))
        return next(self._pools[step.memory])
