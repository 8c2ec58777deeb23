"""A scenario puts a call through a sequence of runs, and judges what they give.

A case's id names its scenario as `ordeal=NAME`, or `ordeal=NAME.VARIANT`. To add one, subclass
`Scenario` and `register` it. Its steps are data, so it runs on every backend as it is.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import zip_longest

from opcheck.cases.generate import CaseGenerator, Stages, generate_cases
from opcheck.cases.space import Point, Space
from opcheck.checks import parity
from opcheck.checks.trial import Trial
from opcheck.checks.verdicts import combine_verdicts
from opcheck.core.call import Call, Executor, Outcome
from opcheck.core.case import Case
from opcheck.core.contract import Contract
from opcheck.core.result import Verdict
from opcheck.core.steps import Steps, StreamStep, list_run_names
from opcheck.reference.definition import Op

# Enough terms into one place that many blocks of threads add to it at once.
_COLLIDING = 4097


class Scenario:
    """The cases, the steps and the verdict of one sequence of runs.

    check: the name of the check that its cases belong to.
    needs_process: take the steps again in a fresh process, whose runs are named "NAME again".
    """

    name = ""
    check = ""
    steps: Steps = ()
    needs_process = False

    @cached_property
    def needs_streams(self) -> bool:
        return any(isinstance(step, StreamStep) for step in self.steps)

    def get_space(self, op: Op) -> Space | None:
        """Return the space that its cases come from, or None if it does not apply to the op."""
        return op.space

    def list_points(self, generator: CaseGenerator) -> Iterator[list[Point]]:
        """Yield its points at `quick`, then those that `standard` adds, then those of `full`."""
        yield [{}]

    def get_other_dtype(self, case: Case) -> str | None:
        """Return the dtype in which the kernel is called beside the case's own, if any."""
        return None

    def find_breach(self, contract: Contract, case: Case) -> str | None:
        """Name a field of the contract that forbids what the scenario adds to the case."""
        return None

    def make_call(self, trial: Trial) -> Call:
        return replace(trial.evaluation.call, steps=self.steps)

    def execute(
        self, call: Call, trial: Trial, backend: Executor
    ) -> tuple[Outcome, Verdict | None]:
        """Return the call's runs, and a verdict if they stopped too early to be compared."""
        outcome, names = backend.execute(call), list_run_names(call.steps)
        verdict = parity.judge_incomplete(trial, outcome, names)
        if verdict or not self.needs_process:
            return outcome, verdict
        fresh = backend.execute(replace(call, fresh=True))
        runs = dict(zip(names or ["1"], outcome.all_runs, strict=True))
        runs |= {f"{name} again": fresh.runs.get(name, fresh) for name in runs}
        return replace(outcome, runs=runs), parity.judge_incomplete(trial, fresh, names)

    def judge(self, trial: Trial, outcome: Outcome) -> Verdict:
        """Give the verdict on complete runs. By default, each must agree with the reference."""
        return combine_verdicts(parity.judge_outcome(trial, run) for run in outcome.all_runs)

    def run(self, trial: Trial, backend: Executor) -> Verdict:
        """Make the call and judge it. A scenario that needs several calls overrides this."""
        outcome, verdict = self.execute(self.make_call(trial), trial, backend)
        return verdict or self.judge(trial, outcome)


SCENARIOS: dict[str, Scenario] = {}
_PLAIN_CALL = Scenario()


def register(kind: type[Scenario]) -> type[Scenario]:
    """Add a scenario to its check. A check's first scenario gives its first, usual case."""
    if kind.name in SCENARIOS:
        raise ValueError(f"{kind.__name__} needs a `name` of its own: {kind.name!r} is taken")
    SCENARIOS[kind.name] = kind()
    return kind


def get_scenario(ordeal: str | None) -> Scenario:
    """Return the scenario that `Case.ordeal` names, or else one that is a single plain call."""
    return SCENARIOS.get(ordeal.partition(".")[0], _PLAIN_CALL) if ordeal else _PLAIN_CALL


def get_other_dtype(case: Case) -> str | None:
    return get_scenario(case.ordeal).get_other_dtype(case)


def list_checks_needing_process() -> list[str]:
    """List the checks that have cases for a second, fresh process."""
    return list(dict.fromkeys(each.check for each in SCENARIOS.values() if each.needs_process))


def run_scenario(trial: Trial, backend: Executor) -> Verdict:
    return get_scenario(trial.case.ordeal).run(trial, backend)


def list_scenario_cases(check: str, op: Op, dtype: str, level: str) -> list[Case]:
    """List the cases of all of a check's scenarios."""
    cases = [
        case
        for space, stages in merge_scenarios(check, op).items()
        for case in generate_cases(stages, space, op.spec.name, dtype, level)
    ]
    return [case for case in cases if get_other_dtype(case) in (None, *op.spec.dtypes)]


def merge_scenarios(check: str, op: Op) -> dict[Space, Stages]:
    """Return the points of a check's scenarios by level, for each space that they come from."""
    by_space: dict[Space, list[Scenario]] = {}
    for scenario in SCENARIOS.values():
        if scenario.check == check and (space := scenario.get_space(op)):
            by_space.setdefault(space, []).append(scenario)
    return {space: _make_stages(*scenarios) for space, scenarios in by_space.items()}


@cache
def _make_stages(*scenarios: Scenario) -> Stages:
    """Return the scenarios' points by level. Cached, since cases are cached by this object."""
    return partial(_merge_points, scenarios)


def _merge_points(
    scenarios: tuple[Scenario, ...], generator: CaseGenerator
) -> Iterator[list[Point]]:
    """Put the scenarios of one point next to each other, so that they share its reference."""
    for level in zip_longest(*(each.list_points(generator) for each in scenarios)):
        by_call: dict[str, list[Point]] = {}
        for scenario, points in zip(scenarios, level, strict=True):
            for point in points or ():
                call = repr(point | {"ordeal": None})
                by_call.setdefault(call, []).append({"ordeal": scenario.name} | point)
        yield [point for points in by_call.values() for point in points]


def list_long_points(generator: CaseGenerator) -> list[Point]:
    """List points with one long dimension each, along which atomics collide."""
    sizes = generator.space.sizes
    return [generator.resize(name, min(size.most, _COLLIDING)) for name, size in sizes.items()]


def vary_main_layout(generator: CaseGenerator, key: str) -> list[Point]:
    """List points that cover every option value and the first operand's common layouts."""
    layouts = {next(iter(generator.layouts)): ("contiguous", "transposed", "channels_last")}
    return generator.cover(generator.options | layouts, key)
