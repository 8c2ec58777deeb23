"""A report, as the terminal shows it."""

from pathlib import Path

from rich.console import Console

from opcheck.report.changes import KINDS, listed
from opcheck.report.overall import Report
from opcheck.report.summary import examples

MOST_CHANGES = 40


def print_report(report: Report, page: Path) -> int:
    """Gives its exit status."""
    for column in report.columns:
        print(f"{column.label}: {', '.join(map(' '.join, column.environment.items()))}")
    for text in filter(None, [*report.first_errors, examples(report.new_failures)]):
        print(f"\n{text}\n")
    print_changes(report, MOST_CHANGES)
    print(*report.closing_lines(), f"report: {page}", sep="\n")
    print_verdict(report.verdict, bool(report.problems))
    return report.exit_status


def print_changes(report: Report, most: int | None) -> None:
    for kind in KINDS:
        shown, count = listed(report.changes, kind, most)
        if count:
            print(f"{kind}: {count:,}")
        for change in shown:
            place = "" if change.column == change.result.backend else f" on {change.column}"
            print(f"  {change.result.id}{place}: {change.text}")
        if count > len(shown):
            print(f"  ... and {count - len(shown):,} more, which `opcheck diff --all` lists")


def print_verdict(text: str, is_bad: bool) -> None:
    style = "bold red" if is_bad else "bold green"
    Console().print(text, style=style, markup=False, highlight=False, soft_wrap=True)
