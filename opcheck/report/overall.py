"""The verdict on all that a report holds: one run or several, and perhaps a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import indent

from opcheck.core.files.calls import get_call_name
from opcheck.core.known.matching import describe_stale
from opcheck.core.result import Result, checked_something
from opcheck.core.result_text import interleave
from opcheck.core.wording import abbreviate
from opcheck.report.baseline import Baseline
from opcheck.report.calls import (
    NO_CALL,
    CallRow,
    find_fault,
    list_call_problems,
    list_call_rows,
    summarise_calls,
)
from opcheck.report.changes import NEW, Change, find_changes, format_change_counts
from opcheck.report.columns import Column, build_columns
from opcheck.report.failures import NEW as NEW_TIER
from opcheck.report.failures import FailureGroup, group_failures
from opcheck.report.omissions import list_omissions, summarise_left_out, summarise_unjudged
from opcheck.report.scope import summarise_partial
from opcheck.report.summary import CLEAN, INCOMPLETE, WRONG, Summary
from opcheck.report.timings import Bench

_MAX_ERRORS = _MAX_STALE = 3
_MAX_PROBLEMS = 6
_LONGEST_MESSAGE = 800


@dataclass(frozen=True, eq=False)
class Report:
    """Runs side by side, and the verdict on them.

    merge_errors: what is wrong with the set of files, such as a missing shard.
    """

    runs: Sequence[Summary]
    baseline: Baseline | None = None
    benches: Sequence[Bench] = ()
    merge_errors: Sequence[str] = ()
    fails_on_stale_entries: bool = True

    @cached_property
    def columns(self) -> list[Column]:
        return build_columns(self.runs)

    @cached_property
    def changes(self) -> list[Change]:
        if not self.baseline:
            return []
        return find_changes(self.baseline.columns, self.columns)

    @cached_property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.is_regression]

    @cached_property
    def planned(self) -> int:
        return sum(column.planned for column in self.columns)

    @cached_property
    def failures(self) -> list[Result]:
        """The failures that no known issue covers."""
        return [result for run in self.runs for result in run.failures]

    @cached_property
    def new_failures(self) -> list[Result]:
        if not self.baseline:
            return self.failures
        return [change.result for change in self.changes if change.kind == NEW]

    @cached_property
    def new_failure_ids(self) -> set[int]:
        """The `id()` of each new failure, since two machines' results may be equal."""
        return set(map(id, self.new_failures))

    @cached_property
    def groups(self) -> list[FailureGroup]:
        return group_failures(self.columns, self.new_failure_ids)

    @property
    def new_groups(self) -> list[FailureGroup]:
        """Those of the new failures, for a list that may be cut: each op's gravest comes first."""
        new = [group for group in self.groups if group.tier == NEW_TIER]
        return interleave(new, lambda group: group.op)

    @cached_property
    def calls(self) -> list[CallRow]:
        """The calls that the user's own tests made."""
        changed = [(change.column, change.result) for change in self.regressions]
        failed = [
            (c.label, r) for c in self.columns for r in c.results if id(r) in self.new_failure_ids
        ]
        worse = {(label, get_call_name(result)) for label, result in changed + failed}
        return list_call_rows(self.columns, worse)

    @cached_property
    def failed_tests(self) -> list[tuple[str, str]]:
        """The id and the message of each test that failed for another reason than a call."""
        tests = filter(None, (run.header.tests for run in self.runs))
        return [pair for own in tests for pair in own.failed.items()]

    @cached_property
    def other_failures(self) -> list[str]:
        """A paragraph for each call and test that fails for another reason than a case."""
        calls = [
            (f"{row.facts.call} {row.text}", row.facts.unjudged or row.message)
            for row in self.calls
            if find_fault(row.facts)
        ]
        return [
            f"{title}\n{indent(text[:_LONGEST_MESSAGE], '  ')}"
            for title, text in calls + self.failed_tests
        ]

    @property
    def first_errors(self) -> list[str]:
        return [error for run in self.runs for error in run.errors][:_MAX_ERRORS]

    @cached_property
    def gaps(self) -> list[str]:
        """The reasons why the report is incomplete, if it is."""
        named = (
            f"{gap} in {run.source}" if self.runs[1:] else gap
            for run in self.runs
            for gap in run.gaps
        )
        return [*self.merge_errors, *named]

    @cached_property
    def problems(self) -> list[str]:
        """The reasons why the verdict is FAILED. A clean report has none."""
        problems = [f"incomplete: {abbreviate(self.gaps, 4, '; ')}"] if self.gaps else []
        if self.baseline and self.regressions:
            counts = format_change_counts(self.regressions)
            problems.append(f"worse than {self.baseline.name} ({counts})")
        elif self.failures and not self.baseline:
            problems.append(f"{len(self.failures):,} of {self.planned:,} cases failed")
        problems += filter(None, map(summarise_unjudged, self.columns))
        for run in self.runs:
            problems += list_call_problems(run, self.fails_on_stale_entries)
            stale = run.stale.own if self.fails_on_stale_entries else ()
            problems += map(describe_stale, stale[:_MAX_STALE])
            if rest := len(stale[_MAX_STALE:]):
                problems.append(f"{rest:,} more known issues no longer occur")
        return problems + [NO_CALL] * (not self.columns)

    @property
    def is_idle(self) -> bool:
        """True if all that is wrong is that no test used opcheck."""
        return self.problems == [NO_CALL]

    @property
    def has_only_confirmed_failures(self) -> bool:
        """True if all that is wrong is failures that the library's own second opinion confirms."""
        is_confirmed = bool(self.failures) and all(result.confirmed for result in self.failures)
        return is_confirmed and len(self.problems) == 1 and not (self.gaps or self.baseline)

    @property
    def exit_status(self) -> int:
        return INCOMPLETE if self.gaps else WRONG if self.problems else CLEAN

    @property
    def headline(self) -> str:
        """The verdict's first sentence."""
        if self.problems:
            return "FAILED: " + abbreviate(self.problems, _MAX_PROBLEMS, "; ")
        text = f"OK: {self.planned:,} cases, and no new failure"
        if self.baseline:
            text = f"OK: {self.planned:,} cases, and no regression from {self.baseline.name}"
            text += f", where {len(self.failures):,} failed too" if self.failures else ""
        if shards := self.runs[0].shards:
            is_idle = not all(checked_something(column.results) for column in self.columns)
            text += f", in shard {shards.held[0]}/{shards.of}"
            text += ", which checked nothing on some backend" if is_idle else ""
            text += ". `opcheck report` gives the verdict on all shards"
        return text

    @property
    def reservations(self) -> list[str]:
        """The sentences that say what a clean verdict does not cover."""
        if self.problems:
            return []
        columns = self.columns
        return summarise_calls(self.runs) + summarise_partial(columns) + summarise_left_out(columns)

    @property
    def verdict(self) -> str:
        return ". ".join([self.headline, *self.reservations])

    @cached_property
    def omissions(self) -> list[str]:
        """A line for each dropped backend, and for all that was not offered or not judged."""
        return list_omissions(self.columns)
