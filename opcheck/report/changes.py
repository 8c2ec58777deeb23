"""What has changed between two sets of results, and which of that is a regression."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opcheck.report.columns import Column
from opcheck.report.summary import NOT_RUN, label_of, spread_over_ops
from opcheck.result import GARBAGE, UNTELLING_STATUSES, WRONG_STATUSES, Result, Status

KINDS = NEW, LOST, GREW, FIXED = "new failures", "lost coverage", "errors that grew", "fixes"
_COMPARING_BITS = ("toggles", "determinism", "memory", "replay")
_GROWTH = 2
# Correct rounding alone uses up to a ninth of a budget, by the luck of the data.
_LEAST_SHARE = 0.25


class Change(NamedTuple):
    """old, new: None where that side lacks the case. column: the label of its backend."""

    kind: str
    is_regression: bool
    column: str
    old: Result | None
    new: Result | None

    @property
    def result(self) -> Result:
        result = self.new or self.old
        assert result is not None
        return result

    @property
    def text(self) -> str:
        """From what to what."""
        sides = [label_of(side) if side else NOT_RUN for side in (self.old, self.new)]
        if self.kind == GREW:
            return " -> ".join(map("{} at {}".format, sides, map(_size, (self.old, self.new))))
        return " -> ".join(sides) + (", with a further symptom" if sides[0] == sides[1] else "")


def changes_between(old: Sequence[Column], new: Sequence[Column]) -> list[Change]:
    changes: list[Change] = []
    compared = set()
    for column in new:
        earlier = _counterpart(column, old)
        compared.add(earlier)
        changes += _changes_in(earlier, column)
    for column in old:
        if column not in compared:
            checked = (
                result for result in column.results if result.status not in UNTELLING_STATUSES
            )
            changes += [Change(LOST, True, column.label, result, None) for result in checked]
    return changes


def counts_of(changes: Sequence[Change]) -> str:
    counts = {kind: sum(change.kind == kind for change in changes) for kind in KINDS}
    return ", ".join(f"{kind}: {count:,}" for kind, count in counts.items() if count)


def listed(changes: Sequence[Change], kind: str, most: int | None) -> tuple[list[Change], int]:
    """Some of that kind, regressions first and each op before any op's second, and their count."""
    own = spread_over_ops([c for c in changes if c.kind == kind], lambda c: (c.column, c.result.op))
    return sorted(own, key=lambda change: not change.is_regression)[:most], len(own)


def _counterpart(column: Column, old: Sequence[Column]) -> Column | None:
    """Of the same backend, and if there are several, the one that is most like it."""

    def likeness(other: Column) -> tuple[bool, bool, int]:
        same = other.environment.items() & column.environment.items()
        return other.label == column.label, "device" in dict(same), len(same)

    return max((c for c in old if c.backend == column.backend), key=likeness, default=None)


def _changes_in(old: Column | None, new: Column) -> Iterator[Change]:
    before = {(result.id, result.find_seed): result for result in (old.results if old else ())}
    has_same_data = old is not None and old.run.plan["seed"] == new.run.plan["seed"]
    erratic = {(r.op, r.kernel, r.dtype) for r in before.values() if _is_garbage(r)}
    for result in new.results:
        earlier = before.pop((result.id, result.find_seed), None)
        if (
            earlier
            and (result.op, result.kernel, result.dtype) in erratic
            and _is_just_bits(result)
        ):
            continue
        if change := _change(earlier, result, new, has_same_data):
            yield Change(*change, new.label, earlier, result)
    # A case that has become a saved find, or has ceased to be one, still runs.
    ran = {result.id for result in new.results} if before else set()
    shards, cases = new.run.shards, new.run.plan["cases"]
    elsewhere = set(shards["items"]) - cases.keys() if shards else set()
    for result in before.values():
        is_elsewhere = result.id in ran or f"{result.op}:{result.dtype}" in elsewhere
        if result.status not in UNTELLING_STATUSES and not is_elsewhere:
            yield Change(LOST, True, new.label, result, None)


def _change(
    old: Result | None, new: Result, column: Column, has_same_data: bool
) -> tuple[str, bool] | None:
    """Its kind, and whether it is a regression."""
    if old is None or old.status in UNTELLING_STATUSES:
        return (NEW, True) if new.fails(column.strict) else None
    if (new.op, new.kernel) in column.varying and _is_luck(old, new):
        return None
    if new.status in UNTELLING_STATUSES:
        return LOST, True
    was_wrong, is_wrong = old.status in WRONG_STATUSES, new.status in WRONG_STATUSES
    if is_wrong and (not was_wrong or (_symptoms(new) - _symptoms(old) and not new.known)):
        return NEW, True
    if new.fails(column.strict) and not old.fails(column.strict):
        return NEW, True
    if was_wrong > is_wrong or (old.status, new.status) == (Status.IMPRECISE, Status.PASS):
        return FIXED, False
    if (old.status, new.status) == (Status.PASS, Status.IMPRECISE):
        return GREW, True
    if not (has_same_data and _has_grown(old, new)):
        return None
    return GREW, new.status is not Status.PASS or column.strict


def _has_grown(old: Result, new: Result) -> bool:
    if new.status is Status.PASS:
        is_measured = old.budget_used is not None
        return is_measured and (new.budget_used or 0) > max(
            _GROWTH * (old.budget_used or 0), _LEAST_SHARE
        )
    # Where no digit was right, as with memory that was never written, the size is chance.
    return 0 < _error(old) < 1 and _error(new) > _GROWTH * _error(old)


def _error(result: Result) -> float:
    return max((finding.error or 0 for finding in result.findings), default=0)


def _size(result: Result | None) -> str:
    assert result is not None
    if result.findings:
        return f"a relative error of {_error(result):.2g}"
    return f"{result.budget_used or 0:.0%} of the budget"


def _symptoms(result: Result) -> set[tuple[str, str]]:
    return {finding.kind for finding in result.findings}


def _is_luck(old: Result, new: Result) -> bool:
    """For a kernel that is declared to vary: whether the same code may give either result.

    Its errors scatter around the budget, and its bits may happen to repeat.
    """
    if new.status is Status.INCONCLUSIVE:
        return new.check in _COMPARING_BITS
    if new.status is Status.UNSUPPORTED:
        return False
    is_same = (old.status, bool(old.known), _symptoms(old)) == (
        new.status,
        bool(new.known),
        _symptoms(new),
    )
    return is_same or bool(new.known) or (bool(old.known) and not new.findings)


def _is_garbage(result: Result) -> bool:
    return any(f.symptom == "varies" or (f.error or 0) > GARBAGE for f in result.findings)


def _is_just_bits(result: Result) -> bool:
    """Where a kernel gives garbage, it is chance whether two of its runs agree."""
    symptoms = {finding.kind[1] for finding in result.findings}
    is_declined = result.status is Status.UNSUPPORTED
    return result.check in _COMPARING_BITS and symptoms <= {"value", "varies"} and not is_declined
