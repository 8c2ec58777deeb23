"""`opcheck repro` and `opcheck explore`."""

from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.backends.discovery import validate
from opcheck.causes import describe_group, group_by_cause
from opcheck.cli.listing import format_call
from opcheck.cli.options import with_options
from opcheck.cli.printing import print_verdict
from opcheck.cli.run import stop_cleanly_on_signals
from opcheck.core.errors import UsageError
from opcheck.core.options import Options
from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner.execution import run_cases
from opcheck.runner.handles import start_backends
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import make_plan
from opcheck.tools import shrinking
from opcheck.tools.repro.spec import NoScript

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
    from opcheck.tools.repro.saving import require_writable, write_script  # Jinja is slow to import

    if ".py::" in result_id:
        raise UsageError("that case is from a test of yours. Run its `rerun`, which starts pytest")
    if script:
        require_writable(script)
    plan = make_plan(options)
    name, kernel, check, case = parse_id(result_id, plan.ops)
    try:
        validate(backend or name)
    except UsageError as error:
        raise UsageError(f"{error}\nA backend in a file needs: -b file.py:Class") from None
    plan = plan.with_options(backends=(backend or name,))
    with start_backends(plan, echo=True) as [handle]:
        # With another backend than the id's, the id's kernel means nothing.
        if kernel and handle.description.name == name:
            handle = handle.with_kernel(case.op, kernel)
        handle = handle.with_toggles_from(case.setting)
        print(format_call(case, options.seed), flush=True)
        results = list(run_cases([(check, case)], [handle], plan, diagnose_known=True))
        for result in results:
            for group in group_by_cause([result] if result.findings else [], ()):
                print(describe_group(group), flush=True)
            print(result.message, flush=True)
            if result.budget_used is not None:
                print(f"  budget used: {result.budget_used:.3g}", flush=True)
        wrong = (result for result in results if result.findings)
        failure = max(wrong, key=lambda result: result.fails(options.strict), default=None)
        if shrink and failure:
            small = shrinking.shrink(case, failure, handle, plan, tries=400, seconds=120)
            print(f"\nshrunk in {small.tries} tries:\n{format_call(small.case, options.seed)}")
            print(small.message, flush=True)
            case, failure = small.case, small.result
        if script and failure:
            try:
                printed = write_script(script, case, failure, handle, plan)
            except NoScript as refusal:
                raise UsageError(f"no script was written: {refusal}") from None
            print(f"\nwrote {script} and {script.with_suffix('.npz')}. Without opcheck, it fails:")
            print(indent(printed, "  "))
        elif not failure and (script or shrink):
            print("nothing is wrong here, so there is nothing to shrink or to write a script for")
    is_unjudged = all(result.status in ("inconclusive", "unsupported") for result in results)
    is_wrong = any(result.fails(options.strict) for result in results)
    raise typer.Exit(WRONG if is_unjudged or is_wrong else CLEAN)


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
