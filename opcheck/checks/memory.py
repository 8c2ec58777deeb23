"""Is a call's answer its own, whatever other calls and streams do around it?

These are the scenarios of the check `memory`, beside the one in `guards.py`.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opcheck.cases.data import make_inputs, make_upstream, scale_to
from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point, Space
from opcheck.cases.sparsity import find_entries, make_entry_mask
from opcheck.cases.views import refill
from opcheck.checks import parity
from opcheck.checks.scenario import Scenario, register
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import PASSED, add_cause, combine_verdicts, make_failure
from opcheck.core.call import Buffer, Call, Executor, Outcome
from opcheck.core.case import OFF, Case, substitute
from opcheck.core.clues import Diagnosis
from opcheck.core.dtypes import (
    DEFAULT_FLOATS,
    DEFAULT_INTEGERS,
    FLOAT_DTYPES,
    get_dtype_name,
)
from opcheck.core.result import Status, Verdict
from opcheck.core.steps import (
    Backward,
    DelayInputs,
    Forward,
    Read,
    RunStalled,
    TimeLaunch,
    Upload,
    UseSideStream,
    run_once,
)
from opcheck.judge.bits import describe_differences
from opcheck.reference.evaluation import Evaluation

_STREAM_CAUSES = {
    "stalled": "it is wrong while the default stream is held up, "
    "so it leaves some of its work there",
    "late": "it is wrong behind a slow producer, "
    "so some of its work is not ordered on the current stream",
    "side": "it is wrong on a side stream",
}


@register
class Held(Scenario):
    """Results are read again after later calls, and another call comes between the two passes."""

    name, check = "held", "memory"
    steps = (
        *(Upload("first"), Upload("interleaved"), Upload("other", "other")),
        *(Forward("first"), Backward("first"), Read("first")),
        *(Forward("interleaved"), Forward("other"), Backward("other")),
        Read("first", name="held"),
        *(Backward("interleaved"), Read("interleaved")),
    )

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield [{}]
        yield [generator.option_cover[0]]
        yield generator.cover(generator.options, "full memory")

    def make_call(self, trial: Trial) -> Call:
        return replace(super().make_call(trial), others={"other": _change_data(trial)})

    def judge(self, trial: Trial, outcome: Outcome) -> Verdict:
        call, runs = trial.evaluation.call, outcome.runs
        if changed := describe_differences(runs["first"], runs["held"], call):
            note = "a later call changed what this one had returned"
            return make_failure("overwritten", changed, note)
        if not describe_differences(runs["first"], runs["interleaved"], call):
            return PASSED
        first = parity.judge_outcome(trial, runs["first"])
        interleaved = parity.judge_outcome(trial, runs["interleaved"])
        if first.status is Status.FAIL:
            return combine_verdicts([first, interleaved])
        cause = "it is wrong when another call comes between its forward and its backward pass"
        return add_cause(interleaved, cause)


class _Alternation(Scenario):
    """Another call, this one, and both again, all in the same memory. Finds stale caches.

    change: what the other call differs in, for the failure's cause.
    """

    check = "memory"
    change: str
    steps = (
        *run_once("other 1", "other", "reused"),
        *run_once("1", memory="reused"),
        *run_once("other 2", "other", "reused"),
        *run_once("2", memory="reused"),
    )

    def name_variant(self, variant: str) -> Point:
        """Return the part of a point that selects a variant of this scenario."""
        return {"ordeal": f"{self.name}.{variant}"}

    def get_variant(self, case: Case) -> str:
        return str(case.ordeal).partition(".")[2]

    def make_other_call(self, trial: Trial, variant: str) -> Call:
        raise NotImplementedError

    def judge_other_call(self, trial: Trial, other: Call, outcome: Outcome) -> Verdict | None:
        """Return a failure of the other call. It has no reference, so it is rarely judged."""
        return None

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        call = trial.evaluation.call
        other = self.make_other_call(trial, self.get_variant(trial.case))
        outcome = backend.execute(replace(call, steps=self.steps, others={"other": other}))
        if verdict := parity.judge_incomplete(trial, outcome, ("1", "2")):
            return verdict
        first, second = outcome.runs["1"], outcome.runs["2"]
        distinct = [first, second] if describe_differences(first, second, call) else [first]
        verdict = combine_verdicts(parity.judge_outcome(trial, run) for run in distinct)
        if verdict.status is Status.PASS:
            verdict = self.judge_other_call(trial, other, outcome) or verdict
        refusal = next((r.error for r in outcome.all_runs if r.error and not r.outputs), None)
        if refusal and verdict.status is Status.PASS:
            note = f"the kernel does not take the call before it: {refusal.message}"
            return Verdict(status=Status.UNSUPPORTED, note=note)
        if verdict.status is not Status.FAIL:
            return verdict

        def diagnose() -> Diagnosis:
            if parity.run(trial, backend).status is Status.FAIL:
                return Diagnosis("it is wrong in a plain call too")
            return Diagnosis(
                f"it is wrong after a call with {self.change}: a cache or plan is stale"
            )

        return replace(verdict, diagnose=diagnose)


@register
class AfterData(_Alternation):
    """The other call has new data, in all tensors or only in the argument that a variant names."""

    name, change = "after_data", "other data in the same tensors"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        usual = generator.make_case({})
        names = dict.fromkeys(name.partition(".")[0] for name in (usual.operands if usual else ()))
        arguments = [name for name in names if f"@{name}" in generator.layouts]
        each = [self.name_variant(name) for name in arguments if len(names) > 1]
        # Inference keeps packed weights and folded statistics.
        inference = [point | {"gradients": OFF} for point in each if generator.grad_arguments]
        yield [{}, *[*each, *inference] * generator.is_primary_dtype]
        yield [*each, *generator.option_cover, *inference]
        yield generator.cover(generator.options, "full memory")

    def make_other_call(self, trial: Trial, variant: str) -> Call:
        return _change_data(trial, only=variant)

    def judge_other_call(self, trial: Trial, other: Call, outcome: Outcome) -> Verdict | None:
        """Judge outputs that all-new data leaves as they were.

        Every case on a user's values has the same data, so an earlier one may have filled a cache
        with this call's answer. Then only the other call is wrong.
        """
        case, own, theirs = trial.case, outcome.runs["2"], outcome.runs.get("other 2")
        if not (case.is_given and theirs and theirs.outputs) or self.get_variant(case):
            return None
        if describe_differences(
            Outcome(outputs=own.outputs), Outcome(outputs=theirs.outputs), other
        ):
            return None
        reference, given = trial.evaluation, other.without_gradients().buffers
        forward = Trial(reference.op, case.without_gradients(), reference.seed, given=given)
        verdict = parity.judge_outcome(forward, replace(theirs, gradients={}, error=None))
        return verdict if verdict.status is Status.FAIL else None


@register
class AfterDtype(_Alternation):
    """The other call has the same values, contiguous, in the dtype that the variant names."""

    name, change = "after_dtype", "another dtype in the same memory"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        dtype = generator.dtype
        kin = next((kind for kind in (DEFAULT_FLOATS, DEFAULT_INTEGERS) if dtype in kind), ())
        # The first is the dtype that this one is most easily taken for.
        points = [self.name_variant(kin[kin.index(dtype) ^ step]) for step in range(1, len(kin))]
        yield from (points * generator.is_primary_dtype, points)

    def get_other_dtype(self, case: Case) -> str | None:
        return self.get_variant(case)

    def make_other_call(self, trial: Trial, variant: str) -> Call:
        reference, case, call = trial.evaluation, trial.case, trial.evaluation.call
        if reference.op.is_traced_per_dtype:
            traced = reference.op.space.make_case(case.op, variant, dict(case.params))
            return Evaluation(reference.op, traced or case, reference.seed).call
        converted = {
            name: refill(buffer, scale_to(buffer.view(), variant))
            for name, buffer in call.all_buffers.items()
            if get_dtype_name(buffer.base.dtype) == case.dtype
        }
        return replace(_make_contiguous(call).with_buffers(converted), dtype=variant)


@register
class AfterStrides(_Alternation):
    """The other call has the same values in contiguous tensors."""

    name, change = "after_strides", "other strides over the same memory"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        points = []
        for operand in [name for name in generator.layouts if name != "@upstream"][:2]:
            # A layout may make no difference to a shape, as transposing a vector does not.
            choices = [{operand: "transposed"}, {operand: "stepped"}]
            points += [p for p in choices if (case := generator.make_case(p)) and case.layouts][:1]
        yield from (points * generator.is_primary_dtype, points)

    def make_other_call(self, trial: Trial, variant: str) -> Call:
        return _make_contiguous(trial.evaluation.call)


@register
class AfterOption(_Alternation):
    """The other call has the usual value of the option that the variant names."""

    name, change = "after_option", "the same tensors and another option"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        def describe_tensors(point: Point) -> object:
            case = generator.make_case(point)
            return case and {name: (o.shape, o.dtype) for name, o in case.operands.items()}

        usual = describe_tensors({})  # only values that leave the tensors as they are will do
        by_option = []
        for name, (_, *values) in generator.options.items():
            suitable = (value for value in values if describe_tensors({name: value}) == usual)
            by_option.append([self.name_variant(name) | {name: value} for value in suitable])
        equal = [point | generator.equal_sizes for points in by_option for point in points[:2]]
        yield equal * generator.is_primary_dtype
        yield [*equal, *(points[0] for points in by_option if points)]
        yield [point for points in by_option for point in points]

    def make_other_call(self, trial: Trial, variant: str) -> Call:
        """Return that call, on the same tensors wherever they fit."""
        reference, case, buffers = trial.evaluation, trial.case, trial.evaluation.call.buffers
        point = {name: value for name, value in case.params.items() if name != variant}
        point["gradients"] = case.gradients
        usual = reference.op.space.make_case(case.op, case.dtype, point)
        other = Evaluation(reference.op, usual or case, reference.seed).call
        forms = {name: (b.shape, b.base.dtype) for name, b in buffers.items()}
        fitting = [n for n, b in other.buffers.items() if (b.shape, b.base.dtype) == forms.get(n)]
        return other.with_buffers({name: buffers[name] for name in fitting})


@register
class AfterUpdate(Scenario):
    """This call, one that updates its state, and this call again, all on the very same tensors.

    It finds what a kernel has derived from state and kept, though its own write changed the state.
    """

    name, check = "after_update", "memory"
    steps = (
        *run_once("before", memory="shared"),
        *run_once("update", "update", "shared"),
        *run_once("after", memory="shared"),
    )

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield []
        yield [
            {name: value, "gradients": OFF}
            for name, values in generator.options.items()
            for value in values
            if self._list_updates(generator.space, generator.dtype, {name: value})
        ]

    def _list_updates(self, space: Space, dtype: str, point: Point) -> list[Case]:
        """List the calls on the same tensors that differ from this one in a flag that is off."""
        own = space.make_case("", dtype, point)
        if own is None or space.generator or not any(x.is_state for x in own.operands.values()):
            return []
        flags = [name for name, value in own.arguments.items() if value is False]
        changes = ({name: x} for name, option in space.options.items() for x in option.crossed)
        others = filter(None, (space.make_case("", dtype, point | each) for each in changes))
        return [
            other
            for other in others
            if other.operands == own.operands
            if any(other.arguments.get(flag, True) for flag in flags)
        ]

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        reference, call = trial.evaluation, trial.evaluation.call
        updates = self._list_updates(reference.op.space, trial.case.dtype, dict(trial.case.params))
        if not updates:
            return Verdict(status=Status.UNSUPPORTED, note="no other call updates this one's state")
        update = replace(call, arguments=substitute(updates[0].arguments, call.buffers))
        outcome = backend.execute(replace(call, steps=self.steps, others={"update": update}))
        if verdict := parity.judge_incomplete(trial, outcome, ("before", "update", "after")):
            return verdict
        if (verdict := parity.judge_outcome(trial, outcome.runs["before"])).status is Status.FAIL:
            return verdict
        state = outcome.runs["update"].state
        given = {name: replace(call.buffers[name], base=base) for name, base in state.items()}
        updated = Trial(reference.op, trial.case, reference.seed, given=given)
        verdict = parity.judge_outcome(updated, outcome.runs["after"])
        return add_cause(
            verdict, "it is wrong after a call that updated its state: a cache is stale"
        )


@register
class SideStream(Scenario):
    """Runs on a side stream: a plain one, one with late inputs, and one beside a stalled stream.

    Work that is left on the default stream comes too early in the second, or too late in the third.
    """

    name, check = "side_stream", "memory"
    steps = (
        *run_once("default"),
        UseSideStream(),
        *(Upload("side"), Upload("late"), Upload("stalled")),
        *(TimeLaunch("side"), Read("side")),
        *(DelayInputs("late"), Forward("late")),
        *(DelayInputs("late", upstream=True), Backward("late"), Read("late")),
        RunStalled("stalled"),
    )

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield [{}]
        yield [generator.grow({}, generator.space.bulk // 16)]
        yield generator.cover(generator.options, "full memory")

    def judge(self, trial: Trial, outcome: Outcome) -> Verdict:
        default = outcome.runs["default"]
        verdicts = [
            add_cause(parity.judge_outcome(trial, outcome.runs[name]), cause)
            for name, cause in _STREAM_CAUSES.items()
            if describe_differences(default, outcome.runs[name], trial.evaluation.call)
        ]
        verdict = combine_verdicts([PASSED, *verdicts])
        if verdict.status is not Status.FAIL:
            return verdict
        alone = parity.judge_outcome(trial, default)
        if alone.status is not Status.FAIL:
            return verdict
        # It is wrong on the default stream too, so streams are not the cause.
        return combine_verdicts([alone, replace(verdict, note=alone.note, diagnose=alone.diagnose)])


def _change_data(trial: Trial, only: str = "") -> Call:
    """Return the call with new data in the argument `only`, or else in all of its tensors."""
    call, case, seed = trial.evaluation.call, trial.case.bare, trial.evaluation.seed + 1
    buffers = make_inputs(case, seed)
    if case.is_given:  # the seed does not change them
        buffers = {name: _halve(buffer) for name, buffer in buffers.items()}
    for name, buffer in call.all_buffers.items():
        if buffer.entries and not case.is_given:
            buffers[name] = _move_entries(buffer)
        elif name not in buffers:
            dtype = get_dtype_name(buffer.base.dtype)
            buffers[name] = make_upstream(case, seed, name, buffer.shape, dtype)
    chosen = {name: b for name, b in buffers.items() if only in ("", name.partition(".")[0])}
    return call.with_buffers(chosen)


def _make_contiguous(call: Call) -> Call:
    return call.with_buffers({name: refill(b, b.view()) for name, b in call.all_buffers.items()})


def _move_entries(buffer: Buffer) -> Buffer:
    """Move a sparse tensor's entries but keep their number, by which a cache may know it."""
    assert buffer.entries is not None
    stored = np.roll(make_entry_mask(buffer.entries, buffer.shape), 1, 0)
    moved = refill(buffer, np.roll(buffer.view(), 1, 0))
    return replace(moved, entries=find_entries(buffer.entries.storage, stored))


def _halve(buffer: Buffer) -> Buffer:
    dtype = get_dtype_name(buffer.base.dtype)
    if dtype not in FLOAT_DTYPES:
        return buffer
    return replace(buffer, base=scale_to(buffer.base, dtype, 0.5))
