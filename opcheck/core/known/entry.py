"""One known issue: its fields, and which findings it excuses."""

import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Annotated

from msgspec import Meta, Struct
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion

from opcheck.core.case import LEVELS
from opcheck.core.dtypes import FLOAT_DTYPES, TESTABLE_DTYPES
from opcheck.core.errors import require
from opcheck.core.known.globs import Globs
from opcheck.core.result import CANCELLATION_LIMIT, MAX_LOST_SHARE, Finding, Result

# In an entry's `precision`, this stands for the dtype of the case.
TESTED = "tested"
# So few wrong elements say nothing about the share of a tensor that a fault hits.
_FEW_ELEMENTS = 4
# The budgets that a tensor may use under an entry's precision. A narrow running sum that stalls
# errs all one way, and so comes close to one whole budget.
_MAX_BUDGETS = 2
# With a precision and no ceiling. A very long 16-bit sum's budget can be thousands of answers.
_DEFAULT_CEILING = 16

Glob = Annotated[str, Meta(max_length=1000, description="a quoted text, not over 1,000 characters")]
Text = Annotated[
    str, Meta(min_length=1, max_length=1000, description="a quoted text of 1 to 1,000 characters")
]
Texts = Annotated[
    tuple[Glob, ...], Meta(min_length=1, description="a quoted text, or a list of at least one")
]
Reason = Annotated[str, Meta(min_length=1, description="a quoted text that is not empty")]
Ceiling = Annotated[float, Meta(gt=0, le=sys.float_info.max, description="a finite number above 0")]
Share = Annotated[float, Meta(gt=0, le=1, description="a number above 0 and at most 1")]
Elements = Annotated[int, Meta(ge=1, le=2**63 - 1, description="a whole number from 1 up")]


