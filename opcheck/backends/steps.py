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
    runs: dict[str, Run] = {}
    outcomes: dict[str, Outcome] = {}
    delay = _LEAST_DELAY
    uploaders = {
        "reused": ReusedMemory(adapter, [call, *call.others.values()]).upload,
        "shared": SharedBuffers(adapter).upload,
    }
    with ExitStack() as scope:
        for step in call.steps:
            match step:
                case steps.Upload(run, other, memory):
                    uploaded = call if other is None else call.others[other]
                    runs[run] = Run(adapter, function, uploaded, uploaders.get(memory))
                case steps.Forward(run):
                    runs[run].forward()
                case steps.Backward(run):
                    runs[run].backward()
                case steps.Read(run, name):
                    outcomes[name or run] = runs[run].read()
                case steps.Release(run):
                    del runs[run]
                case steps.Seed(number):
                    adapter.seed(number)
                case steps.KeepBusy():
                    adapter.streams.keep_busy()
                case steps.UseSideStream():
                    scope.enter_context(adapter.streams.side_stream())
                case steps.TimeLaunch(run):
                    began = perf_counter()
                    runs[run].forward().backward()
                    seconds = perf_counter() - began
                    delay = min(max(_DELAY_FACTOR * seconds, _LEAST_DELAY), _MOST_DELAY)
                    if call.device:  # a large case runs far longer than its launch takes
                        delay = _MOST_DELAY
                case steps.DelayInputs(run, upstream):
                    runs[run].delay_inputs(delay, upstream)
                case steps.RunStalled(run):
                    outcomes[run] = runs[run].finish_stalled(delay)
                case _:
                    assert_never(step)
    return Outcome.combine(outcomes)
