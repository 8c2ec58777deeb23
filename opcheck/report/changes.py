"""Compares results with a baseline, and decides which changes are regressions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opcheck.core.files.calls import Ending
from opcheck.core.result import (
    GARBAGE_ERROR,
    UNCHECKED_STATUSES,
    WRONG_STATUSES,
    Result,
    Status,
    Unjudged,
)
from opcheck.core.result_text import get_label, interleave
from opcheck.core.wording import abbreviate
from opcheck.report.columns import Column, build_columns, list_parts
from opcheck.report.growth import (
    BaselineErrors,
    describe_budget_use,
    find_grade_drops,
    has_grown_within_budget,
)
from opcheck.report.summary import NOT_RUN, Summary

KINDS = NEW, LOST, GREW, FIXED = "new failures", "lost coverage", "errors that grew", "fixes"
_BITWISE_CHECKS = ("toggles", "determinism", "memory", "replay")
_CAUSES_ON_ANY_DATA = (Unjudged.DECLINED, Unjudged.NO_BACKWARD, Unjudged.FORWARD_ONLY)

# An op, a kernel, a dtype, and a case's settings without its scenario and toggles.
_Call = tuple[str, str | None, str, str]


class Change(NamedTuple):
    """A case whose result differs from the baseline's."""

    kind: str
    is_regression: bool
    column: str  # the column's label
    old: Result | None  # None on a side that lacks the case
    new: Result | None
    detail: str = ""

    @property
    def result(self) -> Result:
        result = self.new or self.old
        assert result is not None
        return result

    @property
    def text(self) -> str:
        """The change in words, such as "pass -> fail"."""
        sides = [get_label(side) if side else NOT_RUN for side in (self.old, self.new)]
        return ", ".join(filter(None, [" -> ".join(sides), self.detail]))


def find_changes(old: Sequence[Column], new: Sequence[Column]) -> list[Change]:
    changes: list[Change] = []
    compared = set()
    for earlier, column in _pair_parts(old, new):
        compared.add(earlier)
        changes += _compare_parts(earlier, column)
    for column in list_parts(old):
        if column not in compared:
            checked = filter(_was_checked, column.results)
            changes += [Change(LOST, True, column.label, result, None) for result in checked]
    return changes


def has_only_old_failures(old: Sequence[Column], some: Summary) -> bool:
    """True if some of a run's results hold a failure, and none that is worse than it was."""
    pairs = _pair_parts(old, build_columns([some]))
    changes = (change for pair in pairs for change in _compare_parts(*pair))
    return bool(some.failures) and not any(c.is_regression and c.new for c in changes)


def format_change_counts(changes: Sequence[Change]) -> str:
    counts = {kind: sum(change.kind == kind for change in changes) for kind in KINDS}
    return ", ".join(f"{kind}: {count:,}" for kind, count in counts.items() if count)


def select_changes(
    changes: Sequence[Change], limit: int | None
) -> Iterator[tuple[str, list[Change], int]]:
    """Yield each kind that occurs, up to `limit` of its changes, and how many it has in all."""
    for kind in KINDS:
        own = interleave([c for c in changes if c.kind == kind], lambda c: (c.column, c.result.op))
        if own:
            yield kind, sorted(own, key=lambda change: not change.is_regression)[:limit], len(own)


def _pair_parts(
    old: Sequence[Column], new: Sequence[Column]
) -> Iterator[tuple[Column | None, Column]]:
    by_call = defaultdict(list)
    for part in list_parts(old):
        by_call[part.call_name].append(part)
    return ((_find_counterpart(part, by_call[part.call_name]), part) for part in list_parts(new))


def _compare_parts(old: Column | None, new: Column) -> Iterable[Change]:
    """Compare two backends or calls. A failure that its test expects is like a known issue."""
    if new.is_expected_to_fail and not (old and old.call and old.call.ending is Ending.PASSED):
        return []
    is_no_longer_expected = old and old.is_expected_to_fail and new.call and new.call.fails
    return _compare_columns(None if is_no_longer_expected else old, new)


