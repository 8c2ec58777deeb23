"""One known issue: what it says, which findings it excuses, and how it is read from TOML."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from opcheck.core.case import LEVELS
from opcheck.core.dtypes import FLOAT_DTYPES, TESTABLE_DTYPES
from opcheck.core.errors import UsageError, require
from opcheck.core.precision import Precision
from opcheck.core.result import MOSTLY, SYMPTOMS, Finding, Result
from opcheck.judge.garbage import CANCELLED
from opcheck.judge.pictures import count_wrong

# In `precision`, it stands for the dtype of the case.
TESTED = "tested"
_LISTS = ("ops", "symptoms", "dtypes", "cases", "tensors", "backends", "kernels", "checks")
_LISTS_OF_FORMAT_2 = ("except_cases", "messages")
_TEXTS = ("name", "reason", "level", "script", "device")
_KEYS_OF_FORMAT_2 = (*_LISTS_OF_FORMAT_2, "precision", "garbage", "wrong_elements", "wrong_share")
_KEYS = (*_TEXTS, *_LISTS, "ceiling", "versions", "custom", *_KEYS_OF_FORMAT_2)
_REQUIRED = ("name", "ops", "symptoms", "reason")
_LONGEST_GLOB = 1000
# So many wrong elements say nothing about the share that a fault hits.
_STRAYS = 4
# A narrow running sum that stalls errs all one way, and so comes close to one whole budget.
_BUDGETS = 2
# The budget of a very long 16-bit sum can be thousands of times the answer.
_CEILING_OF_A_PRECISION = 16
_EMPTY_CASES = ("*=0", "*=0,*")
_WILDCARD = re.compile(r"[*?[]")


class Globs:
    """A list of globs. Those with no wildcard are looked up, so a long list of ids is cheap."""

    def __init__(self, patterns: Collection[str]) -> None:
        self.wild = [pattern for pattern in patterns if _WILDCARD.search(pattern)]
        self.plain = set(patterns).difference(self.wild)
        self._keyed = [(_longest_plain_part(glob), glob) for glob in self.wild]

    def match(self, text: str) -> bool:
        return text in self.plain or any(_is_match(text, *pair) for pair in self._keyed)

    def find(self, text: str) -> list[str]:
        """Return the globs that match a text."""
        wild = [glob for part, glob in self._keyed if _is_match(text, part, glob)]
        return [text, *wild] if text in self.plain else wild


def _is_match(text: str, part: str, glob: str) -> bool:
    """Most texts lack the glob's plain part, which spares compiling it."""
    return part in text and fnmatchcase(text, glob)


def _longest_plain_part(glob: str) -> str:
    return max(_WILDCARD.split(glob.partition("[")[0]), key=len)


