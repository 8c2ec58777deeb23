"""Is every repeat of a small case right, in tensors that 32-bit offsets cannot span?"""

import math
from dataclasses import replace

from opcheck.cases import further
from opcheck.cases.generate import generate_cases
from opcheck.checks import parity
from opcheck.checks.trial import Trial, gave_no_answer, worst
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.result import Status, Verdict
from opcheck.reference.definition import Op

# So that a launch has whole blocks, and not only its tail, beyond the limit.
_SPARE_REPEATS = 37


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    return generate_cases(further.large, op.space, op.spec.name, dtype, level)


def run(trial: Trial, backend: Executor) -> Verdict:
    reference = trial.evaluation
    assert trial.case.large is not None
    tiling = trial.case.large.tiling
    tiled = [*filter(tiling.find_tile, reference.inputs), *reference.outputs]
    largest = max(1, *(math.prod(reference.shape(name)) for name in tiled))
    counts = tiling.counts or tuple(n // largest + _SPARE_REPEATS for n in tiling.elements)

    small = parity.run(trial, backend)
    if gave_no_answer(small):
        return small
    outcome = backend.execute(replace(reference.call, tiling=replace(tiling, counts=counts)))
    verdict = worst(parity.judged(trial, extreme) for extreme in outcome.runs)
    if small.status is Status.FAIL:
        return worst([small, verdict])
    if verdict.status is Status.FAIL:
        note = f"the case is right by itself, and wrong among {counts[0]:,} repeats"
        return replace(verdict, note=note)
    return verdict
