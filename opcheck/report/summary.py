"""What a run amounts to."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from opcheck.core.coverage import Coverage, Request, measure_coverage
from opcheck.core.result import Result

CLEAN, WRONG, BAD_USAGE, INCOMPLETE = range(4)
KNOWN = "known"
# The worst first. A covered failure is counted as known, not under its status.
LABELS = ("crash", "fail", KNOWN, "imprecise", "pass", "inconclusive", "unsupported")
NOT_RUN = "not run"
SIGNS = dict(zip((*LABELS, NOT_RUN), "!✗◆≈✓?∅…", strict=True))
SHRINK_HINT = "for a bug report, add to a failure's rerun command: --shrink --script bug.py"
_SHOWN = 8

T = TypeVar("T")
# An op, a backend, a kernel and a dtype.
Place = tuple[str, str, str | None, str]


def label_of(result: Result) -> str:
    return KNOWN if result.known else result.status


def counted(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(map(label_of, results))
    return {label: counts[label] for label in LABELS if counts[label]}


def counts_text(results: Iterable[Result]) -> str:
    return text_of(counted(results))


def text_of(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {label}" for label, count in counts.items()) or "no results"


def worst_first(results: Iterable[Result]) -> list[Result]:
    """Those of parity lead, as they are the plainest. `worstFirst` in the page does the same."""
    return sorted(
        results,
        key=lambda r: (LABELS.index(label_of(r)), r.check != "parity", -(r.budget_used or 0)),
    )


def spread_over_ops(items: Sequence[T], op_of: Callable[[T], Hashable]) -> list[T]:
    """Each op's first comes before any op's second."""
    turns: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    return sorted(items, key=lambda item: next(turns[op_of(item)]))


def examples(failures: Sequence[Result], most: int = _SHOWN) -> str:
    """One message for each kind of failure, and for each op before any op's second kind."""
    kinds: dict[object, Result] = {}
    for result in failures:
        symptoms = tuple((finding.tensor, finding.symptom) for finding in result.findings)
        kind = (result.backend, result.kernel, result.op, result.dtype, symptoms, result.note)
        kinds.setdefault((*kind, result.find_seed is None), result)
    shown = spread_over_ops(list(kinds.values()), lambda result: result.op)[:most]
    rest = [f"... and {len(failures) - len(shown):,} more"] if len(failures) > len(shown) else []
    return "\n\n".join([result.message for result in shown] + rest)


def planned(plan: Mapping[str, Any]) -> dict[Place, int]:
    """From a header's plan, the number of results in each place."""
    return {
        (op, backend, kernel, dtype): count + plan.get("toggled", {}).get(backend, {}).get(item, 0)
        for item, count in plan["cases"].items()
        for op, _, dtype in [item.rpartition(":")]
        for backend in plan["backends"]
        for kernel in plan.get("kernels", {}).get(backend, {}).get(op, [None])
    }


def stale_text(name: str) -> str:
    return (
        f"the known issue {name} no longer occurs. Remove it, as `opcheck expect` does, or set its "
        "`level` or `checks`"
    )


def unknown_finds_text(path: object, ops: Iterable[str]) -> str:
    return (
        f"not run: the finds of {', '.join(ops)} in {path}. Mend the op's name, or load yours "
        "with --define or --block"
    )


@dataclass(frozen=True, eq=False)
class Summary:
    """One run, or some shards of one. source: the files that it was read from."""

    header: Mapping[str, Any]
    results: Sequence[Result]
    source: str = ""

    @property
    def plan(self) -> Mapping[str, Any]:
        return self.header["plan"]

    @property
    def errors(self) -> Sequence[str]:
        return self.header.get("errors", ())

    @property
    def shards(self) -> Mapping[str, Any] | None:
        """None for a whole run."""
        return self.plan.get("shards")

    def environment_of(self, backend: str) -> Mapping[str, str]:
        return self.header["environment"]["backends"].get(backend, {})

    def stale(self, whose: str) -> Sequence[str]:
        """The `own` or the `shipped` known issues that no longer occur."""
        return () if self.shards or self.gaps else self.header.get("unmatched", {}).get(whose, ())

    @cached_property
    def by_backend(self) -> dict[str, list[Result]]:
        return {
            name: [r for r in self.results if r.backend == name] for name in self.plan["backends"]
        }

    @cached_property
    def due(self) -> dict[Place, int]:
        return planned(self.plan)

    @cached_property
    def failures(self) -> list[Result]:
        strict = self.plan["strict"]
        return [result for result in self.results if result.fails(strict)]

    @cached_property
    def gaps(self) -> list[str]:
        """What makes it incomplete."""
        distinct = {(result.id, result.find_seed): result for result in self.results}.values()
        found = Counter((r.op, r.backend, r.kernel, r.dtype) for r in distinct)
        ran = sum(min(found[place], count) for place, count in self.due.items())
        due, strays = sum(self.due.values()), len(self.results) - ran
        gaps = {
            f"{ran:,} of {due:,} cases ran": ran < due,
            "it ended in an error": ran == due and self.errors,
            f"results that come twice, or are not in the plan: {strays:,}": strays,
        }
        return [text for text, applies in gaps.items() if applies]

    @cached_property
    def coverage(self) -> dict[str, Coverage]:
        """By backend. An incomplete run has none, since the rest might have judged anything."""
        plan = self.plan
        request = Request(**plan.get("named", {}), is_sample=bool(plan.get("sample")))
        return {
            backend: measure_coverage(
                results,
                replace(request, missing_dtypes=plan.get("missing_dtypes", {}).get(backend, {})),
                is_whole=not self.shards,
            )
            for backend, results in self.by_backend.items()
            if not self.gaps
        }

    @property
    def dropped(self) -> Mapping[str, str]:
        """By name, why each default backend is not in the run."""
        return self.header.get("dropped", {})

    @property
    def notes(self) -> list[str]:
        known = Counter(name for result in self.results for name in (result.known or "").split())
        lines = [f"  known: {name} ({count:,})" for name, count in sorted(known.items())]
        lines += [
            f"  note: the shipped known issue {name} did not occur here"
            for name in self.stale("shipped")
        ]
        finds = self.plan.get("finds", {})
        if finds.get("cases"):
            own = [result for result in self.results if result.find_seed is not None]
            lines.append(f"{finds['cases']:,} saved in {finds['file']}: {counts_text(own)}")
        if finds.get("unknown"):
            lines.append(unknown_finds_text(finds["file"], finds["unknown"]))
        return lines
