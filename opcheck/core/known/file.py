"""Reads and validates a known-issues file."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from opcheck.core.case import LEVELS
from opcheck.core.dtypes import TESTABLE_DTYPES
from opcheck.core.errors import UsageError, require, unknown_name
from opcheck.core.files.editable import read_toml, require_entries
from opcheck.core.known.entry import TESTED, IssueFields, KnownIssue, Texts
from opcheck.core.known.globs import Globs
from opcheck.core.precision import Precision
from opcheck.core.result import SYMPTOMS
from opcheck.core.spec import COMPARED
from opcheck.core.validation import convert, errors_at

FORMAT = 2
FILE_NAME = "opcheck-known.toml"
_ADDED_IN_FORMAT_2 = (
    "calls",
    "except_cases",
    "messages",
    "precision",
    "garbage",
    "except_zeros",
    "wrong_elements",
    "wrong_share",
)
_LIST_KEYS = {f.name for f in msgspec.structs.fields(IssueFields) if f.type is Texts}
_EMPTY_CASES = ("*=0", "*=0,*")


def load_issues(
    path: Path, op_names: Iterable[str] | None, check_names: Iterable[str], shipped: bool = False
) -> list[KnownIssue]:
    return parse_issues(read_toml(path, "known issues"), path, op_names, check_names, shipped)


def parse_issues(
    document: dict[str, Any],
    path: Path,
    op_names: Iterable[str] | None,
    check_names: Iterable[str],
    shipped: bool = False,
) -> list[KnownIssue]:
    """Validate a parsed file, and return its entries. `path` is only named, and never read.

    op_names: None if the file may hold ops that this process has not loaded.
    """
    ops, checks = list(op_names or ()), list(check_names)
    valid_globs = set(ops)
    issues: dict[str, KnownIssue] = {}
    with errors_at(path):
        tables = require_entries(document, "issue", FORMAT)
    for number, table in enumerate(tables, start=1):
        with errors_at(f"{path}, issue {number}"):
            values = msgspec.structs.asdict(_parse_entry(table, document["format"], checks))
            issue = KnownIssue(**values, shipped=shipped, file=path.name)
            for glob in () if issue.custom or op_names is None else issue.ops:
                if glob not in valid_globs:
                    valid_globs.add(_require_op(glob, ops))
            if issues.setdefault(issue.name, issue) is not issue:
                raise UsageError(f"the name {issue.name!r} is taken. Give each entry its own")
    return list(issues.values())


def _parse_entry(table: dict[str, Any], version: int, checks: Collection[str]) -> IssueFields:
    entry = convert({key: _normalise(key, value) for key, value in table.items()}, IssueFields)
    if version < 2 and (newer := [key for key in _ADDED_IN_FORMAT_2 if key in table]):
        raise UsageError(f"{newer[0]} needs format 2. Make the file's first line: format = 2")
    if not re.fullmatch(r"[\w.-]+", entry.name):
        raise UsageError(
            f"write the name {entry.name!r:.80} as one word: letters, digits, '-', '_', '.'"
        )
    for kind, given, valid in (
        ("dtype", entry.dtypes if "dtypes" in table else (), TESTABLE_DTYPES),
        ("symptom", entry.symptoms, SYMPTOMS),
        ("check", entry.checks, checks),
        ("level", [entry.level], LEVELS),
    ):
        for name in given:
            require(kind, name, valid)
    _require_bounds(entry)
    return entry if "cases" in table or "messages" in table else _narrow_to_example(entry)


def _normalise(key: str, value: Any) -> Any:
    """Let a single text stand for a list, collapse white space, and check the two tables."""
    if key == "precision":
        return _require_precision(value)
    if key == "versions":
        try:
            return {name: _normalise_range(text) for name, text in value.items()}
        except (AttributeError, TypeError, InvalidSpecifier):
            raise UsageError(
                'write versions as in: versions = { torch = ">=2.11,<2.14" }'
            ) from None
    if isinstance(value, str):
        return [value] if key in _LIST_KEYS else " ".join(value.split())
    return value


@lru_cache(maxsize=2**10)
def _normalise_range(text: str) -> str:
    return str(SpecifierSet(text))


def _require_precision(table: Any) -> dict[str, str | bool]:
    if not (isinstance(table, dict) and table):
        raise UsageError('write precision as in: precision = { accumulator = "bfloat16" }')
    convert({k: "float32" if v == TESTED else v for k, v in table.items()}, Precision)
    return table


def _require_bounds(entry: IssueFields) -> None:
    if "value" in entry.symptoms and not (entry.ceiling or entry.precision):
        raise UsageError(
            "add a ceiling, a little over the failure's normalised error, or a precision"
        )
    if entry.precision and "value" not in entry.symptoms:
        raise UsageError('a precision bounds wrong values. Add "value" to symptoms, or remove it')
    if entry.precision and entry.garbage:
        raise UsageError("no precision explains garbage. Give those cases an entry of their own")
    if entry.garbage and not entry.is_limited_to_cases:
        raise UsageError(
            'with garbage = true, name the cases that give it, as in: cases = ["*input@stepped*"]'
        )


def _narrow_to_example(entry: IssueFields) -> IssueFields:
    """Limit an exception that `expect` accepted in format 1 to the kind that its reason quotes.

    Such an entry names no message and, beyond three cases, no case, and so would excuse any.
    """
    example = re.match(r"As in \w+:\w+:(\S*), (?:forward|backward): (\w+):", entry.reason)
    if not example or entry.symptoms != ("exception",):
        return entry
    cases = _EMPTY_CASES if Globs(_EMPTY_CASES).match(example[1]) else ("*",)
    return msgspec.structs.replace(entry, messages=(f"{example[2]}*",), cases=cases)


def _require_op(glob: str, ops: list[str]) -> str:
    # One file may serve many calls of `compare`, each of which knows only its own name.
    if glob.startswith(COMPARED) or any(map(Globs([glob]).match, ops)):
        return glob
    error = unknown_name("op", glob, ops)
    raise UsageError(f"{error} For an op or a block of your own, add: custom = true")
