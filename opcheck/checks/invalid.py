"""Does a call that makes no sense raise, rather than return?"""

from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import PASSED, judge_error, make_failure
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.result import Verdict
from opcheck.reference.definition import Op


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    return op.space.make_invalid_cases(op.spec.name, dtype)


def run(trial: Trial, backend: Executor) -> Verdict:
    error = backend.execute(trial.evaluation.call).error
    if error is None or error.kind == "malformed":
        text = f"returned, but an invalid call ({trial.case.invalid}) must raise"
        return make_failure("accepted", {"forward": text})
    return PASSED if error.kind == "exception" else judge_error(error)
