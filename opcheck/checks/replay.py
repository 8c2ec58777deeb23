"""Does a captured block give what the eager one does, step after step?"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from opcheck.blocks.passes import Optimisations, count_captures, optimise
from opcheck.cases.blocks import combine_optimisations
from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point, Space
from opcheck.checks import parity
from opcheck.checks.scenario import Scenario, merge_scenarios, register
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import PASSED, add_cause, make_failure
from opcheck.core.arrays import Array
from opcheck.core.call import Call, Executor, Outcome
from opcheck.core.case import LEVELS, MICRO_BATCHES, OFF, Case, Setting
from opcheck.core.dtypes import to_float64
from opcheck.core.graph import Graph
from opcheck.core.precision import Precision
from opcheck.core.result import Status, Verdict
from opcheck.core.steps import Backward, Forward, Read, Seed, Step, Upload, run_once
from opcheck.core.toggles import AMP, CUDA_GRAPHS, Toggle
from opcheck.judge.bits import describe_differences, name_tensors
from opcheck.reference.definition import Op

# A trial for each of a block's steps, in order, under the name of its run.
_Trials = dict[str, Trial]


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    """List the cases without their settings, which depend on the backend."""
    found = (
        space.make_case(op.spec.name, dtype, point)
        for space, stages in merge_scenarios("replay", op).items()
        # Not by `generate_cases`, which starts a block's other checks one level later.
        for point in chain(*islice(stages(CaseGenerator(space, dtype)), LEVELS.index(level) + 1))
    )
    capture = Optimisations(capture="1")
    distinct = {case.id: case for case in found if case}.values()
    return [case for case in distinct if count_captures(optimise(case.graph, capture))]


def list_cases_on(
    toggles: Mapping[str, Toggle], captures: Sequence[str], op: Op, dtype: str, level: str
) -> list[Case]:
    """List a backend's cases, given its values of OPCHECK_CUDA_GRAPHS with its usual way first."""
    if CUDA_GRAPHS.name not in toggles or not (found := list_cases(op, dtype, level)):
        return []
    usual: Setting = ((CUDA_GRAPHS.name, captures[0]),)
    planned = [(case, usual) for case in found]
    if level != "quick":
        mixed = [(AMP.name, str(AMP.values[0]))] * (AMP.name in toggles)
        planned += [(found[0], tuple(sorted((*combine_optimisations(toggles), *mixed))))]
    if level == "full" or (level == "standard" and dtype == "float32"):
        # PyTorch's callables document that each forward pass needs its backward pass first.
        others = [case for case in found if case.ordeal != Twice.name]
        planned += [(c, ((CUDA_GRAPHS.name, value),)) for value in captures[1:] for c in others]
    return list({c.id: c for c in (replace(c, setting=s) for c, s in planned)}.values())


