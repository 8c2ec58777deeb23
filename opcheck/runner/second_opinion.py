"""Asks a library about its own failure: in float64, and without its vendor kernels.

If that answer meets the reference's budget, the reference is right and the failing kernel is not.
"""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from opcheck.checks import parity
from opcheck.checks.determinism import find_variation
from opcheck.checks.trial import Trial
from opcheck.core.call import Buffer, Call, Outcome, Returned, Sparse
from opcheck.core.case import GRAPH, UPSTREAM
from opcheck.core.dtypes import FLOAT_DTYPES, get_dtype_name, round_to, to_float64
from opcheck.core.errors import UsageError
from opcheck.core.result import WRONG_STATUSES, Result, Status
from opcheck.core.steps import repeat_runs
from opcheck.reference.evaluation import Evaluation
from opcheck.runner.process import HUNG, BackendProcess


class Library(NamedTuple):
    """A third party's library, and the shipped backend that runs it with least vendor code."""

    name: str
    plain_backend: str


_PYTORCH = Library("PyTorch", "torch-cpu")
LIBRARIES = dict.fromkeys(("torch-cpu", "torch-cuda", "torch-compile"), _PYTORCH)
LIBRARIES["jax"] = Library("JAX", "jax")
# What two plain calls can speak to. They say nothing of guard bands, masks or captures.
_SYMPTOMS = ("value", "nonfinite", "shape", "dtype", "varies", "toggle", "exception", "crash")
# These may well be the machine's doing.
_EXHAUSTION = (HUNG, "out of memory", "Killed")


class SecondOpinion:
    """Reviews one backend's failures. A process starts at the first, so clean runs pay nothing."""

    def __init__(self, library: Library, timeout: float) -> None:
        self._library, self._timeout = library, timeout

    def review(self, result: Result, trial: Trial) -> Result:
        """Return the result, with `confirmed` and a note if it is a new failure."""
        if result.status not in WRONG_STATUSES or result.known:
            return result
        doubt = _rule_out(result, trial) or self._ask(trial)
        opening = f"second opinion: {self._library.name}'s float64 code, without vendor kernels,"
        note = f"{opening} {doubt or 'agrees with the reference'}"
        return replace(
            result, confirmed=not doubt, note="\n".join(filter(None, [result.note, note]))
        )

    @cached_property
    def _process(self) -> BackendProcess:
        process = BackendProcess(self._library.plain_backend)
        weakref.finalize(self, process.close)
        return process

    def _ask(self, trial: Trial) -> str | None:
        """Return why the library does not confirm the reference, or None if it does."""
        reference = trial.evaluation
        try:
            most_general = self._process.description.kernels(trial.case.op)[-1]
        except UsageError as error:
            return f"cannot be asked: {error}"
        call = replace(_widen_call(reference), kernel=most_general, steps=repeat_runs([None] * 2))
        outcome = self._process.execute(call, self._timeout)
        if outcome.error:
            return f"cannot make this call: {outcome.error.message.splitlines()[0]}"
        if find_variation(outcome.all_runs, call):
            return "does not repeat its own answer"
        verdict = parity.judge_outcome(trial, _narrow_outcome(outcome.all_runs[0], reference))
        if verdict.status in (Status.PASS, Status.INCONCLUSIVE):
            return None
        return "differs from the reference too, so either may be wrong"


def _rule_out(result: Result, trial: Trial) -> str | None:
    """Return why a second opinion would say nothing about this failure, if so."""
    is_plain = not (trial.case.invalid or trial.case.large or trial.case.long) and all(
        finding.symptom in _SYMPTOMS
        and not (finding.symptom == "crash" and any(map(finding.text.__contains__, _EXHAUSTION)))
        for finding in result.findings
    )
    return None if is_plain else "cannot speak to this kind of failure"


def _widen_call(reference: Evaluation) -> Call:
    """Return the same call, on the same values, in float64."""
    op, call, case = reference.op, reference.call, reference.case
    # A constant that is float32 beside any data is a scale, whose dtype is part of its format.
    scales = {*op.spec.rules.wide} & {*op.spec.rules.constants}
    kept = {name: buffer for name, buffer in call.buffers.items() if name in scales}
    wide = replace(
        call.with_buffers(_widen_buffers(call.all_buffers) | kept),
        dtype="float64" if call.dtype in FLOAT_DTYPES else call.dtype,
        initial_gradients=_widen_buffers(call.initial_gradients),
        identity=None,
    )
    traced = op.is_traced_per_dtype and op.space.make_case(case.op, "float64", dict(case.params))
    if traced:
        return replace(wide, arguments=wide.arguments | {GRAPH: traced.graph})
    return wide


def _widen_buffers(buffers: Mapping[str, Buffer]) -> dict[str, Buffer]:
    return {
        name: replace(b, base=to_float64(b.base))
        if get_dtype_name(b.base.dtype) in FLOAT_DTYPES
        else b
        for name, b in buffers.items()
    }


def _narrow_outcome(outcome: Outcome, reference: Evaluation) -> Outcome:
    """Round each tensor once, to the type that the original call gives it."""

    def narrow(name: str, tensor: Returned | None) -> Any:
        if isinstance(tensor, Sparse):
            return replace(tensor, values=narrow(name, tensor.values))
        return None if tensor is None else round_to(to_float64(tensor), reference.dtype(name))

    state = {}
    for name, after in outcome.state.items():
        buffer = reference.inputs[name]
        state[name] = buffer.base.copy()
        buffer.view(state[name])[...] = narrow(name, buffer.view(after))
    names = reference.outputs
    return Outcome(
        outputs=list(map(narrow, names, outcome.outputs)),
        gradients={name: narrow(name, g) for name, g in outcome.gradients.items()},
        second={
            key: narrow(key if isinstance(key, str) else f"{UPSTREAM}.{names[key]}", g)
            for key, g in outcome.second.items()
        },
        tangents={index: narrow(names[index], t) for index, t in outcome.tangents.items()},
        state=state,
    )