@dataclass(frozen=True)
class KnownIssue:
    """An entry of a known-issues file. docs/known-issues.md describes the fields."""

    name: str
    ops: tuple[str, ...]
    symptoms: tuple[str, ...]
    reason: str
    dtypes: tuple[str, ...] = TESTABLE_DTYPES
    cases: tuple[str, ...] = ("*",)
    except_cases: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ("*",)
    messages: tuple[str, ...] = ("*",)
    backends: tuple[str, ...] = ("*",)
    kernels: tuple[str, ...] = ("*",)
    checks: tuple[str, ...] = ()
    device: str = "*"
    ceiling: float | None = None
    precision: Mapping[str, str | bool] = field(default_factory=dict)
    wrong_elements: int | None = None
    wrong_share: float | None = None
    garbage: bool = False
    versions: Mapping[str, str] = field(default_factory=dict)
    level: str = LEVELS[0]
    script: str | None = None
    custom: bool = False
    shipped: bool = False
    file: str = ""

    @cached_property
    def globs(self) -> dict[str, Globs]:
        keys = ("ops", "cases", "except_cases", "tensors", "messages", "backends", "kernels")
        return {key: _globs_of(getattr(self, key)) for key in keys}

    def concerns(self, op: str, dtype: str) -> bool:
        return dtype in self.dtypes and self.globs["ops"].match(op)

    def names_case(self, result: Result) -> bool:
        """True if the result's op, dtype, check, kernel and case are all among the entry's."""
        return (
            self.concerns(result.op, result.dtype)
            and result.check in (self.checks or [result.check])
            and self.globs["kernels"].match(result.kernel or "")
            and self.globs["cases"].match(result.settings)
            and not self.globs["except_cases"].match(result.settings)
        )

    def names_finding(self, finding: Finding) -> bool:
        """True if the finding is of the entry's kind, however large it is."""
        return (
            finding.symptom in self.symptoms
            and self.globs["tensors"].match(finding.tensor)
            and self.globs["messages"].match(first_line(finding))
        )

    def find_excess(self, finding: Finding, dtype: str) -> str | None:
        """Return which of the entry's bounds a finding exceeds, in words, or None."""
        is_rejudged = bool(self.precision) and finding.symptom == "value"
        used = (finding.budget_under or {}).get(self.precision_text(dtype)) if is_rejudged else None
        wrong, size = count_wrong(finding.picture) if finding.picture else (0, 0)
        may_be_lost = self.garbage or used is not None or self._is_stray(finding, wrong)
        if (finding.lost or 0) > MOSTLY and not may_be_lost:
            return "the answer is no nearer to the exact one than zeros, or than no update at all"
        if is_rejudged and (used is None or used > _BUDGETS):
            return f"the error is too large for {self.precision_text(dtype)}"
        if (finding.error or 0) > (ceiling := self.ceiling or _CEILING_OF_A_PRECISION):
            return f"the relative error is over its ceiling of {ceiling:g}"
        if self.wrong_elements and wrong > self.wrong_elements:
            return f"more than {self.wrong_elements:,} elements are wrong"
        if self.wrong_share and wrong > max(self.wrong_share * size, _STRAYS):
            return f"a share of more than {self.wrong_share:g} of the elements is wrong"
        return None

    @property
    def names_cases(self) -> bool:
        return all(glob.strip("*?") for glob in self.cases)

    def _is_stray(self, finding: Finding, wrong: int) -> bool:
        """True for a few overflows or underflows, which by chance may be all of a tiny tensor."""
        if not 0 < wrong <= _STRAYS:
            return False
        if finding.error is None:
            return self.names_cases
        return finding.error < CANCELLED and (self.ceiling or 1) < 1

    def precision_for(self, dtype: str) -> dict[str, str | bool]:
        """Return the fields of `Precision` that the entry changes in a case of this dtype."""
        tested = dtype if dtype in FLOAT_DTYPES else "float64"
        return {key: tested if value == TESTED else value for key, value in self.precision.items()}

    def precision_text(self, dtype: str) -> str:
        """Return its key in a finding's `budget_under`, such as `accumulator=bfloat16`."""
        return ",".join(f"{k}={v}" for k, v in sorted(self.precision_for(dtype).items()))

    def applies_to(self, backend: str, environment: Mapping[str, str]) -> bool:
        device = environment.get("device", "")
        if not (self.globs["backends"].match(backend) and fnmatchcase(device, self.device)):
            return False
        return all(
            _is_within(environment[require(f"library in {self.name!r}", name, environment)], wanted)
            for name, wanted in self.versions.items()
        )


def first_line(finding: Finding) -> str:
    """Return the part of a finding's text that `messages` is matched against."""
    return finding.text.strip().partition("\n")[0]


@lru_cache(maxsize=2**12)
def _globs_of(patterns: tuple[str, ...]) -> Globs:
    return Globs(patterns)


@lru_cache(maxsize=2**10)
def _is_within(version: str, wanted: str) -> bool:
    try:
        return SpecifierSet(wanted).contains(version, prereleases=True)
    except InvalidVersion:
        return False


def parse_entry(
    table: Mapping[str, Any], version: int, check_names: Iterable[str], **origin: Any
) -> KnownIssue:
    """Validate one `[[issue]]` of a file in the format `version`. Its ops are not looked up."""
    values = {key: _parse_value(require("key", key, _KEYS), value) for key, value in table.items()}
    if absent := [key for key in _REQUIRED if key not in values]:
        raise UsageError(f"add {' and '.join(absent)}")
    if version < 2 and (newer := [key for key in _KEYS_OF_FORMAT_2 if key in values]):
        raise UsageError(f"{newer[0]} needs format 2. Make the file's first line: format = 2")
    issue = KnownIssue(**values, **origin)
    if not re.fullmatch(r"[\w.-]+", issue.name):
        raise UsageError(
            f"write the name {issue.name!r:.80} as one word: letters, digits, '-', '_', '.'"
        )
    for kind, given, valid in (
        ("dtype", values.get("dtypes", ()), TESTABLE_DTYPES),
        ("symptom", issue.symptoms, SYMPTOMS),
        ("check", issue.checks, check_names),
        ("level", [issue.level], LEVELS),
    ):
        for name in given:
            require(kind, name, valid)
    _require_bounds(issue)
    return _hold_to_example(issue) if "cases" not in values and "messages" not in values else issue