class _Sequence(Scenario):
    """Several steps of a block, each with new inputs, run eagerly and then from CUDA graphs.

    A block's step is one forward and backward pass, and so one run of the scenario.
    shares: the steps share their parameters and state. Otherwise those are new too.
    when: the circumstances, for a failure's message.
    """

    check = "replay"
    length, shares = 3, True
    when: str

    def get_space(self, op: Op) -> Space | None:
        return (op.random_space or op.space) if op.spec.is_block else None

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield []
        yield [{}]
        yield [_select_inference(generator)]

    def list_step_cases(self, trial: Trial) -> list[Case]:
        return [trial.case] * self.length

    def list_steps(self, runs: Sequence[str]) -> Iterator[Step]:
        """Yield the scenario's steps. By default, all runs are read after the last has ended."""
        yield from (Upload(run, run, "shared") for run in runs)
        yield from (step for run in runs for step in (Forward(run), Backward(run)))
        yield from map(Read, runs)

    def make_step_call(self, step: Trial) -> Call:
        return step.evaluation.call

    def list_needed_graphs(self, trials: _Trials) -> list[Graph]:
        """List a graph for each time that the backend has to capture it."""
        kinds = {(step.case.graph, step.case.gradients) for step in trials.values()}
        return [graph for graph, _ in kinds]

    def list_terms(self, trials: _Trials, run: str, tensor: str) -> list[Trial]:
        """List the steps whose errors add up in a run's tensor. With none, it is not compared."""
        return [trials[run]]

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        trials, setting = self._make_trials(trial), dict(trial.case.setting)
        call = replace(
            trials["step 1"].evaluation.call,
            steps=(Seed(trial.evaluation.seed % 2**31), *self.list_steps(list(trials))),
            others={run: self.make_step_call(step) for run, step in trials.items()},
            setting=setting,
        )
        uncaptured = replace(call, setting=setting | {CUDA_GRAPHS.name: "0"})
        eager, verdict = self.execute(uncaptured, trial, backend)
        if verdict:
            return add_cause(verdict, "it goes wrong without a capture too")
        replayed, verdict = self.execute(call, trial, backend)
        verdict = verdict or self.compare(trials, eager, replayed)
        if verdict.status is not Status.PASS:
            return verdict
        chosen = Optimisations.from_variables({**os.environ, **setting}, backend.toggles)
        needed = sum(count_captures(optimise(g, chosen)) for g in self.list_needed_graphs(trials))
        if (made := replayed.counts.get("captures", 0)) > needed:
            text = f"it made {made} captures where {needed} would do"
            texts = {CUDA_GRAPHS.name: f"{text}, so its replays saw no new data"}
            return make_failure("unoptimised", texts)
        return verdict

    def compare(self, trials: _Trials, eager: Outcome, replayed: Outcome) -> Verdict:
        """Let bits move within the budget, as atomics or a kernel for other strides make them."""
        observed, zeros_pass = {"bits": "same"}, False
        for run, step in trials.items():
            usual, captured, call = eager.runs[run], replayed.runs[run], step.evaluation.call
            wrong, wanted, got = {}, name_tensors(usual, call), name_tensors(captured, call)
            for name, text in describe_differences(usual, captured, call).items():
                if not (terms := self.list_terms(trials, run, name)):
                    continue
                observed["bits"] = "changed"
                a, b = wanted.get(name), got.get(name)
                if a is not None and b is not None and (a.shape, a.dtype) != (b.shape, b.dtype):
                    wrong[name] = text
                    continue
                # A gradient that nothing reaches is zero in some engines, and absent in others.
                a, b = (np.zeros(()) if x is None else to_float64(x) for x in (a, b))
                allowed = sum(_compute_allowance(term, name, usual.precision) for term in terms)
                with np.errstate(invalid="ignore"):
                    is_close = (np.abs(a - b) <= allowed) | (a == b) | np.isnan(a) & np.isnan(b)
                    zeros_pass |= bool(a.any() and (np.abs(a) <= allowed).all())
                if not is_close.all():
                    wrong[name] = text
            if wrong:
                note = f"{run} of {len(trials)} differs from the eager one {self.when}"
                return make_failure("replay", wrong, note)
        if zeros_pass:
            note = "the bits differ, and zeros would pass too"
            return Verdict(status=Status.INCONCLUSIVE, note=note)
        return replace(PASSED, observed=observed)

    def _make_trials(self, trial: Trial) -> _Trials:
        reference = trial.evaluation
        owned = [value.name for value in trial.case.graph.inputs if value.is_owned]
        shared = {name: reference.inputs[name] for name in owned if self.shares}
        return {
            f"step {index + 1}": Trial(reference.op, case, reference.seed + index, given=shared)
            for index, case in enumerate(self.list_step_cases(trial))
        }


class _InTurn(_Sequence):
    """Each step ends before the next one is uploaded into the same memory."""

    shares = False

    def list_steps(self, runs: Sequence[str]) -> Iterator[Step]:
        return chain(*(run_once(run, run, "reused") for run in runs))


@register
class TenSteps(_InTurn):
    """Ten steps, each with new inputs, parameters and state in the same memory."""

    name, length, when = "steps", 10, "with new inputs"

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        yield [{}]
        # The usual point comes again, so that its other sequences come first.
        yield [{}, _select_inference(generator) | {"gradients": OFF}]
        yield [_select_inference(generator)]


@register
class HeldSteps(_Sequence):
    """Three steps whose results are read only after the last."""

    name, when = "held_steps", "when its results are read after the later steps"


