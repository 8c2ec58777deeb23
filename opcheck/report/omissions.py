"""Says what a report's runs did not check, and what to do about it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from opcheck.core.coverage import Lack, Shortfall
from opcheck.core.wording import abbreviate
from opcheck.report.columns import Column

ADVICE = {
    Lack.OP: "If that is meant, leave it out of --op",
    Lack.DTYPE: "If that is meant, leave it out of --dtype. For an op that --op does not name, the "
    "backend's `missing_dtypes` will do too",
    Lack.CHECK: "If that is meant, leave it out of --check",
    Lack.TOGGLE: "If that is meant, leave that value out of the toggle",
    Lack.BACKWARD: "If that is meant, list the op in the backend's `forward_only`, or the dtype in "
    "its `missing_dtypes`",
    Lack.TENSOR: "To go without, take the op out of the backend's `ops`, or list it in its "
    "`missing_dtypes` or, for a gradient, its `forward_only`",
}
_MAX_LINES, _MAX_NAMES = 20, 12


def summarise_unjudged(column: Column) -> str | None:
    """Return the verdict's words for what was asked of a backend and not judged."""
    shortfalls = column.coverage.unjudged
    if not shortfalls:
        return None
    if shortfalls[0].lack is Lack.EVERYTHING:
        return f"nothing was checked on {column.label}: no case was conclusive"
    return f"not checked on {column.label}: {_abbreviate_subjects(shortfalls)}"


def summarise_left_out(columns: Sequence[Column]) -> list[str]:
    """Return the sentences that follow a clean verdict."""
    dropped = dict.fromkeys(name for column in columns for name in column.run.header.dropped)
    return [f"Not run here: {', '.join(dropped)}"] * bool(dropped) + [
        f"Left out on {column.label}: {_abbreviate_subjects(column.coverage.not_offered)}"
        for column in columns
        if column.coverage.not_offered
    ]


def list_omissions(columns: Sequence[Column]) -> list[str]:
    """Return a line, with the reason, for each dropped backend and for all that went unjudged."""
    dropped = (pair for column in columns for pair in column.run.header.dropped.items())
    lines = [f"not run: {name}: {reason}" for name, reason in dict.fromkeys(dropped)]
    for column in columns:
        unjudged = [shortfall.describe(ADVICE) for shortfall in column.coverage.unjudged]
        for own in (list(_list_not_offered(column)), unjudged):
            rest = [f"... and {len(own) - _MAX_LINES:,} more"] * (len(own) > _MAX_LINES)
            lines += [f"{column.label}: {line}" for line in own[:_MAX_LINES] + rest]
    return lines


def _list_not_offered(column: Column) -> Iterator[str]:
    by_reason = defaultdict(list)
    for shortfall in column.coverage.not_offered:
        by_reason[shortfall.why].append(shortfall.subject)
    for why, subjects in by_reason.items():
        yield f"left out: {abbreviate(subjects, _MAX_NAMES, '; ')}: {why}"


def _abbreviate_subjects(shortfalls: Sequence[Shortfall]) -> str:
    return abbreviate([shortfall.subject for shortfall in shortfalls], 3, "; ")
