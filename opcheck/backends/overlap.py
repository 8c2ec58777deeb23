"""Makes several calls on a GPU and waits once, since on a shared card a wait costs a time slice."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from opcheck.backends import execution
from opcheck.backends.adapter import Adapter
from opcheck.core.arrays import Array
from opcheck.core.call import Call, ExecutionError, Outcome


class Overlapping(ABC):
    """A backend that can start a call before the last one is done.

    Only shipped backends do: a kernel that left its stream would spoil its neighbours' results.
    """

    @property
    def _adapter(self) -> Adapter:
        raise NotImplementedError

    def launch(self, call: Call) -> Outcome:
        return execution.launch(self._adapter, call)

    def settle(self) -> ExecutionError | None:
        return execution.settle(self._adapter)

    @abstractmethod
    def mark(self) -> Array | None:
        """Return a flag that turns true once the work so far is done, even if the device is lost.

        Return None to have the calls so far settled now.
        """


def execute_overlapped(backend: Overlapping, calls: Iterable[Call]) -> Iterator[Outcome]:
    """Yield the outcomes, up to the first crash. A lost device is put down to the call at fault."""
    pending: list[tuple[Outcome, Array | None]] = []
    for call in calls:
        outcome, mark = backend.launch(call), backend.mark()
        pending.append((outcome, mark))
        # After an error, the device may be in no state for more.
        if mark is None or (outcome.error and outcome.error.kind != "unsupported"):
            settled, pending = _settle(backend, pending), []
            yield from settled
            if settled[-1].is_crash:
                return
    if pending:
        yield from _settle(backend, pending)


def _settle(backend: Overlapping, pending: list[tuple[Outcome, Array | None]]) -> list[Outcome]:
    outcomes = [outcome for outcome, _ in pending]
    if lost := backend.settle():
        done = sum(bool(mark) for _, mark in pending[:-1])
        return [*outcomes[:done], Outcome(error=lost)]
    return outcomes