@register
class MicroBatches(_Sequence):
    """Three steps whose gradients add up."""

    name, when = "micro_batches", "when gradients add up over micro-batches"

    def make_step_call(self, step: Trial) -> Call:
        return replace(step.evaluation.call, mode=MICRO_BATCHES)

    def list_terms(self, trials: _Trials, run: str, tensor: str) -> list[Trial]:
        # Whether outputs outlast later steps is for `held_steps` to say.
        is_output = tensor.partition(".")[0] in trials[run].evaluation.call.op.outputs
        return [] if is_output else list(trials.values())


@register
class Twice(_Sequence):
    """Two steps, with both forward passes before either backward pass."""

    name, length, when = "twice", 2, "when all forward passes come before the backward ones"

    def list_steps(self, runs: Sequence[str]) -> Iterator[Step]:
        yield from (Upload(run, run, "shared") for run in runs)
        yield from map(Forward, runs)
        yield from (step for run in runs for step in (Backward(run), Read(run)))

    def list_needed_graphs(self, trials: _Trials) -> list[Graph]:
        return [step.case.graph for step in trials.values()]


@register
class Changes(_InTurn):
    """The case before and after each of several others, which differ from it in one thing.

    The last of those is the block with an edited graph.
    """

    name, when = "changes", "when shape, dtype, mode and graph change between steps"

    def list_step_cases(self, trial: Trial) -> list[Case]:
        op, case, graph = trial.evaluation.op, trial.case, trial.case.graph
        space, point = op.random_space or op.space, dict(case.params)
        changed = [point | {name: point[name] + 1} for name in list(space.sizes)[:1]]
        changed += [point | {"gradients": OFF}]
        changed += [
            point | {name: value}
            for name, option in space.options.items()
            for value in option.crossed
            if value != point[name]
        ]
        kin = {"float16": "bfloat16", "float32": "float16"}.get(case.dtype, "float32")
        found = [space.make_case(case.op, case.dtype, other) for other in changed]
        found += [space.make_case(case.op, kin, point)] if kin in op.spec.dtypes else []
        others = [
            other.with_graph(other.graph.cut(len(graph.nodes))) if graph.is_cut else other
            for other in filter(None, found)
        ]
        others.append(case.with_graph(_edit_graph(graph)))
        return [case, *(step for other in others for step in (other, case))]

    def compare(self, trials: _Trials, eager: Outcome, replayed: Outcome) -> Verdict:
        """Also hold the edited block to the reference, since a stale cache spoils both sides."""
        verdict = super().compare(trials, eager, replayed)
        run, edited = list(trials.items())[-2]
        if verdict.status is not Status.PASS or _is_random(edited):
            return verdict
        judged = parity.judge_outcome(edited, replayed.runs[run])
        names = ("forward", *edited.evaluation.outputs)
        stale = {f.tensor: f.text for f in judged.findings if f.tensor in names}
        if judged.status is Status.FAIL and stale:
            note = "it is wrong after the block was edited, and eagerly too"
            return make_failure("replay", stale, note)
        return verdict


def _select_inference(generator: CaseGenerator) -> Point:
    return {"mode": "inference"} if "mode" in generator.space.options else {}


def _edit_graph(graph: Graph) -> Graph:
    """Halve one number, which a cache is apt to overlook, or else add an output."""
    for node in graph.nodes:
        for name, number in node.arguments.items():
            if isinstance(number, float) and number:
                edited = replace(node, arguments=node.arguments | {name: number / 2})
                return replace(graph, steps=tuple(edited if n is node else n for n in graph.nodes))
    return replace(graph, outputs=(*graph.outputs, graph.nodes[0].outputs[0]))


def _is_random(step: Trial) -> bool:
    return any(node.is_random for node in step.case.graph.nodes)


def _compute_allowance(step: Trial, tensor: str, precision: Precision) -> Array:
    allowed = step.judge.allowed(tensor, precision)
    # The reference knows neither masks nor earlier state, so there the widest holds for all.
    return allowed.max(initial=0) if _is_random(step) or tensor in step.case.operands else allowed
