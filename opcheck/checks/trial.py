"""What all checks and backends share for one case."""

from collections.abc import Iterable, Mapping
from copy import copy

from opcheck.call import Buffer, Trouble
from opcheck.case import Case
from opcheck.dtypes import Array
from opcheck.judge.verdict import Judge
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation
from opcheck.result import Finding, Status, Verdict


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


def verdict_on(trouble: Trouble) -> Verdict:
    if trouble.kind == "unsupported":
        return Verdict(status=Status.UNSUPPORTED, note=trouble.message)
    crashed = trouble.kind == "crash"
    symptom = "missing" if trouble.kind == "malformed" else trouble.kind
    finding = Finding(trouble.stage, symptom, trouble.message)
    return Verdict(status=Status.CRASH if crashed else Status.FAIL, findings=(finding,))


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """A pass needs every part to pass."""
    order = [*(status for status in Status if status is not Status.PASS), Status.PASS]
    return min(verdicts, key=lambda v: (order.index(v.status), -(v.budget_used or 0)))
