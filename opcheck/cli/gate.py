"""The commands that work on stored results."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.cli.options import BaselineFile, Out
from opcheck.cli.printing import MOST_CHANGES, print_changes, print_report, print_verdict
from opcheck.report.outputs import publish, store
from opcheck.report.reading import files_at, read_baseline, read_report
from opcheck.report.results import PAGE_FILE
from opcheck.runner.options import Options

commands = typer.Typer()


@commands.command()
def report(
    results: Annotated[
        list[Path], Argument(metavar="RESULTS...", help="Files of results or timings, or folders.")
    ],
    baseline: BaselineFile = None,
    out: Out = None,
) -> None:
    """Merge shards, set machines side by side, and write the results and the report."""
    folder = Options(out=out).with_settings("out").folder
    merged = read_report(results, read_baseline(baseline) if baseline else None)
    store(merged, folder, files_at(results))
    publish(merged, folder)
    raise typer.Exit(print_report(merged, folder / PAGE_FILE))


@commands.command()
def diff(
    old: Annotated[Path, Argument(metavar="OLD", help="A results file, or a folder.")],
    new: Annotated[Path, Argument(metavar="NEW")],
    every: Annotated[
        bool, Option("--all", help=f"List every change, and not {MOST_CHANGES} of each kind.")
    ] = False,
) -> None:
    """List new failures, lost coverage, errors that grew and fixes. Exit 1 on a regression."""
    compared = read_report([new], read_baseline(old))
    print_changes(compared, None if every else MOST_CHANGES)
    print_verdict(compared.verdict, bool(compared.problems))
    raise typer.Exit(compared.exit_status)
