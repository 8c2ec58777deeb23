"""`opcheck report`, `diff` and `expect`: the commands that work on stored results."""

from dataclasses import replace
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer
from typer import Argument, Option

from opcheck.causes import format_failures
from opcheck.checks import CHECKS
from opcheck.cli.options import BaselineFile, with_options
from opcheck.cli.printing import MAX_CHANGES, print_changes, print_report, print_verdict
from opcheck.core.errors import Incomplete
from opcheck.core.files.folder import (
    PAGE_FILE,
    REPORT_FILES,
    RESULTS_FILE,
    find_files,
    lock_folder,
    require_replaceable,
)
from opcheck.core.known.file import FILE_NAME
from opcheck.core.options import Options
from opcheck.reference.frontends.blocks import load_shipped_blocks
from opcheck.reference.ops import OPS
from opcheck.report.outputs import publish, store_results
from opcheck.report.reading import read_baseline, read_report
from opcheck.report.summary import CLEAN, WRONG
from opcheck.runner.plan import list_items
from opcheck.runner.settings import locate_in_project, resolve_options
from opcheck.tools.expect.update import update_known_issues

commands = typer.Typer()


@commands.command()
@with_options("out", settings=["out"])
def report(
    options: Options,
    results: Annotated[
        list[Path], Argument(metavar="RESULTS...", help="Files of results or timings, or folders.")
    ],
    baseline: BaselineFile = None,
) -> None:
    """Merge shards, set machines side by side, and write the results and the report."""
    folder = Path(options.out)
    require_replaceable(folder, REPORT_FILES)
    files = find_files(results, folder)
    with lock_folder(folder):
        merged = read_report(files, read_baseline(baseline) if baseline else None)
        stored = store_results(merged, folder, results, files)
        publish(merged, folder)
    if stored.name != RESULTS_FILE:
        print(f"merged results: {stored}")
    raise typer.Exit(print_report(merged, folder / PAGE_FILE))


@commands.command()
def diff(
    old: Annotated[Path, Argument(metavar="OLD", help="A results file, or a folder.")],
    new: Annotated[Path, Argument(metavar="NEW")],
    every: Annotated[
        bool, Option("--all", help=f"List every change, and not {MAX_CHANGES} of each kind.")
    ] = False,
) -> None:
    """List new failures, lost coverage, errors that grew and fixes. Exit 1 on a regression."""
    compared = replace(
        read_report([new], read_baseline(old, may_be_incomplete=True)), fails_on_stale_entries=False
    )
    print_changes(compared, None if every else MAX_CHANGES)
    print_verdict(compared.verdict, bool(compared.problems))
    raise typer.Exit(compared.exit_status)


@commands.command()
def expect(
    results: Annotated[
        list[Path] | None, Argument(metavar="[RESULTS]...", help="Default: those of the last run.")
    ] = None,
    known: Annotated[
        Path | None, Option(metavar="FILE", help="The file to write. Default: opcheck-known.toml.")
    ] = None,
    add: Annotated[
        bool,
        Option("--add", help="Add new failures to a file that exists, which else only shrinks."),
    ] = False,
) -> None:
    """Accept a run's failures as known issues, and remove those that no longer occur."""
    options = resolve_options({"known": known and [str(known)]}, ["known", "out"])
    path = Path(options.known[0]) if options.known else locate_in_project(FILE_NAME)
    run = read_report(results or [Path(options.out, RESULTS_FILE)])
    if run.gaps:
        raise Incomplete(f"{path} is left as it is. The run is incomplete: {'; '.join(run.gaps)}")
    done = update_known_issues(
        path, run, list_items(OPS | load_shipped_blocks()), CHECKS, may_grow=add
    )
    for text in done.removed:
        print(f"removed, as it no longer occurs:\n{indent(text, '  ')}")
    for words, names in (("narrowed", done.narrowed), ("added", done.added)):
        for name in sorted(names):
            print(f"{words}: {name}")
    counts = f"{len(done.added)} added, {len(done.removed)} removed, {len(done.narrowed)} narrowed"
    print(f"{path}: {counts}")
    if done.uncovered:
        print(f"\n{format_failures(done.uncovered, ())}\n")
        problem = f"no entry covers {len(done.uncovered):,} of the failures"
        print_verdict(f"FAILED: {problem}. Mend them, or give --add", is_bad=True)
    if done.unjudged:
        print("", *done.unjudged, sep="\n")
        print_verdict("FAILED: no entry can accept a kernel that never answers", is_bad=True)
    if done.unexcusable:
        print("", *run.other_failures[:MAX_CHANGES], sep="\n")
        print_verdict(f"FAILED: no entry helps here: {'; '.join(done.unexcusable)}", is_bad=True)
    raise typer.Exit(WRONG if done.uncovered or done.unjudged or done.unexcusable else CLEAN)
