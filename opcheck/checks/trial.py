"""What all checks and backends share for one case."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import replace

from opcheck.core.call import Buffer, ExecutionError
from opcheck.core.case import Case
from opcheck.core.dtypes import Array
from opcheck.core.result import MOSTLY, WRONG_STATUSES, Finding, Status, Verdict
from opcheck.judge.verdict import Judge
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation


class Trial:
    def __init__(
        self,
        op: Op,
        case: Case,
        seed: int,
        kept: Array | None = None,
        given: Mapping[str, Buffer] = {},
    ) -> None:
        self.case = case
        self.evaluation = Evaluation(op, case.bare, seed, kept, given)
        self.judge = Judge(self.evaluation, case.dtype)

    def of(self, case: Case) -> "Trial":
        """For the same call under other conditions."""
        trial = copy(self)
        trial.case = case
        return trial


def verdict_on(error: ExecutionError) -> Verdict:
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


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict, with each tensor's worst finding of each symptom in any failure.

    A pass needs every part to pass, and a known fault in one part must not hide another's.
    """
    order = [*(status for status in Status if status is not Status.PASS), Status.PASS]
    ranked = sorted(verdicts, key=lambda v: (order.index(v.status), -(v.budget_used or 0)))
    findings = {(finding.tensor, finding.symptom): finding for finding in ranked[0].findings}
    failures = [verdict for verdict in ranked[1:] if verdict.status in WRONG_STATUSES]
    for finding in (finding for verdict in failures for finding in verdict.findings):
        key = finding.tensor, finding.symptom
        findings[key] = max(findings.get(key, finding), finding, key=_severity)
    return replace(ranked[0], findings=tuple(findings.values())) if failures else ranked[0]


def _severity(finding: Finding) -> tuple[bool, float]:
    return (finding.lost or 0) > MOSTLY, finding.error or 0
