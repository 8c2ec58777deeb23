"""Each backend of each run, under a label that tells it from the others."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial

from opcheck.core.coverage import Coverage
from opcheck.core.result import Result
from opcheck.core.result_text import count_labels
from opcheck.report.summary import NOT_RUN, Summary


@dataclass(frozen=True, eq=False)
class Column:
    label: str
    backend: str
    run: Summary

    @property
    def results(self) -> list[Result]:
        return self.run.by_backend[self.backend]

    @property
    def environment(self) -> Mapping[str, str]:
        return self.run.get_environment(self.backend)

    @property
    def coverage(self) -> Coverage:
        return self.run.coverage.get(self.backend, Coverage([], []))

    @property
    def strict(self) -> bool:
        return self.run.plan.strict

    @property
    def scope(self) -> str:
        """Its plan, in a few words."""
        plan = self.run.plan
        values = {"level": plan.level, "sample": plan.sample, "seed": plan.seed}
        words = [f"{key} {value}" for key, value in values.items() if value]
        words += ["strict"] * plan.strict + [f"under {plan.sanitizer}"] * bool(plan.sanitizer)
        return ", ".join(words)

    @cached_property
    def varying(self) -> set[tuple[str, str | None]]:
        """The ops and kernels that it declares to vary, and the blocks that hold such an op."""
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
        return with_not_run(count_labels(self.results), self.planned)

    @cached_property
    def planned(self) -> int:
        return sum(count for place, count in self.run.planned.items() if place[1] == self.backend)


def with_not_run(counts: dict[str, int], planned: int) -> dict[str, int]:
    absent = planned - sum(counts.values())
    return counts | {NOT_RUN: absent} if absent > 0 else counts


def columns_of(runs: Sequence[Summary]) -> list[Column]:
    labels: dict[tuple[Summary, str], str] = {}
    for backend in {name for run in runs for name in run.by_backend}:
        own = [run for run in runs if backend in run.by_backend]
        marks = _marks(backend, own) if own[1:] else [""]
        labels |= {(run, backend): backend + mark for run, mark in zip(own, marks, strict=True)}
    return [Column(labels[run, name], name, run) for run in runs for name in run.by_backend]


def _marks(backend: str, runs: Sequence[Summary]) -> list[str]:
    """The first fact in which all the runs differ, or else their numbers."""
    for fact in _facts(backend, runs[0]):
        if len(set(marks := list(map(fact, runs)))) == len(runs):
            return [f" ({mark})" for mark in marks]
    return [f" ({number})" for number in range(1, len(runs) + 1)]


def _facts(backend: str, first: Summary) -> Iterator[Callable[[Summary], str]]:
    def of_backend(key: str, run: Summary) -> str:
        return f"{key} {run.get_environment(backend).get(key)}".removeprefix("device ")

    def of_plan(key: str, run: Summary) -> str:
        return f"{key} {getattr(run.plan, key)}"

    yield from (partial(of_backend, key) for key in ("device", *first.get_environment(backend)))
    yield from (partial(of_plan, key) for key in ("level", "seed", "sample"))
