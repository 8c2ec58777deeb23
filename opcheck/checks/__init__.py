"""One module per question. A check gives the cases for an op, and a verdict on each."""

from collections.abc import Callable
from dataclasses import dataclass

from opcheck.checks import (
    determinism,
    gradients,
    identities,
    invalid,
    large,
    memory,
    parity,
    randomness,
    replay,
    toggles,
)
from opcheck.checks.trial import Trial
from opcheck.core.call import Executor
from opcheck.core.case import OFF, ON, SECOND, SEQUENCES, Case
from opcheck.core.result import Verdict
from opcheck.reference.definition import Op


@dataclass(frozen=True)
class Check:
    """in_process: whether it is safe in the caller's process, where nothing contains a crash.

    plain: it makes just the case's own call, which may therefore be started early.
    by_backend: its cases depend on the backend's toggles.
    """

    summary: str
    cases: Callable[[Op, str, str], list[Case]]
    run: Callable[[Trial, Executor], Verdict]
    in_process: bool = True
    plain: bool = True
    by_backend: bool = False


CHECKS = {
    "parity": Check(
        "outputs, gradients and state are within budget of the reference",
        parity.cases,
        parity.run_with_evidence,
    ),
    "modes": Check(
        "gradients are right when written, accumulated or frozen", gradients.mode_cases, parity.run
    ),
    "second": Check("second derivatives are right", gradients.second_cases, gradients.run_second),
    "identities": Check(
        "other ways to the same answer agree", identities.cases, identities.run, plain=False
    ),
    "random": Check(
        "dropout masks are fair, fresh and repeatable",
        randomness.cases,
        randomness.run,
        plain=False,
    ),
    "determinism": Check(
        "the same call gives the same bits", determinism.cases, determinism.run, plain=False
    ),
    "memory": Check(
        "a call keeps to its own memory, data and stream", memory.cases, memory.run, plain=False
    ),
    "toggles": Check(
        "environment variables change only what they declare",
        toggles.cases,
        toggles.run,
        plain=False,
        by_backend=True,
    ),
    "replay": Check(
        "a block's CUDA graphs give what it gives eagerly, step after step",
        replay.cases,
        replay.run,
        plain=False,
        by_backend=True,
    ),
    "invalid": Check("invalid calls raise", invalid.cases, invalid.run, in_process=False),
    "large": Check(
        "tensors past 2^31 and 2^32 elements are right (level full)",
        large.cases,
        large.run,
        in_process=False,
        plain=False,
    ),
}


def checks_for(case: Case) -> list[str]:
    """The checks that the keywords in a case's id belong to."""
    marks = {
        "invalid": case.invalid,
        "large": case.large,
        "identities": case.identity,
        "determinism": case.ordeal in determinism.ORDEALS,
        "memory": case.ordeal and case.ordeal not in (*determinism.ORDEALS, *SEQUENCES),
        "replay": case.ordeal in SEQUENCES,
        "toggles": case.setting and case.ordeal not in SEQUENCES,
        "second": case.gradients == SECOND,
        "modes": case.gradients not in (ON, OFF, SECOND) and not (case.graph and case.setting),
    }
    return [name for name, mark in marks.items() if mark]
