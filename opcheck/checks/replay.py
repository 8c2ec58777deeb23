"""Does a captured block give what the eager one does, step after step?"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opcheck.blocks.passes import Optimisations, count_captures, optimise
from opcheck.cases.blocks import combine_optimisations
from opcheck.checks import parity
from opcheck.checks.runs import PASSED, cut_short, explained, failure
from opcheck.checks.trial import Trial
from opcheck.core.call import Executor, Outcome
from opcheck.core.case import (
    CHANGES,
    HELD_STEPS,
    MICRO_BATCHES,
    OFF,
    SEQUENCES,
    STEPS,
    TWICE,
    Case,
    Setting,
)
from opcheck.core.dtypes import Array, to_float64
from opcheck.core.graph import Graph
from opcheck.core.precision import Precision
from opcheck.core.result import Status, Verdict
from opcheck.core.toggles import AMP, CUDA_GRAPHS, Toggle
from opcheck.judge.bits import describe_differences, name_tensors
from opcheck.reference.definition import Op

_LENGTHS = {STEPS: 10, HELD_STEPS: 3, MICRO_BATCHES: 3, TWICE: 2}
_WHEN = {
    STEPS: "with new inputs",
    HELD_STEPS: "when its results are read after the later steps",
    MICRO_BATCHES: "when gradients add up over micro-batches",
    TWICE: "when all forward passes come before the backward ones",
    CHANGES: "when shape, dtype, mode and graph change between steps",
}


def cases(op: Op, dtype: str, level: str) -> list[Case]:
    """Without a setting, since those depend on the backend."""
    if not op.spec.is_block:
        return []
    space = op.probes or op.space
    points = [{"ordeal": ordeal} for ordeal in (SEQUENCES[:1] if level == "quick" else SEQUENCES)]
    inference = {"mode": "inference"} if "mode" in space.options else {}
    if level != "quick":
        points += [{"ordeal": STEPS, "gradients": OFF, **inference}]
    if level == "full" and inference:
        points += [{"ordeal": ordeal, **inference} for ordeal in SEQUENCES]
    found = filter(None, (space.case(op.spec.name, dtype, point) for point in points))
    return [c for c in found if count_captures(optimise(c.graph, Optimisations(capture="1")))]


def cases_on(
    toggles: Mapping[str, Toggle], captures: Sequence[str], op: Op, dtype: str, level: str
) -> list[Case]:
    """captures: the backend's values of OPCHECK_CUDA_GRAPHS. The first is its own way."""
    if CUDA_GRAPHS.name not in toggles or not (found := cases(op, dtype, level)):
        return []
    own: Setting = ((CUDA_GRAPHS.name, captures[0]),)
    planned = [(case, own) for case in found]
    if level != "quick":
        mixed = [(AMP.name, str(AMP.values[0]))] * (AMP.name in toggles)
        planned += [(found[0], tuple(sorted((*combine_optimisations(toggles), *mixed))))]
    if level == "full" or (level == "standard" and dtype == "float32"):
        # PyTorch's callables document that each forward pass needs its backward pass first.
        others = [case for case in found if case.ordeal != TWICE]
        planned += [(c, ((CUDA_GRAPHS.name, value),)) for value in captures[1:] for c in others]
    return list({c.id: c for c in (replace(c, setting=s) for c, s in planned)}.values())


def run(trial: Trial, backend: Executor) -> Verdict:
    ordeal, setting = str(trial.case.ordeal), dict(trial.case.setting)
    steps = _steps(trial, _changes(trial) if ordeal == CHANGES else [trial.case] * _LENGTHS[ordeal])
    calls = tuple(step.evaluation.call for step in steps)
    call = replace(calls[0], ordeal=ordeal, steps=calls, seeds=(trial.evaluation.seed % 2**31,))
    eager = backend.execute(replace(call, setting=setting | {CUDA_GRAPHS.name: "0"}))
    if verdict := cut_short(trial, eager, len(steps)):
        return explained(verdict, "it goes wrong without a capture too")
    replayed = backend.execute(replace(call, setting=setting))
    if verdict := cut_short(trial, replayed, len(steps)):
        return verdict
    verdict = _compared(steps, eager, replayed)
    if verdict.status is not Status.PASS:
        return verdict
    if ordeal == CHANGES and (stale := _wrong_outputs(steps[-2], replayed.runs[-2])):
        return failure("replay", stale, "it is wrong after the block was edited, and eagerly too")
    chosen = Optimisations.from_variables({**os.environ, **setting}, backend.toggles)
    kinds = [(step.case.graph, step.case.gradients) for step in steps]
    distinct = kinds if ordeal == TWICE else set(kinds)
    needed = sum(count_captures(optimise(graph, chosen)) for graph, _ in distinct)
    if (made := replayed.counts.get("captures", 0)) > needed:
        text = f"it made {made} captures where {needed} would do, so its replays saw no new data"
        return failure("unoptimised", {CUDA_GRAPHS.name: text})
    return verdict


