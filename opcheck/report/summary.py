"""One run's header and results, and what follows from them: its failures and its gaps."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opcheck.core.files.calls import RecordedCall, drop_repeats
from opcheck.core.files.header import Header, ResultKey, Shards, StoredPlan, Unmatched, join_facts
from opcheck.core.files.results import Line
from opcheck.core.result import Result
from opcheck.core.result_text import LABELS
from opcheck.core.wording import abbreviate

# The exit statuses of every command.
CLEAN, WRONG, BAD_USAGE, INCOMPLETE = range(4)
NOT_RUN = "not run"
# What stands in a backend's place for the calls of `check`, `compare` and `check_model`.
YOUR_TESTS = "your tests"
SIGNS = dict(zip((*LABELS, NOT_RUN), "!✗◆≈✓?∅…", strict=True))
SHRINK_HINT = "for a bug report, add to a failure's rerun command: --shrink --script bug.py"


def describe_unknown_finds(path: object, ops: Iterable[str]) -> str:
    return (
        f"not run: the finds of {', '.join(ops)} in {path}. Mend the op's name, or load yours "
        "with --define or --block"
    )


@dataclass(frozen=True, eq=False)
class Summary:
    """One run, or some shards of one. `source` names the files that it was read from.

    results: the backends'. Those of the user's own tests lie in their calls.
    """

    header: Header
    results: list[Result]
    source: str = ""
    stored_calls: list[RecordedCall] = field(default_factory=list)

    @cached_property
    def calls(self) -> list[RecordedCall]:
        return drop_repeats(self.stored_calls)

    @property
    def lines(self) -> list[Line]:
        """All that follows the header in the run's file."""
        return [*self.results, *(line for call in self.calls for line in call.lines)]

    @property
    def backends(self) -> list[str]:
        return [*dict.fromkeys(self.plan.backends), *[YOUR_TESTS] * bool(self.calls)]

    @property
    def plan(self) -> StoredPlan:
        return self.header.plan

    @property
    def errors(self) -> Sequence[str]:
        return self.header.errors or ()

    @property
    def shards(self) -> Shards | None:
        """None for a whole run."""
        return self.plan.shards

    @property
    def stale(self) -> Unmatched:
        """The known issues that no longer occur. Only a whole and complete run can tell."""
        return Unmatched() if self.shards or self.gaps else self.header.unmatched or Unmatched()

    def get_environment(self, backend: str) -> Mapping[str, str]:
        if backend == YOUR_TESTS:
            return join_facts([own for call in self.calls for own in call.facts.backends.values()])
        return self.header.environment.backends.get(backend, {})

    @cached_property
    def planned(self) -> dict[ResultKey, int]:
        return self.plan.count_results()

    @cached_property
    def failures(self) -> list[Result]:
        """The failures that neither a known issue nor their test allows for."""
        return [result for result in self.results if result.fails(self.plan.strict)] + [
            result
            for facts, results in self.calls
            for result in results
            if facts.fails and result.fails(facts.strict)
        ]

    @cached_property
    def gaps(self) -> list[str]:
        """The reasons why the run is incomplete, if it is."""
        distinct = {(result.id, result.find_seed): result for result in self.results}.values()
        found = Counter((r.op, r.backend, r.kernel, r.dtype) for r in distinct)
        ran = sum(min(found[key], count) for key, count in self.planned.items())
        planned, extra = sum(self.planned.values()), len(self.results) - ran
        gaps = {
            f"{ran:,} of {planned:,} cases ran": ran < planned,
            "it ended in an error": ran == planned and self.errors,
            f"results that come twice, or are not in the plan: {extra:,}": extra,
        }
        if tests := self.header.tests:
            uneven = [facts.call for facts, results in self.calls if len(results) != facts.cases]
            gaps |= {
                "pytest did not finish": not tests.is_finished,
                f"{tests.ran:,} of {tests.selected:,} tests ran": tests.ran < tests.selected,
                f"the file has not the results that these calls had: {abbreviate(uneven)}": uneven,
            }
        return [text for text, applies in gaps.items() if applies]