def _hold_to_example(issue: KnownIssue) -> KnownIssue:
    """Hold an exception that `expect` accepted in format 1 to the kind that its reason shows.

    Such an entry names no message and, beyond three cases, no case, and so would excuse any.
    """
    example = re.match(r"As in \w+:\w+:(\S*), (?:forward|backward): (\w+):", issue.reason)
    if not example or issue.symptoms != ("exception",):
        return issue
    is_empty = Globs(_EMPTY_CASES).match(example[1])
    return replace(issue, messages=(f"{example[2]}*",), cases=_EMPTY_CASES if is_empty else ("*",))


def _require_bounds(issue: KnownIssue) -> None:
    if "value" in issue.symptoms and not (issue.ceiling or issue.precision):
        raise UsageError(
            "add a ceiling, a little over the relative error that the failure shows, or a precision"
        )
    if issue.precision and "value" not in issue.symptoms:
        raise UsageError('a precision bounds wrong values. Add "value" to symptoms, or remove it')
    if issue.precision and issue.garbage:
        raise UsageError("no precision explains garbage. Give those cases an entry of their own")
    if issue.garbage and not issue.names_cases:
        raise UsageError(
            'with garbage = true, name the cases that give it, as in: cases = ["*input@stepped*"]'
        )


def _parse_value(key: str, value: Any) -> Any:
    if key in ("custom", "garbage"):
        if isinstance(value, bool):
            return value
        raise UsageError(f"{key} must be true or false, without quotes")
    if key in _LISTS or key in _LISTS_OF_FORMAT_2:
        items = value if isinstance(value, list) else [value]
        if not (items and all(isinstance(item, str) for item in items)):
            raise UsageError(f"{key} must be a quoted text, or a list of at least one")
        return tuple(_require_short(key, item) for item in items)
    if key in ("ceiling", "wrong_share", "wrong_elements"):
        return _parse_bound(key, value)
    if key == "precision":
        return _parse_precision(value)
    if key == "versions":
        try:
            return {name: _parse_range(_require_short(key, v + "")) for name, v in value.items()}
        except (AttributeError, TypeError, InvalidSpecifier):
            raise UsageError(
                'write versions as in: versions = { torch = ">=2.11,<2.14" }'
            ) from None
    if isinstance(value, str) and value.strip():
        return " ".join((value if key == "reason" else _require_short(key, value)).split())
    raise UsageError(f"{key} must be a quoted text that is not empty")


@lru_cache(maxsize=2**10)
def _parse_range(text: str) -> str:
    return str(SpecifierSet(text))


def _require_short(key: str, text: str) -> str:
    if len(text) > _LONGEST_GLOB:
        raise UsageError(f"a text in {key} has over {_LONGEST_GLOB:,} characters. Make it shorter")
    return text


def _parse_bound(key: str, value: Any) -> float:
    kinds, most, words = {
        "ceiling": ((int, float), math.nextafter(math.inf, 0), "a finite number above 0"),
        "wrong_share": ((int, float), 1, "a number above 0 and at most 1"),
        "wrong_elements": ((int,), 2**63, "a whole number from 1 up"),
    }[key]
    if type(value) in kinds and 0 < value <= most:
        return int(value) if key == "wrong_elements" else float(value)
    raise UsageError(f"{key} must be {words}, without quotes")


def _parse_precision(table: Any) -> dict[str, str | bool]:
    if not (isinstance(table, dict) and table):
        raise UsageError('write precision as in: precision = { accumulator = "bfloat16" }')
    for key, value in table.items():
        require("field of precision", key, (each.name for each in fields(Precision)))
        is_flag = key == "flush_to_zero"
        if type(value) is not (bool if is_flag else str):
            words = "true or false, without quotes" if is_flag else f'a type, or "{TESTED}"'
            raise UsageError(f"{key} in precision must be {words}")
    Precision(**{key: value for key, value in table.items() if value != TESTED})
    return table
