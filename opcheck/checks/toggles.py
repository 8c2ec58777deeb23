"""Does a setting of environment variables change no more than each of them declares?"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from opcheck.blocks.passes import Optimisations, list_expected_counts
from opcheck.cases.blocks import combine_optimisations
from opcheck.cases.generate import CaseGenerator, generate_cases
from opcheck.cases.space import Point
from opcheck.checks import parity
from opcheck.checks.gradients import is_mode_applicable
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import PASSED, is_refusal, make_failure
from opcheck.core.arrays import Array
from opcheck.core.call import Executor, Outcome
from opcheck.core.case import (
    ACCUMULATE,
    LEVELS,
    OFF,
    REPEAT,
    WITHOUT,
    WRITE,
    Case,
    Setting,
    format_setting,
)
from opcheck.core.clues import Diagnosis
from opcheck.core.result import WRONG_STATUSES, Status, Verdict
from opcheck.core.toggles import (
    ANYWAY,
    DETERMINISTIC,
    FOR_BLOCKS,
    NOTHING,
    PRECISION,
    SHIPPED_TOGGLES,
    Toggle,
)
from opcheck.judge.bits import describe_differences
from opcheck.judge.pieces import split_alike
from opcheck.reference.definition import Op

# All subsets up to this size are tried. Each may cost a process, so beyond it toggles are dropped
# one by one.
_SEARCHED_IN_FULL = 2
# The last cause found within each setting. The next failure most likely has the same one.
_suspects: dict[Setting, Setting] = {}


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    """List the cases without their settings, which depend on the backend."""
    if op.spec.is_block:
        return parity.list_cases(op, dtype, "quick")[:1]
    return generate_cases(_list_points, op.space, op.spec.name, dtype, level)


def _list_points(generator: CaseGenerator) -> Iterator[list[Point]]:
    bulk = generator.space.bulk
    # Aligned sizes reach tensor cores and whole vectors, and ragged ones the tails.
    yield [generator.grow({}, bulk // 32, multiple=8)]
    yield [generator.option_cover[0]]
    # Past the size at which a CPU's kernels use several threads.
    yield [generator.grow({}, bulk * 5 // 8)]


def list_cases_under(setting: Setting, op: Op, dtype: str, level: str) -> list[Case]:
    """List an op's cases for one setting."""
    shipped, is_alone = SHIPPED_TOGGLES.get(setting[0][0]), len(setting) == 1
    if is_alone and shipped is None:  # a user's toggle may select a whole other kernel
        found = list_cases(op, dtype, level) + parity.list_cases(op, dtype, "quick")
    elif is_alone and shipped and shipped.fresh:  # its value gets the rest in a combination
        found = list_cases(op, dtype, LEVELS[max(LEVELS.index(level) - 1, 0)])
    else:
        found = list_cases(op, dtype, level)
    return [replace(case, setting=setting) for case in {c.id: c for c in found}.values()]


def list_block_cases_under(
    toggles: Mapping[str, Toggle], setting: Setting, op: Op, dtype: str, level: str
) -> list[Case]:
    """List a block's cases for one setting. All optimisations together get the most."""
    found, only_optimises = list_cases(op, dtype, level), set(dict(setting)) <= set(FOR_BLOCKS)
    if setting == combine_optimisations(toggles) and level != "quick":
        first = found[0].grad_operands[:1] if found[0].grad_operands[1:] else []
        modes = [ACCUMULATE, WRITE, REPEAT, *(WITHOUT + name for name in first)]
        with_modes = (replace(found[0], gradients=mode) for mode in modes if found[0].grad_operands)
        found = parity.list_cases(op, dtype, level) + list(filter(is_mode_applicable, with_modes))
    elif only_optimises and level != "quick":
        found = found + [c for c in parity.list_cases(op, dtype, level) if c.gradients == OFF]
    if only_optimises:  # where it leaves the graph as it is, there is nothing to compare
        chosen = Optimisations.from_variables(dict(setting))
        found = [case for case in found if list_expected_counts(case.graph, chosen)]
    return [replace(case, setting=setting) for case in found]


