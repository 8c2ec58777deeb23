"""The program that a backend runs in. It answers requests until its parent hangs up.

The requests are answered by a fork, so that replacing a dead one costs no imports.
"""

import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from operator import or_
from pathlib import Path
from pkgutil import resolve_name
from time import monotonic
from typing import Any, NamedTuple

from opcheck.backends.base import Backend, execute_call, get_form_kernels
from opcheck.backends.discovery import SHIPPED, find_known_issues, load
from opcheck.backends.overlap import Overlapping, execute_overlapped
from opcheck.core.call import Call, Outcome
from opcheck.core.case import FORMS
from opcheck.core.collector import GC_THRESHOLD, gc_frozen
from opcheck.core.contract import NO_CONTRACT, Contract
from opcheck.core.errors import UsageError
from opcheck.core.toggles import Toggle, index_toggles
from opcheck.runner.copies import guard_against_copies
from opcheck.runner.supervisor import fork_and_supervise

_PROGRAM = "import sys; from opcheck.runner import child; child.{}(*sys.argv[1:])"
# Frames in these tell a plug-in's author nothing.
_MACHINERY = ("<frozen ", importlib.__path__[0] + os.sep, f"{Path(__file__).parents[1]}{os.sep}")


@dataclass(frozen=True)
class Description:
    """What the runner knows of a backend, which may live in another process."""

    name: str
    # By op, the names of its kernels. An only kernel is named None.
    ops: dict[str, tuple[str | None, ...]]
    extensions: bool
    environment: dict[str, str]
    known_issues: Path | None
    card: str
    toggles: dict[str, Toggle]
    nondeterministic: tuple[str, ...]
    overlaps: bool
    # As `Backend.captures` gives them.
    captures: tuple[str, ...] | None
    missing_dtypes: dict[str, tuple[str, ...]]
    contracts: dict[str, Contract]
    # By form, the ops that have it.
    forms: dict[str, tuple[str, ...]]

    def find_contract(self, op: str) -> Contract:
        """Return all that the backend's contracts say of an op."""
        own = (contract for glob, contract in self.contracts.items() if fnmatchcase(op, glob))
        return reduce(or_, own, NO_CONTRACT)

    def kernels(self, op: str) -> tuple[str | None, ...]:
        """Return the op's kernels. An op that is not listed has one, to get its `unsupported`."""
        return self.ops.get(op) or (None,)

    def may_vary(self, op: str, kernel: str | None) -> bool:
        """True if the backend declares the kernel to be non-deterministic."""
        names = [op, f"{op}/{kernel}"] if kernel else [op]
        return any(fnmatchcase(name, glob) for name in names for glob in self.nondeterministic)

    @property
    def facts(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self.environment.items())


class Refusal(NamedTuple):
    """Why a backend cannot be used. Its process sends this in place of a description.

    message: a whole sentence. reason: the same, to stand beside the backend's name.
    is_missing: the backend is sound, and this machine lacks something that it needs.
    """

    message: str
    reason: str
    is_missing: bool = False

    @classmethod
    def from_failure(cls, source: str | None, cause: object) -> "Refusal":
        return cls(f"the backend {source} failed to load: {cause}", f"failed to load: {cause}")


class Batch(NamedTuple):
    """A request to make calls. Each is answered with its outcome, up to the first crash."""

    calls: Sequence[Call]
    timeout: float
    overlap: bool


class Question(NamedTuple):
    """A request to call a function on the backend. The answer is its value and its error."""

    function: Callable[[Any], object]
    timeout: float


def describe(backend: Backend) -> Description:
    environment = {str(key): str(value) for key, value in backend.environment().items()}
    ops = {op: tuple(backend.kernels(op)) for op in backend.ops}
    return Description(
        backend.name,
        ops,
        backend.extensions,
        environment,
        find_known_issues(backend),
        backend.card(),
        index_toggles([*backend.common_toggles(), *backend.toggles]),
        tuple(backend.nondeterministic),
        isinstance(backend, Overlapping),
        None if (captures := backend.captures()) is None else tuple(captures),
        {glob: tuple(dtypes) for glob, dtypes in backend.missing_dtypes.items()},
        dict(backend.contracts),
        {form: tuple(get_form_kernels(backend, form)) for form in FORMS},
    )


