"""Plays a call's steps on any library. `core/steps.py` says what each step means."""

from contextlib import ExitStack
from time import perf_counter
from typing import assert_never

from opcheck.backends.adapter import Adapter
from opcheck.backends.binding import Function
from opcheck.backends.run import Run, run_poisoned
from opcheck.backends.uploads import ReusedMemory, SharedBuffers
from opcheck.core import steps
from opcheck.core.call import Call, Outcome

# A stream waits this many times as long as the host needs to launch the kernel, within limits.
_DELAY_FACTOR, _LEAST_DELAY, _MOST_DELAY = 3, 0.015, 0.2


def play(adapter: Adapter, function: Function, call: Call) -> Outcome:
    """Take the call's steps, or make one run if it has none."""
    if call.poison is not None:
        return run_poisoned(adapter, function, call, call.poison)
    if not call.steps:
        return Run(adapter, function, call).finish()
    player = _Player(adapter, function, call)
    with player.scope:
        for step in call.steps:
            player.take(step)
    return Outcome.combine(player.outcomes)


class _Player:
    """The state that lasts from step to step."""

    def __init__(self, adapter: Adapter, function: Function, call: Call) -> None:
        self.scope = ExitStack()
        self.outcomes: dict[str, Outcome] = {}
        self._adapter, self._function, self._call = adapter, function, call
        self._runs: dict[str, Run] = {}
        self._uploaders = {
            "reused": ReusedMemory(adapter, [call, *call.others.values()]).upload,
            "shared": SharedBuffers(adapter).upload,
        }
        self._delay = _LEAST_DELAY

    def take(self, step: steps.Step) -> None:
        adapter, runs = self._adapter, self._runs
        match step:
            case steps.Upload(run):
                uploader = self._uploaders.get(step.memory)
                runs[run] = Run(adapter, self._function, self._call.get_call(step), uploader)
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
                adapter.streams.keep_busy()
            case steps.UseSideStream():
                self.scope.enter_context(adapter.streams.side_stream())
            case steps.TimeLaunch(run):
                began = perf_counter()
                runs[run].forward().backward()
                delay = _DELAY_FACTOR * (perf_counter() - began)
                self._delay = min(max(delay, _LEAST_DELAY), _MOST_DELAY)
            case steps.DelayInputs(run, upstream):
                runs[run].delay_inputs(self._delay, upstream)
            case steps.RunStalled(run):
                self.outcomes[run] = runs[run].finish_stalled(self._delay)
            case _:
                assert_never(step)
