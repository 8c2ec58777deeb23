"""Writes groups of failures for the terminal: each with its cause, and then one case."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opcheck.causes.cause import CauseGroup
from opcheck.causes.grouping import group_by_cause
from opcheck.core.result import Result
from opcheck.core.result_text import interleave
from opcheck.core.wording import format_count


def describe_group(group: CauseGroup, opening: str = "") -> str:
    """Say why a group's cases fail, what they share and what to do."""
    cause, count = group.cause, format_count(len(group.results), "case")
    headline = cause.headline if cause else f"{group.headline}, for no cause that is plain"
    shared = group.shared and f"{group.shared[0].upper()}{group.shared[1:]}."
    lines = [shared, cause.evidence, cause.advice] if cause else [shared]
    return "\n  ".join([f"{opening}{headline} ({count})", *filter(None, lines)])


def format_failures(failing: Sequence[Result], results: Iterable[Result], limit: int = 8) -> str:
    """Show each cause with one of its cases, taking the ops in turn, and count the rest.

    results: all those of the failing kernels, whose passes tell what the failures share.
    """
    return format_groups(interleave(group_by_cause(failing, results), lambda g: g.op), limit)


def format_groups(groups: Sequence[CauseGroup], limit: int) -> str:
    parts = [
        f"{describe_group(group, f'{group.op}: ')}\n{shorten_result(group.results[0]).message}"
        for group in groups[:limit]
    ]
    left = sum(len(group.results) for group in groups[limit:])
    return "\n\n".join([*parts, *[f"... and {left:,} more"] * bool(left)])


def shorten_result(result: Result, most: int = 2) -> Result:
    """Keep only the first line on each wrong tensor past the first few."""
    rest = (
        replace(f, text=f.first_line) if f.kind[1] == "value" else f for f in result.findings[most:]
    )
    return replace(result, findings=(*result.findings[:most], *rest))
