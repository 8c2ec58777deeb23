"""A backend in a long-lived child process, which is replaced when it dies."""

import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from typing import IO, Any

from opcheck.call import Call, Outcome, Trouble
from opcheck.errors import UsageError
from opcheck.runner.child import Description

# CPU rounding errors depend on the number of threads, so it is the same on every machine.
THREADS = 2
TIMEOUT = 120.0
_START_TIMEOUT = 600.0
_GRACE = 10.0
_EXCERPT = 1000
_PROGRAM = "import sys; from opcheck.runner.child import main; main(*sys.argv[1:])"


class _Died(Exception):
    pass


class BackendProcess:
    """Starts at once and loads in the background. With `echo`, what kernels print is shown."""

    def __init__(self, source: str, timeout: float = TIMEOUT, echo: bool = False) -> None:
        self.source, self._timeout, self._echo = source, timeout, echo
        self._description: Description | None = None
        self._start()

    @property
    def description(self) -> Description:
        """Raises UsageError if the backend cannot run here."""
        if self._description is None:
            try:
                self._description = self._greeting()
            except _Died as death:
                raise UsageError(f"the backend {self.source} failed to load: {death}") from None
        return self._description

    def is_usable(self) -> bool:
        try:
            return bool(self.description)
        except UsageError:
            return False

    def execute(self, call: Call) -> Outcome:
        _ = self.description
        try:
            if self._connection.closed:
                self._start()
                self._greeting()
            outcome: Outcome = self._exchange(call, self._timeout + _GRACE)
        except (_Died, UsageError) as death:
            outcome = Outcome(trouble=Trouble("crash", str(death)))
        if outcome.trouble and outcome.trouble.kind == "crash":
            self.close()
        return outcome

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | {
            "OMP_NUM_THREADS": str(THREADS),
            "MKL_NUM_THREADS": str(THREADS),
            "MKL_DYNAMIC": "FALSE",
            "OMP_WAIT_POLICY": "PASSIVE",  # a spinning child would starve the reference
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONUNBUFFERED": "1",
        }
        arguments = [str(theirs.fileno()), self.source, str(self._timeout)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=None if self._echo else self._log,
                stderr=None if self._echo else self._log,
            )

    def _greeting(self) -> Description:
        greeting: Description | str = self._exchange(None, _START_TIMEOUT)
        if isinstance(greeting, str):
            raise UsageError(greeting)
        return greeting

    def _exchange(self, call: Call | None, timeout: float) -> Any:
        logged = os.fstat(self._log.fileno()).st_size if call else 0
        try:
            if call:
                self._connection.send(call)
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            pass
        raise _Died(self._cause_of_death(logged))

    def _cause_of_death(self, logged: int) -> str:
        try:
            code = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "the process stopped answering"
        self._log.seek(logged)
        output = self._log.read(2**20).decode(errors="replace").partition("\nExtension modules:")[0]
        if "Timeout (" in output:
            cause = f"the call hung for {self._timeout:g} s"
        elif code < 0:
            cause = f"the process died: {signal.strsignal(-code)}"
        else:
            cause = f"the process exited with status {code}"
        # faulthandler puts the innermost frame first, where a traceback puts it last.
        printed, marker, stack = output.rpartition("(most recent call first):")
        excerpt = printed[-_EXCERPT:] + marker + stack[:_EXCERPT] if marker else output[-_EXCERPT:]
        return f"{cause}\n{excerpt}".strip()
