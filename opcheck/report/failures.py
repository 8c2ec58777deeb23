"""Groups a report's failures by their cause, and sorts the groups into tiers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from opcheck.causes import CauseGroup, group_by_cause
from opcheck.core.result import Result
from opcheck.core.result_text import get_label, sort_worst_first
from opcheck.report.columns import Column, list_parts

TIERS = NEW, OLD, EXPECTED, KNOWN, IMPRECISE = (
    "New failures",
    "Failures that the baseline has too",
    "Failures that their tests expect",
    "Known issues",
    "Imprecise results",
)


class FailureGroup(NamedTuple):
    """The failures of one kernel that have one cause, on one backend or in one call."""

    number: int
    tier: str
    column: Column  # of a test, the part that holds its call
    found: CauseGroup

    @property
    def results(self) -> list[Result]:
        """The most telling comes first."""
        return self.found.results

    @property
    def op(self) -> str:
        return self.found.op

    @property
    def name(self) -> str:
        return "/".join(filter(None, [self.op, self.results[0].kernel]))

    @property
    def key(self) -> str:
        """Its name in the page's address."""
        return f"{self.op}-{self.number}"

    @property
    def place(self) -> str:
        return self.column.call_name or self.column.label

    @property
    def label(self) -> str:
        return get_label(self.results[0])

    @property
    def dtypes(self) -> list[str]:
        return sorted({result.dtype for result in self.results})

    @property
    def headline(self) -> str:
        """The cause or, if that is open, what is wrong. A known issue gives its own reason."""
        if known := self.results[0].known:
            reasons = (f"{name}: {self.column.reasons.get(name, '')}" for name in known.split())
            return " ".join(reason.removesuffix(": ") for reason in reasons)
        return self.found.cause.headline if self.found.cause else self.found.headline

    @property
    def account(self) -> list[str]:
        """The sentences under the headline: what the cases share, the evidence and the advice."""
        shared, cause = self.found.shared, self.found.cause
        sentences = [shared and f"{shared[0].upper()}{shared[1:]}."]
        if cause:
            sentences += [cause.evidence, cause.advice]
        elif self.tier != KNOWN:
            sentences.append("The cases leave the cause open.")
        return list(filter(None, sentences))


def group_failures(columns: Sequence[Column], new_ids: Collection[int]) -> list[FailureGroup]:
    """Return the groups by tier and op. new_ids: the `id()` of each new failure."""
    found = [
        (tier, part, group)
        for part in list_parts(columns)
        for tier, failing in _sort_into_tiers(part, new_ids).items()
        for group in (
            _group_by_issue(failing) if tier == KNOWN else group_by_cause(failing, part.results)
        )
    ]
    found.sort(key=lambda each: (TIERS.index(each[0]), each[2].op))
    return [FailureGroup(number, *each) for number, each in enumerate(found)]


def _sort_into_tiers(column: Column, new_ids: Collection[int]) -> dict[str, list[Result]]:
    tiers, strict = defaultdict(list), column.strict
    failed = EXPECTED if column.is_expected_to_fail else OLD
    for result in column.results:
        if result.fails(strict):
            tiers[NEW if id(result) in new_ids else failed].append(result)
        elif result.findings:
            tiers[KNOWN if result.known else IMPRECISE].append(result)
    return tiers


def _group_by_issue(known: Sequence[Result]) -> Iterator[CauseGroup]:
    members = defaultdict(list)
    for result in known:
        members[result.op, result.kernel, result.known].append(result)
    return (CauseGroup(sort_worst_first(results), None, "") for results in members.values())
