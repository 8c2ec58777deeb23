"""What all checks and backends share for one case."""

from opcheck.call import Trouble
from opcheck.case import Case
from opcheck.judge.verdict import Judge
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation
from opcheck.result import Finding, Status, Verdict


class Trial:
    def __init__(self, op: Op, case: Case, seed: int) -> None:
        self.case = case
        self.evaluation = Evaluation(op, case, seed)
        self.judge = Judge(self.evaluation, case.dtype)


def verdict_on(trouble: Trouble) -> Verdict:
    if trouble.kind == "unsupported":
        return Verdict(status=Status.UNSUPPORTED, note=trouble.message)
    crashed = trouble.kind == "crash"
    symptom = "missing" if trouble.kind == "malformed" else trouble.kind
    finding = Finding(trouble.stage, symptom, trouble.message)
    return Verdict(status=Status.CRASH if crashed else Status.FAIL, findings=(finding,))
