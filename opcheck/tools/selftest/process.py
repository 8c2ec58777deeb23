"""Runs the self-test in a child process, so that a crash or a hang costs only its own rule."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache, partial

from opcheck.core.errors import UsageError
from opcheck.runner.forks import START_TIMEOUT
from opcheck.runner.process import BackendProcess, NoAnswer
from opcheck.tools.selftest.rules import CLASS, IMPORT, RULES, START, Event, apply_rules

# In the child, one generator lives on from question to question.
_get_events = cache(apply_rules)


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
