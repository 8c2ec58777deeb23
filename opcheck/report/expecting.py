"""Brings a known-issues file into line with a run."""

import glob
import math
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from opcheck.errors import UsageError
from opcheck.judge.budget import MOST
from opcheck.report import known
from opcheck.report.columns import Column
from opcheck.report.known import KnownIssue
from opcheck.report.known_text import Entry, Text
from opcheck.report.overall import Report
from opcheck.report.summary import worst_first
from opcheck.result import GARBAGE, Finding, Result
from opcheck.userfiles import MAX_BYTES, read_toml, rewrite, text_of

_HOLDS = "known issues"
_MARGIN = 2
_MOST_CASES, _LONGEST_REASON = 3, 200

Item = tuple[str, str]


@dataclass(frozen=True)
class Update:
    """removed: the entries' texts. narrowed, added: their names. left: failures with no entry."""

    removed: list[str]
    narrowed: list[str]
    added: list[str]
    left: list[Result]


def update(
    path: Path, report: Report, catalogue: Collection[Item], checks: Collection[str], may_grow: bool
) -> Update:
    """catalogue: the shipped ops, each with each dtype. checks: the names of all."""
    shipped = {op for op, _ in catalogue}
    has_entries = path.exists() and read_toml(path, _HOLDS)
    issues = known.load(path, shipped, checks) if has_entries else []
    old = text_of(path, _HOLDS) if path.exists() else ""
    try:
        text = Text.of(old)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None

    kept, evidence = {}, _Evidence(report, catalogue)
    for issue, entry in zip(issues, text.entries, strict=True):
        if not evidence.is_stale(issue):
            kept[issue.name] = _narrowed(entry, issue, evidence)
    uncovered = {column: _uncovered(column, issues, path) for column in report.columns}
    added = []
    if may_grow or not has_entries:
        taken = {*kept}
        for fields in _new_entries(uncovered, shipped):
            names = (fields["name"] + (f"-{n}" if n > 1 else "") for n in count(1))
            taken.add(name := next(name for name in names if name not in taken))
            added.append(Entry.of(fields | {"name": name}))

    new = text.with_entries(kept, added)
    if len(new.encode("utf-16")) > MAX_BYTES:
        raise UsageError(f"{path} would be too long. Give each backend a file of its own")
    written = known.issues_in(tomllib.loads(new), path, shipped, checks)
    if new != old:
        rewrite(path, _HOLDS, lambda _: new)
    before = {issue.name: entry for issue, entry in zip(issues, text.entries, strict=True)}
    return Update(
        removed=[entry.text for name, entry in before.items() if name not in kept],
        narrowed=[name for name, entry in kept.items() if entry != before[name]],
        added=[entry.fields["name"] for entry in added],
        left=[result for column in report.columns for result in _uncovered(column, written, path)],
    )


class _Evidence:
    """What the runs show of an entry."""

    def __init__(self, report: Report, catalogue: Collection[Item]) -> None:
        self._columns = report.columns
        self._failures = {c: [r for r in c.results if r.findings] for c in report.columns}
        self._ran = {c: {(r.op, r.dtype) for r in c.results} for c in report.columns}
        self._left_out = {c: set(catalogue) - ran for c, ran in self._ran.items()}

    def is_stale(self, issue: KnownIssue) -> bool:
        """It occurs nowhere, and some run would have shown it."""
        columns = [c for c in self._columns if issue.applies_to(c.backend, c.environment)]
        failures = [result for column in columns for result in self._failures[column]]
        return any(
            known.stale([issue], failures, plan["level"], plan["checks"], *items)
            for column in columns
            for plan, items in [(column.run.plan, (self._ran[column], self._left_out[column]))]
            if not plan.get("sample")
        )


