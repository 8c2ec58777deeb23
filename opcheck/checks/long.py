"""Is the kernel right where one size passes 2**15, 2**16, 2**17 or 2**24?

A long case's trial is that of a short one. Where its answer carries over, the short call is
stretched, which costs little more than the kernel's own run. Otherwise the reference runs whole.
"""

from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter

from opcheck.cases.sparsity import densify
from opcheck.cases.stretching import LIMITS, Stretch, resize_case
from opcheck.checks import parity
from opcheck.checks.rungs import has_room_for_reference, is_unbounded
from opcheck.checks.stretches import (
    count_elements,
    find_stretches,
    is_judged,
    stretch_inputs,
    stretch_upstream,
)
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import combine_verdicts, gave_no_answer, judge_error, make_failure
from opcheck.core.arrays import Array
from opcheck.core.call import Call, Executor, Outcome, Sparse
from opcheck.core.case import Case, substitute
from opcheck.core.result import GRADIENT, TOO_SLOW, WRONG_STATUSES, Status, Verdict
from opcheck.reference.evaluation import Evaluation

# An interpreter or an emulator may need hours. Shorter runs come first, to foresee that.
_REHEARSAL_DIVISORS = (1024, 32)
_SECOND_TRIAL_LENGTH = 4097


def run(trial: Trial, backend: Executor) -> Verdict:
    short, case = trial.evaluation, trial.case
    if short.case.long:
        return Verdict(status=Status.UNSUPPORTED, note="the op has no short call of this kind")
    first, seconds = _time(backend, short.call)
    alone = parity.judge_outcome(trial, first)
    if gave_no_answer(alone):
        return alone
    stretches = find_stretches(short, case)
    if not (stretches or has_room_for_reference(short.op, case)):
        note = "the short answer does not carry over, and the reference would take too long"
        return Verdict(status=Status.UNSUPPORTED, note=note)
    if (foreseen := _foresee_seconds(trial, stretches, backend, seconds)) > backend.timeout:
        note = f"{TOO_SLOW} {foreseen:.0f} s, and a case may take {backend.timeout:g} s"
        return Verdict(status=Status.UNSUPPORTED, note=note)
    if not stretches:
        whole = make_whole_trial(trial)
        outcome = backend.execute(whole.evaluation.call)
        return _judge_refusal(trial, None, outcome) or parity.judge_outcome(whole, outcome)
    verdicts, is_huge = [], count_elements(short, stretches[0]) > LIMITS[-1]
    for stretch in stretches[: 1 if is_huge else None]:
        outcome = backend.execute(stretch_call(short, case, stretch))
        refusal = _judge_refusal(trial, stretches[0], outcome)
        verdicts.append(refusal or _judge(trial, stretch, outcome, first))
        if verdicts[-1].status in WRONG_STATUSES and alone.status not in WRONG_STATUSES:
            break
    verdict = combine_verdicts(verdicts)
    # The short case's budget knows nothing of how a long sum is split, and parity asks about that.
    if verdict.status is Status.IMPRECISE and alone.status is Status.PASS:
        return alone
    if verdict.status is not Status.FAIL:
        return verdict
    if alone.status is Status.FAIL:
        return replace(verdict, note=f"it is wrong at {case.long}={stretches[0].period} too")
    # An op may work in blocks that are longer than the stretch was first confirmed at.
    near = min(short.op.space.sizes[str(case.long)].most, _SECOND_TRIAL_LENGTH)
    if find_stretches(short, case, near)[: len(verdicts)] != stretches[: len(verdicts)]:
        return Verdict(status=Status.UNSUPPORTED, note="the short answer does not carry over")
    return verdict


def make_whole_trial(trial: Trial) -> Trial:
    """Return a long case's trial with data and a reference of its own length."""
    return Trial(trial.evaluation.op, replace(trial.case, long=None), trial.evaluation.seed)


def stretch_call(short: Evaluation, case: Case, stretch: Stretch) -> Call:
    arguments = substitute(case.arguments, stretch_inputs(short, stretch))
    return replace(short.call, arguments=arguments, upstream=stretch_upstream(short, stretch))


def _time(backend: Executor, call: Call) -> tuple[Outcome, float]:
    began = perf_counter()
    outcome = backend.execute(call)
    return outcome, outcome.seconds or perf_counter() - began


