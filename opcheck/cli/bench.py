"""`opcheck bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from opcheck.cli.listing import print_rows
from opcheck.cli.options import Names, with_options
from opcheck.core.options import Options
from opcheck.core.result import Status
from opcheck.report.summary import CLEAN, INCOMPLETE, WRONG
from opcheck.report.timings import build_timings_table
from opcheck.runner.plan import make_plan
from opcheck.tools.bench import BenchRun, run_bench

commands = typer.Typer()


@commands.command()
@with_options("backends", "seed", "timeout")
def bench(
    options: Options,
    op: Annotated[Names, Option(metavar="GLOB", help="Only these ops. Repeatable.")] = None,
    dtype: Annotated[
        Names, Option(metavar="NAME", help="Repeatable. Default: float32 and float16.")
    ] = None,
    size: Annotated[int, Option(metavar="MIB", help="Of each workload's largest input.")] = 512,
    out: Annotated[Path, Option(metavar="DIR", help="For bench.jsonl.")] = Path("reports"),
) -> None:
    """Time the kernels that give the right answer, backend beside backend."""
    plan = make_plan(options)
    raise typer.Exit(_print_timings(run_bench(plan, op or (), dtype or (), size, out)))


def _print_timings(run: BenchRun) -> int:
    """Print the table and the kernels that were wrong, and return the exit status."""
    for backend in run.backends:
        print(f"{backend.name}: {backend.facts}")
    print_rows(build_timings_table(run.timings, [backend.name for backend in run.backends]))
    wrong = [timing for timing in run.timings if timing.status in (Status.FAIL, Status.CRASH)]
    for timing in wrong:
        kernel = f"/{timing.kernel}" if timing.kernel else ""
        print(f"not timed, since it is wrong: {timing.backend}{kernel} {timing.case}")
        print(f"  known issue: {timing.known}" if timing.known else f"  {timing.note}")
    print(f"timings: {run.path}")
    if not (is_timed := any(timing.seconds for timing in run.timings)):
        print("nothing was timed")
    if run.is_interrupted:
        return INCOMPLETE
    return CLEAN if is_timed and all(timing.known for timing in wrong) else WRONG
