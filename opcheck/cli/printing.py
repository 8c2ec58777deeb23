"""Prints a report on the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from opcheck.causes.text import format_groups
from opcheck.core.result import Result
from opcheck.core.wording import abbreviate
from opcheck.report.changes import select_changes
from opcheck.report.closing import list_closing_lines
from opcheck.report.columns import Column
from opcheck.report.overall import Report
from opcheck.report.summary import CLEAN, YOUR_TESTS
from opcheck.runner.second_opinion import LIBRARIES

MAX_CHANGES, _MAX_GROUPS = 40, 8
_ALLOWED = "opcheck itself works here, so with --allow-confirmed the exit status is 0."


def print_report(report: Report, page: Path, allow_confirmed: bool = False) -> int:
    """Print the report, and return the exit status."""
    for column in report.columns:
        print(f"{column.label}: {', '.join(map(' '.join, column.environment.items()))}")
    groups = format_groups([group.found for group in report.new_groups], _MAX_GROUPS)
    failures = [*report.other_failures[:MAX_CHANGES], groups]
    for text in filter(None, [*report.first_errors, *failures]):
        print(f"\n{text}\n")
    print_changes(report, MAX_CHANGES)
    is_allowed = allow_confirmed and report.has_only_confirmed_failures
    remarks = [line for column in report.columns for line in _explain_second_opinions(column)]
    remarks += [_ALLOWED] * is_allowed
    place = f"report: {page}"
    print(*list_closing_lines(report, [place, report.verdict, *remarks]), place, sep="\n")
    print_verdict(report.verdict, bool(report.problems))
    for line in remarks:
        print(line)
    return CLEAN if is_allowed else report.exit_status


def _explain_second_opinions(column: Column) -> Iterator[str]:
    """Say in whose code the failures lie, as far as the library's own float64 answers tell."""
    confirmed = [result for result in column.results if result.confirmed]
    doubted = [result for result in column.results if result.confirmed is False]
    if not (library := LIBRARIES.get(column.backend)):
        return
    if confirmed:
        yield (
            f"opcheck found faults in {library.name}, as {column.label} runs it on this machine: "
            f"{_format_ops(confirmed)}.\n{library.name}'s own float64 code, without its vendor "
            "kernels, agrees with opcheck's reference on each of those cases."
        )
    if doubted:
        yield (
            f"{library.name}'s own float64 code does not confirm these failures of {column.label}, "
            f"so the fault may be opcheck's: {_format_ops(doubted)}."
        )


def _format_ops(failures: Sequence[Result]) -> str:
    counts = Counter(f"{result.op} in {result.dtype}" for result in failures)
    return abbreviate([f"{name} ({count:,})" for name, count in counts.most_common()], 8)


def print_changes(report: Report, limit: int | None) -> None:
    for kind, shown, count in select_changes(report.changes, limit):
        print(f"{kind}: {count:,}")
        for change in shown:
            place = (
                ""
                if change.column in (change.result.backend, YOUR_TESTS)
                else f" on {change.column}"
            )
            print(f"  {change.result.id}{place}: {change.text}")
        if count > len(shown):
            print(f"  ... and {count - len(shown):,} more, which `opcheck diff --all` lists")


def print_verdict(text: str, is_bad: bool) -> None:
    style = "bold red" if is_bad else "bold green"
    Console().print(text, style=style, markup=False, highlight=False, soft_wrap=True)