def run(trial: Trial, backend: Executor) -> Verdict:
    """Run the call under its setting and without it, and find the toggle at fault."""
    setting = trial.case.setting
    untouched = replace(trial.evaluation.call, setting=dict.fromkeys(dict(setting)))
    usual = backend.execute(untouched)
    if verdict := parity.judge_incomplete(trial, usual):
        return verdict
    verdict = _judge_setting(trial, backend, usual, setting)
    if verdict.status not in WRONG_STATUSES:
        return verdict
    new = _collect_symptoms(verdict) - _collect_symptoms(parity.judge_outcome(trial, usual))
    if not new:
        # Such a kernel may well return other garbage each time, which is no effect of the setting.
        note = "it is wrong without any toggle too"
        return replace(verdict, note=note, observed={"bits": ANYWAY})
    is_toggle = verdict.findings[0].symptom == "toggle"
    if is_toggle and describe_differences(usual, backend.execute(untouched), untouched):
        return Verdict(status=Status.INCONCLUSIVE, note="the bits vary without any toggle too")

    @cache
    def fails(subset: Setting) -> bool:
        return bool(_collect_symptoms(_judge_setting(trial, backend, usual, subset)) & new)

    def diagnose() -> Diagnosis:
        cause = _minimise_setting(setting, fails)
        found = verdict.diagnose() if verdict.diagnose else Diagnosis()
        return found.after(f"the smallest setting that causes it: {format_setting(cause)}")

    return replace(verdict, diagnose=diagnose)


def _judge_setting(trial: Trial, backend: Executor, usual: Outcome, setting: Setting) -> Verdict:
    """Hold the run under a setting to what its toggles declare, and record what they changed."""
    call = replace(trial.evaluation.call, setting=dict(setting))
    outcome = backend.execute(call)
    error = outcome.error if outcome.error != usual.error else None
    if error and DETERMINISTIC.name in call.setting and is_refusal(error):
        return Verdict(status=Status.UNSUPPORTED, note=error.message)
    if verdict := parity.judge_incomplete(trial, outcome):
        return verdict

    observed: dict[str, str | float] = {
        name: f"{usual.toggle_states.get(name)} -> {state}"
        for name, state in outcome.toggle_states.items()
        if state != usual.toggle_states.get(name)
    }
    if call.graph:
        due = list_expected_counts(call.graph, Optimisations.from_variables(dict(setting)))
        observed |= {name: "optimised" for name, count in due.items() if outcome.counts.get(count)}
    changed = describe_differences(usual, outcome, call)
    promises = {backend.toggles[name].may_change for name in call.setting}
    if PRECISION not in promises:
        outcome = replace(outcome, precision=usual.precision)
    if outcome.precision != usual.precision:
        observed["precision"] = repr(outcome.precision)
    if not changed:
        idle = Verdict(status=Status.INCONCLUSIVE, note="the setting had no effect")
        return replace(PASSED, observed=observed) if observed else idle

    observed["bits"] = ANYWAY if backend.may_vary else "changed"
    verdict = parity.judge_outcome(trial, outcome)
    if promises == {NOTHING} and not backend.may_vary and verdict.status not in WRONG_STATUSES:
        verdict = make_failure("toggle", changed, "the toggle is declared to change nothing")
    if "precision" in observed and (growth := _measure_error_growth(trial, usual, outcome)):
        observed["error_growth"] = growth
    # With no backward pass under either setting, all that there is to compare is right.
    if verdict.status is Status.UNSUPPORTED and not error:
        verdict = PASSED
    return replace(verdict, observed=observed)


def _measure_error_growth(trial: Trial, usual: Outcome, toggled: Outcome) -> float | None:
    """Return the largest factor by which the setting grows a tensor's RMS error."""
    before, after = (parity.collect_answer(trial, outcome)[0] for outcome in (usual, toggled))

    def measure_error(name: str, got: Array) -> np.float64:
        exact = trial.judge.exact(name, toggled.precision)
        # The squares of small errors would vanish in float32.
        pieces = split_alike(exact, "float64", got)
        errors = ((own - wanted).ravel() for wanted, own in pieces)
        return np.sqrt(np.float64(sum(float(error.dot(error)) for error in errors)))

    with np.errstate(all="ignore"):
        ratios = [
            measure_error(name, after[name]) / measure_error(name, before[name])
            for name in before.keys() & after.keys()
        ]
    finite = [ratio for ratio in ratios if np.isfinite(ratio)]
    return float(f"{max(finite):.2g}") if finite else None


def _collect_symptoms(verdict: Verdict) -> set[tuple[str, str]]:
    return {f.kind for f in verdict.findings} if verdict.status in WRONG_STATUSES else set()


def _minimise_setting(setting: Setting, fails: Callable[[Setting], bool]) -> Setting:
    """Find the smallest part of a setting that still fails."""
    suspect = _suspects.get(setting, setting)
    cause = suspect if suspect != setting and fails(suspect) else setting
    counts = range(1, min(_SEARCHED_IN_FULL + 1, len(cause)))
    subsets = [subset for count in counts for subset in combinations(cause, count)]
    cause = next(filter(fails, subsets), cause)
    if len(cause) > _SEARCHED_IN_FULL + 1:
        for toggle in cause:
            rest = tuple(other for other in cause if other != toggle)
            cause = rest if fails(rest) else cause
    _suspects[setting] = cause
    return cause
