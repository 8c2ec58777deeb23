"""A backend in a long-lived child process, which is replaced when it dies."""

import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from opcheck.call import Call, Outcome, Trouble
from opcheck.errors import UsageError
from opcheck.runner.child import Description
from opcheck.runner.forks import START_TIMEOUT, Forks

TIMEOUT = 120.0
_GRACE = 10.0
_EXCERPT = 1000


class _Died(Exception):
    pass


class BackendProcess:
    """Starts at once and loads in the background. With `echo`, what kernels print is shown."""

    def __init__(self, source: str, timeout: float = TIMEOUT, echo: bool = False) -> None:
        self.source, self._timeout = source, timeout
        self._description: Description | None = None
        self._last: Callable[[], object] = lambda: None
        # Appending, since the child shares the file's position.
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._start = partial(Forks, source, timeout, None if echo else self._log)
        self._forks = self._start()
        self._connection = self._forks.ask_for_one()

    @property
    def description(self) -> Description:
        """Raises UsageError if the backend cannot run here."""
        if self._description is None:
            try:
                self._description = self._greeting(logged=0)
            except _Died as death:
                raise UsageError(f"the backend {self.source} failed to load: {death}") from None
        return self._description

    def is_usable(self) -> bool:
        try:
            return bool(self.description)
        except UsageError:
            return False

    def execute(self, call: Call) -> Outcome:
        return self.begin(call)()

    def begin(self, call: Call) -> Callable[[], Outcome]:
        """Hands over a call once the last is answered. What it returns waits for the outcome."""
        _ = self.description
        self._last()
        logged = os.fstat(self._log.fileno()).st_size
        if self._connection.closed:
            self._forks = self._start() if self._forks.is_closed else self._forks
            self._connection = self._forks.ask_for_one()
            try:
                self._greeting(logged)
            except (_Died, UsageError) as death:
                return partial(Outcome, trouble=Trouble("crash", str(death)))
        with suppress(ConnectionError):  # receiving will tell why
            self._connection.send(call)
        self._last = answer = cache(partial(self._outcome, logged))
        return answer

    def close(self) -> None:
        self._forks.close()
        self._connection.close()
        self._log.close()

    def _outcome(self, logged: int) -> Outcome:
        try:
            outcome: Outcome = self._receive(self._timeout + _GRACE, logged)
        except _Died as death:
            return Outcome(trouble=Trouble("crash", str(death)))
        if outcome.trouble and outcome.trouble.kind == "crash":
            self._end(grace=0)
        return outcome

    def _greeting(self, logged: int) -> Description:
        timeout = START_TIMEOUT if self._forks.await_it() else 0
        greeting: Description | str = self._receive(timeout, logged)
        if isinstance(greeting, str):
            self._end(grace=0)
            raise UsageError(greeting)
        return greeting

    def _receive(self, timeout: float, logged: int) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._connection.poll(timeout):
                return self._connection.recv()
        raise _Died(self._cause_of_death(logged))

    def _end(self, grace: float) -> int | None:
        code = self._forks.end_it(grace)
        self._connection.close()
        return code

    def _cause_of_death(self, logged: int) -> str:
        code = self._end(_GRACE)
        if code is None:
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
