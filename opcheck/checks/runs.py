"""What the checks share that compare several runs of one call."""

from collections.abc import Mapping
from dataclasses import replace

from opcheck.checks import parity
from opcheck.checks.trial import Trial, verdict_on
from opcheck.core.call import Call, ExecutionError, Outcome
from opcheck.core.result import WRONG_STATUSES, Finding, Status, Verdict
from opcheck.judge.bits import describe_differences

PASSED = Verdict(status=Status.PASS)


def cut_short(trial: Trial, outcome: Outcome, wanted: int = 1) -> Verdict | None:
    """The verdict, if the runs cannot be compared. A kernel with no backward pass still can be."""
    for run in outcome.runs:
        if run.error and (run.error.kind, run.error.stage) != ("unsupported", "backward"):
            return parity.judged(trial, run)
    if len(outcome.runs) != wanted:
        text = f"the backend made {len(outcome.runs)} of the {wanted} runs that this case needs"
        return verdict_on(ExecutionError("unsupported", text))
    return None


def variation(runs: list[Outcome], call: Call) -> dict[str, str]:
    """Each tensor that some run gives otherwise than the first."""
    found: dict[str, str] = {}
    for run in reversed(runs[1:]):
        found |= describe_differences(runs[0], run, call)
    return found


def failure(symptom: str, texts: Mapping[str, str], note: str | None = None) -> Verdict:
    findings = tuple(Finding(name, symptom, text) for name, text in texts.items())
    return Verdict(status=Status.FAIL, findings=findings, note=note)


def explained(verdict: Verdict, cause: str) -> Verdict:
    """A failure with its cause, in place of the search for a precision that would explain it."""
    failed = verdict.status in WRONG_STATUSES
    return replace(verdict, note=cause, diagnose=None) if failed else verdict


def is_refusal(error: ExecutionError | None) -> bool:
    """Of deterministic mode."""
    if error is None or error.kind not in ("unsupported", "exception"):
        return False
    return error.kind == "unsupported" or "determinis" in error.message.lower()