def format_error(error: BaseException) -> str:
    """Name an error in one line, and then show the last frames of it that are not opcheck's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_MACHINERY)] or frames
    said = f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")
    return "".join([said, "\n", *traceback.format_list(own[-2:])]).rstrip()


def make_command(function: str, *arguments: object) -> list[str]:
    """Return the command line that calls a function of this module in a new interpreter."""
    return [sys.executable, "-P", "-c", _PROGRAM.format(function), *map(str, arguments)]


def main(descriptor: str, parent: str, source: str, *wrapper: str) -> None:
    """Fork for each connection that the parent sends. Report the fork's id, and later its status.

    wrapper: the command of a tool that each fork is to run under.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent may be ignoring it
    faulthandler.enable()
    # Only these are known to touch no GPU on import, which a fork could then not use.
    if source in SHIPPED and not wrapper:
        with gc_frozen(), suppress(Exception):  # the fork will say why
            resolve_name(SHIPPED[source])
    control = Connection(int(descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            connection = recv_handle(control)
            if (status := fork_and_supervise(int(parent), control.send)) is None:
                control.close()
                if wrapper:
                    os.set_inheritable(connection, True)
                    os.execv(wrapper[0], [*wrapper, *make_command("serve", connection, source)])
                return serve(connection, source)
            # The parent must see the end, even if a copy that could not be killed holds it open.
            with socket.socket(fileno=connection) as shared, suppress(OSError):
                shared.shutdown(socket.SHUT_RDWR)
            control.send(status)
    os._exit(0)


def serve(descriptor: int | str, source: str) -> None:
    """Load the backend, if a source is given, greet the parent, and answer its requests."""
    faulthandler.enable()
    gc.set_threshold(GC_THRESHOLD)
    # If the machine runs out of memory, the system should end this process and not the run.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(int(descriptor), False)
    exit_if_copy = guard_against_copies()

    def send(message: object) -> None:
        exit_if_copy()
        signal.setitimer(signal.ITIMER_REAL, 0)  # sending may have to wait for the parent
        connection.send(message)

    with (
        Connection(int(descriptor)) as connection,
        ExitStack() as inherited,
        suppress(EOFError, ConnectionError),
    ):
        backend, greeting = _set_up(source, inherited) if source else (None, None)
        send(greeting)
        if isinstance(greeting, Refusal):
            return
        gc.freeze()  # or each collection walks all of the backend's libraries
        # On a timeout it prints the stack and dies, even inside C and if the parent is gone.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)
        while True:
            if isinstance(request := connection.recv(), Question):
                send(_answer(request, backend))
                continue
            assert backend is not None
            for outcome in _execute_batch(request, backend, exit_if_copy):
                send(outcome)


def _set_up(source: str, inherited: ExitStack) -> tuple[Backend | None, Description | Refusal]:
    """Load a backend, and put the toggles that this process inherited into force."""
    try:
        backend = load(source)
        if why := backend.missing():
            return None, Refusal(f"the backend {source} cannot run here: {why}", why, True)
        backend.setup()
        for toggle in (*backend.common_toggles(), *backend.toggles):
            if value := os.environ.get(toggle.name):
                inherited.enter_context(backend.switched(toggle.name, value))
        return backend, describe(backend)
    except UsageError as error:
        return None, Refusal(str(error), str(error))
    except BaseException as error:  # a plug-in may call sys.exit
        return None, Refusal.from_failure(source, format_error(error))


def _answer(question: Question, backend: Backend | None) -> tuple[object, str | None]:
    signal.setitimer(signal.ITIMER_REAL, question.timeout)
    try:
        return question.function(backend), None
    except Exception as error:
        return None, f"an error came in the backend's process: {format_error(error)}"


def _execute_batch(
    batch: Batch, backend: Backend, exit_if_copy: Callable[[], None]
) -> Iterator[Outcome]:
    def start_timers() -> Iterator[Call]:
        for call in batch.calls:
            exit_if_copy()
            signal.setitimer(signal.ITIMER_REAL, batch.timeout)
            yield call

    if batch.overlap and isinstance(backend, Overlapping):
        outcomes = execute_overlapped(backend, start_timers())
    else:
        outcomes = (execute_call(backend, call) for call in start_timers())
    began = monotonic()
    for outcome in outcomes:
        outcome.seconds = monotonic() - began
        yield outcome
        if outcome.is_crash:
            return
        began = monotonic()
