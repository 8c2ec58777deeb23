"""The `opcheck` command."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.backends.discovery import validate
from opcheck.cli.bench import run_bench
from opcheck.cli.doctor import examine
from opcheck.cli.front import run_suites
from opcheck.cli.listing import LISTS, call_text, print_rows, toggles_of
from opcheck.errors import UsageError, require
from opcheck.report.summary import BAD_USAGE, CLEAN, WRONG
from opcheck.runner.config import users_toggles
from opcheck.runner.execution import run_cases
from opcheck.runner.ids import parse_id
from opcheck.runner.plan import Plan
from opcheck.runner.subjects import launch, subjects_of

app = typer.Typer(
    help="Check operators against a float64 reference, with derived error budgets.",
    epilog="Exit status: 0 clean, 1 something is wrong, 2 bad usage, 3 the run is incomplete.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Names = list[str] | None
Seed = Annotated[int, Option(metavar="N", help="Seeds the data. The cases stay the same.")]
Strict = Annotated[bool, Option("--strict", help="`imprecise` results fail too.")]
Known = Annotated[Names, Option(metavar="FILE", help="A known-issues file. Repeatable.")]
Blocks = Annotated[
    Names,
    Option(metavar="FILE", help="Your blocks: file.py, file.py:name or file.json. Repeatable."),
]
Toggles = Annotated[
    Names,
    Option("--toggle", metavar="NAME=A,B", help="A further toggle and its values. Repeatable."),
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="The most that one case may take. Default: 120.")
]
Sanitize = Annotated[bool, Option("--sanitize", help="Run the backends under compute-sanitizer.")]
Sanitizer = Annotated[
    str | None,
    Option(metavar="TOOL", help="The same with memcheck, racecheck, initcheck or synccheck."),
]
_BACKEND_HELP = "A name or file.py:Class. Repeatable. Default: those for a GPU, or else torch-cpu."


@app.command()
def run(
    backend: Annotated[Names, Option("--backend", "-b", metavar="NAME", help=_BACKEND_HELP)] = None,
    op: Annotated[Names, Option(metavar="GLOB", help="Only these ops. Repeatable.")] = None,
    block: Blocks = None,
    dtype: Annotated[Names, Option(metavar="NAME", help="Only these dtypes. Repeatable.")] = None,
    check: Annotated[Names, Option(metavar="NAME", help="Only these checks. Repeatable.")] = None,
    workers: Annotated[
        str, Option("--workers", "-n", metavar="N", help="Parallel workers, or auto.")
    ] = "auto",
    level: Annotated[str, Option(metavar="NAME", help="quick, standard or full.")] = "quick",
    seed: Seed = 0,
    strict: Strict = False,
    known: Known = None,
    toggle: Toggles = None,
    timeout: Timeout = None,
    sanitize: Sanitize = False,
    sanitizer: Sanitizer = None,
    out: Annotated[Path, Option(metavar="DIR", help="For results and the report.")] = Path(
        "reports"
    ),
) -> None:
    """Check backends, and write results.jsonl and index.html."""
    plan = Plan.of(
        backends=backend or (),
        ops=op or (),
        blocks=block or (),
        dtypes=dtype or (),
        checks=check or (),
        level=level,
        seed=seed,
        strict=strict,
        known_files=known or (),
        toggles=users_toggles(toggle or (), check or ()),
        timeout=timeout,
        sanitizer=sanitizer or sanitize,
    )
    selection = {"op": op, "dtype": dtype, "check": check, "known": known, "toggle": toggle}
    selection |= {"block": block}
    raise typer.Exit(run_suites(plan, selection, workers, out))


@app.command("list")
def list_names(
    what: Annotated[str, Argument(metavar="ops|blocks|backends|checks|toggles")],
    backend: Annotated[
        Names, Option("--backend", "-b", metavar="NAME", help="For toggles: only this backend's.")
    ] = None,
) -> None:
    """Print what there is, one per line, name first."""
    if backend and what != "toggles":
        raise UsageError("-b goes with `list toggles` only")
    print_rows(toggles_of(backend) if backend else LISTS[require("list", what, LISTS)]())


@app.command("bench")
def time_kernels(
    backend: Annotated[Names, Option("--backend", "-b", metavar="NAME", help=_BACKEND_HELP)] = None,
    op: Annotated[Names, Option(metavar="GLOB", help="Only these ops. Repeatable.")] = None,
    dtype: Annotated[
        Names, Option(metavar="NAME", help="Repeatable. Default: float32 and float16.")
    ] = None,
    size: Annotated[int, Option(metavar="MIB", help="Of each workload's largest input.")] = 512,
    seed: Seed = 0,
    timeout: Timeout = None,
    out: Annotated[Path, Option(metavar="DIR", help="For bench.jsonl.")] = Path("reports"),
) -> None:
    """Time the kernels that give the right answer, backend beside backend."""
    plan = Plan.of(backends=backend or (), seed=seed, timeout=timeout)
    raise typer.Exit(run_bench(plan, op or (), dtype or (), size, out))


@app.command("doctor")
def examine_machine() -> None:
    """Say what is installed, what works, and how to get the rest."""
    raise typer.Exit(examine())


@app.command()
def repro(
    result_id: Annotated[
        str, Argument(metavar="ID", help="An id from a run. Sizes may be edited.")
    ],
    backend: Annotated[
        str | None, Option("--backend", "-b", metavar="NAME", help="Instead of the id's backend.")
    ] = None,
    block: Blocks = None,
    seed: Seed = 0,
    strict: Strict = False,
    known: Known = None,
    toggle: Toggles = None,
    timeout: Timeout = None,
    sanitize: Sanitize = False,
    sanitizer: Sanitizer = None,
) -> None:
    """Run one case again, showing its call, what the kernel prints and the verdict."""
    plan = Plan.of(
        blocks=block or (),
        seed=seed,
        known_files=known or (),
        toggles=users_toggles(toggle or ()),
        timeout=timeout,
        sanitizer=sanitizer or sanitize,
    )
    name, kernel, check, case = parse_id(result_id, plan.ops)
    try:
        validate(backend or name)
    except UsageError as error:
        raise UsageError(f"{error}\nA backend in a file needs: -b file.py:Class") from None
    plan = replace(plan, backends=(backend or name,))
    with ExitStack() as cleanup:
        [subject] = subjects_of(launch(plan, cleanup, echo=True), plan)
        # With another backend than the id's, the id's kernel means nothing.
        if kernel and subject.description.name == name:
            subject = subject.with_only(case.op, kernel)
        subject = subject.knowing(case.setting)
        print(call_text(case, seed), flush=True)
        results = list(run_cases([(check, case)], [subject], plan, diagnose_known=True))
    for result in results:
        print(result.message)
        if result.budget_used is not None:
            print(f"  budget used: {result.budget_used:.3g}")
    told_nothing = all(result.status in ("inconclusive", "unsupported") for result in results)
    raise typer.Exit(WRONG if told_nothing or any(r.fails(strict) for r in results) else CLEAN)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="opcheck")
    except UsageError as error:
        print(f"opcheck: {error}", file=sys.stderr)
        sys.exit(BAD_USAGE)
