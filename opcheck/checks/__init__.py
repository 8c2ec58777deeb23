"""One module per question. A check gives the cases for an op, and a verdict on each."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

# Importing a module registers its scenarios, in this order.
from opcheck.checks import (  # noqa: F401
    combinations,
    determinism,
    forms,
    gradients,
    guards,
    identities,
    invalid,
    large,
    long,
    memory,
    parity,
    randomness,
    replay,
    rungs,
    toggles,
)
from opcheck.checks.scenario import get_scenario, list_scenario_cases, run_scenario
from opcheck.checks.trial import Trial
from opcheck.core.call import Executor
from opcheck.core.case import INPLACE, JVP, OFF, ON, OUT, SECOND, Case
from opcheck.core.result import Verdict
from opcheck.reference.definition import Op


@dataclass(frozen=True)
class Check:
    """One question about a kernel.

    claims: true for a case whose id has this check's keyword, such as `invalid=`.
    in_process: it is safe in the caller's process, where nothing contains a crash.
    plain: it makes just the case's own call, which may therefore be started early.
    by_backend: its cases depend on the backend's toggles, or on the forms that it offers.
    list_without_parity: lists its cases for a run that has no parity, if it needs others then.
    """

    summary: str
    list_cases: Callable[[Op, str, str], list[Case]]
    run: Callable[[Trial, Executor], Verdict]
    claims: Callable[[Case], object] = lambda case: False
    in_process: bool = True
    plain: bool = False
    by_backend: bool = False
    list_without_parity: Callable[[Op, str, str], list[Case]] | None = None

    def select_cases(self, op: Op, dtype: str, level: str, checks: Collection[str]) -> list[Case]:
        """List its cases for a run of these checks."""
        alone = None if "parity" in checks else self.list_without_parity
        return (alone or self.list_cases)(op, dtype, level)


def _has_scenario(check: str, case: Case) -> bool:
    return get_scenario(case.ordeal).check == check


def _has_mode(case: Case) -> bool:
    if case.ordeal == INPLACE and case.gradients == case.frozen_part:
        return False
    # Under a setting, a block's gradient modes belong to `toggles`.
    return case.mode not in (ON, OFF, SECOND, JVP) and not (case.graph and case.setting)


def _make_scenario_check(name: str, summary: str) -> Check:
    list_cases = partial(list_scenario_cases, name)
    return Check(summary, list_cases, run_scenario, claims=partial(_has_scenario, name))


def _make_form_check(form: str, summary: str) -> Check:
    list_cases = partial(forms.list_cases, form)
    return replace(_make_scenario_check(form, summary), list_cases=list_cases, by_backend=True)


CHECKS = {
    "parity": Check(
        "outputs, gradients and state are within budget of the reference",
        combinations.list_parity_cases,
        combinations.run,
        plain=True,
    ),
    "modes": Check(
        "gradients are right when written, accumulated or frozen",
        gradients.list_mode_cases,
        parity.run,
        claims=_has_mode,
        plain=True,
        list_without_parity=gradients.list_mode_cases_without_parity,
    ),
    "second": Check(
        "second derivatives are right",
        gradients.list_second_cases,
        gradients.run_second,
        claims=lambda case: case.gradients == SECOND,
        plain=True,
    ),
    JVP: Check(
        "forward-mode derivatives are right",
        gradients.list_jvp_cases,
        gradients.run_jvp,
        claims=lambda case: case.mode == JVP,
        plain=True,
    ),
    OUT: _make_form_check(OUT, "out= gets the result, whatever it held, and nothing else changes"),
    INPLACE: _make_form_check(
        INPLACE, "the in-place form leaves the results in its first operands"
    ),
    "identities": Check(
        "other ways to the same answer agree",
        identities.list_cases,
        identities.run,
        claims=lambda case: case.identity,
    ),
    "random": Check(
        "dropout masks are fair, fresh and repeatable", randomness.list_cases, randomness.run
    ),
    "determinism": _make_scenario_check("determinism", "the same call gives the same bits"),
    "memory": _make_scenario_check("memory", "a call keeps to its own memory, data and stream"),
    "toggles": Check(
        "environment variables change only what they declare",
        toggles.list_cases,
        toggles.run,
        claims=lambda case: case.setting and not _has_scenario("replay", case),
        by_backend=True,
    ),
    "replay": Check(
        "a block's CUDA graphs give what it gives eagerly, step after step",
        replay.list_cases,
        run_scenario,
        claims=partial(_has_scenario, "replay"),
        by_backend=True,
    ),
    "invalid": Check(
        "invalid calls raise",
        invalid.list_cases,
        invalid.run,
        claims=lambda case: case.invalid,
        in_process=False,
        plain=True,
    ),
    "long": Check(
        "sizes past 2^15, 2^16, 2^17 and 2^24 are right (level standard)",
        rungs.list_cases,
        long.run,
        claims=lambda case: case.long,
    ),
    "large": Check(
        "tensors past 2^31 and 2^32 elements are right (level full)",
        large.list_cases,
        large.run,
        claims=lambda case: case.large,
        in_process=False,
    ),
}


def find_checks(case: Case) -> list[str]:
    """List the checks that the keywords in a case's id belong to."""
    return [name for name, check in CHECKS.items() if check.claims(case)]
