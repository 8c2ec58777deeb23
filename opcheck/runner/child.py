"""The program that a backend runs in. It answers calls until its parent hangs up."""

import faulthandler
import os
import signal
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from opcheck.backends.base import Backend
from opcheck.backends.discovery import known_issues_file, load
from opcheck.errors import UsageError


@dataclass(frozen=True)
class Description:
    name: str
    ops: frozenset[str]
    extensions: bool
    environment: dict[str, str]
    known_issues: Path | None

    @property
    def facts(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self.environment.items())


def describe(backend: Backend) -> Description:
    environment = {str(key): str(value) for key, value in backend.environment().items()}
    ops = frozenset(backend.ops)
    return Description(
        backend.name, ops, backend.extensions, environment, known_issues_file(backend)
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
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    faulthandler.enable()
    try:
        serve(Connection(int(descriptor)), source, float(timeout))
    except (EOFError, ConnectionError):
        os._exit(0)
