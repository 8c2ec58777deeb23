"""The `opcheck` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.cli import failures, gate, run
from opcheck.cli.bench import run_bench
from opcheck.cli.doctor import examine
from opcheck.cli.listing import LISTS, print_rows, toggles_of
from opcheck.cli.options import Backends, Definitions, Names, Ops, Seed, Timeout
from opcheck.cli.selftest import examine_backends
from opcheck.core.errors import Incomplete, UsageError, require
from opcheck.report.summary import BAD_USAGE, INCOMPLETE
from opcheck.runner.plan import Plan
from opcheck.tools.scaffold import ARRAYS, write_package

app = typer.Typer(
    help="Check operators against a float64 reference, with derived error budgets.",
    epilog="Exit status: 0 clean, 1 something is wrong, 2 bad usage, 3 the run is incomplete.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(run.commands)
app.add_typer(gate.commands)
app.add_typer(failures.commands)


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
    backend: Backends = None,
    op: Ops = None,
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
def examine_machine_or_backends(
    backend: Annotated[
        Names,
        Option("--backend", "-b", metavar="NAME", help="A name or file.py:Class. Repeatable."),
    ] = None,
    define: Definitions = None,
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="The most that one rule may take. Default: 120."),
    ] = None,
) -> None:
    """Say what is installed and what works here, or with -b what a backend's class gets wrong."""
    if not backend and (define or timeout is not None):
        raise UsageError("--define and --timeout go with `doctor -b BACKEND` only")
    if not backend:
        raise typer.Exit(examine())
    plan = Plan.of(backends=backend, definitions=define or (), timeout=timeout)
    raise typer.Exit(examine_backends(plan))


@app.command("new-backend")
def start_backend(
    name: Annotated[str, Argument(metavar="NAME", help="Of the backend, and of its new folder.")],
    arrays: Annotated[
        str, Option(metavar="|".join(ARRAYS), help="Whose arrays its kernels take.")
    ] = ARRAYS[0],
) -> None:
    """Write an installable package with a backend that passes, to put your own kernels in."""
    print(write_package(name, arrays))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="opcheck")
    except UsageError as error:
        print(f"opcheck: {error}", file=sys.stderr)
        sys.exit(INCOMPLETE if isinstance(error, Incomplete) else BAD_USAGE)
