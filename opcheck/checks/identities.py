"""Does another way to an op's answer, through the backend's other calls, give the same?"""

from dataclasses import replace
from functools import cache, partial

from opcheck.cases import further
from opcheck.cases.generate import Stages, generate_cases
from opcheck.checks import parity
from opcheck.checks.trial import Trial, gave_no_answer, worst
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.identities import HELPERS, IDENTITIES
from opcheck.core.result import Status, Verdict
from opcheck.reference.definition import OPS, Op


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    return [
        case
        for name, identity in IDENTITIES.items()
        if op.spec.name in identity.ops
        for case in generate_cases(_stages(name), op.space, op.spec.name, dtype, level)
    ]


def run(trial: Trial, backend: Executor) -> Verdict:
    """Both sides are held to the reference's budget, which also tells which of them is wrong."""
    call = trial.evaluation.call
    direct = parity.judged(trial, backend.execute(replace(call, identity=None)))
    if gave_no_answer(direct):
        return direct
    helpers = {name: OPS[name].spec for name in HELPERS}
    other = parity.judged(trial, backend.execute(replace(call, helpers=helpers)))
    if other.status is Status.FAIL and direct.status is not Status.FAIL:
        side = f"the op itself is right, but not {IDENTITIES[str(call.identity)].summary}"
        other = replace(other, note=side)
    return worst([direct, other])


@cache
def _stages(name: str) -> Stages:
    return partial(further.around, held={**IDENTITIES[name].held, "identity": name})
