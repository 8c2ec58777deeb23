"""The report in short, for a CI job's summary or a comment on a pull request."""

import re
from collections.abc import Iterable, Iterator

from opcheck.core.result_text import interleave
from opcheck.core.wording import abbreviate
from opcheck.report.changes import KINDS, NEW, listed
from opcheck.report.failures import Group
from opcheck.report.overall import Report
from opcheck.report.summary import SIGNS

# Together these keep it within the 65,536 characters of a comment on GitHub.
_MOST_GROUPS, _MOST_CHANGES, _MOST_COLUMNS = 15, 10, 20
_LONGEST_MESSAGE, _LONGEST_NAME, _LONGEST_LIST = 1500, 200, 4000


def markdown_of(report: Report, new: list[Group]) -> str:
    """new: the groups of new failures."""
    parts = [f"## opcheck: {'FAILED' if report.problems else 'OK'}", _fenced(report.verdict)]
    parts.append("\n".join(_counts(report)))
    if report.omissions:
        parts += ["### Not checked", _fenced("\n".join(report.omissions), _LONGEST_LIST)]
    if new:
        parts.append(f"### New failures: {len(report.new_failures):,}")
    for group in interleave(new, lambda group: group.op)[:_MOST_GROUPS]:
        title = f"{_code(group.op)}, {_code(group.symptoms)}: {len(group.results):,}"
        parts += [
            f"{title} on {_code(abbreviate(group.backends))}",
            _fenced(group.results[0].message),
        ]
    if new[_MOST_GROUPS:]:
        parts.append(f"The report has {len(new) - _MOST_GROUPS:,} more kinds of failure.")
    for kind in KINDS:
        shown, count = listed(report.changes, kind, _MOST_CHANGES)
        if count and kind != NEW:
            lines = [f"- {_code(change.result.id)}: {change.text}" for change in shown]
            lines += [f"- and {count - len(shown):,} more"] if count > len(shown) else []
            parts += [f"### {kind.capitalize()}: {count:,}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _counts(report: Report) -> Iterator[str]:
    labels = [label for label in SIGNS if any(label in c.counts for c in report.columns)]
    yield _row(["backend", "device", "planned", *(f"{SIGNS[label]} {label}" for label in labels)])
    yield _row(["---", "---", *["--:"] * (len(labels) + 1)])
    for column in report.columns[:_MOST_COLUMNS]:
        names = (column.label, column.environment.get("device", ""))
        counts = (column.planned, *(column.counts.get(label, 0) for label in labels))
        yield _row([*map(_code, names), *(f"{count:,}" for count in counts)])
    if report.columns[_MOST_COLUMNS:]:
        yield _row([f"and {len(report.columns) - _MOST_COLUMNS:,} more"])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cell.replace('|', '¦') for cell in cells)} |"


def _code(text: str) -> str:
    """Only as code is text safe from links, mentions and emoji too."""
    line = " ".join(text[:_LONGEST_NAME].replace("`", "'").split())
    return f"`{line}`" if line else ""


def _fenced(text: str, longest: int = _LONGEST_MESSAGE) -> str:
    text = text[:longest]
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
