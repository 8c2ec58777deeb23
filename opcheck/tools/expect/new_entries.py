"""Proposes the narrowest known issues that excuse a run's failures."""

import glob
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opcheck.causes.precision import list_fits
from opcheck.core.known.entry import TESTED
from opcheck.core.known.matching import split_finding
from opcheck.core.result import ERROR_CAP, GARBAGE_ERROR, MAX_LOST_SHARE, Finding, Result, Status
from opcheck.core.result_text import sort_worst_first
from opcheck.core.spec import COMPARED
from opcheck.report.columns import Column
from opcheck.tools.expect.case_globs import find_covering_globs

# Bounds are this many times what was seen, for other data. Garbage varies more.
_MARGIN, _GARBAGE_MARGIN = 2, 10
# Other data may move a case across the limit if it uses between these shares of its budget.
_NEAR_MISS, _NEAR_PASS = 0.5, 4
# With more globs than this, listing the cases that pass is tried: there may be none.
_MANY_GLOBS, _FEW_GLOBS = 8, 3
_MAX_MESSAGES = 3
_LONGEST_MESSAGE, _LONGEST_REASON = 60, 200
_MATCHED_BY_MESSAGE = ("exception", "randomness", "missing", "dtype", "storage")
# The kinds of wrong values that get separate entries. Any other symptom is a kind too.
_VALUE, _NONFINITE, _GARBAGE, _SUMS = _VALUE_KINDS = (
    "value",
    "nonfinite",
    "garbage",
    "16-bit-sums",
)


@dataclass
class _Group:
    """The failures of one kind, for one backend and op. The worst comes first."""

    results: list[Result] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    levels: set[str] = field(default_factory=set)


def add_accumulator_fit(result: Result) -> Result:
    """If a 16-bit accumulator explains the errors, record so in the findings."""
    if f"a {result.dtype} accumulator" not in [fit.words for fit in list_fits(result) or ()]:
        return result
    fits = {f"accumulator={result.dtype}": 1.0}
    findings = tuple(
        replace(finding, budget_under=fits | dict(finding.budget_under or {}))
        if finding.symptom == "value" and not _may_be_garbage(finding)
        else finding
        for finding in result.findings
    )
    return replace(result, findings=findings)


def propose_entries(
    failures: Mapping[Column, Sequence[Result]], shipped: Collection[str]
) -> Iterator[dict[str, Any]]:
    """Yield the fields of an entry for each backend, call of a test, op and kind of failure.

    failures: by column, results that hold only the findings to excuse. shipped: names of ops.
    """
    groups: dict[tuple[str, str, str], dict[str, _Group]] = defaultdict(lambda: defaultdict(_Group))
    all_results: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for column, results in failures.items():
        owner = column.backend, column.call_name or ""
        for result in column.results:
            all_results[*owner, result.op].append(result)
        for result in sort_worst_first(results):
            for finding in result.findings:
                is_garbage = _may_be_garbage(finding)
                for part in split_finding(finding):
                    kind = _GARBAGE if is_garbage else _classify(part, result.dtype)
                    group = groups[*owner, result.op][kind]
                    group.results.append(result)
                    group.findings.append(part)
                    group.levels.add(column.run.plan.level)
    for (backend, call, op), kinds in sorted(groups.items()):
        _merge_nans_into_huge_errors(kinds)
        for kind, group in sorted(kinds.items()):
            test = re.sub(r"[^\w.]+", "-", call.split("::", 1)[-1]).strip("-")
            name = "-".join([test or backend, op, *[kind] * (kind != _VALUE)])
            fields = {
                "name": re.sub(r"[^\w.-]", "_", name),
                "calls": [call] if call else [],
                "backends": [glob.escape(backend)],
                "ops": [glob.escape(op)],
                "custom": op not in shipped and not (call and op.startswith(COMPARED)),
                **_describe_location(kind, kinds, all_results[backend, call, op]),
                **_describe_symptoms(kind, group.findings),
                "level": next((name for name in ("standard", "full") if name in group.levels), ""),
                "reason": _format_reason(group.results[0], group.findings[0]),
            }
            yield {key: _make_printable(value) for key, value in fields.items() if value}


def _make_printable(value: Any) -> Any:
    """Replace each unprintable character by "?", which in a glob still matches it."""
    if isinstance(value, str):
        return "".join(c if c.isprintable() else "?" for c in value)
    return list(map(_make_printable, value)) if isinstance(value, list) else value


def _classify(finding: Finding, dtype: str) -> str:
    fits = (finding.budget_under or {}).get(f"accumulator={dtype}", math.inf) <= 1
    return _SUMS if fits and finding.symptom == "value" else finding.symptom


def _may_be_garbage(finding: Finding) -> bool:
    """True if the answer is no better than zeros, or may well be so on other data."""
    if finding.symptom not in ("value", "nonfinite"):
        return False
    is_far = finding.symptom == "nonfinite" or (finding.error or 0) > 1 / 4
    if finding.lost is None:  # results in format 1 do not say
        wrong, every = finding.picture.count_wrong() if finding.picture else (1, 1)
        if wrong < MAX_LOST_SHARE * every:
            return False
        worst = re.match(r"got ([-+.\de]+), wanted ([-+.\de]+),", finding.text)
        return is_far or bool(worst and not 0.1 < float(worst[1]) / (float(worst[2]) or 1) < 1.9)
    is_single = finding.picture is not None and math.prod(finding.picture.shape) == 1
    return finding.lost > MAX_LOST_SHARE or (is_far and is_single)


