"""The columns of a report: each backend of each run, under a label of its own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from msgspec.structs import asdict

from opcheck.core.coverage import Coverage, Request, measure_coverage
from opcheck.core.result import Result
from opcheck.core.result_text import count_labels
from opcheck.report.summary import NOT_RUN, Summary

_PLAN_KEYS = ("level", "seed", "sample")


@dataclass(frozen=True, eq=False)
class Column:
    """One backend in one run."""

    label: str
    backend: str
    run: Summary

    @cached_property
    def results(self) -> list[Result]:
        return [result for result in self.run.results if result.backend == self.backend]

    @property
    def environment(self) -> Mapping[str, str]:
        return self.run.get_environment(self.backend)

    @cached_property
    def coverage(self) -> Coverage:
        """What went unjudged. An incomplete run cannot tell: the rest might judge anything."""
        if self.run.gaps:
            return Coverage([], [])
        plan = self.run.plan
        request = Request(
            **asdict(plan.named),
            missing_dtypes=plan.missing_dtypes.get(self.backend, {}),
            is_sample=bool(plan.sample),
        )
        return measure_coverage(self.results, request, is_whole=not plan.shards)

    @property
    def strict(self) -> bool:
        return self.run.plan.strict

    @property
    def scope(self) -> str:
        """The plan in a few words, such as "level quick, seed 3"."""
        plan = self.run.plan
        values = {"level": plan.level, "sample": plan.sample, "seed": plan.seed}
        words = [f"{key} {value}" for key, value in values.items() if value]
        words += ["strict"] * plan.strict + [f"under {plan.sanitizer}"] * bool(plan.sanitizer)
        return ", ".join(words)

    @cached_property
    def varying(self) -> set[tuple[str, str | None]]:
        """The ops and kernels that are declared nondeterministic, and the blocks that hold one."""
        globs = self.run.plan.nondeterministic.get(self.backend, ())
        graphs = self.run.header.graphs

        def varies(op: str, kernel: str | None) -> bool:
            nodes = set(re.findall(r" = (\w+)\(", graphs.get(op, {}).get("", "")))
            return any(
                fnmatchcase(op, glob)
                or fnmatchcase(f"{op}/{kernel}", glob)
                or any(fnmatchcase(node, glob.partition("/")[0]) for node in nodes)
                for glob in globs
            )

        return {pair for pair in {(r.op, r.kernel) for r in self.results} if varies(*pair)}

    @cached_property
    def counts(self) -> dict[str, int]:
        return add_not_run(count_labels(self.results), self.planned)

    @cached_property
    def planned(self) -> int:
        return sum(count for place, count in self.run.planned.items() if place[1] == self.backend)


def add_not_run(counts: dict[str, int], planned: int) -> dict[str, int]:
    """Add to the counts by label the planned cases that have no result."""
    absent = planned - sum(counts.values())
    return counts | {NOT_RUN: absent} if absent > 0 else counts


def build_columns(runs: Sequence[Summary]) -> list[Column]:
    return [
        Column(_choose_label(backend, run, runs), backend, run)
        for run in runs
        for backend in dict.fromkeys(run.plan.backends)
    ]


def _choose_label(backend: str, own_run: Summary, all_runs: Sequence[Summary]) -> str:
    """Tell one backend's runs apart, by the first fact in which all differ or else by number."""
    runs = [run for run in all_runs if backend in run.plan.backends]
    if len(runs) == 1:
        return backend
    facts = [run.get_environment(backend) for run in runs]
    candidates = [
        *([f"{key} {own.get(key)}" for own in facts] for key in ("device", *facts[0])),
        *([f"{key} {getattr(run.plan, key)}" for run in runs] for key in _PLAN_KEYS),
        [str(number) for number in range(1, len(runs) + 1)],
    ]
    distinct = next(texts for texts in candidates if len(set(texts)) == len(runs))
    return f"{backend} ({distinct[runs.index(own_run)].removeprefix('device ')})"
