"""Are random masks fair, fresh and repeatable, and is the rest right for the mask drawn?"""

from dataclasses import replace

import numpy as np

from opcheck.cases import further
from opcheck.cases.generate import generate_cases
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.core.call import Executor, Outcome, Sparse
from opcheck.core.case import Case
from opcheck.core.dtypes import Array, to_float64
from opcheck.core.result import Finding, Status, Verdict
from opcheck.judge import masks
from opcheck.reference.definition import Op


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    # A block's output does not show its masks.
    if op.probes is None or op.spec.is_block:
        return []
    return generate_cases(further.random_masks, op.probes, op.spec.name, dtype, level)


def run(trial: Trial, backend: Executor) -> Verdict:
    reference, case = trial.evaluation, trial.case
    name = reference.outputs[0]
    undropped = reference.exact(name)
    seed = reference.seed % 2**31
    outcome = backend.execute(replace(reference.call, seeds=(seed, None, seed + 1, seed, None)))
    outcome = next((run for run in outcome.runs if run.error), outcome)
    drawn = [_kept(run, undropped) for run in outcome.runs]
    kept = np.array([mask for mask in drawn if mask is not None])
    if drawn[0] is None:
        return parity.judged(trial, outcome)

    # Parity under the mask shows the scaling, and that the backward pass used the same mask.
    verdict = parity.judged(Trial(reference.op, case, reference.seed, drawn[0]), outcome)
    if verdict.status is Status.UNSUPPORTED or outcome.error:
        return verdict
    if len(kept) != 5:
        texts = ["a later call did not return what the first did"]
    else:
        axes = {axis % undropped.ndim for axis in case.arguments.get("axes", ())}
        own = (..., *(slice(1 if axis in axes else None) for axis in range(undropped.ndim)))
        fresh, seen = kept[:3][own], (undropped != 0)[own]
        texts = list(masks.find_faults(fresh, seen, case.params["rate"]))
        if (kept != kept[own]).any():
            texts.append(f"the mask is not shared along the axes {sorted(axes)}")
        if (kept[:2] != kept[3:]).any():
            texts.append("the same seed gives other masks")
        if not (
            texts or verdict.findings or masks.can_detect_repeats(fresh, seen, case.params["rate"])
        ):
            return Verdict(status=Status.INCONCLUSIVE, note="the masks are too small to tell")
    if not texts:
        return verdict
    findings = tuple(Finding(name, "randomness", text) for text in texts)
    failed = verdict.status is Status.FAIL
    return Verdict(status=Status.FAIL, findings=findings + (verdict.findings if failed else ()))


def _kept(outcome: Outcome, undropped: Array) -> Array | None:
    output = outcome.outputs[0] if outcome.outputs else None
    if output is None or isinstance(output, Sparse) or output.shape != undropped.shape:
        return None
    return np.abs(to_float64(output)) > np.abs(undropped) / 4