def _narrowed(entry: Entry, issue: KnownIssue, evidence: _Evidence) -> Entry:
    """Without those of its ops and dtypes that no longer fail."""
    ops = [op for op in issue.ops if not evidence.is_stale(replace(issue, ops=(op,)))]
    dtypes = [d for d in issue.dtypes if not evidence.is_stale(replace(issue, dtypes=(d,)))]
    for key, left, listed in (("ops", ops, issue.ops), ("dtypes", dtypes, issue.dtypes)):
        entry = entry.with_list(key, left) if 0 < len(left) < len(listed) else entry
    return entry


def _uncovered(column: Column, issues: Sequence[KnownIssue], path: Path) -> list[Result]:
    """The file may have changed since the run, so what it excused then is judged again."""
    files = column.run.header.get("known_in", {})
    own = [issue for issue in issues if issue.applies_to(column.backend, column.environment)]
    found = []
    for result in column.results:
        names = (result.known or "").split()
        ours = {name for name in names if files.get(name) == path.name}
        is_excused_elsewhere = ours < set(names) and ours <= {issue.name for issue in own}
        if result.findings and not is_excused_elsewhere:
            bare = replace(result, known=None)
            found += [bare] if known.excused(bare, own).fails(column.strict) else []
    return found


def _new_entries(
    uncovered: dict[Column, list[Result]], shipped: Collection[str]
) -> Iterator[dict[str, Any]]:
    """One for each backend, op and kind of symptom, as narrow as a few lines can make it."""
    groups: dict[tuple[str, str, str], list[tuple[Result, Finding]]] = defaultdict(list)
    columns: dict[tuple[str, str, str], dict[Column, None]] = defaultdict(dict)
    for column, results in uncovered.items():
        for result in worst_first(results):
            for finding in result.findings:
                key = (column.backend, result.op, finding.kind[1])
                groups[key].append((result, finding))
                columns[key][column] = None
    for (backend, op, kind), pairs in sorted(groups.items()):
        results, findings = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        plans = [column.run.plan for column in columns[backend, op, kind]]
        checks = sorted({result.check for result in results})
        symptoms = sorted({finding.symptom for finding in findings})
        fields = {
            "name": re.sub(r"[^\w.-]", "_", "-".join([backend, op, *[kind] * (kind != "value")])),
            "backends": [glob.escape(backend)],
            "ops": [glob.escape(op)],
            "custom": op not in shipped,
            "kernels": sorted({glob.escape(r.kernel) for r in results if r.kernel}),
            "dtypes": sorted({result.dtype for result in results}),
            # A wrong answer shows in the other checks too, whichever of them a run samples.
            "checks": [] if "parity" in checks else checks,
            "cases": _globs({result.settings for result in results}),
            "tensors": sorted({glob.escape(finding.tensor) for finding in findings}),
            "symptoms": symptoms,
            "ceiling": "value" in symptoms and _ceiling(max(f.error or 0 for f in findings)),
            "level": next((plan["level"] for plan in plans if plan["level"] != "quick"), None),
            "reason": _reason(*pairs[0]),
        }
        yield {key: value for key, value in fields.items() if value}


def _globs(cases: set[str]) -> list[str]:
    """What the failing cases have in common beyond their sizes, or else a few of them."""
    shared = set.intersection(*(set(case.split(",")) for case in cases))
    traits = [word for word in min(cases).split(",") if word in shared]
    if traits := [word for word in traits if word and not re.fullmatch(r"\w+=\d+", word)]:
        return [f"*{glob.escape(traits[0])}*"]
    return sorted(map(glob.escape, cases)) if len(cases) <= _MOST_CASES else []


def _ceiling(error: float) -> float:
    """Room for other data, rounded up to one digit."""
    if error > GARBAGE:
        return MOST
    limit = max(_MARGIN * error, 1 / MOST)
    exponent = math.floor(math.log10(limit))
    return float(f"{math.ceil(limit / 10.0**exponent)}e{exponent}")


def _reason(result: Result, finding: Finding) -> str:
    opening = finding.text.strip().partition("\n")[0]
    return f"As in {result.check}:{result.dtype}:{result.settings}, {finding.tensor}: {opening}"[
        :_LONGEST_REASON
    ]
