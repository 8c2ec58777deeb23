"""What a run amounts to."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opcheck.report.known import KnownIssue
from opcheck.report.observations import observations
from opcheck.result import Result, checked_something

CLEAN, WRONG, BAD_USAGE, INCOMPLETE = range(4)
KNOWN = "known"
# The worst first. A covered failure is counted as known, not under its status.
LABELS = ("crash", "fail", KNOWN, "imprecise", "pass", "inconclusive", "unsupported")
SHRINK_HINT = "for a bug report, add to a failure's rerun command: --shrink --script bug.py"
_SHOWN = 8


def label_of(result: Result) -> str:
    return KNOWN if result.known else result.status


def counted(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(map(label_of, results))
    return {label: counts[label] for label in LABELS if counts[label]}


def counts_text(results: Iterable[Result]) -> str:
    return (
        ", ".join(f"{count:,} {label}" for label, count in counted(results).items()) or "no results"
    )


def examples(failures: Sequence[Result], most: int = _SHOWN) -> str:
    """One message for each kind of failure, and for each op before any op's second kind."""
    kinds: dict[object, Result] = {}
    for result in failures:
        symptoms = tuple((finding.tensor, finding.symptom) for finding in result.findings)
        kind = (result.backend, result.kernel, result.op, result.dtype, symptoms, result.note)
        kinds.setdefault((*kind, result.find_seed is None), result)
    seen: Counter[str] = Counter()
    ranks = {}
    for result in kinds.values():
        ranks[result.id] = seen[result.op]
        seen[result.op] += 1
    shown = sorted(kinds.values(), key=lambda result: ranks[result.id])[:most]
    rest = [f"... and {len(failures) - len(shown):,} more"] if len(failures) > len(shown) else []
    return "\n\n".join([result.message for result in shown] + rest)


def planned(plan: Mapping[str, Any]) -> dict[tuple[str, str, str | None, str], int]:
    """From a header's plan, the number of results for each op, backend, kernel and dtype."""
    return {
        (op, backend, kernel, dtype): count + plan.get("toggled", {}).get(backend, {}).get(item, 0)
        for item, count in plan["cases"].items()
        for op, dtype in [item.split(":")]
        for backend in plan["backends"]
        for kernel in plan.get("kernels", {}).get(backend, {}).get(op, [None])
    }


def stale_text(issue: KnownIssue) -> str:
    if issue.shipped:
        return f"the shipped known issue {issue.name} did not occur here"
    return (
        f"the known issue {issue.name} no longer occurs. Remove it, or set its `level` or `checks`"
    )


def unknown_finds_text(path: object, ops: Iterable[str]) -> str:
    return (
        f"not run: the finds of {', '.join(ops)} in {path}. Mend the op's name, or load yours "
        "with --define or --block"
    )


@dataclass(frozen=True)
class Summary:
    header: Mapping[str, Any]
    results: Sequence[Result]
    stale: Sequence[KnownIssue]
    errors: Sequence[str]

    @cached_property
    def by_backend(self) -> dict[str, list[Result]]:
        names = self.header["plan"]["backends"]
        return {name: [r for r in self.results if r.backend == name] for name in names}

    @cached_property
    def observations(self) -> dict[str, list[str]]:
        return {name: observations(own) for name, own in self.by_backend.items()}

    @cached_property
    def planned(self) -> int:
        return sum(planned(self.header["plan"]).values())

    @cached_property
    def failures(self) -> list[Result]:
        strict = self.header["plan"]["strict"]
        return [result for result in self.results if result.fails(strict)]

    @cached_property
    def is_complete(self) -> bool:
        reported = {(result.id, result.find_seed) for result in self.results}
        return len(reported) == self.planned and not self.errors

    @cached_property
    def problems(self) -> list[str]:
        problems = (
            [f"{len(self.failures):,} of {self.planned:,} cases failed"] if self.failures else []
        )
        if not self.is_complete:
            return [f"incomplete: {len(self.results):,} of {self.planned:,} cases ran", *problems]
        unchecked = [name for name, own in self.by_backend.items() if not checked_something(own)]
        problems += [f"nothing was checked on {name}: no case was conclusive" for name in unchecked]
        return problems + [stale_text(issue) for issue in self.stale if not issue.shipped]

    @property
    def exit_status(self) -> int:
        return INCOMPLETE if not self.is_complete else WRONG if self.problems else CLEAN

    @property
    def verdict(self) -> str:
        if self.problems:
            return "FAILED: " + "; ".join(self.problems)
        return f"OK: {self.planned:,} cases, and no new failure"

    def closing_lines(self) -> list[str]:
        lines = []
        for name, own in self.by_backend.items():
            lines += [f"{name}: {counts_text(own)}", *(f"  {t}" for t in self.observations[name])]
        known = Counter(name for result in self.results for name in (result.known or "").split())
        lines += [f"  known: {name} ({count:,})" for name, count in sorted(known.items())]
        lines += [f"  note: {stale_text(issue)}" for issue in self.stale if issue.shipped]
        finds = self.header["plan"].get("finds", {})
        if finds.get("cases"):
            own = [result for result in self.results if result.find_seed is not None]
            lines.append(f"{finds['cases']:,} saved in {finds['file']}: {counts_text(own)}")
        if finds.get("unknown"):
            lines.append(unknown_finds_text(finds["file"], finds["unknown"]))
        return lines + [SHRINK_HINT] * bool(self.failures)
