"""Groups failures by op and symptom."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from opcheck.core.result import Result
from opcheck.core.result_text import get_label, interleave, sort_worst_first
from opcheck.report.columns import Column, list_parts
from opcheck.report.overall import Report

TIERS = NEW, OLD, EXPECTED, KNOWN, IMPRECISE = (
    "New failures",
    "Failures that the baseline has too",
    "Failures that their tests expect",
    "Known issues",
    "Imprecise results",
)
# By symptom, the cause that the page gives where the run has diagnosed none.
USUAL_CAUSES = {
    "imprecise": "The formula is right, but less accurate than a stable kernel's.",
    "value": "The values are off by more than rounding in the declared precision explains.",
    "nonfinite": "A NaN or an infinity is gained or lost, as by an overflow or a comparison.",
    "shape": "The kernel works out the result's shape wrongly.",
    "dtype": "The kernel returns another type than the op's.",
    "grade": "The values are within their budget, but of a lower grade than the one demanded.",
    "storage": "The result has the wrong sparse or dense storage, or bad indices.",
    "randomness": "The mask has a pattern or the wrong rate, as when an offset is reused.",
    "missing": "The kernel leaves out a result or a gradient.",
    "side-effect": "The kernel changes something that it should only read.",
    "out-of-bounds": "The kernel writes outside its tensors, as when a tail is not masked.",
    "overwritten": "A later call changes this result, as when a buffer is reused.",
    "varies": "The bits depend on the order of atomics, a race or unwritten memory.",
    "toggle": "A toggle changes more than it declares.",
    "replay": "A replay differs from an eager run, as when a capture keeps a pointer or a value.",
    "unoptimised": "The backend ran the block without the optimisation that was asked for.",
    "sanitizer": "compute-sanitizer saw a bad access.",
    "exception": "The kernel raised on a valid call. To decline one, raise NotImplementedError.",
    "accepted": "The kernel accepted a call that must raise.",
    "crash": "The process died, hung or lost its device during this case.",
}


class FailureGroup(NamedTuple):
    """The failures of one op that have the same symptoms, on one backend or in one call."""

    number: int
    tier: str
    op: str
    symptoms: str
    column: Column  # of a test, the part that holds its call
    results: list[Result]  # the worst first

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
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(f.tensor for result in self.results for f in result.findings))


def group_failures(report: Report) -> dict[str, list[FailureGroup]]:
    """Return the groups under each of the `TIERS` that has any."""
    members: dict[tuple[str, str, str, Column], list[Result]] = defaultdict(list)
    for column in list_parts(report.columns):
        failed = EXPECTED if column.is_expected_to_fail else OLD
        for result in column.results:
            if result.findings or result.fails(column.strict):
                tier = KNOWN if result.known else IMPRECISE
                tier = failed if result.fails(column.strict) else tier
                tier = NEW if id(result) in report.new_failure_ids else tier
                symptoms = " and ".join(sorted({finding.symptom for finding in result.findings}))
                members[tier, result.op, symptoms, column].append(result)
    tiers: dict[str, list[FailureGroup]] = defaultdict(list)
    for number, key in enumerate(sorted(members, key=lambda k: (TIERS.index(k[0]), k[1:3]))):
        tiers[key[0]].append(FailureGroup(number, *key, sort_worst_first(members[key])))
    return dict(tiers)


def select_new_groups(failures: Mapping[str, list[FailureGroup]]) -> list[FailureGroup]:
    """Order the new failures for a list that may be cut: the largest group of each op first."""
    by_size = sorted(failures.get(NEW, []), key=lambda group: -len(group.results))
    return interleave(by_size, lambda group: group.op)
