"""Keeps the account of one run: what was planned, what was reported, and the files for both."""

import os
import platform
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from opcheck.report.html import write_page
from opcheck.report.known import stale
from opcheck.report.results import ResultsFile, results_in
from opcheck.report.summary import Summary, planned
from opcheck.result import Result
from opcheck.runner.plan import Item, Plan, items_of
from opcheck.runner.shares import USUAL, shared_cases, toggled_cases
from opcheck.runner.subjects import Subject
from opcheck.toggles import SHIPPED_TOGGLES

# No toggles, but they too change which kernels run, or where.
_OTHER_VARIABLES = """
    CUDA_VISIBLE_DEVICES CUDA_MODULE_LOADING CUBLAS_EMULATION_STRATEGY CUBLASLT_WORKSPACE_SIZE
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING PYTHONHASHSEED
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_BLAS_PREFER_CUBLASLT TORCH_CUDNN_V8_API_DISABLED
    DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE MKL_CBWR MKL_ENABLE_INSTRUCTIONS TRITON_F32_DEFAULT
""".split()  # noqa: SIM905


class Record:
    def __init__(
        self,
        plan: Plan,
        subjects: Sequence[Subject],
        items: Sequence[Item],
        processes: set[int],
        folder: Path,
    ) -> None:
        """items, processes: those of the plan that pytest selected."""
        self._items, self._processes = items, processes
        self._plan, self._subjects, self.folder = plan, subjects, folder
        self.results: list[Result] = []
        self.errors: list[str] = []
        self._started = datetime.now(UTC).isoformat(timespec="seconds")
        self._counts: dict[str, list[int]] = {}
        self._file = ResultsFile(folder, lambda: self._header)

    @cached_property
    def planned(self) -> int:
        return sum(planned(self._header["plan"]).values())

    def add(self, lines: str) -> None:
        """lines: results as the file holds them."""
        self.results += results_in(lines)
        self._file.append(lines)

    def finish(self) -> Summary:
        self._file.append("")
        plan = self._plan
        ran = {(result.op, result.dtype) for result in self.results}
        left_out = [item for item in items_of(plan.ops) if item not in ran]
        # An entry given for the whole run is stale only if it occurs on none of its backends.
        issues = {id(i): i for subject in self._subjects for i in subject.known_issues}.values()
        # Beside the failures, one result of each item shows that the item ran.
        telling = [result for result in self.results if result.findings]
        telling += {(r.backend, r.op, r.dtype): r for r in self.results}.values()
        unmatched = []
        for issue in () if plan.sample else issues:  # a sample may well miss an entry's cases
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
        items = self._items
        for item in items[len(self._counts) :]:  # it may have been interrupted
            self._counts[":".join(item)] = self._counted(item)
        ops = dict.fromkeys(item.op for item in items)
        return {
            "started": self._started,
            "plan": {
                "backends": [backend.name for backend in backends],
                "checks": plan.checks,
                "level": plan.level,
                "sample": plan.sample,
                "seed": plan.seed,
                "strict": plan.strict,
                "sanitizer": plan.sanitizer,
                "cases": {item: counts[0] for item, counts in self._counts.items()},
                "finds": {
                    "file": plan.finds_file and str(plan.finds_file),
                    "cases": sum(len(plan.finds_of(item)) for item in items),
                    "unknown": plan.unknown_finds,
                },
                "toggled": {
                    backend.name: {item: counts[index] for item, counts in self._counts.items()}
                    for index, backend in enumerate(backends, start=1)
                },
                "toggles": {b.name: [vars(t) for t in b.toggles.values()] for b in backends},
                "nondeterministic": {b.name: b.nondeterministic for b in backends},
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
                "inherited": _inherited(name for backend in backends for name in backend.toggles),
            },
            "known": {
                issue.name: issue.reason
                for subject in self._subjects
                for issue in subject.known_issues
                if any(issue.concerns(*item) for item in items)
            },
        }

    def _counted(self, item: Item) -> list[int]:
        """The cases that all backends share, and then each one's own."""
        plan, processes = self._plan, self._processes
        counts = [sum(len(shared_cases(plan, item, process)) for process in processes)]
        counts[0] += len(plan.finds_of(item)) if USUAL in processes else 0
        return counts + [
            sum(len(toggled_cases(plan, item, process, subject)) for process in processes)
            for subject in self._subjects
        ]


def _inherited(toggles: Iterable[str]) -> dict[str, str]:
    """Only by name, since results are passed around and an environment holds secrets."""
    names = {*toggles, *SHIPPED_TOGGLES, *_OTHER_VARIABLES}
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
