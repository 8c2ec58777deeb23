"""Known issues: failures that are expected, up to a stated symptom and size."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from opcheck.core.case import LEVELS
from opcheck.core.errors import UsageError, unknown_name
from opcheck.core.known_entry import Globs, parse_entry
from opcheck.core.known_entry import KnownIssue as KnownIssue
from opcheck.core.result import Finding, Result
from opcheck.core.spec import COMPARED
from opcheck.core.userfiles import read_toml, require_format

FORMAT = 2
FILE_NAME = "opcheck-known.toml"

Item = tuple[str, str]


class _ByGlob:
    """Finds the entries with a glob that matches a text, and tries each distinct glob once."""

    def __init__(self, issues: Iterable[KnownIssue], key: str) -> None:
        self._issues = list(issues)
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, issue in enumerate(self._issues):
            for glob in getattr(issue, key):
                self._places[glob].append(place)
        self._globs = Globs(self._places)

    def find(self, text: str) -> list[KnownIssue]:
        places = chain.from_iterable(self._places[glob] for glob in self._globs.find(text))
        return [self._issues[place] for place in sorted(set(places))]


class Index(list[KnownIssue]):
    """A list of entries that finds those for a result without trying each. Do not change it."""

    def __init__(self, issues: Iterable[KnownIssue] = ()) -> None:
        super().__init__(issues)
        self._by_op = _ByGlob(self, "ops")
        self._by_case: dict[str, _ByGlob] = {}

    @staticmethod
    def of(issues: Iterable[KnownIssue]) -> "Index":
        return issues if isinstance(issues, Index) else Index(issues)

    def find(self, result: Result) -> list[KnownIssue]:
        """Return the entries that name a result's case, the tightest first."""
        if result.op not in self._by_case:
            self._by_case[result.op] = _ByGlob(self._by_op.find(result.op), "cases")
        named = filter(
            lambda i: i.names_case(result), self._by_case[result.op].find(result.settings)
        )
        return sorted(named, key=lambda issue: (issue.garbage, issue.ceiling or 0))


def excused(result: Result, issues: Sequence[KnownIssue]) -> Result:
    """Return the result, marked as known if entries excuse all of its findings.

    Where an entry names a finding that exceeds its bounds, the note says so.
    """
    if not result.findings:
        return result
    named = Index.of(issues).find(result)
    findings = tuple(_rejudge(finding, result.dtype, named) for finding in result.findings)
    names, refusals = [], []
    for part in chain.from_iterable(map(split_finding, findings)):
        name, refusal = _find_excuse(part, result.dtype, named)
        names.append(name)
        refusals += [refusal] if refusal and refusal not in (result.note or "") else []
    if all(names):
        return replace(result, findings=findings, known=" ".join(dict.fromkeys(names)))
    note = "\n".join(filter(None, [result.note, *dict.fromkeys(refusals)]))
    return replace(result, findings=findings, note=note or None)


def unexcused(result: Result, issues: Sequence[KnownIssue]) -> list[Finding]:
    """Return those findings of a recorded result that no entry excuses."""
    named = Index.of(issues).find(result)
    return [
        finding
        for finding in result.findings
        if not all(_find_excuse(part, result.dtype, named)[0] for part in split_finding(finding))
    ]


def split_finding(finding: Finding) -> list[Finding]:
    """A tensor with a NaN, whose other elements are wrong too, needs an excuse for each."""
    if finding.symptom == "nonfinite" and finding.error is not None:
        return [replace(finding, error=None), replace(finding, symptom="value")]
    return [finding]


def _rejudge(finding: Finding, dtype: str, issues: Sequence[KnownIssue]) -> Finding:
    """Judge the tensor under each precision that an entry states for it, and then let it go."""
    if finding.rejudge is None:
        return finding
    as_value = replace(finding, symptom="value")
    precisions = {
        issue.precision_text(dtype): issue.precision_for(dtype)
        for issue in issues
        if issue.precision and issue.names_finding(as_value)
    }
    used = {text: float(f"{finding.rejudge(own):.3g}") for text, own in precisions.items()}
    return replace(finding, budget_under=used or None, rejudge=None)


