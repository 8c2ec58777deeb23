"""Records which tensors a parity case could have shown to be wrong. Coverage adds these up."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from opcheck.checks.trial import Trial, list_due_tensors
from opcheck.core.arrays import Array
from opcheck.core.call import FORWARD_ONLY, Call, ExecutionError, Outcome
from opcheck.core.case import ON, ORDINARY
from opcheck.core.coverage import BACKWARD_CAUSES
from opcheck.core.dtypes import (
    FORMATS,
    all_finite,
    any_nonzero,
    get_dtype_name,
    max_magnitude,
    max_or_zero,
)
from opcheck.core.result import (
    GRADIENT,
    SECOND_GRADIENT,
    TANGENT,
    UNCHECKED_STATUSES,
    Status,
    Unjudged,
    Verdict,
)
from opcheck.judge.pieces import split_alike
from opcheck.reference.evaluation import Evaluation

# Far above float64's noise, and far below any gradient that matters beside the largest one.
_RESIDUE = FORMATS["float64"].unit ** 0.5
# What autograd raises, as a NotImplementedError, for a Function that has only a forward pass.
_NO_BACKWARD_METHOD = "must implement either the backward or vjp method"


def record_evidence(verdict: Verdict, trial: Trial, outcome: Outcome) -> Verdict:
    """Return the parity verdict with its `judged` and `unjudged` filled in."""
    reference, wrong = trial.evaluation, {finding.tensor for finding in verdict.findings}
    # A known issue may excuse these in every case, and their values were never seen.
    uncompared = {f.tensor for f in verdict.findings if f.symptom in ("missing", "shape")}
    judged, unjudged = dict[str, None](), dict[str, Unjudged]()
    call_obstacle = _find_call_obstacle(verdict, outcome.error)
    gradient_obstacle = call_obstacle or _find_gradient_obstacle(outcome.error)
    get_exact = partial(trial.judge.exact, precision=outcome.precision)
    is_declined = call_obstacle is Unjudged.DECLINED
    for name in _list_essential_tensors(reference) if is_declined else list_due_tensors(reference):
        obstacle = gradient_obstacle if name.startswith(GRADIENT) else call_obstacle
        exact, label = get_exact(name), _strip_list_index(name, reference)
        cause = obstacle or (verdict.unjudged or {}).get(name)
        if name in uncompared:
            unjudged[label] = Unjudged.RAISED
        elif name in wrong and _is_informative(exact, reference.dtype(name)):
            judged[label] = None
        elif cause == Unjudged.UNDEFINED or _is_undefined(name, get_exact, reference):
            # Hard values are meant to leave the domain, so such a case owes no such tensor.
            if obstacle or reference.case.values == ORDINARY:
                unjudged[label] = obstacle or Unjudged.UNDEFINED
        elif cause == Unjudged.ZEROS_PASS and _cancels_to_zero(name, trial, outcome):
            judged[label] = None
        elif cause and (not obstacle or _is_informative(exact, reference.dtype(name))):
            unjudged[label] = cause
        elif not cause and _is_informative(exact, reference.dtype(name)):
            judged[label] = None
        elif not cause and exact.size and _has_zero_input(reference):
            unjudged[label] = Unjudged.ZERO_INPUT
    rest = {label: cause for label, cause in unjudged.items() if label not in judged}
    # A call that the user never made, such as one with another flag, owes none of its tensors.
    if reference.case.is_given and reference.case.may_refuse:
        rest = {}
    return replace(verdict, judged=tuple(judged), unjudged=rest or None)


def record_mode_evidence(
    verdict: Verdict, trial: Trial, outcome: Outcome, execute: Callable[[Call], Outcome]
) -> Verdict:
    """Record the evidence of a case of `modes` or `second`, unless only its mode was declined.

    A kernel that cannot accumulate, or differentiate twice, may well have a backward pass.
    """
    if _find_gradient_obstacle(outcome.error) in BACKWARD_CAUSES:
        reference = trial.evaluation
        plain = Evaluation(reference.op, replace(reference.case, gradients=ON), reference.seed)
        if not execute(plain.call).error:
            return verdict
    return record_evidence(verdict, trial, outcome)


def record_backward_evidence(verdict: Verdict, trial: Trial, outcome: Outcome) -> Verdict:
    """Record which gradients the kernel gave to a check that asks its own question of them."""
    reference, runs = trial.evaluation, outcome.all_runs
    error = runs[-1].error  # an earlier run may be of another call
    obstacle = _find_call_obstacle(verdict, error) or _find_gradient_obstacle(error)
    is_declined = obstacle is Unjudged.DECLINED
    given = {GRADIENT + n for run in runs for n, g in run.gradients.items() if g is not None}
    judged, unjudged = dict[str, None](), dict[str, Unjudged]()
    due = _list_essential_tensors(reference) if is_declined else list_due_tensors(reference)
    for name in (name for name in due if name.startswith(GRADIENT)):
        label = _strip_list_index(name, reference)
        if name in given and not obstacle:
            judged |= {} if verdict.status in UNCHECKED_STATUSES else {label: None}
        elif verdict.status is Status.CRASH:  # the reference's device may be lost too
            unjudged[label] = Unjudged.RAISED
        elif _is_informative(trial.judge.exact(name, outcome.precision), reference.dtype(name)):
            unjudged[label] = obstacle or Unjudged.NO_BACKWARD
    if unjudged and not (verdict.note or verdict.findings):
        verdict = replace(verdict, note=error.message if error else "the kernel gives no gradient")
    return replace(verdict, judged=tuple(judged), unjudged=unjudged or None)


def _list_essential_tensors(reference: Evaluation) -> list[str]:
    """List the first result and the usual call's first gradient, which every form of an op has.

    A kernel may decline a whole form, such as a tensor exponent, and then owes none of its tensors.
    """
    first, *others = list_due_tensors(reference)
    case = reference.case
    usual = case if case.is_given else reference.op.space.make_case(case.op, case.dtype, {}) or case
    gradients = [GRADIENT + name for name in usual.grad_operands[:1]]
    return [first, *(name for name in gradients if name in others)]


def _strip_list_index(name: str, reference: Evaluation) -> str:
    """Name the items of a list argument together, since its length varies from case to case."""
    stem = name.rpartition(".")[0]
    argument = reference.case.arguments.get(
        stem.removeprefix(SECOND_GRADIENT).removeprefix(GRADIENT)
    )
    return stem if isinstance(argument, list) else name


def _find_call_obstacle(verdict: Verdict, error: ExecutionError | None) -> Unjudged | None:
    """Return what kept all of the call's tensors from being compared."""
    if error and error.stage == "forward" and verdict.status is Status.UNSUPPORTED:
        return Unjudged.DECLINED
    is_malformed = any(f.tensor == "forward" or f.symptom == "shape" for f in verdict.findings)
    return Unjudged.RAISED if is_malformed or verdict.status is Status.CRASH else None


