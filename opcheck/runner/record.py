"""Keeps the account of one run: what was planned, what was reported, and the files for both."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from opcheck.report.html import write_page
from opcheck.report.known import stale
from opcheck.report.results import ResultsFile
from opcheck.report.summary import Summary, planned
from opcheck.result import Result
from opcheck.runner.plan import Plan, catalogue
from opcheck.runner.subjects import Subject


class Record:
    def __init__(self, plan: Plan, subjects: Sequence[Subject], folder: Path) -> None:
        self._plan, self._subjects, self.folder = plan, subjects, folder
        self.results: list[Result] = []
        self.errors: list[str] = []
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._counts: dict[str, int] = {}
        self._file = ResultsFile(folder, lambda: self._header)

    @cached_property
    def planned(self) -> int:
        return sum(planned(self._header["plan"]).values())

    def add(self, results: Sequence[Result]) -> None:
        self.results += results
        self._file.append(results)

    def finish(self) -> Summary:
        self._file.append([])
        plan = self._plan
        ran = {(result.op, result.dtype) for result in self.results}
        left_out = [item for item in catalogue() if item not in ran]
        # An entry given for the whole run is stale only if it occurs on none of its backends.
        issues = {id(i): i for subject in self._subjects for i in subject.known_issues}.values()
        # Beside the failures, one result of each item shows that the item ran.
        telling = [result for result in self.results if result.findings]
        telling += {(r.backend, r.op, r.dtype): r for r in self.results}.values()
        unmatched = []
        for issue in issues:
            owners = [s.description.name for s in self._subjects if issue in s.known_issues]
            own = [result for result in telling if result.backend in owners]
            unmatched += stale([issue], own, plan.level, plan.checks, left_out)
        summary = Summary(self._header, self.results, unmatched, self.errors)
        write_page(summary, self.folder)
        return summary

    @cached_property
    def _header(self) -> dict[str, Any]:
        """Counting the cases takes seconds, so it waits until the workers are busy."""
        plan, backends = self._plan, [subject.description for subject in self._subjects]
        for item in plan.items[len(self._counts) :]:  # it may have been interrupted
            self._counts[f"{item.op}:{item.dtype}"] = len(plan.cases(item))
        ops = dict.fromkeys(item.op for item in plan.items)
        return {
            "started": self._started,
            "plan": {
                "backends": [backend.name for backend in backends],
                "checks": plan.checks,
                "level": plan.level,
                "seed": plan.seed,
                "strict": plan.strict,
                "cases": self._counts,
                "kernels": {
                    b.name: {op: b.kernels(op) for op in ops if any(b.kernels(op))}
                    for b in backends
                },
            },
            "environment": {
                **{name: _version(name) for name in ("opcheck", "numpy", "scipy")},
                "python": platform.python_version(),
                "platform": f"{platform.system()} {platform.machine()}",
                "backends": {backend.name: backend.environment for backend in backends},
            },
            "known": {
                issue.name: issue.reason
                for subject in self._subjects
                for issue in subject.known_issues
                if any(issue.concerns(*item) for item in plan.items)
            },
        }


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
