"""`opcheck doctor -b`: what a backend's class gets wrong."""

from collections.abc import Sequence
from shlex import join
from textwrap import indent

from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner.plan import Plan
from opcheck.tools.selftest.child import IMPORT, Event
from opcheck.tools.selftest.process import examine


def examine_backends(plan: Plan) -> int:
    status = CLEAN
    for source in plan.backends:
        if events := examine(source, plan.definitions, plan.case_timeout):
            print(_report(source, events), flush=True)
            status = WRONG
        else:
            run = ["opcheck", "run", "-b", source]
            run += [word for path in plan.definitions for word in ("--define", path)]
            print(f"{source}: no problem in its class. To check its kernels: {join(run)}")
    return status


def _report(source: str, events: Sequence[Event]) -> str:
    problems = [event for event in events if event.kind == "problem"]
    lines = [f"{source}: {len(problems)} problem{'s' * (len(problems) != 1)}"]
    lines += [f"  {event.rule}: {indent(event.text, '    ').lstrip()}" for event in problems]
    untried = [event for event in events if event.kind == "not tried"]
    for reason in dict.fromkeys(event.text for event in untried):
        rules = ", ".join(event.rule for event in untried if event.text == reason)
        lines.append(f"Not tried, since {reason}: {rules}")
    if any(event.rule == IMPORT for event in problems):
        lines.append("Not tried, since it does not load: all the rest")
    return "\n".join(lines)
