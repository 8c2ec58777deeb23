"""Finds the contract that would explain a failure, by running the case again as it would ask."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from operator import or_

from opcheck.cases.contracts import is_contiguous, list_aliased
from opcheck.cases.views import CONTIGUOUS, lay_out
from opcheck.checks import parity
from opcheck.checks.contracts import find_nonfinite, uses_side_stream
from opcheck.checks.guards import find_overwritten, list_overwritten
from opcheck.checks.trial import Trial
from opcheck.core.call import Buffer, Executor
from opcheck.core.case import ACCUMULATE, REPEAT, UPSTREAM, WRITE, Case
from opcheck.core.contract import Contract
from opcheck.core.result import Status, Verdict

# What a vector load needs.
_ALIGNMENT = 16
_STATED_MULTIPLE = re.compile(r"(?:multiples? of|divisible by|%) *(\d{1,4})\b")
_LEAF_WRITE = re.compile("leaf Variable that requires grad .* in-place")
_MAX_VOLUME = 2**18

# Runs the failed check on another trial.
Rerun = Callable[[Trial], Verdict]


def explain_failure(
    trial: Trial, verdict: Verdict, backend: Executor, rerun: Rerun
) -> Contract | None:
    """Return the least that a contract would have to say for this failure to go, if one could."""
    case = trial.case
    if case.graph or case.invalid or case.large or case.long or case.identity:
        return None
    overwritten = list_overwritten(verdict.findings)
    stated = Contract(overwrites=overwritten)
    if len(overwritten) == len(verdict.findings):
        return _name_arguments(stated)
    if any(finding.symptom == "varies" for finding in verdict.findings):
        return None  # a rerun may pass by chance

    def passes(*fields: Contract) -> bool:
        return _is_right(rerun(_impose(trial, reduce(or_, fields, stated))))

    views = _list_layout_fields(trial)
    fields = [*views, *_list_mode_fields(trial, backend, views), *_list_leaf_fields(trial, verdict)]
    if fields and passes(*fields):
        for field in list(fields):
            rest = [other for other in fields if other is not field]
            fields = rest if rest and passes(*rest) else fields
        return _name_arguments(reduce(or_, fields, stated))
    return _explain_by_removal(trial, verdict, backend, rerun)


def explain_lost_device(case: Case, verdict: Verdict) -> Contract | None:
    """Explain a crash after which nothing can be run again, if its message gives the cause."""
    if not any("misaligned" in finding.text for finding in verdict.findings):
        return None
    if offset := [name for name, layout in case.layouts.items() if layout == "offset"]:
        return Contract(aligned=dict.fromkeys(offset, _ALIGNMENT))
    return Contract(contiguous=list(case.layouts)) or None


def find_multiples(trial: Trial, steps: Iterable[int], rerun: Rerun) -> Contract | None:
    """Find the first step, and the sizes, at whose multiples the failing case passes."""
    reference, case = trial.evaluation, trial.case
    space = reference.op.space
    if case.device or not space.sizes.keys() <= case.params.keys():
        return None

    def passes(names: Sequence[str], step: int) -> bool:
        # An odd multiple, since an even one would pass for a kernel that needs twice the step.
        sizes = {name: step * (-(-case.params[name] // step) | 1) for name in names}
        point = {**case.params, **sizes, "variation": case.variation}
        if math.prod(point[name] for name in space.sizes) > _MAX_VOLUME:
            return False
        if (built := space.make_case(case.op, case.dtype, point)) is None or built.device:
            return False
        kept = ("values", "layouts", "gradients", "ordeal", "setting", "contract")
        other = replace(built, **{key: getattr(case, key) for key in kept})
        return _is_right(rerun(Trial(reference.op, other, reference.seed)))

    for step in steps:
        names = [
            name
            for name, size in space.sizes.items()
            if case.params[name] % step and not (space.is_given and size.usual % step)
        ]
        alone = ([name] for name in names)
        if found := next((each for each in alone if passes(each, step)), None):
            return Contract(multiple_of=dict.fromkeys(found, step))
        if names[1:] and passes(names, step):
            for name in list(names):
                rest = [other for other in names if other != name]
                names = rest if rest[1:] and passes(rest, step) else names
            return Contract(multiple_of=dict.fromkeys(names, step))
    return None


def _explain_by_removal(
    trial: Trial, verdict: Verdict, backend: Executor, rerun: Rerun
) -> Contract | None:
    """Try the fields that would remove the case, and leave no other with the same data."""
    case, symptoms = trial.case, {finding.symptom for finding in verdict.findings}
    if uses_side_stream(case) and _is_right(parity.run(trial, backend)):
        return Contract(default_stream=True)
    if list_aliased(case):
        return Contract(aliasing=False)
    if not all(x.size for x in case.operands.values()) and _may_be_removed(trial, "empty"):
        return Contract(empty=False)
    is_about_nan = symptoms & {"nonfinite", "exception"} and _may_be_removed(trial, "finite")
    if is_about_nan and find_nonfinite(trial):
        return Contract(finite=True)
    errors = (finding.text for finding in verdict.findings if finding.symptom == "exception")
    steps = {int(n) for text in errors for n in _STATED_MULTIPLE.findall(text)} - {0, 1}
    return find_multiples(trial, sorted(steps), rerun)


def _may_be_removed(trial: Trial, field: str) -> bool:
    """False if the field would remove the user's own call too, which no contract may."""
    case, space = trial.case, trial.evaluation.op.space
    if not case.is_given:
        return True
    if field == "finite":
        return not space.options.keys().isdisjoint(case.changed)
    own = space.make_case(case.op, case.dtype, {})
    return own is not None and all(x.size for x in own.operands.values())


