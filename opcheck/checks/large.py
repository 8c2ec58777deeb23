"""Is every repeat of a small case right, in tensors that 32-bit offsets cannot span?"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opcheck.cases.generate import CaseGenerator, generate_cases
from opcheck.cases.space import Point
from opcheck.cases.views import CONTIGUOUS, lay_out
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import combine_verdicts, gave_no_answer
from opcheck.core.arrays import Array
from opcheck.core.call import Executor
from opcheck.core.case import Case
from opcheck.core.result import Status, Verdict
from opcheck.core.tiling import BATCHED, Tile, Tiling
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation

# Extra repeats, so that whole thread blocks lie beyond the limit, and not only a launch's tail.
_SPARE_REPEATS = 37
# Big enough that a large case is not made of billions of tiny rows.
_TILE_ELEMENTS = 2**12
_FORWARD_SPREAD = 1.5


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    declared = generate_cases(_list_points, op.space, op.spec.name, dtype, level)
    fuller = (_add_operands(op, c) for c in declared if c.large and c.large.name == BATCHED)
    return [*declared, *filter(None, fuller)]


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


def _add_operands(op: Op, case: Case) -> Case | None:
    """Return the case under the options that bring the most operands, if any bring one."""
    assert case.large is not None
    fullest = case
    free = {name: o for name, o in op.space.options.items() if name not in case.large.point}
    for name, value in ((name, value) for name, o in free.items() for value in o.crossed[1:]):
        point = {**fullest.params, name: value, "gradients": case.gradients, "large": case.large}
        other = op.space.make_case(case.op, case.dtype, point)
        brings_more = other and other.operands.keys() > fullest.operands.keys()
        if other and brings_more and _extend_tiling(Evaluation(op, other, 0)):
            fullest = other
    return None if fullest is case else fullest


def _extend_tiling(reference: Evaluation) -> Tiling | None:
    """Return the declared tiling with the optional operands that have the batch's axis too.

    Return None if two repeats do not give the small answer twice, with those or without.
    """
    case, inputs = reference.case, reference.inputs
    assert case.large is not None
    tiling = case.large.tiling
    usual = reference.op.space.build_at(case.dtype, dict(case.large.point))
    if not usual or not (optional := inputs.keys() - usual.operands.keys()):
        return tiling
    if any(inputs[name].is_state for name in optional):  # such as a running mean over all repeats
        return None
    batch = next(x.shape[:1] for name, x in inputs.items() if tiling.find_tile(name))
    tiles = {name: Tile() for name in optional if inputs[name].shape[:1] == batch}
    choices = (replace(tiling, tiles={**tiles, **tiling.tiles}), tiling)
    return next((choice for choice in choices if _repeats_answer(reference, choice)), None)


def _repeats_answer(small: Evaluation, tiling: Tiling) -> bool:
    def repeat(values: Array, tile: Tile) -> Array:
        return np.concatenate([values] * 2, tile.axes[0])

    given = {
        name: lay_out(repeat(buffer.view(), tile), CONTIGUOUS, is_state=buffer.is_state)
        for name, buffer in small.inputs.items()
        if (tile := tiling.find_tile(name))
    }
    twice = Evaluation(small.op, small.case, small.seed, given=given)
    try:
        pairs = [(twice.exact(y), repeat(small.exact(y), tiling.output)) for y in small.outputs]
    except (ValueError, IndexError):  # the shapes do not go together
        return False
    return all(a.shape == b.shape and np.allclose(a, b, equal_nan=True) for a, b in pairs)


def run(trial: Trial, backend: Executor) -> Verdict:
    """Judge the small case, and then each element's least and greatest value among its repeats."""
    reference = trial.evaluation
    if not (tiling := _extend_tiling(reference)):
        return Verdict(status=Status.UNSUPPORTED, note="under these options, repeats would differ")
    tiled = [*filter(tiling.find_tile, reference.inputs), *reference.outputs]
    sizes = [max(math.prod(reference.shape(name)), 1) for name in tiled]
    # Without gradients there is room for tensors that are a little smaller to pass the limit too.
    least = max(sizes) / (1 if reference.case.grad_operands else _FORWARD_SPREAD)
    largest = min(size for size in sizes if size >= least)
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