def _foresee_seconds(
    trial: Trial, stretches: list[Stretch], backend: Executor, seconds: float
) -> float:
    """Scale up the time of ever longer calls, until the long one is seen to be quick enough."""
    short, case, name = trial.evaluation, trial.case, str(trial.case.long)
    length, period = case.params[name], short.case.params[name]

    def list_calls() -> Iterator[tuple[int, Call]]:
        yield period, short.call
        for n in (length // divisor // period * period for divisor in _REHEARSAL_DIVISORS):
            if n > 4 * period and (shorter := resize_case(short.op.space, case, n)):
                if stretches:
                    yield n, stretch_call(short, shorter, replace(stretches[0], length=n))
                else:
                    yield n, Evaluation(short.op, shorter, short.seed).call

    foreseen, calls = seconds * length / period, list_calls()
    while foreseen > backend.timeout and (rehearsal := next(calls, None)):
        for _ in range(2):  # a first call may compile
            if foreseen > backend.timeout:
                outcome, seconds = _time(backend, rehearsal[1])
                foreseen = 0 if outcome.error else seconds * length / rehearsal[0]
    return foreseen


def _judge_refusal(trial: Trial, stretch: Stretch | None, outcome: Outcome) -> Verdict | None:
    """Excuse an error where memory is short, or along a size that stays small, as a head's does."""
    if (error := outcome.error) is None:
        return None
    size = trial.evaluation.op.space.sizes[str(trial.case.long)]
    is_batch = stretch and not stretch.is_spread and size.step == 1
    is_due = is_batch or is_unbounded(size)
    is_excused = "ran out of memory" in error.message or (error.kind == "exception" and not is_due)
    return judge_error(replace(error, kind="unsupported")) if is_excused else None


def _judge(trial: Trial, stretch: Stretch, outcome: Outcome, first: Outcome) -> Verdict:
    """Judge the entries at the stretch's places, and each result's repeats that differ most."""
    short, name = trial.evaluation, trial.case.long
    if len(outcome.outputs) != len(short.outputs):
        return parity.judge_outcome(trial, outcome)
    results = _collect_results(trial, stretch, outcome)
    shapes = {key: stretch.grow_shape(key, short.shape(key)) for key in results}
    if wrong := [key for key, got in results.items() if got.shape != shapes[key]]:
        texts = {key: f"got shape {results[key].shape}, wanted {shapes[key]}" for key in wrong}
        return make_failure("shape", texts)
    repeated = [] if stretch.is_spread else [key for key in results if key in stretch.axes]
    furthest = (stretch.find_furthest(key, results[key]) for key in repeated if results[key].size)
    verdicts = []
    for places in (stretch.places, *(found for found in furthest if found is not None)):
        cut = {key: stretch.cut(key, got, places) for key, got in results.items()}
        verdict = parity.judge_outcome(trial, _make_outcome(short, cut, outcome, first))
        if verdict.status is Status.FAIL:
            note = (
                f"it is right at {name}={stretch.period}. Along {name}, the findings show only the "
                f"entries at {', '.join(map(str, places))}"
            )
            verdict = replace(verdict, note=note, diagnose=None)
        verdicts.append(verdict)
    return combine_verdicts(verdicts)


def _collect_results(trial: Trial, stretch: Stretch, outcome: Outcome) -> dict[str, Array]:
    """Return the long tensors that the stretch judges, by name."""
    short = trial.evaluation
    results = dict(zip(short.outputs, outcome.outputs, strict=True))
    results |= {GRADIENT + name: got for name, got in outcome.gradients.items() if got is not None}
    buffers = stretch_inputs(short, stretch) if outcome.state else {}
    results |= {name: buffers[name].view(memory) for name, memory in outcome.state.items()}
    return {
        name: densify(got) if isinstance(got, Sparse) else got
        for name, got in results.items()
        if is_judged(stretch, name)
    }


def _make_outcome(
    short: Evaluation, cut: dict[str, Array], long: Outcome, first: Outcome
) -> Outcome:
    """Return the outcome of the short call with these results. Other gradients are `first`'s."""
    state = {name: short.inputs[name].base.copy() for name in long.state}
    for name, memory in state.items():
        short.inputs[name].write(cut[name], memory)
    gradients = {
        name: None if got is None else cut.get(GRADIENT + name, first.gradients.get(name))
        for name, got in long.gradients.items()
    }
    outputs = [cut[name] for name in short.outputs]
    return replace(long, outputs=[*outputs], gradients=gradients, state=state)
