"""The rules of the self-test, in order, and what applying them reports."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from opcheck.backends import declarations
from opcheck.backends.discovery import NoSuchClass, load_class
from opcheck.core.errors import UsageError
from opcheck.runner.catalogue import load_definitions
from opcheck.runner.child import format_error
from opcheck.tools.selftest import calls, members, methods, signatures, transfers
from opcheck.tools.selftest.candidate import Candidate, NotTried, Rule

IMPORT, CLASS, START = "import", "class", "setup"


class Event(NamedTuple):
    """A step of the self-test. After a crash, the last event tells which rule was running."""

    kind: Literal["began", "problem", "not tried", "bad usage", "finished"]
    rule: str = ""
    text: str = ""


def _initialise(candidate: Candidate) -> Iterator[str]:
    kind = type(candidate.backend)
    yield from declarations.find_unimplemented(kind)
    try:
        kind.__init__(candidate.backend)
    except TypeError as error:
        yield f"{format_error(error)}\nIt is made with no arguments, so give each a default"
    else:
        candidate.is_initialised = True


RULES: dict[str, Rule] = {
    CLASS: _initialise,
    "members": members.check_types,
    "spelling": members.check_spelling,
    "methods": members.check_overrides,
    START: methods.start_backend,
    "ops": members.check_ops,
    "signatures": signatures.check_kernels,
    "backward": members.check_backward,
    "backward's signatures": signatures.check_backward_passes,
    "known issues": members.check_known_issues,
    "environment": methods.check_environment,
    "precision": methods.check_precision,
    "card": methods.check_card,
    "captures": methods.check_captures,
    "toggles": methods.check_toggles,
    "scope": methods.check_scope,
    "upload and download": transfers.check_round_trips,
    "copies": transfers.check_copies,
    "is_tensor": transfers.check_is_tensor,
    "view": transfers.check_views,
    "vjp": calls.check_vjp,
    "compile": calls.check_compile,
    "seed": calls.check_seed,
    "execute": calls.check_execute,
}


def apply_rules(
    source: str, definitions: Iterable[str] = (), left_out: Iterable[str] = ()
) -> Iterator[Event]:
    """Load a backend's class and apply the rules in this process, telling of each as it begins."""
    yield Event("began", IMPORT)
    try:
        load_definitions(definitions)
        kind = load_class(source)
    except NoSuchClass as error:
        yield Event("bad usage", IMPORT, str(error))
    except BaseException as error:
        text = str(error) if isinstance(error, UsageError) else format_error(error)
        yield Event("problem", IMPORT, text)
    else:
        # Without its abstract methods or its `__init__`, the rest can still be looked at.
        abstract, kind.__abstractmethods__ = kind.__abstractmethods__, frozenset()
        candidate = Candidate(source, object.__new__(kind))
        kind.__abstractmethods__ = abstract
        for name in (name for name in RULES if name not in left_out):
            yield from _apply_rule(name, candidate)
    yield Event("finished")


def _apply_rule(name: str, candidate: Candidate) -> Iterator[Event]:
    yield Event("began", name)
    try:
        for problem in RULES[name](candidate):
            yield Event("problem", name, problem)
    except NotTried as reason:
        yield Event("not tried", name, str(reason))
    except (Exception, SystemExit) as error:
        yield Event("problem", name, f"it raised {format_error(error)}")
