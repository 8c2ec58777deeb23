"""Do the outputs, gradients and updated state agree with the reference?"""

from dataclasses import replace

import numpy as np

from opcheck.call import Buffer, Executor, Outcome
from opcheck.case import Case
from opcheck.cases.generate import cases_of
from opcheck.checks.trial import Trial, verdict_on
from opcheck.dtypes import Array, widened
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation
from opcheck.result import GRADIENT, Finding, Status, Verdict


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    return cases_of(op.space, op.spec.name, dtype, level)


def run(trial: Trial, backend: Executor) -> Verdict:
    outcome = backend.execute(trial.evaluation.call)
    trouble = outcome.trouble
    if trouble and trouble.kind == "exception" and trial.case.may_refuse:
        trouble = replace(trouble, kind="unsupported", message=f"mixed dtypes: {trouble.message}")
    if trouble and (trouble.stage == "forward" or trouble.kind == "crash"):
        return verdict_on(trouble)

    answer, findings = _comparable(trial.evaluation, outcome)
    verdict = trial.judge.verdict(answer, outcome.precision)
    failed = verdict.status is Status.FAIL
    if trouble and trouble.kind != "unsupported":
        findings += verdict_on(trouble).findings
    if findings:
        findings += verdict.findings if failed else ()
        return Verdict(
            status=Status.FAIL, findings=tuple(findings), note=verdict.note if failed else None
        )
    return verdict_on(trouble) if trouble and not failed else verdict


def _comparable(reference: Evaluation, outcome: Outcome) -> tuple[dict[str, Array], list[Finding]]:
    """The tensors whose values can be judged, and what is wrong in form."""
    names = reference.op.spec.outputs
    if len(outcome.outputs) != len(names):
        text = f"returned {len(outcome.outputs)} tensors, wanted {len(names)}: {', '.join(names)}"
        return {}, [Finding("forward", "missing", text)]
    tensors: dict[str, Array | None] = dict(zip(names, outcome.outputs, strict=True))
    answer, findings = {}, []
    # The call says what must come back, so that a backend cannot pass by leaving something out.
    shapes_fit = [y.shape for y in outcome.outputs] == [g.shape for g in reference.call.upstream]
    for name, buffer in reference.inputs.items():
        if buffer.is_state:
            base = outcome.state.get(name, buffer.base)
            tensors[name] = buffer.view(base)
            if _written_between(buffer, base):
                text = "memory between its elements was written"
                findings.append(Finding(name, "side-effect", text))
        elif buffer.needs_gradient and shapes_fit and not outcome.trouble:
            tensors[GRADIENT + name] = outcome.gradients.get(name)

    for name, got in tensors.items():
        shape, dtype = reference.shape(name), reference.dtypes[name]
        if got is None:
            # Autograd engines give no gradient where it is zero by construction.
            exact = reference.exact(name)
            if exact[np.isfinite(exact)].any():
                text = "the kernel gives no gradient (a forward-only one needs gradients=False)"
                findings.append(Finding(name, "missing", text))
        elif got.shape != shape:
            findings.append(Finding(name, "shape", f"got shape {got.shape}, wanted {shape}"))
        else:
            if got.dtype.name != dtype:
                findings.append(Finding(name, "dtype", f"got {got.dtype.name}, wanted {dtype}"))
            answer[name] = reference.through_lens(name, widened(got))
    return answer, findings


def _written_between(buffer: Buffer, after: Array) -> bool:
    restored = after.copy()
    buffer.view(restored)[...] = buffer.view()
    return restored.tobytes() != buffer.base.tobytes()
