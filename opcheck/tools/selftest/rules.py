"""The program in which a backend's class is loaded and tried. It reports as it goes."""

import faulthandler
import os
import signal
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

from opcheck.backends import declarations
from opcheck.backends.discovery import NoSuchClass, load_class
from opcheck.core.errors import UsageError
from opcheck.runner.catalogue import load_definitions
from opcheck.runner.child import format_error
from opcheck.runner.copies import guard_against_copies
from opcheck.tools.selftest import calls, members, methods, signatures, transfers
from opcheck.tools.selftest.candidate import Candidate, NotTried, Rule

IMPORT, CLASS, START = "import", "class", "setup"


class Event(NamedTuple):
    kind: Literal["began", "problem", "not tried", "bad usage", "finished"]
    rule: str = ""
    text: str = ""


def _made(candidate: Candidate) -> Iterator[str]:
    kind = type(candidate.backend)
    yield from declarations.find_unimplemented(kind)
    try:
        kind.__init__(candidate.backend)
    except TypeError as error:
        yield f"{format_error(error)}\nIt is made with no arguments, so give each a default"
    else:
        candidate.is_made = True


RULES: dict[str, Rule] = {
    CLASS: _made,
    "members": members.declared,
    "spelling": members.spelling,
    "methods": members.overrides,
    START: methods.start,
    "ops": members.ops,
    "signatures": signatures.kernels,
    "backward": members.backward,
    "backward's signatures": signatures.backward_passes,
    "known issues": members.known_issues,
    "environment": methods.environment,
    "precision": methods.precision,
    "card": methods.card,
    "captures": methods.captures,
    "toggles": methods.toggles,
    "scope": methods.scope,
    "upload and download": transfers.round_trips,
    "copies": transfers.copies,
    "is_tensor": transfers.tensors,
    "view": transfers.views,
    "vjp": calls.vjp,
    "compile": calls.compile,
    "seed": calls.seed,
    "execute": calls.execute,
}


def main(descriptor: str) -> None:
    exit_if_copy = guard_against_copies()
    faulthandler.enable()
    # It prints the stack and dies of the signal, even inside C and if the parent is gone.
    faulthandler.register(signal.SIGALRM, chain=True)
    connection = Connection(int(descriptor))
    source, definitions, left_out, timeout = connection.recv()
    for event in events(source, definitions, left_out):
        exit_if_copy()
        if event.kind == "began":
            signal.setitimer(signal.ITIMER_REAL, timeout)
        connection.send(event)
    os._exit(0)  # a thread that the backend has started must not hold it up


def events(
    source: str, definitions: Iterable[str] = (), left_out: Iterable[str] = ()
) -> Iterator[Event]:
    yield Event("began", IMPORT)
    try:
        load_definitions(definitions)
        kind = load_class(source)
    except NoSuchClass as error:
        yield Event("bad usage", IMPORT, str(error))
    except BaseException as error:
        yield Event("problem", IMPORT, _words(error))
    else:
        # Without its abstract methods or its `__init__`, the rest can still be looked at.
        abstract, kind.__abstractmethods__ = kind.__abstractmethods__, frozenset()
        candidate = Candidate(source, object.__new__(kind))
        kind.__abstractmethods__ = abstract
        for name in (name for name in RULES if name not in left_out):
            yield from _tried(name, candidate)
    yield Event("finished")


def _tried(name: str, candidate: Candidate) -> Iterator[Event]:
    yield Event("began", name)
    try:
        for problem in RULES[name](candidate):
            yield Event("problem", name, problem)
    except NotTried as reason:
        yield Event("not tried", name, str(reason))
    except (Exception, SystemExit) as error:
        yield Event("problem", name, f"it raised {format_error(error)}")


def _words(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError) else format_error(error)