def _merge_nans_into_huge_errors(kinds: dict[str, _Group]) -> None:
    """Where errors are huge, count NaNs with them: unwritten memory is finite only by chance."""
    if _VALUE in kinds and _find_largest_error(kinds[_VALUE].findings) > GARBAGE_ERROR:
        other = kinds.pop(_NONFINITE, _Group())
        kinds[_VALUE].results += other.results
        kinds[_VALUE].findings += other.findings


def _describe_location(
    kind: str, kinds: Mapping[str, _Group], all_results: list[Result]
) -> dict[str, Any]:
    """Return the kernels, dtypes, checks and cases that failed."""
    failures = kinds[kind].results
    kernels, dtypes = {r.kernel for r in failures}, {r.dtype for r in failures}
    checks = {result.check for result in failures}
    fields = {
        "kernels": sorted(map(glob.escape, filter(None, kernels))),
        "dtypes": sorted(dtypes),
        # A wrong answer shows in the other checks too, whichever of them a run samples.
        "checks": [] if "parity" in checks else sorted(checks),
    }
    if kind == _SUMS:  # the precision tells which cases may fail, and by how much
        return fields
    if kind == _VALUE and _SUMS in kinds:  # or it would come and go with the seed
        failures = failures + kinds[_SUMS].results
    in_scope = [
        result
        for result in all_results
        if result.kernel in kernels and result.dtype in dtypes
        if "parity" in checks or result.check in checks
    ]
    return fields | _describe_cases(kind, failures, in_scope)


def _describe_cases(
    kind: str, failures: list[Result], in_scope: list[Result]
) -> dict[str, list[str]]:
    """Return the `cases` or the `except_cases` that tell the failures from the other results.

    in_scope: the results that the entry would cover if it listed no cases.
    """
    failed = {result.settings for result in failures}
    if kind == _VALUE and any(
        (result.budget_used or ERROR_CAP) < _NEAR_PASS for result in failures
    ):
        failed |= {r.settings for r in in_scope if _NEAR_MISS < (r.budget_used or 0) < _NEAR_PASS}
    passed = {result.settings for result in in_scope if _is_free_of(kind, result)} - failed
    globs = find_covering_globs(failed, passed)
    if kind != _GARBAGE and len(globs) > (_MANY_GLOBS if passed else _FEW_GLOBS):
        exceptions = find_covering_globs(passed, failed)
        if len(exceptions) < len(globs):
            return {"except_cases": exceptions}
    return {"cases": globs}


def _is_free_of(kind: str, result: Result) -> bool:
    """True if the case could have shown this kind of failure, and did not."""
    if kind not in _VALUE_KINDS:
        return result.status is not Status.UNSUPPORTED
    if kind == _VALUE and any(finding.error is not None for finding in result.findings):
        return False
    return result.budget_used is not None


def _describe_symptoms(kind: str, findings: list[Finding]) -> dict[str, Any]:
    """Return the tensors and symptoms that failed, and bounds on how far."""
    symptoms = {finding.symptom for finding in findings}
    fields: dict[str, Any] = {
        "tensors": sorted({glob.escape(finding.tensor) for finding in findings}),
        "symptoms": sorted(symptoms),
        "messages": _build_message_globs(findings) if kind in _MATCHED_BY_MESSAGE else [],
    }
    if kind == _SUMS:
        return fields | {"precision": {"accumulator": TESTED}}
    if "value" in symptoms:
        error = _find_largest_error(findings)
        margin = _GARBAGE_MARGIN if kind == _GARBAGE or error > 1 else _MARGIN
        fields["ceiling"] = (
            ERROR_CAP if error > GARBAGE_ERROR else _round_up(max(margin * error, 1 / ERROR_CAP))
        )
    if kind == _GARBAGE:
        # Results in format 1 do not say whether an answer was all zeros.
        is_never_zeros = all(f.lost is not None and not f.only_zeros for f in findings)
        fields |= {"garbage": True, "except_zeros": is_never_zeros}
    return fields | _bound_extent(findings)


def _bound_extent(findings: list[Finding]) -> dict[str, float]:
    """Bound the number and the share of wrong elements, where either would stop anything."""
    counts = [finding.picture.count_wrong() for finding in findings if finding.picture]
    # With none, a tensor failed as a whole, and other data may put any number outside.
    if len(counts) < len(findings) or not all(wrong for wrong, _ in counts):
        return {}
    most = int(_round_up(_MARGIN * max(wrong for wrong, _ in counts)))
    share = _round_up(_MARGIN * max(wrong / size for wrong, size in counts))
    return {
        "wrong_elements": most if most < max(size for _, size in counts) else 0,
        "wrong_share": share if share < 1 else 0,
    }


def _build_message_globs(findings: list[Finding]) -> list[str]:
    """Return each message up to its first number, or only the type if there are many."""
    lines = {finding.first_line[:_LONGEST_MESSAGE] for finding in findings}
    openings = {re.split(r"[-[(]*\b\d", line)[0] for line in lines}
    if len(openings) > _MAX_MESSAGES:
        openings = {"".join(opening.partition(":")[:2]) for opening in openings}
    return sorted(f"{glob.escape(opening)}*" for opening in openings)


def _find_largest_error(findings: list[Finding]) -> float:
    return max(finding.error or 0 for finding in findings)


def _round_up(number: float) -> float:
    """Round up to one digit."""
    exponent = math.floor(math.log10(number))
    return float(f"{math.ceil(number / 10.0**exponent)}e{exponent}")


def _format_reason(result: Result, finding: Finding) -> str:
    case = f"{result.check}:{result.dtype}:{result.settings}"
    return f"As in {case}, {finding.tensor}: {finding.first_line}"[:_LONGEST_REASON]
