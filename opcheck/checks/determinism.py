"""Does the same call give the same bits?"""

from dataclasses import replace

import numpy as np

from opcheck.cases import ordeals
from opcheck.cases.generate import generate_cases
from opcheck.checks.runs import PASSED, cut_short, explained, failure, is_refusal, variation
from opcheck.checks.trial import Trial
from opcheck.core.call import Call, Executor, Outcome
from opcheck.core.case import BATCH, BUSY, FRESH, REPEATS, SEEDED, SEEDED_FRESH, STRICT, Case
from opcheck.core.dtypes import to_float64
from opcheck.core.result import Status, Verdict
from opcheck.core.toggles import DETERMINISTIC
from opcheck.judge.bits import name_tensors
from opcheck.reference.definition import Op

ORDEALS = (REPEATS, STRICT, BUSY, FRESH, BATCH, SEEDED, SEEDED_FRESH)
_RUNS = 3
_SAMPLES = 64
_WHEN = {
    REPEATS: "from run to run",
    STRICT: "from run to run",
    BUSY: "while another stream keeps the device busy",
    FRESH: "from process to process",
}
_DECLARE = (
    "If that is meant, list the op in the backend's `nondeterministic`, or give opcheck.check "
    "deterministic=False"
)


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    name = op.spec.name
    random = generate_cases(ordeals.seeded, op.probes, name, dtype, level) if op.probes else []
    return generate_cases(ordeals.determinism, op.space, name, dtype, level) + random


def needs_process(case: Case) -> bool:
    return case.ordeal in (FRESH, SEEDED_FRESH)


def run(trial: Trial, backend: Executor) -> Verdict:
    if trial.case.ordeal == BATCH:
        return _batch_invariance(trial, backend)
    if trial.case.ordeal in (SEEDED, SEEDED_FRESH):
        return _seeded(trial, backend)
    return _repeated(trial, backend)


def _repeated(trial: Trial, backend: Executor) -> Verdict:
    call, ordeal = trial.evaluation.call, str(trial.case.ordeal)
    has_mode = DETERMINISTIC.name in backend.toggles
    if ordeal == STRICT and not has_mode:
        return Verdict(status=Status.UNSUPPORTED, note="the backend has no deterministic mode")
    count = 2 if needs_process(trial.case) else _RUNS
    usual_count = 1 if ordeal == STRICT else count
    usual = _runs(trial, backend, usual_count, mode=None)
    if verdict := cut_short(trial, usual, usual_count):
        return verdict
    observed = {}
    if ordeal != STRICT:
        varying = variation(usual.runs, call)
        if usual.switches.get(DETERMINISTIC.name) == "on":
            return _in_deterministic_mode(varying, _WHEN[ordeal], {})
        if varying or backend.may_vary:
            observed["default"] = f"varies: {', '.join(varying)}" if varying else "repeats"
        if varying and not backend.may_vary:
            verdict = failure("varies", varying, f"the bits vary {_WHEN[ordeal]}. {_DECLARE}")
            return replace(verdict, observed=observed)
        if not (backend.may_vary and has_mode):
            return replace(PASSED, observed=observed or None)

    strict = _runs(trial, backend, count, mode="1")
    if is_refusal(strict.error) and strict.error != usual.error:
        return replace(PASSED, observed=observed | {"deterministic": "refuses"})
    if verdict := cut_short(trial, strict, count):
        return explained(verdict, "the call goes wrong in deterministic mode")
    return _in_deterministic_mode(variation(strict.runs, call), _WHEN[ordeal], observed)


def _in_deterministic_mode(varying: dict[str, str], when: str, observed: dict[str, str]) -> Verdict:
    if not varying:
        return replace(PASSED, observed=observed | {"deterministic": "repeats"})
    note = (
        f"the bits vary {when} in deterministic mode ({DETERMINISTIC.name}=1), where a kernel "
        "must repeat, or refuse with NotImplementedError"
    )
    observed = observed | {"deterministic": f"varies: {', '.join(varying)}"}
    return replace(failure("varies", varying, note), observed=observed)


def _runs(trial: Trial, backend: Executor, count: int, mode: str | None) -> Outcome:
    call = replace(trial.evaluation.call, setting={DETERMINISTIC.name: mode})
    if needs_process(trial.case):
        return _in_two_processes(call, backend)
    ordeal = "busy" if trial.case.ordeal == BUSY else None
    return backend.execute(replace(call, seeds=(None,) * count, ordeal=ordeal))


def _in_two_processes(call: Call, backend: Executor) -> Outcome:
    first = backend.execute(call)
    if first.error and first.error.stage == "forward":
        return first
    return replace(first, further=[backend.execute(replace(call, fresh=True))])


def _seeded(trial: Trial, backend: Executor) -> Verdict:
    call, seed = trial.evaluation.call, trial.evaluation.seed % 2**31
    if needs_process(trial.case):
        outcome, count = _in_two_processes(replace(call, seeds=(seed,)), backend), 2
    else:
        outcome, count = backend.execute(replace(call, seeds=(seed, seed, None, None))), 4
    if verdict := cut_short(trial, outcome, count):
        return verdict
    name = call.op.outputs[0]
    masks = [
        to_float64(name_tensors(run, call).get(name, np.zeros(0))) == 0 for run in outcome.runs
    ]
    varying = variation(outcome.runs[:2], call)
    if backend.may_vary and call.graph:
        varying = {tensor: text for tensor, text in varying.items() if tensor.startswith(name)}
    elif backend.may_vary and np.array_equal(masks[0], masks[1]):
        varying = {}
    if varying:
        return failure("varies", varying, "the same seed gives other results")
    if not call.graph and any(map(np.array_equal, masks[1:], masks[2:])):
        return failure("randomness", {name: "a call with no new seed drops the same values again"})
    return PASSED


def _batch_invariance(trial: Trial, backend: Executor) -> Verdict:
    """A property, and no failure: most fast kernels choose their order of summation by size."""
    call, batching = trial.evaluation.call, trial.evaluation.op.space.batching
    assert batching is not None
    alone = backend.execute(replace(call, seeds=(None, None)))
    if verdict := cut_short(trial, alone, 2):
        return verdict
    if variation(alone.runs, call):
        return Verdict(status=Status.INCONCLUSIVE, note="the sample varies even by itself")
    tiling = replace(batching[0], elements=(), counts=(_SAMPLES,), is_large=False)
    batch = backend.execute(replace(call, tiling=tiling))
    if verdict := cut_short(trial, batch, 2):
        return verdict
    same = all(
        np.array_equal(to_float64(a), to_float64(b), equal_nan=True)  # type: ignore[arg-type]
        for end in batch.runs
        for a, b in zip(alone.outputs, end.outputs, strict=False)
    )
    return replace(PASSED, observed={"batch": "invariant" if same else "not invariant"})
