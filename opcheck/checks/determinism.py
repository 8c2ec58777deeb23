"""Does the same call give the same bits?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point, Size, Space
from opcheck.checks import parity
from opcheck.checks.scenario import Scenario, list_long_points, register, vary_main_layout
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import PASSED, add_cause, is_refusal, make_failure
from opcheck.core.arrays import to_host
from opcheck.core.call import Call, Executor, Outcome
from opcheck.core.case import OFF
from opcheck.core.dtypes import to_float64
from opcheck.core.result import Status, Verdict
from opcheck.core.steps import (
    Backward,
    Forward,
    KeepBusy,
    Read,
    Release,
    Steps,
    Upload,
    name_extremes,
    repeat_runs,
    run_once,
)
from opcheck.core.toggles import DETERMINISTIC
from opcheck.judge.bits import describe_differences, name_tensors
from opcheck.reference.definition import Op

_BATCH_SIZE = 64
# A scan of one vector varies only once its blocks are too many to finish in order.
_VECTOR_LENGTH = 2**18 + 1
_DECLARE = (
    "If that is meant, list the op in the backend's `nondeterministic`, or give opcheck.check "
    "deterministic=False"
)


def find_variation(runs: list[Outcome], call: Call) -> dict[str, str]:
    """Describe each tensor in which some run differs from the first."""
    found: dict[str, str] = {}
    for run in reversed(runs[1:]):
        found |= describe_differences(runs[0], run, call)
    return found


def _list_vectors(generator: CaseGenerator) -> list[Point]:
    """List points whose operands are one long vector, which kernels spread over many blocks."""
    long = [name for name, size in generator.space.sizes.items() if size.most >= Size.most]
    points = (generator.minimum_sizes | {name: _VECTOR_LENGTH} for name in long)
    return [point for point in points if generator.count_largest(point) == _VECTOR_LENGTH]


@register
class Repeats(Scenario):
    """Three runs must agree. For an op that is declared to vary, only in deterministic mode."""

    name, check = "repeats", "determinism"
    steps = repeat_runs([None] * 3)
    when = "from run to run"  # completes "the bits vary"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        grow, bulk = generator.grow, generator.space.bulk
        # Lazy, since `quick` needs them in one dtype alone.
        varied = (grow(p, bulk // 3) for p in generator.cover(generator.options, "repeats"))
        yield [grow({}, bulk // 8), *(varied if generator.is_primary_dtype else ())]
        vectors = _list_vectors(generator) if generator.is_primary_dtype else []
        yield [grow({}, bulk, multiple=8), *list_long_points(generator), *varied, *vectors]
        others = [*vary_main_layout(generator, "full repeats"), *generator.isolated_options]
        yield [grow({}, 4 * bulk), *(grow(point, bulk // 4, multiple=8) for point in others)]

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        call = replace(self.make_call(trial), setting={DETERMINISTIC.name: None})
        usual, verdict = self.execute(call, trial, backend)
        if verdict:
            return verdict
        varying = find_variation(usual.all_runs, call)
        if usual.toggle_states.get(DETERMINISTIC.name) == "on":
            return self._judge_in_mode(varying, {})
        if not (varying or backend.may_vary):
            return PASSED
        observed = {"default": _summarise(varying)}
        if not backend.may_vary:
            verdict = make_failure("varies", varying, f"the bits vary {self.when}. {_DECLARE}")
            return replace(verdict, observed=observed)
        if DETERMINISTIC.name not in backend.toggles:
            return replace(PASSED, observed=observed)
        return self._run_in_mode(trial, backend, usual, observed)

    def _run_in_mode(
        self, trial: Trial, backend: Executor, usual: Outcome, observed: dict[str, str]
    ) -> Verdict:
        """Take the steps in deterministic mode, where a kernel must repeat or refuse."""
        call = replace(self.make_call(trial), setting={DETERMINISTIC.name: "1"})
        strict, verdict = self.execute(call, trial, backend)
        error = strict.all_runs[0].error
        if is_refusal(error) and error != usual.error:
            return replace(PASSED, observed=observed | {"deterministic": "refuses"})
        if verdict:
            return add_cause(verdict, "the call goes wrong in deterministic mode")
        return self._judge_in_mode(find_variation(strict.all_runs, call), observed)

    def _judge_in_mode(self, varying: dict[str, str], observed: dict[str, str]) -> Verdict:
        note = (
            f"the bits vary {self.when} in deterministic mode ({DETERMINISTIC.name}=1), where a "
            "kernel must repeat, or refuse with NotImplementedError"
        )
        verdict = make_failure("varies", varying, note) if varying else PASSED
        return replace(verdict, observed=observed | {"deterministic": _summarise(varying)})


def _summarise(varying: dict[str, str]) -> str:
    return f"varies: {', '.join(varying)}" if varying else "repeats"


@register
class Deterministic(Repeats):
    """Three runs in deterministic mode, whether or not the op is declared to vary."""

    name = "deterministic"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield [generator.grow({}, generator.space.bulk // 8)]
        yield []
        yield [generator.grow({}, 4 * generator.space.bulk)]

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        if DETERMINISTIC.name not in backend.toggles:
            return Verdict(status=Status.UNSUPPORTED, note="the backend has no deterministic mode")
        usual = backend.execute(replace(trial.evaluation.call, setting={DETERMINISTIC.name: None}))
        return parity.judge_incomplete(trial, usual) or self._run_in_mode(trial, backend, usual, {})


@register
class Fresh(Repeats):
    """One run in the backend's usual process, and one in a process that was started apart."""

    name, when = "fresh", "from process to process"
    steps, needs_process = (), True

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield [generator.grow({}, generator.space.bulk // 32, multiple=8)]
        yield []
        yield [generator.grow({}, generator.space.bulk)]


def _run_busy(run: str) -> Steps:
    return Upload(run), KeepBusy(), Forward(run), KeepBusy(), Backward(run), Read(run), Release(run)


@register
class Busy(Repeats):
    """One quiet run, and two beside another stream's work."""

    name, when = "busy", "while another stream keeps the device busy"
    steps = (*run_once("quiet"), *_run_busy("busy 1"), *_run_busy("busy 2"))

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield []
        yield [generator.grow({}, generator.space.bulk, multiple=8)]
        yield [generator.grow({}, 4 * generator.space.bulk)]


@register
class Batch(Scenario):
    """Reports whether a sample gives the same bits alone and in a batch.

    That is a property and no failure: most fast kernels choose their order of summation by size.
    """

    name, check = "batch", "determinism"
    steps = repeat_runs([None] * 2)

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        if generator.space.batching is None:
            return
        yield []
        tiling, options = generator.space.batching

        def count_samples(point: Point) -> int:
            case = generator.make_case(point)
            operands = case.operands.items() if case else ()
            return next(
                (o.shape[t.axes[0]] for name, o in operands if (t := tiling.find_tile(name))), 0
            )

        point = generator.grow(options, generator.space.bulk, multiple=8) | {"gradients": OFF}
        shrunk = (point | {name: 1} for name in generator.space.sizes)
        yield sorted(filter(count_samples, (point, *shrunk)), key=count_samples)[:1]

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        call, batching = trial.evaluation.call, trial.evaluation.op.space.batching
        assert batching is not None
        alone, verdict = self.execute(self.make_call(trial), trial, backend)
        if verdict:
            return verdict
        if find_variation(alone.all_runs, call):
            return Verdict(status=Status.INCONCLUSIVE, note="the sample varies even by itself")
        tiling = replace(batching[0], elements=(), counts=(_BATCH_SIZE,), is_large=False)
        batch = backend.execute(replace(call, tiling=tiling))
        if verdict := parity.judge_incomplete(trial, batch, name_extremes(_BATCH_SIZE)):
            return verdict
        same = all(
            np.array_equal(to_float64(to_host(a)), to_float64(b), equal_nan=True)  # type: ignore[arg-type]
            for extreme in batch.all_runs
            for a, b in zip(alone.runs["1"].outputs, extreme.outputs, strict=False)
        )
        return replace(PASSED, observed={"batch": "invariant" if same else "not invariant"})


@register
class Seeded(Scenario):
    """A random call must repeat under the same seed, and draw a new mask without one."""

    name, check = "seeded", "determinism"

    def get_space(self, op: Op) -> Space | None:
        return op.random_space

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield [generator.grow({}, generator.space.bulk // 4, multiple=8)]

    def list_steps(self, seed: int) -> Steps:
        seeded = run_once("seeded", seed=seed) + run_once("seeded again", seed=seed)
        return seeded + run_once("unseeded") + run_once("unseeded again")

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        call = replace(trial.evaluation.call, steps=self.list_steps(trial.evaluation.seed % 2**31))
        outcome, verdict = self.execute(call, trial, backend)
        if verdict:
            return verdict
        output, shows_masks = call.op.outputs[0], trial.evaluation.op.shows_masks
        masks = {
            name: to_float64(name_tensors(run, call).get(output, np.zeros(0))) == 0
            for name, run in outcome.runs.items()
        }
        varying = describe_differences(outcome.runs["seeded"], outcome.runs["seeded again"], call)
        if backend.may_vary and not shows_masks:
            varying = {name: text for name, text in varying.items() if name.startswith(output)}
        elif backend.may_vary and np.array_equal(masks["seeded"], masks["seeded again"]):
            varying = {}
        if varying:
            return make_failure("varies", varying, "the same seed gives other results")
        del masks["seeded"]  # each of the others must differ from the one before it
        if shows_masks and any(np.array_equal(*pair) for pair in pairwise(masks.values())):
            text = "a call with no new seed drops the same values again"
            return make_failure("randomness", {output: text})
        return PASSED


@register
class SeededFresh(Seeded):
    """A random call must repeat under the same seed in another process."""

    name, needs_process = "seeded_fresh", True

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield []
        yield from super().list_points(generator)

    def list_steps(self, seed: int) -> Steps:
        return run_once("seeded", seed=seed)
