"""The steps that scenarios are made of.

They are plain data, and travel in a `Call`. `backends/steps.py` plays them on any library. A step's
`run` is a name of the scenario's choosing for one forward and backward pass and its tensors.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Memory = Literal["own", "reused", "shared"]


@dataclass(frozen=True)
class Upload:
    """Start a run by copying its tensors to the device.

    call: a key of `Call.others`, or None for the call that holds the steps.
    memory: "reused" overwrites the last "reused" upload, which must have been read by then.
        Among "shared" uploads, the same `Buffer` object becomes the same tensor.
    """

    run: str
    call: str | None = None
    memory: Memory = "own"


@dataclass(frozen=True)
class Forward:
    run: str


@dataclass(frozen=True)
class Backward:
    """Run the backward pass, if the call has upstream gradients."""

    run: str


@dataclass(frozen=True)
class Read:
    """Download a run's results into `Outcome.runs`, under `name` or else the run's own name."""

    run: str
    name: str | None = None


@dataclass(frozen=True)
class Release:
    """Free a run's tensors. Otherwise they live until the last step has ended."""

    run: str


@dataclass(frozen=True)
class Seed:
    """Seed the generator that random kernels draw from."""

    number: int


@dataclass(frozen=True)
class KeepBusy:
    """Load the device from another stream, beginning when this stream's next kernel can start."""


@dataclass(frozen=True)
class UseSideStream:
    """Take all later steps on a side stream, and wait for both streams at the end."""


@dataclass(frozen=True)
class TimeLaunch:
    """Run both passes and time their launch, which tells later steps how long to delay a stream."""

    run: str


@dataclass(frozen=True)
class DelayInputs:
    """Make a run's inputs, or its upstream gradients, arrive late on the side stream.

    Until the stream gets that far they hold NaN, or zero if they are integers.
    """

    run: str
    upstream: bool = False


@dataclass(frozen=True)
class RunStalled:
    """Run both passes in poisoned memory and read them, while the default stream is held up."""

    run: str


StreamStep = KeepBusy | UseSideStream | DelayInputs | RunStalled
Step = Upload | Forward | Backward | Read | Release | Seed | TimeLaunch | StreamStep
Steps = tuple[Step, ...]


def run_once(
    run: str, call: str | None = None, memory: Memory = "own", seed: int | None = None
) -> Steps:
    """Return the steps of one uninterrupted run."""
    steps = Upload(run, call, memory), Forward(run), Backward(run), Read(run), Release(run)
    return steps if seed is None else (Seed(seed), *steps)


def repeat_runs(seeds: Iterable[int | None]) -> Steps:
    """Return the steps of one run for each seed, named "1", "2" and so on. None does not seed."""
    runs = (run_once(str(number), seed=seed) for number, seed in enumerate(seeds, 1))
    return tuple(step for run in runs for step in run)


def list_run_names(steps: Steps) -> list[str]:
    """List the keys that the steps give `Outcome.runs`."""
    reads = (step for step in steps if isinstance(step, Read | RunStalled))
    return [step.name if isinstance(step, Read) and step.name else step.run for step in reads]


def name_extremes(count: int) -> tuple[str, str]:
    """Name a tiled call's results: each element's least and greatest value in `count` repeats."""
    return f"least of {count}", f"greatest of {count}"