def _list_mode_fields(trial: Trial, backend: Executor, views: list[Contract]) -> list[Contract]:
    """List what would give each pass of a gradient mode its own graph, and its own copies."""
    mode = trial.case.mode
    if mode not in (WRITE, ACCUMULATE, REPEAT):
        return []
    fields = [Contract(backward_once=True)] * (mode != REPEAT)
    # A kernel may copy a view, and overwrite only what comes contiguous.
    trials = [trial, _impose(trial, reduce(or_, views))] if views else [trial]
    overwritten = [name for each in trials for name in find_overwritten(each, backend)]
    return fields + [Contract(overwrites=overwritten)] * bool(overwritten)


def _list_leaf_fields(trial: Trial, verdict: Verdict) -> list[Contract]:
    """If autograd has refused a write to a leaf, list what would make each input writable."""
    if not any(_LEAF_WRITE.search(finding.text) for finding in verdict.findings):
        return []
    return [Contract(overwrites=[name]) for name in trial.case.grad_operands]


def _list_layout_fields(trial: Trial) -> list[Contract]:
    """List, for each argument that the case gives as a view, the field that forbids that view."""
    fields = {}
    for name, buffer in trial.evaluation.call.all_buffers.items():
        if (argument := name.partition(".")[0]) not in trial.case.layouts:
            continue
        if not is_contiguous(buffer.shape, buffer.strides):
            fields[argument] = Contract(contiguous=[argument])
        elif buffer.offset:
            fields.setdefault(argument, Contract(aligned={argument: _ALIGNMENT}))
    return list(fields.values())


def _impose(trial: Trial, fields: Contract) -> Trial:
    """Return the trial under a contract with these fields too. It keeps its values and judge."""
    named = fields.list_tensors()
    plain = {*named.get("contiguous", ()), *named.get("aligned", ())}
    layouts = {name: view for name, view in trial.case.layouts.items() if name not in plain}
    case = replace(trial.case, layouts=layouts, contract=trial.case.contract | fields)
    buffers = {
        name: _drop_view(name, buffer, case)
        for name, buffer in trial.evaluation.call.all_buffers.items()
        if name.partition(".")[0] in plain and not buffer.entries
    }
    other, reference = trial.with_case(case), copy(trial.evaluation)
    reference.case, reference.call = case.bare, reference.call.with_buffers(buffers)
    reference.inputs, other.evaluation = reference.call.buffers, reference
    return other


def _drop_view(name: str, buffer: Buffer, case: Case) -> Buffer:
    geometry = None if name.startswith(f"{UPSTREAM}.") else case.operands[name].geometry
    plain = lay_out(buffer.view(), geometry or CONTIGUOUS)
    return replace(buffer, base=plain.base, strides=plain.strides, offset=plain.offset)


def _name_arguments(contract: Contract) -> Contract:
    """Name whole arguments in `overwrites`, since the items of a list differ from case to case."""
    names = contract.list_tensors().get("overwrites", ())
    return replace(contract, overwrites=[name.partition(".")[0] for name in names])


def _is_right(verdict: Verdict) -> bool:
    """True for a pass, and for right outputs of a kernel that has no backward pass."""
    return verdict.status is Status.PASS or (bool(verdict.judged) and not verdict.findings)
