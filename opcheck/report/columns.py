"""The columns of a report: each backend of each run, under a label of its own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from msgspec.structs import asdict, replace

from opcheck.core.coverage import Coverage, Request, measure_coverage
from opcheck.core.files.calls import RecordedCall, StoredCall
from opcheck.core.files.header import Header, StoredPlan
from opcheck.core.result import Result
from opcheck.core.result_text import count_labels
from opcheck.report.summary import NOT_RUN, YOUR_TESTS, Summary

_PLAN_KEYS = ("level", "seed", "sample")


@dataclass(frozen=True, eq=False)
class Column:
    """One backend in one run, or in one call of a test."""

    label: str
    backend: str
    run: Summary
    call: StoredCall | None = None

    @property
    def parts(self) -> Sequence["Column"]:
        """The column, divided so that each part has one plan."""
        return [self]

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

    @cached_property
    def reasons(self) -> Mapping[str, str]:
        """By name, the reason of each known issue."""
        return {name: why for part in self.parts for name, why in part.run.header.known.items()}

    @cached_property
    def checks(self) -> list[str]:
        return list(dict.fromkeys(check for part in self.parts for check in part.run.plan.checks))

    @property
    def call_name(self) -> str | None:
        return self.call.call if self.call else None

    @property
    def is_expected_to_fail(self) -> bool:
        return bool(self.call and self.call.expected)

    @property
    def strict(self) -> bool:
        return self.run.plan.strict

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


class CallsColumn(Column):
    """All the calls that a run's tests made. Each is a part, as a run of its own would be."""

    @cached_property
    def parts(self) -> Sequence[Column]:
        return [
            Column(self.label, backend, run, call.facts)
            for call in self.run.calls
            for run in [_make_run(call, self.run.header)]
            for backend in run.plan.backends
        ]

    @cached_property
    def results(self) -> list[Result]:
        return [result for call in self.run.calls for result in call.results]

    @cached_property
    def coverage(self) -> Coverage:
        """Nothing, since each call has measured its own."""
        return Coverage([], [])

    @cached_property
    def planned(self) -> int:
        return sum(call.facts.cases for call in self.run.calls)


def _make_run(call: RecordedCall, whole: Header) -> Summary:
    facts = call.facts
    plan = StoredPlan(
        backends=list(dict.fromkeys(result.backend for result in call.results)),
        checks=facts.checks,
        level=facts.level,
        shares=whole.plan.shares,
        seed=facts.seed,
        strict=facts.strict,
        cases={},
        nondeterministic=facts.nondeterministic,
    )
    environment = replace(whole.environment, backends=facts.backends)
    known = {"known": facts.known, "known_in": facts.known_in}
    return Summary(replace(whole, plan=plan, environment=environment, **known), call.results)


def list_parts(columns: Sequence[Column]) -> list[Column]:
    return [part for column in columns for part in column.parts]


def add_not_run(counts: dict[str, int], planned: int) -> dict[str, int]:
    """Add to the counts by label the planned cases that have no result."""
    absent = planned - sum(counts.values())
    return counts | {NOT_RUN: absent} if absent > 0 else counts


def build_columns(runs: Sequence[Summary]) -> list[Column]:
    return [
        (CallsColumn if name == YOUR_TESTS else Column)(_choose_label(name, run, runs), name, run)
        for run in runs
        for name in run.backends
    ]


def _choose_label(backend: str, own_run: Summary, all_runs: Sequence[Summary]) -> str:
    """Tell one backend's runs apart, by the first fact in which all differ or else by number."""
    runs = [run for run in all_runs if backend in run.backends]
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
