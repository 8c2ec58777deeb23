"""Are gradients right in every mode, and are their own derivatives?"""

from dataclasses import replace

from opcheck.cases import further
from opcheck.cases.generate import Stages, generate_cases
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.result import SECOND_GRADIENT, Status, Verdict
from opcheck.reference.definition import Op

_ADVICE = "a backward pass that is not meant to be differentiated needs @once_differentiable"


def mode_cases(op: Op, dtype: str, level: str) -> list[Case]:
    return _cases(further.gradient_modes, op, dtype, level)


def second_cases(op: Op, dtype: str, level: str) -> list[Case]:
    # Behind a lens, kernels disagree on the first gradient already.
    return [] if op.gradient_projections else _cases(further.second_derivatives, op, dtype, level)


def run_second(trial: Trial, backend: Executor) -> Verdict:
    verdict = parity.run(trial, backend)
    only_second = all(finding.tensor.startswith(SECOND_GRADIENT) for finding in verdict.findings)
    if verdict.status is Status.FAIL and only_second:
        return replace(verdict, note=_ADVICE)
    return verdict


def _cases(stages: Stages, op: Op, dtype: str, level: str) -> list[Case]:
    def gives_floats(case: Case) -> bool:
        dtypes = op.result_dtype(case)
        first = dtypes if isinstance(dtypes, str) else dtypes[0]
        return first in FLOAT_DTYPES or op.spec.is_block

    cases = generate_cases(stages, op.space, op.spec.name, dtype, level)
    return [case for case in cases if further.mode_applies(case) and gives_floats(case)]