class IssueFields(Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of an `[[issue]]` in a known-issues file.

    name: letters, digits, "-", "_" and ".".
    ops: names or globs.
    symptoms: the kinds of fault that it excuses. "value" needs a `ceiling` or a `precision`.
    reason: what is wrong.
    dtypes, checks: names.
    cases, except_cases: globs on the last part of an id. A case must match one of the first, and
        none of the second.
    tensors: globs on names such as `output` and `grad.weight`. For an exception or a crash,
        `forward` or `backward`.
    messages: globs on the first line of a finding, such as `ValueError: *`.
    backends, kernels: globs on their names.
    calls: the names of your tests' calls, with `*` and `?` as wildcards. The entry then applies to
        nothing else.
    device: a glob on the device, as `opcheck list backends` prints it.
    ceiling: the largest normalised error. With a `precision` it is 16 unless given.
    precision: fields of `Precision`, in which "tested" stands for the case's dtype. The tensor may
        use twice that budget.
    wrong_elements: the most elements of a tensor that may be wrong.
    wrong_share: the largest share of them, such as 0.01. It always allows four.
    garbage: true if the answers may be no better than zeros. It needs `cases`.
    except_zeros: with `garbage`, true if an answer that is zero throughout must still fail.
    versions: PEP 440 ranges by library, such as `{ torch = ">=2.11" }`.
    level: the lowest level at which the failure shows.
    script: a script that shows the fault.
    custom: true if its ops are your own, so that a run which does not load them passes over it.
    """

    name: Text
    ops: Texts
    symptoms: Texts
    reason: Reason
    dtypes: Texts = TESTABLE_DTYPES
    cases: Texts = ("*",)
    except_cases: Texts = ()
    tensors: Texts = ("*",)
    messages: Texts = ("*",)
    backends: Texts = ("*",)
    kernels: Texts = ("*",)
    calls: Texts = ()
    checks: Texts = ()
    device: Text = "*"
    ceiling: Ceiling | None = None
    precision: Mapping[str, str | bool] = {}
    wrong_elements: Elements | None = None
    wrong_share: Share | None = None
    garbage: bool = False
    except_zeros: bool = False
    versions: Mapping[str, Glob] = {}
    level: Text = LEVELS[0]
    script: Text | None = None
    custom: bool = False

    @property
    def is_limited_to_cases(self) -> bool:
        """True unless some glob in `cases` matches everything."""
        return all(glob.strip("*?") for glob in self.cases)


class KnownIssue(IssueFields, frozen=True, dict=True):
    """An entry of a known-issues file, with the name of that file and whether opcheck ships it."""

    shipped: bool = False
    file: str = ""

    @cached_property
    def globs(self) -> dict[str, Globs]:
        keys = ("ops", "cases", "except_cases", "tensors", "messages", "backends", "kernels")
        # In a test's id, brackets hold its parameters.
        calls = _compile_globs(tuple(glob.replace("[", "[[]") for glob in self.calls))
        return {key: _compile_globs(getattr(self, key)) for key in keys} | {"calls": calls}

    def applies_to(
        self, backend: str, environment: Mapping[str, str], call: str | None = None
    ) -> bool:
        """True if the backend, its device and its libraries' versions are among the entry's.

        call: the name of a test's call, which must then be among the entry's too, if it lists any.
        """
        if self.calls and not (call and self.globs["calls"].match(call)):
            return False
        device = environment.get("device", "")
        if not (self.globs["backends"].match(backend) and fnmatchcase(device, self.device)):
            return False
        return all(
            _is_within(environment[require(f"library in {self.name!r}", name, environment)], wanted)
            for name, wanted in self.versions.items()
        )

    def matches_op(self, op: str, dtype: str) -> bool:
        return dtype in self.dtypes and self.globs["ops"].match(op)

    def matches_case(self, result: Result) -> bool:
        """True if the result's op, dtype, check, kernel and case are all among the entry's."""
        return (
            self.matches_op(result.op, result.dtype)
            and result.check in (self.checks or [result.check])
            and self.globs["kernels"].match(result.kernel or "")
            and self.globs["cases"].match(result.settings)
            and not self.globs["except_cases"].match(result.settings)
        )

    def matches_finding(self, finding: Finding) -> bool:
        """True if the finding is of the entry's kind, however large it is."""
        return (
            finding.symptom in self.symptoms
            and self.globs["tensors"].match(finding.tensor)
            and self.globs["messages"].match(finding.first_line)
        )

    def describe_excess(self, finding: Finding, dtype: str) -> str | None:
        """Say which of the entry's bounds a finding exceeds. Return None if it keeps to all."""
        precision = self.format_precision(dtype)
        is_rejudged = bool(self.precision) and finding.symptom == "value"
        used = (finding.budget_under or {}).get(precision) if is_rejudged else None
        wrong, size = finding.picture.count_wrong() if finding.picture else (0, 0)
        may_be_lost = self.garbage or used is not None or self._may_be_chance(finding, wrong)
        if (finding.lost or 0) > MAX_LOST_SHARE and not may_be_lost:
            return "the answer is no nearer to the exact one than zeros, or than no update at all"
        if self.except_zeros and finding.only_zeros:
            return "the answer is zero throughout"
        if is_rejudged and (used is None or used > _MAX_BUDGETS):
            return f"the error is too large for {precision}"
        if (finding.error or 0) > (ceiling := self.ceiling or _DEFAULT_CEILING):
            return f"the normalised error is over its ceiling of {ceiling:g}"
        if self.wrong_elements and wrong > self.wrong_elements:
            return f"more than {self.wrong_elements:,} elements are wrong"
        if self.wrong_share and wrong > max(self.wrong_share * size, _FEW_ELEMENTS):
            return f"a share of more than {self.wrong_share:g} of the elements is wrong"
        return None

    def resolve_precision(self, dtype: str) -> dict[str, str | bool]:
        """Return the fields of `Precision` that the entry changes in a case of this dtype."""
        tested = dtype if dtype in FLOAT_DTYPES else "float64"
        return {key: tested if value == TESTED else value for key, value in self.precision.items()}

    def format_precision(self, dtype: str) -> str:
        """Return the entry's key in a finding's `budget_under`, such as "accumulator=bfloat16"."""
        return ",".join(f"{k}={v}" for k, v in sorted(self.resolve_precision(dtype).items()))

    def _may_be_chance(self, finding: Finding, wrong: int) -> bool:
        """True for a few overflows or underflows, which by chance may be all of a tiny tensor."""
        if not 0 < wrong <= _FEW_ELEMENTS:
            return False
        if finding.error is None:
            return self.is_limited_to_cases
        return finding.error < CANCELLATION_LIMIT and (self.ceiling or 1) < 1


@lru_cache(maxsize=2**12)
def _compile_globs(patterns: tuple[str, ...]) -> Globs:
    return Globs(patterns)


@lru_cache(maxsize=2**10)
def _is_within(version: str, wanted: str) -> bool:
    try:
        return SpecifierSet(wanted).contains(version, prereleases=True)
    except InvalidVersion:
        return False
