"""One module per question. A check gives the cases for an op, and a verdict on each."""

from collections.abc import Callable
from dataclasses import dataclass

from opcheck.call import Executor
from opcheck.case import Case
from opcheck.checks import invalid, parity
from opcheck.checks.trial import Trial
from opcheck.reference.definition import Op
from opcheck.result import Verdict


@dataclass(frozen=True)
class Check:
    summary: str
    cases: Callable[[Op, str, str], list[Case]]
    run: Callable[[Trial, Executor], Verdict]
    # Whether it is safe in the caller's process, where a crash cannot be contained.
    in_process: bool


CHECKS = {
    "parity": Check(
        "outputs, gradients and state are within budget of the reference",
        parity.cases,
        parity.run,
        in_process=True,
    ),
    "invalid": Check("invalid calls raise", invalid.cases, invalid.run, in_process=False),
}
