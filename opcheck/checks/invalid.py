"""Does a call that makes no sense raise, rather than return?"""

from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import judge_error
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.result import Finding, Status, Verdict
from opcheck.reference.definition import Op


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    # A block's invalid calls are refused when it is traced.
    return [] if op.spec.is_block else op.space.invalid_cases(op.spec.name, dtype)


def run(trial: Trial, backend: Executor) -> Verdict:
    error = backend.execute(trial.evaluation.call).error
    if error is None or error.kind == "malformed":
        text = f"returned, but an invalid call ({trial.case.invalid}) must raise"
        return Verdict(status=Status.FAIL, findings=(Finding("forward", "accepted", text),))
    return Verdict(status=Status.PASS) if error.kind == "exception" else judge_error(error)
