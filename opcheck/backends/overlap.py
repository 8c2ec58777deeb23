"""Makes several calls on a GPU and waits once, since on a shared card a wait costs a time slice."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from opcheck.core.call import Call, ExecutionError, Outcome
from opcheck.core.dtypes import Array


class Overlapping(ABC):
    """For shipped backends alone: a kernel that left its stream would spoil its neighbours."""

    @abstractmethod
    def launch(self, call: Call) -> Outcome:
        """Its arrays are filled by `settle`."""

    @abstractmethod
    def mark(self) -> Array | None:
        """Turns true once the work so far is done, and stays readable if the device is lost."""

    @abstractmethod
    def settle(self) -> ExecutionError | None:
        """Waits for the device, and says if it was lost."""


def execute_overlapped(backend: Overlapping, calls: Iterable[Call]) -> Iterator[Outcome]:
    """The outcomes, up to the first crash. A lost device is put down to the call that lost it."""
    pending: list[tuple[Outcome, Array | None]] = []
    for call in calls:
        outcome, mark = backend.launch(call), backend.mark()
        pending.append((outcome, mark))
        # After an error, the device may be in no state for more.
        if mark is None or (outcome.error and outcome.error.kind != "unsupported"):
            settled, pending = _settled(backend, pending), []
            yield from settled
            if settled[-1].is_crash:
                return
    yield from _settled(backend, pending) if pending else ()


def _settled(backend: Overlapping, pending: list[tuple[Outcome, Array | None]]) -> list[Outcome]:
    outcomes = [outcome for outcome, _ in pending]
    if lost := backend.settle():
        done = sum(bool(mark) for _, mark in pending[:-1])
        return [*outcomes[:done], Outcome(error=lost)]
    return outcomes