def _steps(trial: Trial, cases: Sequence[Case]) -> list[Trial]:
    """Each has new inputs. In turn they get new parameters and state too, and else they share."""
    op, seed = trial.evaluation.op, trial.evaluation.seed
    own = [value.name for value in trial.case.graph.inputs if value.is_owned]
    shared = {
        n: trial.evaluation.inputs[n] for n in own if trial.case.ordeal not in (STEPS, CHANGES)
    }
    return [Trial(op, case, seed + index, given=shared) for index, case in enumerate(cases)]


def _changes(trial: Trial) -> list[Case]:
    """The case before and after each other one, which differs from it in one thing.

    The last of those is the edited block.
    """
    op, case, graph = trial.evaluation.op, trial.case, trial.case.graph
    space, point = op.probes or op.space, dict(case.params)
    changed = [point | {name: point[name] + 1} for name in list(space.sizes)[:1]]
    changed += [point | {"gradients": OFF}]
    changed += [
        point | {name: value}
        for name, option in space.options.items()
        for value in option.crossed
        if value != point[name]
    ]
    kin = {"float16": "bfloat16", "float32": "float16"}.get(case.dtype, "float32")
    found = [space.case(case.op, case.dtype, other) for other in changed]
    found += [space.case(case.op, kin, point)] if kin in op.spec.dtypes else []
    others = [
        other.with_graph(other.graph.cut(len(graph.nodes))) if graph.is_cut else other
        for other in filter(None, found)
    ]
    others.append(case.with_graph(_edited(graph)))
    return [case, *(step for other in others for step in (other, case))]


def _edited(graph: Graph) -> Graph:
    """With one number halved, which a cache is apt to overlook, or else with more outputs."""
    for node in graph.nodes:
        for name, number in node.arguments.items():
            if isinstance(number, float) and number:
                edited = replace(node, arguments=node.arguments | {name: number / 2})
                return replace(graph, steps=tuple(edited if n is node else n for n in graph.nodes))
    return replace(graph, outputs=(*graph.outputs, graph.nodes[0].outputs[0]))


def _wrong_outputs(step: Trial, outcome: Outcome) -> dict[str, str]:
    """Against the reference, since a stale cache of graphs would spoil both sides alike."""
    if _is_random(step):
        return {}
    verdict = parity.judged(step, outcome)
    findings = verdict.findings if verdict.status is Status.FAIL else ()
    return {f.tensor: f.text for f in findings if f.tensor in ("forward", *step.evaluation.outputs)}


def _is_random(step: Trial) -> bool:
    return any(node.is_random for node in step.case.graph.nodes)


def _compared(steps: Sequence[Trial], eager: Outcome, replayed: Outcome) -> Verdict:
    """Atomics, or another kernel for other strides, may move bits, but only within the budget."""
    ordeal, observed, is_blind = str(steps[0].case.ordeal), {"bits": "same"}, False
    for index, (step, ours, theirs) in enumerate(
        zip(steps, eager.runs, replayed.runs, strict=True)
    ):
        call = step.evaluation.call
        wrong, wanted, got = {}, name_tensors(ours, call), name_tensors(theirs, call)
        for name, text in describe_differences(ours, theirs, call).items():
            if ordeal == MICRO_BATCHES and name.partition(".")[0] in call.op.outputs:
                continue  # whether they last is for the held steps to say
            observed["bits"] = "changed"
            a, b = wanted.get(name), got.get(name)
            if a is not None and b is not None and (a.shape, a.dtype) != (b.shape, b.dtype):
                wrong[name] = text
                continue
            # Autograd engines differ in whether a gradient that nothing reaches is zero or absent.
            a, b = (np.zeros(()) if x is None else to_float64(x) for x in (a, b))
            adding = steps if ordeal == MICRO_BATCHES else [step]
            allowed = sum(_allowances(adding, name, ours.precision))
            with np.errstate(invalid="ignore"):
                if not ((np.abs(a - b) <= allowed) | (a == b) | np.isnan(a) & np.isnan(b)).all():
                    wrong[name] = text
                is_blind |= bool(a.any() and (np.abs(a) <= allowed).all())
        if wrong:
            note = f"step {index + 1} of {len(steps)} differs from the eager one {_WHEN[ordeal]}"
            return failure("replay", wrong, note)
    if is_blind:
        return Verdict(status=Status.INCONCLUSIVE, note="the bits differ, and zeros would pass too")
    return replace(PASSED, observed=observed)


def _allowances(steps: Sequence[Trial], name: str, precision: Precision) -> Iterator[Array]:
    """The reference knows neither masks nor earlier state, so then the widest holds for all."""
    for step in steps:
        allowed = step.judge.allowed(name, precision)
        yield allowed.max(initial=0) if _is_random(step) or name in step.case.operands else allowed
