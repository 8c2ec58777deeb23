"""Says what a report's runs did not check, and what to do about it."""

from collections import defaultdict
from collections.abc import Sequence

from opcheck.core.coverage import Lack, Shortfall
from opcheck.core.wording import abbreviate
from opcheck.report.columns import Column

ADVICE = {
    Lack.OP: "If that is meant, leave it out of --op",
    Lack.DTYPE: "If that is meant, leave it out of --dtype. For an op that --op does not name, the "
    "backend's `missing_dtypes` will do too",
    Lack.CHECK: "If that is meant, leave it out of --check",
    Lack.TIME: "Raise --timeout, or to go without, leave it out of --check",
    Lack.TOGGLE: "If that is meant, leave that value out of the toggle",
    Lack.BACKWARD: "If that is meant, list the op in the backend's `forward_only`, or the dtype in "
    "its `missing_dtypes`",
    Lack.TENSOR: "To go without, take the op out of the backend's `ops`, or list it in its "
    "`missing_dtypes` or, for a gradient, its `forward_only`",
}
_MAX_COLUMNS = 2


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
    sentences = [f"Not run here: {', '.join(dropped)}"] * bool(dropped)
    lacking = {c.label: c.coverage.not_offered for c in columns if c.coverage.not_offered}
    if len(lacking) > _MAX_COLUMNS:
        return [*sentences, f"Left out on {abbreviate([*lacking])}: what they do not offer"]
    return sentences + [f"Left out on {c}: {_abbreviate_subjects(s)}" for c, s in lacking.items()]


def list_omissions(columns: Sequence[Column], most_names: int = 12) -> list[str]:
    """Return a line, with the reason, for all that went unjudged, was dropped or is not offered."""
    dropped = dict.fromkeys(pair for c in columns for pair in c.run.header.dropped.items())
    lines = list_unjudged(columns) + [f"not run: {name}: {reason}" for name, reason in dropped]
    for column in columns:
        by_reason = defaultdict(list)
        for shortfall in column.coverage.not_offered:
            by_reason[shortfall.why].append(shortfall.subject)
        lines += [
            f"{column.label}: left out: {abbreviate(subjects, most_names, '; ')}: {why}"
            for why, subjects in by_reason.items()
        ]
    return lines


def list_unjudged(columns: Sequence[Column]) -> list[str]:
    """Return a line, with advice, for all that was asked for and not judged."""
    return [f"{c.label}: {each.describe(ADVICE)}" for c in columns for each in c.coverage.unjudged]


def _abbreviate_subjects(shortfalls: Sequence[Shortfall]) -> str:
    return abbreviate([shortfall.subject for shortfall in shortfalls], 3, "; ")
