"""Known issues: failures that are expected, up to a stated symptom and size."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from opcheck.case import LEVELS
from opcheck.dtypes import DTYPES
from opcheck.errors import UsageError, require, unknown
from opcheck.result import SYMPTOMS, Finding, Result
from opcheck.spec import COMPARED
from opcheck.userfiles import read_toml, require_format

FORMAT = 1
FILE_NAME = "opcheck-known.toml"
_LISTS = ("ops", "symptoms", "dtypes", "cases", "tensors", "backends", "kernels", "checks")
_TEXTS = ("name", "reason", "level", "script", "device")
_REQUIRED = ("name", "ops", "symptoms", "reason")


@dataclass(frozen=True)
class KnownIssue:
    """docs/known-issues.md describes the fields."""

    name: str
    ops: tuple[str, ...]
    symptoms: tuple[str, ...]
    reason: str
    dtypes: tuple[str, ...] = DTYPES
    cases: tuple[str, ...] = ("*",)
    tensors: tuple[str, ...] = ("*",)
    backends: tuple[str, ...] = ("*",)
    kernels: tuple[str, ...] = ("*",)
    checks: tuple[str, ...] = ()
    device: str = "*"
    ceiling: float | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    level: str = LEVELS[0]
    script: str | None = None
    custom: bool = False
    shipped: bool = False
    file: str = ""

    def concerns(self, op: str, dtype: str) -> bool:
        return dtype in self.dtypes and _any_match(op, self.ops)

    def covers(self, result: Result, finding: Finding) -> bool:
        return (
            self.concerns(result.op, result.dtype)
            and result.check in (self.checks or [result.check])
            and _any_match(result.kernel or "", self.kernels)
            and finding.symptom in self.symptoms
            and _any_match(result.settings, self.cases)
            and _any_match(finding.tensor, self.tensors)
            and (finding.error is None or finding.error <= (self.ceiling or 0))
        )

    def applies_to(self, backend: str, environment: Mapping[str, str]) -> bool:
        device = environment.get("device", "")
        if not (_any_match(backend, self.backends) and fnmatchcase(device, self.device)):
            return False
        for library, wanted in self.versions.items():
            version = environment[require(f"library in {self.name!r}", library, environment)]
            try:
                if not SpecifierSet(wanted).contains(version, prereleases=True):
                    return False
            except InvalidVersion:
                return False
        return True


def excused(result: Result, issues: Sequence[KnownIssue]) -> Result:
    """The result, marked as known if some entry covers each of its findings."""
    relevant = [issue for issue in issues if issue.concerns(result.op, result.dtype)]
    tightest_first = sorted(relevant, key=lambda issue: issue.ceiling or 0)
    names = [
        next((issue.name for issue in tightest_first if issue.covers(result, finding)), "")
        for finding in result.findings
    ]
    return replace(result, known=" ".join(dict.fromkeys(names))) if names and all(names) else result


def stale(
    issues: Iterable[KnownIssue],
    results: Sequence[Result],
    level: str,
    checks: Sequence[str],
    ran: Collection[tuple[str, str]],
    left_out: Collection[tuple[str, str]],
) -> list[KnownIssue]:
    """Entries that matched nothing although the run held all their ops, dtypes and checks."""
    failures = [result for result in results if result.findings]
    return [
        issue
        for issue in issues
        if LEVELS.index(level) >= LEVELS.index(issue.level)
        and set(issue.checks or ["parity"]) <= set(checks)
        and any(issue.concerns(*item) for item in ran)
        and not any(issue.concerns(*item) for item in left_out)
        and not _occurs(replace(issue, ceiling=math.inf), failures)
    ]


def _occurs(issue: KnownIssue, failures: Sequence[Result]) -> bool:
    return any(issue.covers(result, finding) for result in failures for finding in result.findings)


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
    names = list(op_names)
    issues: list[KnownIssue] = []
    for number, entry in enumerate(_entries(document, path), start=1):
        try:
            issue = replace(_issue(entry, names, check_names), shipped=shipped, file=path.name)
            if any(other.name == issue.name for other in issues):
                raise UsageError(f"the name {issue.name!r} is taken. Give each entry its own")
        except UsageError as error:
            raise UsageError(f"{path}, issue {number}: {error}") from None
        issues.append(issue)
    return issues


def _entries(document: dict[str, Any], path: Path) -> list[dict[str, Any]]:
    try:
        return require_format(document, FORMAT, "issue")
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _issue(entry: dict[str, Any], op_names: list[str], check_names: Iterable[str]) -> KnownIssue:
    values = {key: _value(key, value) for key, value in entry.items()}
    if absent := [key for key in _REQUIRED if key not in values]:
        raise UsageError(f"add {' and '.join(absent)}")
    issue = KnownIssue(**values)
    if not re.fullmatch(r"[\w.-]+", issue.name):
        raise UsageError(
            f"write the name {issue.name!r} as one word: letters, digits, '-', '_', '.'"
        )
    for pattern in () if issue.custom else issue.ops:
        # One file may serve many calls of `compare`, each of which knows only its own name.
        if not (pattern.startswith(COMPARED) or any(fnmatchcase(n, pattern) for n in op_names)):
            error = unknown("op", pattern, op_names)
            raise UsageError(f"{error} For an op or a block of your own, add: custom = true")
    for kind, given, valid in (
        ("dtype", issue.dtypes, DTYPES),
        ("symptom", issue.symptoms, SYMPTOMS),
        ("check", issue.checks, check_names),
        ("level", [issue.level], LEVELS),
    ):
        for name in given:
            require(kind, name, valid)
    if "value" in issue.symptoms and issue.ceiling is None:
        raise UsageError("add a ceiling: a little over the relative error that the failure shows")
    return issue


def _value(key: str, value: Any) -> Any:
    require("key", key, (*_TEXTS, *_LISTS, "ceiling", "versions", "custom"))
    if key == "custom":
        if isinstance(value, bool):
            return value
        raise UsageError("custom must be true or false, without quotes")
    if key in _LISTS:
        items = value if isinstance(value, list) else [value]
        if items and all(isinstance(item, str) for item in items):
            return tuple(items)
        raise UsageError(f"{key} must be a quoted text, or a list of at least one")
    if key == "ceiling":
        if type(value) in (int, float) and 0 < value < math.inf:
            return value
        raise UsageError(f"ceiling must be a finite number above 0, without quotes: {value!r}")
    if key == "versions":
        try:
            return {library: str(SpecifierSet(wanted + "")) for library, wanted in value.items()}
        except (AttributeError, TypeError, InvalidSpecifier):
            raise UsageError(
                'write versions as in: versions = { torch = ">=2.11,<2.14" }'
            ) from None
    if isinstance(value, str) and value.strip():
        return " ".join(value.split())
    raise UsageError(f"{key} must be a quoted text that is not empty")


@lru_cache(maxsize=2**14)
def _any_match(text: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)
