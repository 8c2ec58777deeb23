"""Runs the self-test in child processes, so that a crash or a hang costs only its own rule."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing import Pipe

from opcheck.core.errors import UsageError
from opcheck.runner.forks import START_TIMEOUT
from opcheck.runner.supervisor import run_supervised
from opcheck.tools.selftest.rules import CLASS, IMPORT, RULES, START, Event

_PROGRAM = "import sys; from opcheck.tools.selftest.rules import main; main(sys.argv[1])"
_EXCERPT = 600
_GRACE = 10.0


def run_self_test(source: str, definitions: Sequence[str], timeout: float) -> list[Event]:
    """The problems, and the rules that were not tried. timeout: for each rule."""
    found: list[Event] = []
    left_out: set[str] = set()
    while True:
        rule = IMPORT
        for event in _attempt(source, definitions, left_out, timeout):
            if event.kind == "bad usage":
                raise UsageError(event.text)
            if event.kind == "finished":
                return found
            rule = event.rule
            if event.kind != "began" and event not in found:
                found.append(event)
        if rule == IMPORT:
            return found
        # The next process must make and start the backend again, unless that is what kills it.
        earlier = list(RULES)[: list(RULES).index(rule)]
        left_out |= {rule, *earlier} - ({CLASS, START} - {rule})


def _attempt(
    source: str, definitions: Sequence[str], left_out: set[str], timeout: float
) -> Iterator[Event]:
    """If the process dies, that is the last problem."""
    ours, theirs = Pipe()
    with (
        ours,
        theirs,
        tempfile.TemporaryFile("a+b") as log,
        run_supervised(
            [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        theirs.close()
        rule, patience = IMPORT, START_TIMEOUT
        with suppress(EOFError, ConnectionError):
            ours.send((source, definitions, left_out, timeout))
            while ours.poll(patience):
                event: Event = ours.recv()
                rule, patience = event.rule, timeout + _GRACE
                yield event
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        log.seek(0)
        yield Event("problem", rule, _death(process.poll(), log.read(), timeout))


def _death(code: int | None, printed: bytes, timeout: float) -> str:
    if code in (None, -signal.SIGALRM):
        cause = f"it hung for {timeout:g} s, or needs a longer --timeout"
    elif code is not None and code < 0:
        cause = f"the process died: {signal.strsignal(-code)}"
    else:
        cause = f"the process exited with status {code}"
    output = printed.decode(errors="replace").partition("\nExtension modules:")[0]
    _, marker, stack = output.rpartition("(most recent call first):\n")
    lines = stack.splitlines()[:3] if marker else output[-_EXCERPT:].splitlines()
    return "\n".join([cause, *lines])