def _find_gradient_obstacle(error: ExecutionError | None) -> Unjudged | None:
    """Return what kept the gradients from being compared, after a complete forward pass."""
    if error is None:
        return None
    if error == FORWARD_ONLY:
        return Unjudged.FORWARD_ONLY
    if error.kind != "unsupported":
        return Unjudged.RAISED
    is_absent = _NO_BACKWARD_METHOD in error.message
    return Unjudged.NO_BACKWARD_METHOD if is_absent else Unjudged.NO_BACKWARD


def _is_undefined(name: str, get_exact: Callable[[str], Array], reference: Evaluation) -> bool:
    """True if any answer passes in half of a gradient, or another tensor is NaN throughout.

    In a user's reference one NaN is enough, if it arises between a finite input and sound outputs.
    """
    if all_finite(exact := get_exact(name)):
        return False
    if not name.startswith(GRADIENT):
        return not any_nonzero(~np.isnan(exact))
    if 2 * int(np.count_nonzero(np.isfinite(exact))) <= exact.size:
        return True
    if not reference.op.has_torch_reference or name.startswith((SECOND_GRADIENT, TANGENT)):
        return False
    if any(any_nonzero(np.isnan(get_exact(each))) for each in reference.outputs):
        return False
    given = reference.inputs[name.removeprefix(GRADIENT)].view()
    pieces = split_alike(exact, reference.dtype(name), given)
    return any(any_nonzero(np.isnan(wanted) & np.isfinite(own)) for wanted, own in pieces)


def _has_zero_input(reference: Evaluation) -> bool:
    """True if the user gave a floating-point input of zeros, which can hide any factor."""
    return reference.case.is_given and any(
        get_dtype_name(x.dtype) in FORMATS and x.size > 1 and not any_nonzero(x != 0)
        for x in (buffer.view() for buffer in reference.inputs.values())
    )


def _is_informative(exact: Array, dtype: str) -> bool:
    """False if filling the tensor with zeros or with ones is the right answer."""
    form = FORMATS.get(dtype)
    first = exact.item(0) if exact.size else 0
    if form and abs(first) > form.tiny and abs(first - 1) > 2 * form.unit:
        return True  # most tensors need no pass over their elements
    beside_zero = beside_one = False
    for (piece,) in split_alike(exact, dtype):
        rounded = form.round(piece) if form else piece
        is_number = ~np.isnan(rounded)
        beside_zero = beside_zero or any_nonzero(is_number & (rounded != 0))
        beside_one = beside_one or any_nonzero(is_number & (rounded != 1))
        if beside_zero and beside_one:
            return True
    return False


def _cancels_to_zero(name: str, trial: Trial, outcome: Outcome) -> bool:
    """True for a gradient that is zero by construction, such as a bias's before a batch norm.

    The float64 reference leaves a residue there, which a float64 budget cannot tell from zero.
    """
    if not name.startswith(GRADIENT) or trial.evaluation.dtype(name) != "float64":
        return False
    gradients = (GRADIENT + each for each in trial.evaluation.case.grad_operands)
    largest = max(max_magnitude(trial.judge.exact(each, outcome.precision)) for each in gradients)
    return max_or_zero(trial.judge.allowed(name, outcome.precision)) < _RESIDUE * largest
