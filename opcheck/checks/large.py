"""Is every repeat of a small case right, in tensors that 32-bit offsets cannot span?"""

import math
from collections.abc import Iterator
from dataclasses import replace

from opcheck.cases.generate import CaseGenerator, generate_cases
from opcheck.cases.space import Point
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import combine_verdicts, gave_no_answer
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.result import Status, Verdict
from opcheck.reference.definition import Op

# Extra repeats, so that whole thread blocks lie beyond the limit, and not only a launch's tail.
_SPARE_REPEATS = 37
# Big enough that a large case is not made of billions of tiny rows.
_TILE_ELEMENTS = 2**12


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    return generate_cases(_list_points, op.space, op.spec.name, dtype, level)


def _list_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    points = []
    for declared in generator.space.large:
        point = dict(declared.point)
        if declared.multiple:
            point = generator.grow(point, _TILE_ELEMENTS, declared.multiple) | point
            # With a tile of 2**k elements, an offset that wraps round would find the same data.
            first = next(iter(generator.space.sizes))
            point[first] = point.get(first, 3) | 1
        points += [point | {"large": declared}] if declared.dtype == generator.dtype else []
    yield from ([], [], points)


def run(trial: Trial, backend: Executor) -> Verdict:
    """Judge the small case, and then each element's least and greatest value among its repeats."""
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
    verdict = combine_verdicts(parity.judge_outcome(trial, extreme) for extreme in outcome.all_runs)
    if small.status is Status.FAIL:
        return combine_verdicts([small, verdict])
    if verdict.status is Status.FAIL:
        note = f"the case is right by itself, and wrong among {counts[0]:,} repeats"
        return replace(verdict, note=note)
    return verdict
