"""The self-test's rules, and the child process in which a crash or a hang costs only one rule."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Literal, NamedTuple

from opcheck.backends import declarations
from opcheck.backends.discovery import NoSuchClass, load_class
from opcheck.core.errors import UsageError
from opcheck.runner.catalogue import load_definitions
from opcheck.runner.child import format_error
from opcheck.runner.forks import START_TIMEOUT
from opcheck.runner.process import BackendProcess, NoAnswer
from opcheck.tools.selftest import calls, members, methods, transfers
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
    "signatures": members.check_kernel_signatures,
    "backward": members.check_backward,
    "backward's signatures": members.check_backward_signatures,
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


def run_self_test(source: str, definitions: Sequence[str], timeout: float) -> list[Event]:
    """List a backend's problems, and the rules that were not tried. `timeout` is per rule."""
    found: list[Event] = []
    rule, left_out = "", frozenset[str]()
    with closing(BackendProcess(None)) as process:
        while True:
            question = partial(_take_event, source, tuple(definitions), left_out)
            try:
                event = process.ask(question, timeout if rule else START_TIMEOUT)
            except NoAnswer as death:
                cause = str(death).replace("it hung,", f"it hung for {timeout:g} s,", 1)
                found.append(Event("problem", rule or IMPORT, cause))
                if rule not in RULES:
                    return found
                # The next process makes and starts the backend again, unless that killed this one.
                done = {*list(RULES)[: list(RULES).index(rule)]} - {CLASS, START}
                rule, left_out = "", left_out | done | {rule}
                continue
            if event.kind == "bad usage":
                raise UsageError(event.text)
            if event.kind == "finished":
                return found
            if event.kind != "began" and event not in found:
                found.append(event)
            rule = event.rule


def _take_event(
    source: str, definitions: tuple[str, ...], left_out: frozenset[str], _: None
) -> Event:
    return next(_get_events(source, definitions, left_out))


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


# In the child, one generator lives on from question to question.
_get_events = cache(apply_rules)
