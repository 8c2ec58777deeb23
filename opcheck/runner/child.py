"""The program that a backend runs in. It answers calls until its parent hangs up.

The calls are answered by a fork, so that replacing a dead one costs no imports.
"""

import faulthandler
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from pkgutil import resolve_name
from time import monotonic

from opcheck.backends.base import Backend, execute_call
from opcheck.backends.discovery import SHIPPED, find_known_issues, load
from opcheck.backends.overlap import Overlapping, execute_overlapped
from opcheck.core.call import Call
from opcheck.core.collector import gc_frozen
from opcheck.core.errors import UsageError
from opcheck.core.toggles import Toggle, index_toggles
from opcheck.runner import wire
from opcheck.runner.copies import guard_against_copies
from opcheck.runner.supervisor import fork_and_supervise

# Python's own threshold is so low that collections take a twentieth of a run.
ALLOCATIONS_A_COLLECTION = 20_000
CANNOT_RUN, FAILED_TO_LOAD = "cannot run here", "failed to load"
_PROGRAM = "import sys; from opcheck.runner import child; child.{}(*sys.argv[1:])"
# Frames in these tell a plug-in's author nothing.
_MACHINERY = ("<frozen ", importlib.__path__[0] + os.sep, f"{Path(__file__).parents[1]}{os.sep}")


def command(function: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-c", _PROGRAM.format(function), *map(str, arguments)]


@dataclass(frozen=True)
class Description:
    name: str
    # Each op's kernels by name. A lone one has none.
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

    def kernels(self, op: str) -> tuple[str | None, ...]:
        """What a case of the op is run on. An op that is not listed still gets its result."""
        return self.ops.get(op) or (None,)

    def may_vary(self, op: str, kernel: str | None) -> bool:
        names = [op, f"{op}/{kernel}"] if kernel else [op]
        return any(fnmatchcase(name, glob) for name in names for glob in self.nondeterministic)

    @property
    def facts(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self.environment.items())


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
    )


def serve(descriptor: int | str, source: str) -> None:
    faulthandler.enable()
    gc.set_threshold(ALLOCATIONS_A_COLLECTION)
    # If the machine runs out of memory, the system should end this process and not the run.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(int(descriptor), False)
    exit_if_copy = guard_against_copies()

    def send(message: object) -> None:
        exit_if_copy()
        wire.send(connection, message)

    with (
        Connection(int(descriptor)) as connection,
        ExitStack() as inherited,
        suppress(EOFError, ConnectionError),
    ):
        try:
            backend = _set_up(source, inherited)
            send(describe(backend))
        except UsageError as error:
            return send(str(error))
        except BaseException as error:  # a plug-in may call sys.exit
            return send(f"the backend {source} {FAILED_TO_LOAD}: {format_error(error)}")
        gc.freeze()  # or each collection walks all of the backend's libraries
        # It prints the stack and dies of the signal, even inside C and if the parent is gone.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)
        while True:
            if callable(request := connection.recv()):
                send(_answer(request, backend))
                continue
            calls, timeout, overlap = request
            timed = _timed(calls, timeout, exit_if_copy)
            if overlap and isinstance(backend, Overlapping):
                outcomes = execute_overlapped(backend, timed)
            else:
                outcomes = (execute_call(backend, call) for call in timed)
            began = monotonic()
            for outcome in outcomes:
                outcome.seconds = monotonic() - began
                # Sending may have to wait for the parent.
                signal.setitimer(signal.ITIMER_REAL, 0)
                send(outcome)
                if outcome.is_crash:
                    break
                began = monotonic()


def format_error(error: BaseException) -> str:
    """Its first line names the error, and the others say where it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_MACHINERY)] or frames
    said = f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")
    return "".join([said, "\n", *traceback.format_list(own[-2:])]).rstrip()


def _answer(question: Callable[[Backend], object], backend: Backend) -> object:
    try:
        return question(backend)
    except Exception as error:
        return f"an error came in the backend's process: {format_error(error)}"


def _timed(
    calls: Iterable[Call], timeout: float, exit_if_copy: Callable[[], None]
) -> Iterator[Call]:
    for call in calls:
        exit_if_copy()
        signal.setitimer(signal.ITIMER_REAL, timeout)
        yield call


def _set_up(source: str, inherited: ExitStack) -> Backend:
    backend = load(source)
    if reason := backend.missing():
        raise UsageError(f"the backend {source} {CANNOT_RUN}: {reason}")
    backend.setup()
    for toggle in (*backend.common_toggles(), *backend.toggles):
        if value := os.environ.get(toggle.name):
            inherited.enter_context(backend.switched(toggle.name, value))
    return backend


def main(descriptor: str, parent: str, source: str, *wrapper: str) -> None:
    """For each connection that it is sent, forks, and reports the fork's id and then its status.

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
                    os.execv(wrapper[0], [*wrapper, *command("serve", connection, source)])
                return serve(connection, source)
            # The parent must see the end, even if a copy that could not be killed holds it open.
            with socket.socket(fileno=connection) as shared, suppress(OSError):
                shared.shutdown(socket.SHUT_RDWR)
            control.send(status)
    os._exit(0)
