"""The `opcheck` command."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.cli import bench, doctor, failures, gate, run
from opcheck.cli.listing import LISTS, print_rows, toggles_of
from opcheck.cli.options import Names
from opcheck.core.errors import Incomplete, UsageError, require
from opcheck.report.summary import BAD_USAGE, INCOMPLETE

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
app.add_typer(bench.commands)
app.add_typer(doctor.commands)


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


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="opcheck")
    except UsageError as error:
        print(f"opcheck: {error}", file=sys.stderr)
        sys.exit(INCOMPLETE if isinstance(error, Incomplete) else BAD_USAGE)
