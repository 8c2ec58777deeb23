"""Brings a known-issues file into line with a run."""

import tomllib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from msgspec import structs

from opcheck.core.errors import UsageError
from opcheck.core.files.editable import MAX_BYTES, read_text, read_toml, rewrite_text
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.file import parse_issues
from opcheck.core.known.matching import IssueIndex, Scope, find_matches, find_unexcused
from opcheck.core.result import Result, Unjudged
from opcheck.report.columns import Column
from opcheck.report.omissions import ADVICE
from opcheck.report.overall import Report
from opcheck.tools.expect.known_text import Entry, Text
from opcheck.tools.expect.new_entries import new_entries, with_diagnosis

_HOLDS = "known issues"

Item = tuple[str, str]


@dataclass(frozen=True)
class Update:
    """What `update` did, and what will still fail a run.

    removed: the entries' texts. narrowed, added: their names. left: failures with no entry.
    unjudged: in words, what no case checks, since a known issue stops the kernel in all of them.
    """

    removed: list[str]
    narrowed: list[str]
    added: list[str]
    left: list[Result]
    unjudged: list[str]


def update(
    path: Path, report: Report, catalogue: Collection[Item], checks: Collection[str], may_grow: bool
) -> Update:
    """catalogue: the shipped ops, each with each dtype. checks: the names of all."""
    shipped = {op for op, _ in catalogue}
    document = read_toml(path, _HOLDS) if path.exists() else {}
    issues = parse_issues(document, path, shipped, checks) if document else []
    old = read_text(path, _HOLDS) if path.exists() else ""
    try:
        text = Text.of(old, document)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None

    kept, evidence = {}, _Evidence(report, catalogue, issues)
    for issue, entry in zip(issues, text.entries, strict=True):
        if not evidence.is_stale(issue):
            kept[issue.name] = _narrowed(entry, issue, evidence)
    added = []
    if may_grow or not document:
        taken = {*kept}
        uncovered = {column: _uncovered(column, issues, path) for column in report.columns}
        for fields in new_entries(uncovered, shipped):
            names = (fields["name"] + (f"-{n}" if n > 1 else "") for n in count(1))
            taken.add(name := next(name for name in names if name not in taken))
            added.append(Entry.of(fields | {"name": name}))

    new = text.with_entries(kept, added)
    if len(new.encode("utf-16")) > MAX_BYTES:
        raise UsageError(f"{path} would be too long. Give each backend a file of its own")
    written = issues
    if new != old:
        written = parse_issues(tomllib.loads(new), path, shipped, checks)
        rewrite_text(path, _HOLDS, new)
    before = {issue.name: entry for issue, entry in zip(issues, text.entries, strict=True)}
    left = {column: _uncovered(column, written, path) for column in report.columns}
    return Update(
        removed=[entry.text for name, entry in before.items() if name not in kept],
        narrowed=[name for name, entry in kept.items() if entry != before[name]],
        added=[entry.fields["name"] for entry in added],
        left=[result for results in left.values() for result in results],
        unjudged=[line for column in left for line in _list_unjudged(column)],
    )


def _list_unjudged(column: Column) -> list[str]:
    """List the tensors that the kernel never gave, which no entry can excuse."""
    return [
        f"{column.label}: {shortfall.describe(ADVICE)}"
        for shortfall in column.coverage.unjudged
        if shortfall.cause == Unjudged.RAISED
    ]


class _Evidence:
    """What the runs show of each entry."""

    def __init__(
        self, report: Report, catalogue: Collection[Item], issues: Sequence[KnownIssue]
    ) -> None:
        # By the name of an entry: the runs that it applies to, and where it occurs in them.
        self._scopes: dict[str, list[Scope]] = defaultdict(list)
        self._occurrences: dict[str, set[Item]] = defaultdict(set)
        for column in report.columns:
            own, plan = _applicable(issues, column), column.run.plan
            for issue, result in find_matches(own, column.results):
                self._occurrences[issue.name].add((result.op, result.dtype))
            ran = {(result.op, result.dtype) for result in column.results}
            scope = Scope(plan.level, plan.checks, ran, set(catalogue) - ran)
            for issue in () if plan.sample else own:
                self._scopes[issue.name].append(scope)

    def is_stale(self, issue: KnownIssue) -> bool:
        """True if it occurs nowhere, and some run would have shown it."""
        occurs = any(issue.matches_op(*item) for item in self._occurrences[issue.name])
        return not occurs and any(scope.holds(issue) for scope in self._scopes[issue.name])


def _narrowed(entry: Entry, issue: KnownIssue, evidence: _Evidence) -> Entry:
    """Return the entry without those of its ops and dtypes that no longer fail."""
    for key in ("ops", "dtypes"):
        listed = getattr(issue, key)
        if key in entry.fields and len(listed) > 1:
            alone = {name: structs.replace(issue, **{key: (name,)}) for name in listed}
            left = [name for name in listed if not evidence.is_stale(alone[name])]
            entry = entry.with_list(key, left) if 0 < len(left) < len(listed) else entry
    return entry


def _applicable(issues: Sequence[KnownIssue], column: Column) -> IssueIndex:
    return IssueIndex(i for i in issues if i.applies_to(column.backend, column.environment))


def _uncovered(column: Column, issues: Sequence[KnownIssue], path: Path) -> list[Result]:
    """Return the failures that the entries do not excuse.

    The file may have changed since the run, so what it excused then is judged again.
    """
    files, own = column.run.header.known_in, _applicable(issues, column)
    own_names, found = {issue.name for issue in own}, []
    for result in column.results:
        names = (result.known or "").split()
        ours = {name for name in names if files.get(name) == path.name}
        is_excused_elsewhere = ours < set(names) and ours <= own_names
        if result.findings and not is_excused_elsewhere:
            bare = with_diagnosis(replace(result, known=None))
            if bare.fails(column.strict) and (findings := find_unexcused(bare, own)):
                found.append(replace(bare, findings=tuple(findings)))
    return found
