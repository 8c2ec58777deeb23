"""Does another way to an op's answer, through the backend's other calls, give the same?"""

from dataclasses import replace
from functools import cache, partial

from opcheck.cases.generate import Stages, generate_cases
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import combine_verdicts, gave_no_answer
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.identities import HELPERS, IDENTITIES
from opcheck.core.result import Status, Verdict
from opcheck.reference.definition import OPS, Op


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    return [
        case
        for name, identity in IDENTITIES.items()
        if op.spec.name in identity.ops
        for case in generate_cases(_make_stages(name), op.space, op.spec.name, dtype, level)
    ]


def run(trial: Trial, backend: Executor) -> Verdict:
    """Hold both ways to the reference's budget, which also tells which of them is wrong."""
    call = trial.evaluation.call
    direct = parity.judge_outcome(trial, backend.execute(replace(call, identity=None)))
    if gave_no_answer(direct):
        return direct
    helpers = {name: OPS[name].spec for name in HELPERS}
    other = parity.judge_outcome(trial, backend.execute(replace(call, helpers=helpers)))
    if other.status is Status.FAIL and direct.status is not Status.FAIL:
        side = f"the op itself is right, but not {IDENTITIES[str(call.identity)].summary}"
        other = replace(other, note=side)
    return combine_verdicts([direct, other])


@cache
def _make_stages(name: str) -> Stages:
    """Return an identity's points by level. Cached, since cases are cached by this object."""
    return partial(parity.list_points_around, held={**IDENTITIES[name].held, "identity": name})
