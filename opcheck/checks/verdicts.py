"""Builds and combines the verdicts that checks give."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from opcheck.core.call import ExecutionError
from opcheck.core.case import Case
from opcheck.core.result import MAX_LOST_SHARE, WRONG_STATUSES, Finding, Status, Verdict

PASSED = Verdict(status=Status.PASS)
# A library's word that it lacks a kernel comes with the same prefix, and is a refusal.
_FAILED_LAUNCH = re.compile(
    r"(CUDA|HIP) (driver |runtime )?error(?!.*NOT_SUPPORTED)|Triton Error \[|(CUDA|HIP)_ERROR_"
    r"|(cuda|hip)Error[A-Z]|invalid configuration argument|launch fail|_EXECUTION_FAILED",
    re.IGNORECASE,
)
# What `assert` and `raise` give, and the words of a check in C++, whose type is RuntimeError.
_PLAIN_REFUSAL = re.compile(
    r"\w*(Assertion|Value|Type)Error|OutOfResources"
    r"|RuntimeError.*(?i:support|must|expect|requir|only|at most|at least|cannot|exceed|too )"
)


def make_failure(symptom: str, texts: Mapping[str, str], note: str | None = None) -> Verdict:
    """Return a failure with one finding for each tensor that `texts` describes."""
    findings = tuple(Finding(name, symptom, text) for name, text in texts.items())
    return Verdict(status=Status.FAIL, findings=findings, note=note)


def add_findings(verdict: Verdict, findings: Sequence[Finding]) -> Verdict:
    """Return a failure that has these findings first, and then the verdict's own if it failed."""
    if not findings:
        return verdict
    if verdict.status is not Status.FAIL:
        return Verdict(status=Status.FAIL, findings=tuple(findings))
    return replace(verdict, findings=(*findings, *verdict.findings))


def add_cause(verdict: Verdict, cause: str) -> Verdict:
    """Give a failure its cause, in place of the search for a precision that would explain it."""
    failed = verdict.status in WRONG_STATUSES
    return replace(verdict, note=cause, diagnose=None) if failed else verdict


def is_refusal(error: ExecutionError | None) -> bool:
    """True if the kernel refused to run in deterministic mode."""
    if error is None or error.kind not in ("unsupported", "exception"):
        return False
    return error.kind == "unsupported" or "determinis" in error.message.lower()


def is_excused(error: ExecutionError, case: Case) -> bool:
    """True for an exception that declines a case. A launch that fails has checked nothing."""
    if error.kind != "exception" or not case.may_refuse:
        return False
    if case.is_given and _FAILED_LAUNCH.search(error.message):
        return False
    return not case.must_refuse_plainly or bool(_PLAIN_REFUSAL.match(error.message))


def judge_error(error: ExecutionError) -> Verdict:
    """Return the verdict on a call that stopped early."""
    if error.kind == "unsupported":
        return Verdict(status=Status.UNSUPPORTED, note=error.message)
    crashed = error.kind == "crash"
    symptom = "missing" if error.kind == "malformed" else error.kind
    finding = Finding(error.stage, symptom, error.message)
    return Verdict(status=Status.CRASH if crashed else Status.FAIL, findings=(finding,))


def gave_no_answer(verdict: Verdict) -> bool:
    """True if the kernel declined, raised or crashed. Wrong values may be a known issue's."""
    is_stopped = any(f.symptom not in ("value", "nonfinite") for f in verdict.findings)
    return is_stopped or verdict.status is Status.UNSUPPORTED


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict, with each tensor's worst finding of each symptom in any failure.

    A pass needs every part to pass, and a known fault in one part must not hide another's.
    """
    order = [*(status for status in Status if status is not Status.PASS), Status.PASS]
    ranked = sorted(verdicts, key=lambda v: (order.index(v.status), -(v.budget_used or 0)))
    findings = {(finding.tensor, finding.symptom): finding for finding in ranked[0].findings}
    failures = [verdict for verdict in ranked[1:] if verdict.status in WRONG_STATUSES]
    for finding in (finding for verdict in failures for finding in verdict.findings):
        key = finding.tensor, finding.symptom
        findings[key] = max(findings.get(key, finding), finding, key=_rank_severity)
    return replace(ranked[0], findings=tuple(findings.values())) if failures else ranked[0]


def _rank_severity(finding: Finding) -> tuple[bool, bool, float]:
    return bool(finding.only_zeros), (finding.lost or 0) > MAX_LOST_SHARE, finding.error or 0
