"""Says how the calls of the user's own tests ended, and what that means for the verdict."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from opcheck.core.files.calls import Ending, StoredCall
from opcheck.core.grades import describe_grades, find_lowest, sum_up_grades
from opcheck.core.result import Result
from opcheck.core.result_text import KNOWN, count_labels, format_counts
from opcheck.core.wording import abbreviate, format_count
from opcheck.report.columns import CallsColumn, Column
from opcheck.report.summary import YOUR_TESTS, Summary

NO_CALL = "nothing was checked: no test called opcheck.check, compare or check_model"
_WORDS = {
    Ending.PASSED: "passed",
    Ending.FAILED: "failed",
    Ending.UNJUDGED: "left something unchecked",
    Ending.STALE: "had a known issue that no longer occurs",
    Ending.REFUSED: "raised UsageError",
    Ending.RAISED: "raised an error",
    Ending.INTERRUPTED: "did not finish",
}
_EXPECTATIONS = {
    "caught": "which its test caught",
    "xfail": "in a test that is an xfail",
    "skipped": "and its test was skipped",
}
_MAX_NAMED = 2


@dataclass(frozen=True)
class CallRow:
    """A call as the page, JUnit and Markdown list it.

    is_worse: one of its cases is a new failure, or is worse than in the baseline.
    """

    column: Column
    facts: StoredCall
    results: list[Result]
    is_worse: bool

    @property
    def is_problem(self) -> bool:
        return self.is_worse or find_fault(self.facts) is not None

    @property
    def label(self) -> str:
        """The status whose sign and look the call gets."""
        if self.is_problem or self.facts.fails:
            return "fail"
        return KNOWN if self.facts.expected or KNOWN in count_labels(self.results) else "pass"

    @property
    def text(self) -> str:
        """How it ended, such as "failed, which its test caught"."""
        facts, remark = self.facts, ""
        if facts.expected:
            remark = _EXPECTATIONS[facts.expected]
        elif facts.ending is Ending.FAILED and facts.unjudged:
            remark = f"and {_WORDS[Ending.UNJUDGED]}"
        elif facts.fails != self.is_problem:
            remark = "as in the baseline" if facts.fails else "but is worse than in the baseline"
        elif self.label == KNOWN:
            remark = "with known issues"
        return ", ".join(filter(None, [_WORDS[facts.ending], remark]))

    @property
    def key(self) -> str:
        """Its name in the page's address. Two runs may have the same call."""
        label = self.column.label
        return self.facts.call + ("" if label == YOUR_TESTS else f" in {label}")

    @property
    def op(self) -> str | None:
        """The op of all its cases, if they have the same."""
        ops = {result.op for result in self.results}
        return ops.pop() if len(ops) == 1 else None

    @property
    def checks(self) -> dict[str, int]:
        """How many cases each check had."""
        return Counter(result.check for result in self.results)

    @property
    def summary(self) -> list[str]:
        """What it checked, in a few phrases."""
        dtypes = ", ".join(dict.fromkeys(result.dtype for result in self.results))
        contract = self.facts.contract and "under a contract"
        grades = sum_up_grades(self.results).values()
        grade = f"graded {find_lowest(grades)}" if self.grades else None
        seconds = f"{self.facts.seconds:.1f} s"
        return list(filter(None, [format_counts(self.results), dtypes, grade, contract, seconds]))

    @property
    def grades(self) -> list[str]:
        """None are given for a call that fails, since only its passing cases have any."""
        return describe_grades(self.results) if self.facts.ending is Ending.PASSED else []

    @property
    def message(self) -> str:
        texts = dict.fromkeys(filter(None, [self.facts.message, self.facts.unjudged]))
        return "\n\n".join(texts)


def list_call_rows(columns: Sequence[Column], worse: Collection[object]) -> list[CallRow]:
    """List the calls, with those that fail first. worse: pairs of a column's label and a call."""
    rows = [
        CallRow(column, facts, results, (column.label, facts.call) in worse)
        for column in columns
        if isinstance(column, CallsColumn)
        for facts, results in column.run.calls
    ]
    return sorted(rows, key=lambda row: (not row.is_problem, row.label == "pass"))


def find_fault(call: StoredCall) -> Ending | None:
    """Return what fails a call other than its cases, and so whatever the baseline holds."""
    if call.fails and call.ending is Ending.FAILED:
        return Ending.UNJUDGED if call.unjudged else None
    return call.ending if call.fails else None


def list_call_problems(run: Summary, counts_stale: bool = True) -> Iterator[str]:
    """Yield the verdict's words for the calls and the tests that fail, apart from failed cases."""
    names = defaultdict(list)
    for facts, _ in run.calls:
        if (fault := find_fault(facts)) and (counts_stale or fault is not Ending.STALE):
            names[fault].append(facts.call)
    for fault, own in sorted(names.items()):
        yield f"{format_count(len(own), 'call')} {_WORDS[fault]}: {abbreviate(own, _MAX_NAMED)}"
    if failed := list(run.header.tests.failed if run.header.tests else ()):
        count = format_count(len(failed), "test")
        yield f"{count} failed for another reason: {abbreviate(failed, _MAX_NAMED)}"


def summarise_calls(runs: Sequence[Summary]) -> list[str]:
    """Return the sentences that follow a clean verdict."""
    expected = sum(bool(call.facts.expected) for run in runs for call in run.calls)
    skipped = sum(run.header.tests.skipped for run in runs if run.header.tests)
    sentences = {
        f"The tests expected {format_count(expected, 'call')} not to pass": expected,
        f"pytest skipped {format_count(skipped, 'test')}": skipped,
    }
    return [text for text, applies in sentences.items() if applies]
