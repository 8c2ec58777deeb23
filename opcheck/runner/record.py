"""Keeps the account of one run: what was planned, what was reported, and the files for both."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from opcheck.core.files.header import Header, Unmatched, join_facts
from opcheck.core.files.results import ResultsFile, decode_results
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.matching import Scope, find_matches
from opcheck.core.result import Result
from opcheck.report.baseline import Baseline
from opcheck.report.outputs import publish
from opcheck.report.overall import Report
from opcheck.report.reading import read_timings
from opcheck.report.summary import Summary
from opcheck.runner.handles import BackendHandle
from opcheck.runner.header import counted, header_of
from opcheck.runner.plan import Item, Plan, list_items


class Record:
    def __init__(
        self,
        plan: Plan,
        handles: Sequence[BackendHandle],
        items: Sequence[Item],
        processes: set[int],
        folder: Path,
        dropped: Mapping[str, str],
    ) -> None:
        """items, processes: those of the plan that pytest selected."""
        self._items, self._processes, self._dropped = items, processes, dropped
        self._plan, self._handles, self.folder = plan, handles, folder
        self.results: list[Result] = []
        self.errors: list[str] = []
        # Those of the backends as each worker found them, in JSON.
        self.environments: dict[str, None] = {}
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._counts: dict[Item, list[int]] = {}
        self._file = ResultsFile(folder, lambda: self._header)

    @cached_property
    def planned(self) -> int:
        return sum(self._header.plan.count_results().values())

    def add(self, lines: str) -> None:
        """lines: results as the file holds them."""
        self.results += decode_results(lines)
        self._file.append(lines)

    def finish(self, baseline: Baseline | None) -> Report:
        self._file.append("")
        header = replace(self._header, errors=self.errors or None)
        if unmatched := self._unmatched():
            own = [issue.name for issue in unmatched if not issue.shipped]
            shipped = [issue.name for issue in unmatched if issue.shipped]
            header = replace(header, unmatched=Unmatched(own, shipped))
        if self.environments:
            seen = join_facts([json.loads(text) for text in self.environments])
            header = replace(header, environment=replace(header.environment, backends=seen))
        if header != self._header:
            self._file.replace_header(header)
        report = Report([Summary(header, self.results)], baseline, read_timings(self.folder))
        publish(report, self.folder)
        return report

    def _unmatched(self) -> list[KnownIssue]:
        """A shard answers for the whole plan. An entry is stale if no shard has matched it."""
        plan = self._plan
        ran = set(plan.items) if plan.shard else {(r.op, r.dtype) for r in self.results}
        left_out = [item for item in list_items(plan.ops) if item not in ran]
        # An entry given for the whole run is stale only if it occurs on none of its backends.
        issues = {id(i): i for handle in self._handles for i in handle.known_issues}
        for handle in self._handles:
            own = (r for r in self.results if r.backend == handle.description.name)
            for issue, _ in find_matches(handle.known_issues, own):
                issues.pop(id(issue), None)
        scope = Scope(plan.options.level, plan.checks, ran, left_out)
        # A sample may well miss an entry's cases.
        return [] if plan.options.sample else list(filter(scope.holds, issues.values()))

    @cached_property
    def _header(self) -> Header:
        """Counting the cases takes seconds, so it waits until the workers are busy."""
        for item in self._items[len(self._counts) :]:  # it may have been interrupted
            self._counts[item] = counted(self._plan, self._handles, item, self._processes)
        return header_of(self._plan, self._handles, self._counts, self._started, self._dropped)
