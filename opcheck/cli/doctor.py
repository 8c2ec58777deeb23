"""`opcheck doctor` and `opcheck new-backend`."""

from collections.abc import Sequence
from shlex import join
from textwrap import indent
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.cli.listing import print_rows
from opcheck.cli.options import with_options
from opcheck.core.errors import UsageError
from opcheck.core.options import Options
from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner.plan import Plan, make_plan
from opcheck.tools.doctor import examine_machine
from opcheck.tools.scaffold import ARRAYS, write_package
from opcheck.tools.selftest.rules import IMPORT, Event, run_self_test

commands = typer.Typer()


@commands.command()
@with_options("backends", "define", "timeout")
def doctor(options: Options) -> None:
    """Say what is installed and what works here, or with -b what a backend's class gets wrong."""
    if options.backends:
        plan = make_plan(options)
        raise typer.Exit(max(_print_self_test(source, plan) for source in options.backends))
    if options.define or options.timeout is not None:
        raise UsageError("--define and --timeout go with `doctor -b BACKEND` only")
    rows, advice, is_healthy = examine_machine()
    print_rows(rows)
    for text in advice:
        print(f"\n{text}")
    raise typer.Exit(CLEAN if is_healthy else WRONG)


@commands.command()
def new_backend(
    name: Annotated[str, Argument(metavar="NAME", help="Of the backend, and of its new folder.")],
    arrays: Annotated[
        str, Option(metavar="|".join(ARRAYS), help="Whose arrays its kernels take.")
    ] = ARRAYS[0],
) -> None:
    """Write an installable package with a backend that passes, to put your own kernels in."""
    print(write_package(name, arrays))


def _print_self_test(source: str, plan: Plan) -> int:
    if events := run_self_test(source, plan.options.define, plan.case_timeout):
        print(_format_events(source, events), flush=True)
        return WRONG
    run = ["opcheck", "run", "-b", source]
    run += [word for path in plan.options.define for word in ("--define", path)]
    print(f"{source}: no problem in its class. To check its kernels: {join(run)}")
    return CLEAN


def _format_events(source: str, events: Sequence[Event]) -> str:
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
