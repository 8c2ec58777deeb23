"""Renders a short report, for a CI job's summary or a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator

from opcheck.causes.text import format_groups
from opcheck.report.changes import NEW, select_changes
from opcheck.report.overall import Report
from opcheck.report.scope import format_scope
from opcheck.report.summary import SIGNS

# Together these keep the text within the 65,536 characters of a comment on GitHub.
_MAX_GROUPS, _MAX_CHANGES, _MAX_COLUMNS = 15, 10, 20
_LONGEST_MESSAGE, _LONGEST_NAME, _LONGEST_LIST = 1800, 200, 4000


def render_markdown(report: Report) -> str:
    parts = [f"## opcheck: {'FAILED' if report.problems else 'OK'}", _format_block(report.verdict)]
    parts.append("\n".join(_format_counts_table(report)))
    if scopes := [f"{column.label}: {format_scope(column)}" for column in report.columns]:
        parts.append(_format_block("\n".join(scopes), _LONGEST_LIST))
    if report.omissions:
        parts += ["### Not checked", _format_block("\n".join(report.omissions), _LONGEST_LIST)]
    if others := report.other_failures:
        parts += [
            f"### Other failures: {len(others):,}",
            _format_block("\n\n".join(others), _LONGEST_LIST),
        ]
    if groups := report.new_groups:
        parts.append(f"### New failures: {len(report.new_failures):,}")
    for group in groups[:_MAX_GROUPS]:
        parts += [
            f"{_format_code(group.name)} on {_format_code(group.place)}",
            _format_block(format_groups([group.found], 1)),
        ]
    if rest := len(groups[_MAX_GROUPS:]):
        parts.append(f"The report has {rest:,} more kinds of failure.")
    for kind, shown, count in select_changes(report.changes, _MAX_CHANGES):
        if kind != NEW:
            lines = [f"- {_format_code(change.result.id)}: {change.text}" for change in shown]
            lines += [f"- and {count - len(shown):,} more"] if count > len(shown) else []
            parts += [f"### {kind.capitalize()}: {count:,}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _format_counts_table(report: Report) -> Iterator[str]:
    labels = [label for label in SIGNS if any(label in c.counts for c in report.columns)]
    yield _format_row(
        ["backend", "device", "planned", *(f"{SIGNS[label]} {label}" for label in labels)]
    )
    yield _format_row(["---", "---", *["--:"] * (len(labels) + 1)])
    for column in report.columns[:_MAX_COLUMNS]:
        names = (column.label, column.environment.get("device", ""))
        counts = (column.planned, *(column.counts.get(label, 0) for label in labels))
        yield _format_row([*map(_format_code, names), *(f"{count:,}" for count in counts)])
    if report.columns[_MAX_COLUMNS:]:
        yield _format_row([f"and {len(report.columns) - _MAX_COLUMNS:,} more"])


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cell.replace('|', '¦') for cell in cells)} |"


def _format_code(text: str) -> str:
    """Quote text as inline code, the only form that is safe from links, mentions and emoji."""
    line = " ".join(text[:_LONGEST_NAME].replace("`", "'").split())
    return f"`{line}`" if line else ""


def _format_block(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    text = text[:longest] + "\n... the report has the rest" * (len(text) > longest)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
