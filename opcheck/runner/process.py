"""A backend in a long-lived child process, which is replaced when it dies."""

import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from opcheck.core.call import Call, ExecutionError, Outcome
from opcheck.core.case import Setting
from opcheck.core.errors import UsageError
from opcheck.runner import sanitizer, wire
from opcheck.runner.child import Description
from opcheck.runner.forks import START_TIMEOUT, Forks

TIMEOUT = 120.0
HUNG = "it hung, or needs a longer --timeout"
_GRACE = 10.0
_EXCERPT = 1000
_MOST_READ = 2**20

T = TypeVar("T")


class _Died(Exception):
    pass


class BackendProcess:
    """Starts at once and loads in the background.

    echo: what kernels print is shown. tool: that of the sanitizer to run under.
    """

    def __init__(
        self, source: str, setting: Setting = (), echo: bool = False, tool: str | None = None
    ) -> None:
        self.source, self._tool = source, tool
        self._first_greeting: Description | str | None = None
        self._last: Callable[[], object] = lambda: None
        wrapper = sanitizer.command(tool) if tool else []
        variables = (sanitizer.ENVIRONMENT if tool else {}) | dict(setting)
        # Appending, since the child shares the file's position.
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        log = None if echo and not tool else self._log
        self._start = partial(Forks, source, variables, wrapper, log)
        self._forks = self._start()
        self._connection = self._forks.ask_for_one()

    @property
    def description(self) -> Description:
        """Raises UsageError if the backend cannot run here."""
        if self._first_greeting is None:
            try:
                self._first_greeting = self._greeting(logged=0)
            except _Died as death:
                self._first_greeting = f"the backend {self.source} failed to load: {death}"
            except UsageError as error:
                self._first_greeting = str(error)
        if isinstance(self._first_greeting, str):
            raise UsageError(self._first_greeting)
        return self._first_greeting

    def is_usable(self) -> bool:
        try:
            return bool(self.description)
        except UsageError:
            return False

    def execute(self, call: Call, timeout: float = TIMEOUT) -> Outcome:
        return self.begin([call], timeout)()[0]

    def begin(self, calls: Sequence[Call], timeout: float = TIMEOUT) -> Callable[[], list[Outcome]]:
        """Hands over calls once the last are answered. What it returns waits for the outcomes.

        Those end with the first crash, and the calls after it have not been made.
        """
        self._last()
        self._last = answer = cache(self._begin(calls, timeout, may_overlap=True))
        return answer

    def ask(self, question: Callable[[Any], T]) -> T | str:
        """What a function that can be pickled gives for the backend, or in words why it cannot."""
        self._last()
        try:
            self._revive()
            logged = self._logged()
            with suppress(ConnectionError):  # receiving will tell why
                wire.send(self._connection, question)
            return self._receive(START_TIMEOUT, logged)
        except (_Died, UsageError) as death:
            return str(death)

    def renew(self) -> None:
        """The next call is made in a process that has made no other."""
        self._last()
        if self.is_usable() and not self._connection.closed:
            self._end(grace=0)

    def close(self) -> None:
        self._forks.close()
        self._connection.close()
        self._log.close()

    def _begin(
        self, calls: Sequence[Call], timeout: float, may_overlap: bool
    ) -> Callable[[], list[Outcome]]:
        try:
            overlap = self.description.overlaps and may_overlap and len(calls) > 1
            self._revive()
        except (_Died, UsageError) as death:
            return partial(list, [Outcome(error=ExecutionError("crash", str(death)))])
        answer = partial(self._outcomes, calls, timeout, overlap, self._logged())
        with suppress(ConnectionError):  # receiving will tell why
            wire.send(self._connection, (calls, timeout, overlap))
        return answer

    def _revive(self) -> None:
        if self._connection.closed:
            self._forks = self._start() if self._forks.is_closed else self._forks
            logged, self._connection = self._logged(), self._forks.ask_for_one()
            self._greeting(logged)

    def _outcomes(
        self, calls: Sequence[Call], timeout: float, overlap: bool, logged: int
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        try:
            while len(outcomes) < len(calls) and not (outcomes and outcomes[-1].is_crash):
                outcomes.append(self._outcome(timeout * (len(calls) if overlap else 1), logged))
        except _Died as death:
            if overlap:
                return outcomes + self._one_by_one(calls[len(outcomes) :], timeout, death)
            crash = ExecutionError("crash", str(death))
            outcomes.append(Outcome(error=crash, sanitizer_report=self._alarms(logged)))
        return outcomes

    def _one_by_one(self, calls: Sequence[Call], timeout: float, death: _Died) -> list[Outcome]:
        """Finds which of the calls that overlapped has ended the process."""
        outcomes = self._begin(calls, timeout, may_overlap=False)()
        if outcomes[-1].is_crash:
            return outcomes
        doubt = f"in one of the {len(calls)} calls that end with this one, and not when redone"
        return [*outcomes[:-1], Outcome(error=ExecutionError("crash", f"{doubt}: {death}"))]

    def _outcome(self, timeout: float, logged: int) -> Outcome:
        outcome: Outcome = self._receive(timeout + _GRACE, logged)
        outcome.sanitizer_report = self._alarms(logged)
        if outcome.is_crash:
            self._end(grace=0)
        return outcome

    def _alarms(self, logged: int) -> str:
        return sanitizer.alarms_in(self._output(logged)) if self._tool else ""

    def _logged(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _output(self, start: int) -> str:
        return os.pread(self._log.fileno(), _MOST_READ, start).decode(errors="replace")

    def _greeting(self, logged: int) -> Description:
        timeout = START_TIMEOUT if self._forks.await_it() else 0
        greeting: Description | str = self._receive(timeout, logged)
        if alarms := self._alarms(logged):
            greeting = f"the sanitizer cannot watch the backend {self.source}:\n{alarms}"
        if isinstance(greeting, str):
            self._end(grace=0)
            raise UsageError(greeting)
        return greeting

    def _receive(self, timeout: float, logged: int) -> Any:
        with suppress(EOFError, ConnectionError):
            if wire.has_news(self._connection, timeout):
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
        start = max(logged, self._logged() - _MOST_READ)
        output = self._output(start).partition("\nExtension modules:")[0]
        if code == -signal.SIGALRM:
            cause = HUNG
        elif code == -signal.SIGKILL:
            cause = "the process was killed, as happens when the machine runs out of memory"
        elif code < 0:
            cause = f"the process died: {signal.strsignal(-code)}"
        else:
            cause = f"the process exited with status {code}"
        # faulthandler puts the innermost frame first, where a traceback puts it last.
        printed, marker, stack = output.rpartition("(most recent call first):")
        excerpt = printed[-_EXCERPT:] + marker + stack[:_EXCERPT] if marker else output[-_EXCERPT:]
        return f"{cause}\n{excerpt}".strip()
