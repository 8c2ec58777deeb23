"""Collects the results of all workers, and writes them to the results file."""

import json
from contextlib import closing
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from opcheck.core.files.calls import RecordedCall
from opcheck.core.files.header import Header, Tests, Unmatched, join_facts
from opcheck.core.files.results import ResultsFile, decode_results, encode_results
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.matching import find_matches
from opcheck.core.result import Result
from opcheck.runner.header import make_header, make_header_without_suites
from opcheck.runner.left_out import occurs_in_left_out
from opcheck.runner.plan import Item, Plan
from opcheck.runner.session import Session


class Recorder:
    """The results of a run so far. Making one empties the results file in `folder`.

    session: None if no shipped suite runs. has_tests: pytest may run the user's own tests.
    processes: the numbers of those that pytest selected work units for.
    awaits_counts: the workers will count the cases, and until then their results wait in memory.
    errors: what kept work units from giving all of their results.
    """

    def __init__(
        self,
        session: Session | None,
        processes: set[int],
        folder: Path,
        has_tests: bool,
        awaits_counts: bool = False,
    ) -> None:
        self._session, self._processes, self._has_tests = session, processes, has_tests
        self.results: list[Result] = []
        self.calls: list[RecordedCall] = []
        self.errors: list[str] = []
        self._environments: dict[str, None] = {}
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._counts: dict[Item, list[int]] = {}
        self._awaits_counts, self._unwritten = awaits_counts, ""
        self._file = ResultsFile(folder, lambda: self.header)

    @cached_property
    def planned(self) -> int:
        """The number of results that a complete run has."""
        return sum(self.header.plan.count_results().values())

    @property
    def is_waiting(self) -> bool:
        """True while counts are due. After an error, such as a worker's death, some never come."""
        due = len(self._session.selected) if self._session and self._awaits_counts else 0
        return len(self._counts) < due and not self.errors

    def add_counts(self, counts: str) -> None:
        """Record what `Session.count_stretch` gave."""
        self._counts |= {Item(*item): own for item, own in json.loads(counts)}

    def add(self, lines: str, environments: str | None) -> list[Result]:
        """Record what a `UnitRun` sent, and return its results."""
        self.results += (results := decode_results(lines))
        self._unwritten += lines
        if not self.is_waiting:
            self._write()
        if environments:
            self._environments[environments] = None
        return results

    def add_call(self, call: RecordedCall) -> None:
        self.calls.append(call)
        self._file.append(encode_results(call.lines))

    def finish(self, tests: Tests | None) -> Header:
        """Add to the file's header what is known only at the end, and return it."""
        self._write()
        header = replace(self.header, errors=self.errors or None, tests=tests)
        if unmatched := self._find_unmatched_issues():
            own = [issue.name for issue in unmatched if not issue.shipped]
            shipped = [issue.name for issue in unmatched if issue.shipped]
            header = replace(header, unmatched=Unmatched(own, shipped))
        if self._environments:
            seen = join_facts([json.loads(text) for text in self._environments])
            header = replace(header, environment=replace(header.environment, backends=seen))
        if header != self.header:
            self._file.replace_header(header)
        return header

    def _write(self) -> None:
        self._file.append(self._unwritten)
        self._unwritten = ""

    def _find_unmatched_issues(self) -> list[KnownIssue]:
        """List the known issues that should have occurred in the plan, and did not occur here.

        A shard answers for the whole plan: an entry is stale once every shard has listed it.
        """
        if not self._session or self._session.plan.options.sample:  # a sample may miss an entry
            return []
        plan, handles = self._session.plan, self._session.handles
        ran = set(plan.items) if plan.shard else {(r.op, r.dtype) for r in self.results}
        # An entry given for the whole run is stale only if it occurs on none of its backends.
        issues = {id(issue): issue for handle in handles for issue in handle.known_issues}
        for handle in handles:
            own = (r for r in self.results if r.backend == handle.description.name)
            for issue, _ in find_matches(handle.known_issues, own):
                issues.pop(id(issue), None)
        in_calls = {pair for call in self.calls for pair in call.facts.known_in.items()}
        idle = (issue for issue in issues.values() if (issue.name, issue.file) not in in_calls)
        unmatched = list(filter(plan.make_scope(ran).holds, idle))
        is_complete = len(self.results) >= self.planned
        return _drop_those_left_out(unmatched, plan) if is_complete else unmatched

    @cached_property
    def header(self) -> Header:
        """Made on first use, when the workers are busy, since counting the cases takes seconds."""
        if (session := self._session) is None:
            return make_header_without_suites(self._started)
        for item in session.selected:
            if item not in self._counts:
                self._counts[item] = session.count_cases(item, self._processes)
        counts = {item: self._counts[item] for item in session.selected}
        header = make_header(session, counts, self._started)
        return replace(header, tests=Tests() if self._has_tests else None)


def _drop_those_left_out(issues: list[KnownIssue], plan: Plan) -> list[KnownIssue]:
    """Drop the user's entries that still occur in cases which the shares leave out."""
    items = [item for item in plan.shard_items if plan.takes_shares(item.op)]
    due = [i for i in issues if not i.shipped and any(i.matches_op(*item) for item in items)]
    if not due:
        return issues
    with closing(Session(plan)) as session:  # the run's own backends have been stopped
        found = [
            issue
            for issue in due
            if any(
                issue in handle.known_issues and occurs_in_left_out(issue, plan, handle)
                for handle in session.handles
            )
        ]
    return [issue for issue in issues if issue not in found]
