"""Is a call's answer its own, whatever other calls and streams do around it?"""

from dataclasses import replace

import numpy as np

from opcheck.cases import ordeals
from opcheck.cases.data import make_inputs, make_upstream
from opcheck.cases.generate import generate_cases
from opcheck.cases.sparsity import find_entries, make_entry_mask
from opcheck.cases.views import refill
from opcheck.checks import guards, parity
from opcheck.checks.runs import PASSED, cut_short, explained, failure
from opcheck.checks.trial import Trial, worst
from opcheck.core.call import Buffer, Call, Executor
from opcheck.core.case import (
    AFTER_DATA,
    AFTER_DTYPE,
    AFTER_OPTION,
    AFTER_STRIDES,
    GUARDS,
    HELD,
    SIDE_STREAM,
    Case,
)
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name, round_to, to_float64
from opcheck.core.result import Status, Verdict
from opcheck.judge.bits import describe_differences
from opcheck.reference.definition import Op
from opcheck.reference.evaluation import Evaluation

_CHANGED = {
    AFTER_DATA: "other data in the same tensors",
    AFTER_STRIDES: "other strides over the same memory",
    AFTER_DTYPE: "another dtype in the same memory",
    AFTER_OPTION: "the same tensors and another option",
}
_STREAM_CAUSES = (
    "it is wrong on a side stream",
    "it is wrong behind a slow producer, so some of its work is not ordered on the current stream",
    "it is wrong while the default stream is held up, so it leaves some of its work there",
)


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    found = generate_cases(ordeals.memory, op.space, op.spec.name, dtype, level)
    return [case for case in found if case.other_dtype in (None, *op.spec.dtypes)]


def run(trial: Trial, backend: Executor) -> Verdict:
    runs = {GUARDS: guards.run, HELD: _held, SIDE_STREAM: _on_side_stream}
    return runs.get(str(trial.case.ordeal), _alternated)(trial, backend)


def _held(trial: Trial, backend: Executor) -> Verdict:
    call = trial.evaluation.call
    outcome = backend.execute(replace(call, ordeal="held", other=_with_other_data(trial)))
    if verdict := cut_short(trial, outcome, 3):
        return verdict
    first, held, interleaved = outcome.runs
    if changed := describe_differences(first, held, call):
        return failure("overwritten", changed, "a later call changed what this one had returned")
    if not describe_differences(first, interleaved, call):
        return PASSED
    verdict = parity.judged(trial, first)
    if verdict.status is Status.FAIL:
        return worst([verdict, parity.judged(trial, interleaved)])
    cause = "it is wrong when another call comes between its forward and its backward pass"
    return explained(parity.judged(trial, interleaved), cause)


def _alternated(trial: Trial, backend: Executor) -> Verdict:
    """The other call, this one, and both again. Only this one has a reference."""
    call, (kind, _, detail) = trial.evaluation.call, str(trial.case.ordeal).partition(".")
    other = _other_call(trial, kind, detail)
    outcome = backend.execute(replace(call, ordeal="alternating", other=other))
    if verdict := cut_short(trial, replace(outcome, further=outcome.further[:1]), 2):
        return verdict
    first, second, *others = outcome.runs
    judged = [first, second] if describe_differences(first, second, call) else [first]
    verdict = worst(parity.judged(trial, run) for run in judged)
    refusal = next((run.error for run in others if run.error and not run.outputs), None)
    if refusal and verdict.status is Status.PASS:
        note = f"the kernel does not take the call before it: {refusal.message}"
        return Verdict(status=Status.UNSUPPORTED, note=note)
    if verdict.status is not Status.FAIL:
        return verdict

    def diagnose() -> str:
        if parity.judged(trial, backend.execute(call)).status is Status.FAIL:
            return "it is wrong in a plain call too"
        return f"it is wrong after a call with {_CHANGED[kind]}: a cache or plan is stale"

    return replace(verdict, diagnose=diagnose)


def _on_side_stream(trial: Trial, backend: Executor) -> Verdict:
    call = trial.evaluation.call
    outcome = backend.execute(replace(call, ordeal="side_stream"))
    if verdict := cut_short(trial, outcome, 1 + len(_STREAM_CAUSES)):
        return verdict
    plain, *on_side = outcome.runs
    verdicts = [
        explained(parity.judged(trial, run), cause)
        for run, cause in reversed(list(zip(on_side, _STREAM_CAUSES, strict=True)))
        if describe_differences(plain, run, call)
    ]
    verdict = worst([PASSED, *verdicts])
    if (
        verdict.status is Status.FAIL
        and (alone := parity.judged(trial, plain)).status is Status.FAIL
    ):
        return worst([alone, replace(verdict, note=alone.note, diagnose=alone.diagnose)])
    return verdict


def _other_call(trial: Trial, kind: str, detail: str) -> Call:
    reference, case = trial.evaluation, trial.case
    call = reference.call
    if kind == AFTER_DATA:
        return _with_other_data(trial, detail)
    if kind == AFTER_OPTION:
        point = {name: value for name, value in case.params.items() if name != detail}
        usual = reference.op.space.case(case.op, case.dtype, point | {"gradients": case.gradients})
        other = Evaluation(reference.op, usual or case, reference.seed).call
        ours = {name: (b.shape, b.base.dtype) for name, b in call.buffers.items()}
        fitting = [n for n, b in other.buffers.items() if (b.shape, b.base.dtype) == ours.get(n)]
        return other.with_buffers({name: call.buffers[name] for name in fitting})
    dtype = detail or case.dtype
    if call.graph and detail:  # its graph is another too
        traced = reference.op.space.case(case.op, dtype, dict(case.params))
        return Evaluation(reference.op, traced or case, reference.seed).call
    buffers = {
        name: _dense(buffer, dtype if get_dtype_name(buffer.base.dtype) == case.dtype else None)
        for name, buffer in call.all_buffers.items()
    }
    return replace(call.with_buffers(buffers), dtype=dtype)


def _with_other_data(trial: Trial, only: str = "") -> Call:
    """In one argument, or else in all and in the upstream gradients."""
    call, case, seed = trial.evaluation.call, trial.case.bare, trial.evaluation.seed + 1
    buffers = make_inputs(case, seed)
    if case.is_given:  # the seed does not change them
        buffers = {name: _halved(buffer) for name, buffer in buffers.items()}
    for name, buffer in call.all_buffers.items():
        if buffer.entries and not case.is_given:
            buffers[name] = _moved_entries(buffer)
        elif name not in buffers:
            dtype = get_dtype_name(buffer.base.dtype)
            buffers[name] = make_upstream(case, seed, name, buffer.shape, dtype)
    chosen = {name: b for name, b in buffers.items() if only in ("", name.partition(".")[0])}
    return call.with_buffers(chosen)


def _moved_entries(buffer: Buffer) -> Buffer:
    """As many entries in other places, since a kept analysis may be known by their number."""
    assert buffer.entries is not None
    stored = np.roll(make_entry_mask(buffer.entries, buffer.shape), 1, 0)
    moved = refill(buffer, np.roll(buffer.view(), 1, 0))
    return replace(moved, entries=find_entries(buffer.entries.storage, stored))


def _dense(buffer: Buffer, dtype: str | None) -> Buffer:
    values = round_to(to_float64(buffer.view()), dtype) if dtype else buffer.view()
    return refill(buffer, values)


def _halved(buffer: Buffer) -> Buffer:
    dtype = get_dtype_name(buffer.base.dtype)
    return (
        replace(buffer, base=round_to(to_float64(buffer.base) / 2, dtype))
        if dtype in FLOAT_DTYPES
        else buffer
    )
