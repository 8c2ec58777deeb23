"""What the two sources of mutants have in common."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from benchmarks.mutants.record import Edit, Mutant
from benchmarks.mutants.search.probe import InvalidCall, Probe
from opcheck.backends.base import Backend
from opcheck.core.call import Call
from opcheck.core.spec import OpSpec


class Site(NamedTuple):
    """An edit, with each op and kernel that reaches it."""

    edit: Edit
    hosts: list[tuple[str, str]]


class Effort(NamedTuple):
    """The most that one search may take, and the seconds after which a mutant's call has hung."""

    calls: int
    elements: int
    seconds: float
    patience: float


class Planted(Protocol):
    """A mutant's backend. `has_run` is set whenever a call reaches a kernel that is edited.

    progress: the share of its calls that a search has made, or None outside the search.
    """

    backend: Backend
    has_run: bool
    progress: float | None


class DoesNotCompile(BaseException):
    """No build would hold this mutant. It passes the handlers that make errors into outcomes."""


class Subject(Protocol):
    """on_gpu: its processes are costly to start, and a call that hangs takes no CPU time."""

    name: str
    effort: Effort
    on_gpu: bool

    def list_dtypes(self, op: str) -> tuple[str, ...]: ...

    def choose_dtypes(self, mutant: Mutant) -> Sequence[str]:
        """Those from which its search draws."""

    def read_clock(self) -> float:
        """Seconds of work, without those of compiling."""

    def list_hosts(self) -> Iterable[str]:
        """The ops or kernels to survey."""

    def survey(self, host: str) -> Any:
        """Find out what code it reaches. This runs in a child process."""

    def list_sites(self, surveys: Mapping[str, Any]) -> Iterable[Site]: ...

    def load_original(self, mutant: Mutant) -> Backend: ...

    def plant(self, mutant: Mutant) -> Planted: ...


def draw_calls(op: OpSpec, dtypes: tuple[str, ...], count: int, elements: int) -> Iterator[Call]:
    """Calls for a survey, which are the same in every batch."""
    for number in range(count):
        with suppress(InvalidCall):
            yield Probe(op, f"survey {op.name} {number}", dtypes, elements).call
