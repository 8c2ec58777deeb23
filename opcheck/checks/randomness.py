"""Are random masks fair, fresh and repeatable, and is the rest right for the mask drawn?

Rates are multiples of 1/8, since fused kernels may draw only 8 bits. `dropout` alone also has
0.019, which 8 bits meet if they are rounded, and miss if they are cut.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opcheck.cases.generate import CaseGenerator, generate_cases
from opcheck.cases.space import Point
from opcheck.cases.views import RARE_VIEWS
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import PASSED, add_findings
from opcheck.core.arrays import Array
from opcheck.core.call import Executor, Outcome, Sparse
from opcheck.core.case import REPEATING, Case
from opcheck.core.dtypes import to_float64
from opcheck.core.result import Finding, Status, Verdict
from opcheck.core.steps import run_once
from opcheck.judge import masks
from opcheck.reference.definition import Op

# Each run, and what is added to the case's seed before it. With None, the generator goes on.
_SEEDS = {"first": 0, "next": None, "other seed": 1, "first again": 0, "next again": None}
_RARE_VIEWS = [view for view in RARE_VIEWS if view not in REPEATING]


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    if op.mask_probes is None:
        return []
    return generate_cases(_list_points, op.mask_probes, op.spec.name, dtype, level)


def _list_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    options, bulk = generator.options, generator.space.bulk
    main_layouts = dict(list(generator.crossed_layouts.items())[:1])
    varied = [{}, *generator.cover(options | main_layouts, "random"), *generator.isolated_options]
    aligned = [generator.grow(point, bulk // 4, multiple=8) for point in varied]
    # Masks for 16-bit data are often drawn with fewer bits.
    every = generator.is_primary_dtype or generator.dtype == "float16"
    yield [*aligned, generator.grow({}, bulk)] if every else aligned[:1]
    rare = {name: o.rare[0] for name, o in generator.space.options.items() if o.rare}
    # Only plain dropout, whose masks are cheap, gets the rare views.
    views = dict.fromkeys(main_layouts, _RARE_VIEWS) if len(generator.layouts) == 2 else {}
    points = [rare, *(generator.cover(options | views, "rare") if views else ())]
    yield [*aligned, generator.grow({}, bulk), *(generator.grow(p, bulk // 4, 8) for p in points)]
    yield [generator.grow({}, 4 * bulk, multiple) for multiple in (1, 8)]


def run(trial: Trial, backend: Executor) -> Verdict:
    reference, case = trial.evaluation, trial.case
    output, seed = reference.outputs[0], reference.seed % 2**31
    undropped = reference.exact(output)
    runs = (run_once(name, seed=None if n is None else seed + n) for name, n in _SEEDS.items())
    outcome = backend.execute(replace(reference.call, steps=sum(runs, ())))
    judged = next((run for run in outcome.all_runs if run.error), outcome.all_runs[0])
    if (mask := _read_mask(judged, undropped)) is None:
        return parity.judge_outcome(trial, judged)

    # Parity under the mask shows the scaling, and that the backward pass used the same mask.
    # The output of a deeper stack shows only the product of its masks, and parity would need each.
    is_product = case.arguments.get(reference.op.spec.rules.rate or "", 0) not in (
        0,
        case.params["rate"],
    )
    masked = Trial(reference.op, case, reference.seed, mask)
    verdict = PASSED if is_product and not judged.error else parity.judge_outcome(masked, judged)
    if verdict.status is Status.UNSUPPORTED or judged.error:
        return verdict
    drawn = {name: _read_mask(run, undropped) for name, run in outcome.runs.items()}
    kept = {name: mask for name, mask in drawn.items() if mask is not None}
    texts, is_conclusive = _test_masks(kept, undropped, case)
    if not (texts or verdict.findings or is_conclusive):
        return Verdict(status=Status.INCONCLUSIVE, note="the masks are too small to tell")
    return add_findings(verdict, [Finding(output, "randomness", text) for text in texts])


def _test_masks(kept: dict[str, Array], undropped: Array, case: Case) -> tuple[list[str], bool]:
    """Return what is wrong with the runs' masks, and whether they are large enough to tell."""
    if kept.keys() != _SEEDS.keys():
        return ["a later call did not return what the first did"], True
    axes = {axis % undropped.ndim for axis in case.arguments.get("axes", ())}
    # Selects one copy of a mask that is shared along those axes.
    unshared = (..., *(slice(1 if axis in axes else None) for axis in range(undropped.ndim)))
    fresh = np.array([kept[name] for name in ("first", "next", "other seed")])[unshared]
    seen, rate = (undropped != 0)[unshared], case.params["rate"]
    texts = list(masks.find_faults(fresh, seen, rate))
    if any((mask != mask[unshared]).any() for mask in kept.values()):
        texts.append(f"the mask is not shared along the axes {sorted(axes)}")
    if any((kept[name] != kept[f"{name} again"]).any() for name in ("first", "next")):
        texts.append("the same seed gives other masks")
    return texts, masks.can_detect_repeats(fresh, seen, rate)


def _read_mask(outcome: Outcome, undropped: Array) -> Array | None:
    """Return where the run kept a value, or None if its output is malformed."""
    output = outcome.outputs[0] if outcome.outputs else None
    if output is None or isinstance(output, Sparse) or output.shape != undropped.shape:
        return None
    return np.abs(to_float64(output)) > np.abs(undropped) / 4