def _find_counterpart(column: Column, old: Sequence[Column]) -> Column | None:
    """Return the baseline's column of the same backend: of several, the most similar one."""

    def rate_similarity(other: Column) -> tuple[bool, bool, int]:
        same = other.environment.items() & column.environment.items()
        return other.label == column.label, "device" in dict(same), len(same)

    return max((c for c in old if c.backend == column.backend), key=rate_similarity, default=None)


def _compare_columns(old: Column | None, new: Column) -> Iterator[Change]:
    before = {(result.id, result.find_seed): result for result in (old.results if old else ())}
    has_same_data = old is not None and old.run.plan.seed == new.run.plan.seed
    # Nothing says that a test draws the same inputs each time.
    has_same_data &= new.call is None or new.call.function == "check"
    garbage = {_identify_call(result) for result in before.values() if _is_garbage(result)}
    # A kernel that gives garbage passes or fails a comparison of two runs by chance.
    erratic = {call[:3] for call in garbage}
    errors = BaselineErrors(before.values())
    drops = _describe_grade_drops(before, new, has_same_data)
    for result in new.results:
        earlier = before.pop((result.id, result.find_seed), None)
        if earlier is None or not _was_checked(earlier):
            if result.fails(new.strict):
                yield Change(NEW, True, new.label, earlier, result)
        elif (result.op, result.kernel, result.dtype) not in erratic or not _only_compares_bits(
            result, garbage
        ):
            is_same_data = has_same_data or result.find_seed is not None
            change = _compare_case(earlier, result, new, is_same_data, errors)
            if id(result) in drops and not (change and change.is_regression):
                change = Change(GREW, True, new.label, earlier, result, drops[id(result)])
            if change:
                yield change
    # A case that has become a saved find, or has ceased to be one, still runs.
    ran = {result.id for result in new.results} if before else set()
    shards, cases = new.run.shards, new.run.plan.cases
    elsewhere = set(shards.items) - cases.keys() if shards else set()
    is_moved = _find_moved(old, new)
    for result in before.values():
        is_elsewhere = result.id in ran or f"{result.op}:{result.dtype}" in elsewhere
        if _was_checked(result) and not (is_elsewhere or is_moved(result)):
            yield Change(LOST, True, new.label, result, None)


def _find_moved(old: Column | None, new: Column) -> Callable[[Result], bool]:
    """Return a test for the cases that a later opcheck may have moved from `quick` to `standard`.

    Their kernel must still be checked in their dtype, and their check and setting in some dtype.
    """

    def list_needs(result: Result) -> list[tuple[str | None, ...]]:
        setting = result.settings.partition(",+")[2]
        kernel = result.op, result.kernel
        return [(*kernel, result.dtype), (*kernel, result.check, setting)]

    plan, before = new.run.plan, old.run.plan if old else new.run.plan
    if not plan.level == before.level == "quick" or plan.shares in (None, before.shares):
        return lambda result: False
    offered = {need for result in new.results for need in list_needs(result)}
    if new.run.shards:  # another shard may hold the op's other dtypes
        return lambda result: list_needs(result)[0] in offered and result.check in plan.checks
    return lambda result: offered.issuperset(list_needs(result))


def _describe_grade_drops(
    before: Mapping[tuple[str, int | None], Result], new: Column, has_same_data: bool
) -> dict[int, str]:
    """Say whose grades have dropped, by the `id()` of the result that shows it best."""
    pairs = (
        (old, result, has_same_data and (result.op, result.kernel) not in new.varying)
        for result in new.results
        if result.check == "parity" and (old := before.get((result.id, result.find_seed)))
    )
    texts = defaultdict(list)
    for _, result, words in find_grade_drops(pairs):
        texts[id(result)].append(words)
    return {key: "; ".join(own) for key, own in texts.items()}


