"""Decides whether a case's errors have grown since the baseline by more than chance explains."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from opcheck.core.grades import Grade, find_lowest
from opcheck.core.result import MAX_LOST_SHARE, Finding, Result, Status
from opcheck.core.wording import format_count

_GROWTH_FACTOR = 2
# Where the data or the kernel's bits differ, errors scatter. They are then held to this factor
# over the worst that the tensor had in any case of its op, kernel and dtype.
_FACTOR_OVER_WORST = 4
# Correct rounding alone uses up to a ninth of a budget, by the luck of the data.
_MIN_BUDGET_USED = 0.25
# An element is far off if it errs by over this many allowances.
_FAR_OFF = 4
# A grade that a few cases in a hundred get may be missing from a whole run. For it to show in this
# many cases of the next one, or in half of them, is no chance.
_MANY_DROPS, _FEWEST_DROPS = 12, 6


class BaselineErrors:
    """The findings of one backend in the baseline."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._findings: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
        for result in results:
            for finding in result.findings:
                self._findings[result.op, result.kernel, result.dtype, finding.kind].append(finding)

    def describe_growth(self, old: Result, new: Result, fails: bool, is_repeatable: bool) -> str:
        """Say how a tensor that was wrong has become worse. Return "" if none has.

        fails: no known issue covers the new result. One that does has bounds of its own.
        is_repeatable: the same code would give the same errors again.
        """
        earlier = {finding.kind: finding for finding in old.findings}
        is_steady = is_repeatable and all((finding.error or 0) < 1 for finding in old.findings)
        for finding in new.findings if fails or is_steady else ():
            if not (before := earlier.get(finding.kind)):
                continue
            every = self._findings[new.op, new.kernel, new.dtype, finding.kind]
            peers = [before] if is_repeatable else every
            factor = _GROWTH_FACTOR if is_repeatable else _FACTOR_OVER_WORST
            words = _describe_size(before, finding, peers, factor)
            if fails and not words:
                words = _describe_extent(before, finding, peers, factor)
            if words:
                return f"{finding.tensor} {words}"
        return ""


def find_grade_drops(
    pairs: Iterable[tuple[Result, Result, bool]],
) -> Iterator[tuple[Result, Result, str]]:
    """Yield a case, before and after, and some words, for each tensor whose grade has dropped.

    pairs: each case that both runs have, and whether the same code would give the same errors.
    """
    groups: dict[tuple[object, ...], list[tuple[Result, Result, bool]]] = defaultdict(list)
    for old, new, is_repeatable in pairs:
        if old.status is Status.PASS or old.grades:
            for tensor in {**(old.grades or {}), **(new.grades or {})}:
                groups[new.op, new.kernel, new.dtype, tensor].append((old, new, is_repeatable))
    for (*_, name), cases in groups.items():
        tensor = str(name)
        if not (had := [g for old, _, _ in cases if (g := _get_grade(old, tensor))]):
            continue
        before = find_lowest(had)
        lower = [(g, *c) for c in cases if (g := _get_grade(c[1], tensor)) and g.rank > before.rank]
        if not lower:
            continue
        after, old, new, is_repeatable = max(lower, key=lambda case: case[0].rank)
        # Any change to float32 code, such as another order of a sum, may misround a close call.
        is_close = before is Grade.CORRECT and after.rank <= Grade.FLOAT32.rank
        needed = min(_MANY_DROPS, max(_FEWEST_DROPS, len(cases) // 2))
        if len(lower) >= needed or (is_repeatable and not is_close):
            words = f"{tensor} from {before} to {after}"
            yield old, new, f"{words}, in {format_count(len(lower), 'case')} of {len(cases):,}"


def _get_grade(result: Result, tensor: str) -> Grade | None:
    return result.grades.get(tensor) if result.grades else None


def has_grown_within_budget(old: Result, new: Result) -> bool:
    """True if a case still passes, but uses much more of its budget."""
    if new.status is not Status.PASS or old.budget_used is None:
        return False
    return (new.budget_used or 0) > max(_GROWTH_FACTOR * old.budget_used, _MIN_BUDGET_USED)


def describe_budget_use(old: Result, new: Result) -> str:
    return f"from {old.budget_used or 0:.0%} to {new.budget_used or 0:.0%} of the budget"


def _describe_size(old: Finding, new: Finding, peers: Sequence[Finding], factor: int) -> str:
    """Say how the normalised error has grown, if it is over `factor` times every peer's."""
    # Where no digit was right, as with memory that was never written, the size is chance.
    if old.error and old.error < 1 and (new.error or 0) > factor * max(p.error or 0 for p in peers):
        return f"from a normalised error of {old.error:.2g} to {new.error:.2g}"
    return ""


def _describe_extent(old: Finding, new: Finding, peers: Sequence[Finding], factor: int) -> str:
    """Say how the errors have spread: to NaN, to many more elements, or to most of the tensor."""
    was_inaccurate = all(p.symptom == "value" and (p.error or 1) < 1 and not p.lost for p in peers)
    if was_inaccurate and new.symptom == "nonfinite":
        return f"from a normalised error of {old.error:.2g} to NaN or infinity"
    most = max(_count_wrong(peer) for peer in peers)
    if old.picture and _count_wrong(new, _FAR_OFF) > factor * max(most, 1):
        counts = (_count_wrong(side) for side in (old, new))
        return "from {:,} wrong elements to {:,}".format(*counts)
    lost = max(peer.lost or 0 for peer in peers)
    if old.lost is not None and (new.lost or 0) > max(MAX_LOST_SHARE, factor * lost):
        return "is now mostly no nearer to the answer than zeros are"
    return ""


def _count_wrong(finding: Finding, allowances: float = 1) -> int:
    return finding.picture.count_wrong(allowances)[0] if finding.picture else 0
