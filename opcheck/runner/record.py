"""Keeps the account of one run: what was planned, what was reported, and the files for both."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from opcheck.report.html import write_page
from opcheck.report.known import stale
from opcheck.report.results import ResultsFile
from opcheck.report.summary import Summary
from opcheck.result import Result
from opcheck.runner.plan import Plan, catalogue
from opcheck.runner.subjects import Subject


class Record:
    def __init__(self, plan: Plan, subjects: Sequence[Subject], folder: Path) -> None:
        self._plan, self._subjects, self.folder = plan, subjects, folder
        self.results: list[Result] = []
        self.errors: list[str] = []
        self._cases = {f"{item.op}:{item.dtype}": len(plan.cases(item)) for item in plan.items}
        self._header = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "plan": {
                "backends": [subject.description.name for subject in subjects],
                "checks": plan.checks,
                "level": plan.level,
                "seed": plan.seed,
                "strict": plan.strict,
                "cases": self._cases,
            },
            "environment": {
                **{name: _version(name) for name in ("opcheck", "numpy", "scipy")},
                "python": platform.python_version(),
                "platform": f"{platform.system()} {platform.machine()}",
                "backends": {s.description.name: s.description.environment for s in subjects},
            },
            "known": {
                issue.name: issue.reason
                for subject in subjects
                for issue in subject.known_issues
                if any(issue.concerns(*item) for item in plan.items)
            },
        }
        self._file = ResultsFile(folder, self._header)

    @property
    def planned(self) -> int:
        return sum(self._cases.values()) * len(self._subjects)

    def add(self, results: Sequence[Result]) -> None:
        self.results += results
        self._file.append(results)

    def finish(self) -> Summary:
        ran = {(result.op, result.dtype) for result in self.results if result.check == "parity"}
        left_out = [item for item in catalogue() if item not in ran]
        # An entry given for the whole run is stale only if it occurs on none of its backends.
        issues = {id(i): i for subject in self._subjects for i in subject.known_issues}.values()
        unmatched = []
        for issue in issues:
            owners = [s.description.name for s in self._subjects if issue in s.known_issues]
            own = [result for result in self.results if result.backend in owners]
            unmatched += stale([issue], own, self._plan.level, left_out)
        summary = Summary(self._header, self.results, unmatched, self.errors)
        write_page(summary, self.folder)
        return summary


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