def _compare_case(
    old: Result, new: Result, column: Column, has_same_data: bool, errors: BaselineErrors
) -> Change | None:
    """Return how one case has changed, if it has. The most serious change counts."""

    def change(kind: str, is_regression: bool = True, detail: str = "") -> Change:
        return Change(kind, is_regression, column.label, old, new, detail)

    fails, varies = new.fails(column.strict), (new.op, new.kernel) in column.varying
    is_chance = varies and _may_differ_by_chance(old, new)
    was_wrong, is_wrong = old.status in WRONG_STATUSES, new.status in WRONG_STATUSES
    if not is_chance:
        # With no backward pass, a case whose output is mended turns `unsupported`.
        is_mended = old.findings and old.judged and new.judged
        if new.status in UNCHECKED_STATUSES and not (old.status in UNCHECKED_STATUSES or is_mended):
            return change(LOST)
        if is_wrong and not was_wrong and old.status not in UNCHECKED_STATUSES:
            return change(NEW)
        if is_wrong and was_wrong and _get_symptoms(new) - _get_symptoms(old) and not new.known:
            return change(NEW, detail="with a further symptom")
        if fails and not old.fails(column.strict):
            return change(NEW)
    if not (is_chance and new.known) and (lost := _find_lost_tensors(old, new, has_same_data)):
        return change(LOST, detail=f"without {abbreviate(lost)}")
    if growth := errors.describe_growth(old, new, fails, has_same_data and not varies):
        return change(GREW, detail=growth)
    if is_chance:
        return None
    if was_wrong > is_wrong or (old.status, new.status) == (Status.IMPRECISE, Status.PASS):
        return change(FIXED, is_regression=False)
    if (old.status, new.status) == (Status.PASS, Status.IMPRECISE):
        return change(GREW, detail=describe_budget_use(old, new))
    if has_same_data and has_grown_within_budget(old, new):
        return change(GREW, column.strict, describe_budget_use(old, new))
    return None


def _was_checked(result: Result) -> bool:
    """True if the case judged anything, even only the output of a kernel with no backward pass."""
    return result.status not in UNCHECKED_STATUSES or bool(result.judged)


def _find_lost_tensors(old: Result, new: Result, has_same_data: bool) -> list[str]:
    """List the tensors that the case judged and no longer does. Format 1 names only wrong ones."""
    unjudged = new.unjudged or {}
    had = dict.fromkeys([*old.judged, *(f.tensor for f in old.findings if f.tensor in unjudged)])
    lost = [name for name in had if name not in new.judged and name not in (old.unjudged or {})]
    # A tensor that was wrong counted as judged even where its right answer tells nothing.
    if has_same_data and not old.findings and (new.judged or unjudged):
        return lost
    return [name for name in lost if unjudged.get(name) in _CAUSES_ON_ANY_DATA]


def _get_symptoms(result: Result) -> set[tuple[str, str]]:
    return {finding.kind for finding in result.findings}


def _may_differ_by_chance(old: Result, new: Result) -> bool:
    """True if a kernel that is declared to vary may give either result, with the same code.

    Its errors scatter around the budget, and its bits may happen to repeat.
    """
    if new.status is Status.INCONCLUSIVE:
        return new.check in _BITWISE_CHECKS
    if new.status is Status.UNSUPPORTED:
        return False
    if new.known:
        return True
    if old.known:
        return not new.findings
    return old.status is new.status and _get_symptoms(old) == _get_symptoms(new)


def _is_garbage(result: Result) -> bool:
    return any(f.symptom == "varies" or (f.error or 0) > GARBAGE_ERROR for f in result.findings)


def _only_compares_bits(result: Result, garbage: Collection[_Call]) -> bool:
    """True if a result shows only whether two runs agreed, and not whether they were right."""
    if result.check not in _BITWISE_CHECKS or result.status is Status.UNSUPPORTED:
        return False
    # A measured error is one against the reference, and not against another run.
    is_measured = any(f.kind[1] == "value" and f.error is not None for f in result.findings)
    if is_measured and not result.known and _identify_call(result) not in garbage:
        return False
    return all(finding.kind[1] in ("value", "varies") for finding in result.findings)


def _identify_call(result: Result) -> _Call:
    words = (word for word in result.settings.split(",") if not word.startswith(("ordeal=", "+")))
    return result.op, result.kernel, result.dtype, ",".join(words)