def _find_excuse(finding: Finding, dtype: str, issues: Sequence[KnownIssue]) -> tuple[str, str]:
    """Return the name of the first entry that excuses a finding, or else why one does not."""
    refusal = ""
    for issue in issues:
        if issue.names_finding(finding):
            if (excess := issue.find_excess(finding, dtype)) is None:
                return issue.name, ""
            refusal = f"the known issue {issue.name} does not excuse {finding.tensor}: {excess}"
    return "", refusal


def find_matches(
    issues: Sequence[KnownIssue], results: Iterable[Result]
) -> Iterator[tuple[KnownIssue, Result]]:
    """Yield each entry with each result that has a finding of its kind, however large."""
    index = Index.of(issues)
    for result in results:
        parts = [part for finding in result.findings for part in split_finding(finding)]
        for issue in index.find(result) if parts else ():
            if any(map(issue.names_finding, parts)):
                yield issue, result


class Scope:
    """What a run held, and so which entries it would have shown."""

    def __init__(
        self, level: str, checks: Sequence[str], ran: Collection[Item], left_out: Collection[Item]
    ) -> None:
        self._level, self._checks = LEVELS.index(level), set(checks)
        self._ran, self._left_out = set(ran), set(left_out)
        self._ops = {op for op, _ in chain(ran, left_out)}
        self._matched: dict[str, list[str]] = {}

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
        ops = issue.globs["ops"].plain.union(*map(self._match, issue.globs["ops"].wild))
        return ((op, dtype) for op in ops for dtype in issue.dtypes)

    def _match(self, glob: str) -> list[str]:
        if glob not in self._matched:
            self._matched[glob] = list(filter(Globs([glob]).match, self._ops))
        return self._matched[glob]


def stale(
    issues: Iterable[KnownIssue],
    results: Sequence[Result],
    level: str,
    checks: Sequence[str],
    ran: Collection[Item],
    left_out: Collection[Item],
) -> list[KnownIssue]:
    """Return the entries that matched nothing although the run held all that they name."""
    due = list(filter(Scope(level, checks, ran, left_out).holds, issues))
    matched = {id(issue) for issue, _ in find_matches(due, results)}
    return [issue for issue in due if id(issue) not in matched]


def load(
    path: Path, op_names: Iterable[str], check_names: Iterable[str], shipped: bool = False
) -> list[KnownIssue]:
    return issues_in(read_toml(path, "known issues"), path, op_names, check_names, shipped)


def issues_in(
    document: dict[str, Any],
    path: Path,
    op_names: Iterable[str],
    check_names: Iterable[str],
    shipped: bool = False,
) -> list[KnownIssue]:
    ops, checks = list(op_names), list(check_names)
    valid_globs = set(ops)
    issues: dict[str, KnownIssue] = {}
    place = str(path)
    try:
        for number, table in enumerate(require_format(document, FORMAT, "issue"), start=1):
            place = f"{path}, issue {number}"
            issue = parse_entry(table, document["format"], checks, shipped=shipped, file=path.name)
            for glob in () if issue.custom else issue.ops:
                if glob not in valid_globs:
                    valid_globs.add(_require_op(glob, ops))
            if issues.setdefault(issue.name, issue) is not issue:
                raise UsageError(f"the name {issue.name!r} is taken. Give each entry its own")
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    return list(issues.values())


def _require_op(glob: str, ops: list[str]) -> str:
    # One file may serve many calls of `compare`, each of which knows only its own name.
    if glob.startswith(COMPARED) or any(map(Globs([glob]).match, ops)):
        return glob
    error = unknown_name("op", glob, ops)
    raise UsageError(f"{error} For an op or a block of your own, add: custom = true")
