"""The commands that find failures, and deal with one at a time."""

from contextlib import ExitStack
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.backends.discovery import validate
from opcheck.cli.listing import format_call
from opcheck.cli.options import with_options
from opcheck.cli.printing import print_verdict
from opcheck.cli.run import stop_cleanly_on_signals
from opcheck.core.errors import UsageError
from opcheck.core.options import Options
from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import launch_backends, make_handles
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from opcheck.tools import shrinking
from opcheck.tools.repro import saving as files
from opcheck.tools.repro.spec import NoScript

_TRIES, _SECONDS = 400, 120
# The options that a command takes from pyproject.toml too. A rerun command leaves out the seed 0,
# so `repro` must not take a seed from there.
_REPRO_SETTINGS = ("blocks", "define", "known", "timeout", "toggles")
_EXPLORE_SETTINGS = (
    *("backends", "ops", "blocks", "define", "dtypes"),
    *("known", "finds", "strict", "timeout"),
)

commands = typer.Typer()


@commands.command()
@with_options(*_REPRO_SETTINGS, "seed", "strict", "sanitize", "sanitizer", settings=_REPRO_SETTINGS)
def repro(
    options: Options,
    result_id: Annotated[
        str, Argument(metavar="ID", help="An id from a run. Sizes may be edited.")
    ],
    backend: Annotated[
        str | None, Option("--backend", "-b", metavar="NAME", help="Instead of the id's backend.")
    ] = None,
    shrink: Annotated[
        bool, Option("--shrink", help="Go on to the smallest case that fails in the same way.")
    ] = False,
    script: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a script that shows the failure without opcheck."),
    ] = None,
) -> None:
    """Run one case again, showing its call, what the kernel prints and the verdict."""
    if script:
        files.require_writable(script)
    plan, seed, strict = make_plan(options), options.seed, options.strict
    name, kernel, check, case = parse_id(result_id, plan.ops)
    try:
        validate(backend or name)
    except UsageError as error:
        raise UsageError(f"{error}\nA backend in a file needs: -b file.py:Class") from None
    plan = plan.with_options(backends=(backend or name,))
    with ExitStack() as cleanup:
        [handle] = make_handles(launch_backends(plan, cleanup, echo=True), plan)
        # With another backend than the id's, the id's kernel means nothing.
        if kernel and handle.description.name == name:
            handle = handle.with_kernel(case.op, kernel)
        handle = handle.with_toggles_from(case.setting)
        print(format_call(case, seed), flush=True)
        results = list(run_cases([(check, case)], [handle], plan, diagnose_known=True))
        for result in results:
            print(result.message, flush=True)
            if result.budget_used is not None:
                print(f"  budget used: {result.budget_used:.3g}", flush=True)
        failures = sorted((r for r in results if r.findings), key=lambda r: not r.fails(strict))
        if shrink and failures:
            small = shrinking.shrink(
                check, case, handle, plan, failures[0], tries=_TRIES, seconds=_SECONDS
            )
            print(f"\nshrunk in {small.tries} tries:\n{format_call(small.case, seed)}")
            print(small.message, flush=True)
            case, failures = small.case, [small.result]
        if script and failures:
            try:
                printed = files.write_script(script, case, failures[0], handle, plan)
            except NoScript as refusal:
                raise UsageError(f"no script was written: {refusal}") from None
            print(f"\nwrote {script} and {script.with_suffix('.npz')}. Without opcheck, it fails:")
            print(indent(printed, "  "))
        elif not failures and (script or shrink):
            print("nothing is wrong here, so there is nothing to shrink or to write a script for")
    told_nothing = all(result.status in ("inconclusive", "unsupported") for result in results)
    raise typer.Exit(WRONG if told_nothing or any(r.fails(strict) for r in results) else CLEAN)


@commands.command()
@with_options(*_EXPLORE_SETTINGS, "workers", "seed", settings=(*_EXPLORE_SETTINGS, "toggles"))
def explore(
    options: Options,
    time: Annotated[float, Option(metavar="SECONDS", help="How long to search.")] = 60,
) -> None:
    """Search ops' sizes, options, layouts and values for failures. Shrink and save each."""
    from opcheck.tools.explore.session import run_search  # Hypothesis is slow to import

    stop_cleanly_on_signals()
    verdict, status = run_search(options, time)
    print_verdict(verdict, status != CLEAN)
    raise typer.Exit(status)
