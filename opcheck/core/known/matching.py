"""Applies known issues to results, and finds the entries that no longer occur."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from opcheck.core.case import LEVELS
from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.globs import Globs
from opcheck.core.result import Finding, Result

# An op and a dtype.
Item = tuple[str, str]


class _GlobIndex:
    """Finds the entries with a glob that matches a text, and tries each distinct glob once."""

    def __init__(self, issues: Iterable[KnownIssue], key: str) -> None:
        self._issues = list(issues)
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, issue in enumerate(self._issues):
            for glob in getattr(issue, key):
                self._positions[glob].append(position)
        self._globs = Globs(self._positions)

    def find(self, text: str) -> list[KnownIssue]:
        positions = chain.from_iterable(self._positions[glob] for glob in self._globs.find(text))
        return [self._issues[position] for position in sorted(set(positions))]


class IssueIndex(list[KnownIssue]):
    """A list of entries that finds those for a result without trying each. Do not change it."""

    def __init__(self, issues: Iterable[KnownIssue] = ()) -> None:
        super().__init__(issues)
        self._by_op = _GlobIndex(self, "ops")
        self._by_case: dict[str, _GlobIndex] = {}

    def find(self, result: Result) -> list[KnownIssue]:
        """Return the entries that match a result's case, the tightest first."""
        if result.op not in self._by_case:
            self._by_case[result.op] = _GlobIndex(self._by_op.find(result.op), "cases")
        candidates = self._by_case[result.op].find(result.settings)
        matching = (issue for issue in candidates if issue.matches_case(result))
        return sorted(matching, key=lambda issue: (issue.garbage, issue.ceiling or 0))


def apply_known_issues(result: Result, issues: Sequence[KnownIssue]) -> Result:
    """Return the result, marked as known if entries excuse all of its findings.

    Where a finding exceeds the bounds of an entry that matches it, the note says so.
    """
    if not result.findings:
        return result
    matching = _index(issues).find(result)
    findings = tuple(_rejudge(finding, result.dtype, matching) for finding in result.findings)
    names, refusals = [], []
    for part in chain.from_iterable(map(split_finding, findings)):
        name, refusal = _find_excuse(part, result.dtype, matching)
        names.append(name)
        refusals += [refusal] if refusal and refusal not in (result.note or "") else []
    if all(names):
        return replace(result, findings=findings, known=" ".join(dict.fromkeys(names)))
    note = "\n".join(filter(None, [result.note, *dict.fromkeys(refusals)]))
    return replace(result, findings=findings, note=note or None)


def find_unexcused(result: Result, issues: Sequence[KnownIssue]) -> list[Finding]:
    """Return those findings of a recorded result that no entry excuses."""
    matching = _index(issues).find(result)
    return [
        finding
        for finding in result.findings
        if not all(_find_excuse(part, result.dtype, matching)[0] for part in split_finding(finding))
    ]


def find_matches(
    issues: Sequence[KnownIssue], results: Iterable[Result]
) -> Iterator[tuple[KnownIssue, Result]]:
    """Yield each entry with each result that has a finding of its kind, however large."""
    index = _index(issues)
    for result in results:
        parts = [part for finding in result.findings for part in split_finding(finding)]
        for issue in index.find(result) if parts else ():
            if any(map(issue.matches_finding, parts)):
                yield issue, result


def split_finding(finding: Finding) -> list[Finding]:
    """Split a finding of both a NaN and other wrong values in two, as each needs an excuse."""
    if finding.symptom == "nonfinite" and finding.error is not None:
        return [replace(finding, error=None), replace(finding, symptom="value")]
    return [finding]


class Scope:
    """The level, checks, ops and dtypes of a run, which decide the entries that it can test."""

    def __init__(
        self, level: str, checks: Sequence[str], ran: Collection[Item], left_out: Collection[Item]
    ) -> None:
        self._level, self._checks = LEVELS.index(level), set(checks)
        self._ran, self._left_out = set(ran), set(left_out)
        self._ops = {op for op, _ in chain(ran, left_out)}
        self._ops_by_glob: dict[str, list[str]] = {}

    def touches(self, issue: KnownIssue) -> bool:
        """True if the run had some op of the entry's, in one of its dtypes."""
        return not self._ran.isdisjoint(self._list_items(issue))

    def holds(self, issue: KnownIssue) -> bool:
        """True if the run had the entry's level, and all of its checks, ops and dtypes."""
        return (
            self._level >= LEVELS.index(issue.level)
            and set(issue.checks or ["parity"]) <= self._checks
            and self.touches(issue)
            and self._left_out.isdisjoint(self._list_items(issue))
        )

    def _list_items(self, issue: KnownIssue) -> Iterator[Item]:
        globs = issue.globs["ops"]
        ops = globs.literals.union(*map(self._expand, globs.wildcards))
        return ((op, dtype) for op in ops for dtype in issue.dtypes)

    def _expand(self, glob: str) -> list[str]:
        if glob not in self._ops_by_glob:
            self._ops_by_glob[glob] = list(filter(Globs([glob]).match, self._ops))
        return self._ops_by_glob[glob]


def find_stale(
    issues: Iterable[KnownIssue], results: Sequence[Result], scope: Scope
) -> list[KnownIssue]:
    """Return the entries that matched nothing although the run held all that they name."""
    due = list(filter(scope.holds, issues))
    matched = {id(issue) for issue, _ in find_matches(due, results)}
    return [issue for issue in due if id(issue) not in matched]


def describe_stale(name: str) -> str:
    return (
        f"the known issue {name} no longer occurs. Remove it, as `opcheck expect` does, or set its "
        "`level` or `checks`"
    )


def _index(issues: Sequence[KnownIssue]) -> IssueIndex:
    return issues if isinstance(issues, IssueIndex) else IssueIndex(issues)


def _rejudge(finding: Finding, dtype: str, issues: Sequence[KnownIssue]) -> Finding:
    """Judge a tensor under each precision that an entry states, and release the tensor."""
    if finding.rejudge is None:
        return finding
    as_value = replace(finding, symptom="value")
    precisions = {
        issue.format_precision(dtype): issue.resolve_precision(dtype)
        for issue in issues
        if issue.precision and issue.matches_finding(as_value)
    }
    used = {text: float(f"{finding.rejudge(own):.3g}") for text, own in precisions.items()}
    return replace(finding, budget_under=used or None, rejudge=None)


def _find_excuse(finding: Finding, dtype: str, issues: Sequence[KnownIssue]) -> tuple[str, str]:
    """Return the name of the first entry that excuses a finding, or else why one does not."""
    refusal = ""
    for issue in issues:
        if issue.matches_finding(finding):
            if (excess := issue.describe_excess(finding, dtype)) is None:
                return issue.name, ""
            refusal = f"the known issue {issue.name} does not excuse {finding.tensor}: {excess}"
    return "", refusal
