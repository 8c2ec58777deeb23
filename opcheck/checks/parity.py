"""Do the outputs, gradients and updated state agree with the reference?"""

from dataclasses import replace

import numpy as np

from opcheck.cases.generate import generate_parity_cases
from opcheck.cases.sparsity import densify
from opcheck.checks.evidence import record_evidence
from opcheck.checks.trial import Trial, verdict_on
from opcheck.core.call import Executor, Outcome, Returned, Sparse
from opcheck.core.case import SECOND, UPSTREAM, Case
from opcheck.core.dtypes import Array, get_dtype_name, to_float64
from opcheck.core.operand import DENSE
from opcheck.core.result import GRADIENT, SECOND_GRADIENT, Finding, Status, Verdict
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    return generate_parity_cases(op.space, op.spec.name, dtype, level)


def run(trial: Trial, backend: Executor) -> Verdict:
    return judged(trial, backend.execute(trial.evaluation.call))


def run_with_evidence(trial: Trial, backend: Executor) -> Verdict:
    """Run the case, and name the tensors that it judged."""
    outcome = backend.execute(trial.evaluation.call)
    return record_evidence(judged(trial, outcome), trial, outcome)


def judged(trial: Trial, outcome: Outcome) -> Verdict:
    error = outcome.error
    if error and error.kind == "exception" and trial.case.may_refuse:
        error = replace(error, kind="unsupported", message=f"mixed dtypes: {error.message}")
    if error and (error.stage == "forward" or error.kind == "crash"):
        return verdict_on(error)

    answer, findings = comparable(trial.evaluation, outcome)
    verdict = trial.judge.verdict(answer, outcome.precision)
    failed = verdict.status is Status.FAIL
    if error and error.kind != "unsupported":
        findings += verdict_on(error).findings
    if findings:
        findings += verdict.findings if failed else ()
        whole = Verdict(status=Status.FAIL, findings=tuple(findings), diagnose=verdict.diagnose)
    elif error and not failed:
        whole = verdict_on(error)
    else:
        return verdict
    return replace(whole, unjudged=verdict.unjudged)


def comparable(reference: Evaluation, outcome: Outcome) -> tuple[dict[str, Array], list[Finding]]:
    """The tensors whose values can be judged, and what is wrong in form."""
    names = reference.outputs
    if len(outcome.outputs) != len(names):
        text = f"returned {len(outcome.outputs)} tensors, wanted {len(names)}: {', '.join(names)}"
        return {}, [Finding("forward", "missing", text)]
    answer, findings = {}, _side_effects(reference, outcome)
    sparse = reference.op.sparse_results(reference.case)
    for name, got in _due(reference, outcome).items():
        shape, dtype = reference.shape(name), reference.dtype(name)
        if got is None:
            # Autograd engines give no gradient where it is zero by construction.
            exact = reference.exact(name)
            if exact[np.isfinite(exact)].any():
                text = "the kernel gives no gradient (a forward-only one needs gradients=False)"
                findings.append(Finding(name, "missing", text))
            continue
        if got.shape != shape:
            findings.append(Finding(name, "shape", f"got shape {got.shape}, wanted {shape}"))
            continue
        storage, values = (
            (got.entries.storage, got.values) if isinstance(got, Sparse) else (DENSE, got)
        )
        # A gradient may come in any storage, unless the call asks for one.
        if storage != (wanted := sparse.get(name, DENSE if name in names else storage)):
            findings.append(Finding(name, "storage", f"got {storage} storage, wanted {wanted}"))
        if get_dtype_name(values.dtype) != dtype:
            findings.append(Finding(name, "dtype", f"got {values.dtype.name}, wanted {dtype}"))
        try:
            dense = densify(got) if isinstance(got, Sparse) else to_float64(got)
        except ValueError:
            findings.append(Finding(name, "storage", "its indices lie outside its shape"))
        else:
            answer[name] = reference.project(name, dense)
    return answer, findings


def _due(reference: Evaluation, outcome: Outcome) -> dict[str, Returned | None]:
    """The call says what must come back, so that a backend cannot pass by leaving something out."""
    names, upstream = reference.outputs, reference.call.upstream
    tensors: dict[str, Returned | None] = dict(zip(names, outcome.outputs, strict=True))
    for name, buffer in reference.inputs.items():
        if buffer.is_state:
            tensors[name] = buffer.view(outcome.state.get(name, buffer.base))
    shapes_fit = [y.shape for y in outcome.outputs] == list(map(reference.shape, names))
    if upstream and shapes_fit and not outcome.error:
        learning = reference.case.grad_operands
        tensors |= {GRADIENT + name: outcome.gradients.get(name) for name in learning}
        if reference.case.gradients == SECOND:
            keys: dict[str | int, str] = {name: name for name in learning}
            keys |= {i: f"{UPSTREAM}.{name}" for i, name in enumerate(names) if upstream[i]}
            tensors |= {
                SECOND_GRADIENT + name: outcome.second.get(key) for key, name in keys.items()
            }
    return tensors


def _side_effects(reference: Evaluation, outcome: Outcome) -> list[Finding]:
    findings = []
    for name, buffer in reference.inputs.items():
        if buffer.is_state and buffer.written_outside(outcome.state.get(name, buffer.base)).size:
            findings.append(Finding(name, "side-effect", "memory between its elements was written"))
        if not buffer.needs_gradient and outcome.gradients.get(name) is not None:
            findings.append(
                Finding(GRADIENT + name, "side-effect", "a frozen input got a gradient")
            )
    return findings
