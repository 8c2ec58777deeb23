"""The program that a backend runs in. It answers calls until its parent hangs up.

The calls are answered by a fork, so that replacing a dead one costs no imports.
"""

import faulthandler
import os
import signal
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from pkgutil import resolve_name

from opcheck.backends.base import Backend
from opcheck.backends.discovery import SHIPPED, known_issues_file, load
from opcheck.errors import UsageError


@dataclass(frozen=True)
class Description:
    name: str
    # Each op's kernels by name. A lone one has none.
    ops: dict[str, tuple[str | None, ...]]
    extensions: bool
    environment: dict[str, str]
    known_issues: Path | None
    card: str

    def kernels(self, op: str) -> tuple[str | None, ...]:
        """What a case of the op is run on. An op that is not listed still gets its result."""
        return self.ops.get(op) or (None,)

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
        known_issues_file(backend),
        backend.card(),
    )


def serve(connection: Connection, source: str, timeout: float) -> None:
    try:
        backend = load(source)
        if reason := backend.missing():
            raise UsageError(f"the backend {source} cannot run here: {reason}")
        backend.setup()
        connection.send(describe(backend))
    except UsageError as error:
        return connection.send(str(error))
    except Exception:
        return connection.send(f"the backend {source} failed to load:\n{traceback.format_exc(-2)}")
    while True:
        call = connection.recv()
        # Unlike a signal handler, this ends a hang inside C, even if the parent is gone.
        faulthandler.dump_traceback_later(timeout, exit=True)
        outcome = backend.execute(call)
        faulthandler.cancel_dump_traceback_later()
        connection.send(outcome)


def main(descriptor: str, source: str, timeout: str) -> None:
    """For each connection that it is sent, forks, and reports the fork's id and then its status."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    faulthandler.enable()
    # Only these are known to touch no GPU on import, which a fork could then not use.
    if source in SHIPPED:
        with suppress(Exception):  # the fork will say why
            resolve_name(SHIPPED[source])
    control = Connection(int(descriptor))
    with suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(control)) as connection:
                if not (fork := os.fork()):
                    control.close()
                    return serve(connection, source, float(timeout))
            control.send(fork)
            control.send(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)
