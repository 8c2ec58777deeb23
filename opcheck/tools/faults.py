"""Tells whether two failures are the same one, and whether each is beyond doubt."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from opcheck.core.known import KnownIssue, unexcused
from opcheck.core.result import Finding, Result

# In budgets. A sound kernel stays far below 1, and other data moves a faulty one's use by less.
CLEARLY = 4.0
_TOLD_BY_TEXT = ("exception", "crash")


@dataclass(frozen=True)
class Fault:
    """What is wrong with one tensor, apart from the sizes and numbers of the case.

    cause: of an exception or a crash, its first line.
    """

    tensor: str
    symptom: str
    cause: str = ""

    @classmethod
    def of(cls, finding: Finding) -> "Fault":
        line = finding.text.partition("\n")[0] if finding.symptom in _TOLD_BY_TEXT else ""
        return cls(finding.tensor, finding.symptom, re.sub(r"0x\w+|\d[\d, x]*", "#", line))


def faults_in(result: Result, issues: Sequence[KnownIssue]) -> dict[Fault, float]:
    """Each with about how many budgets it uses. Known ones count only if there is no other."""
    new = unexcused(result, issues)
    largest = max((finding.error or 0 for finding in result.findings), default=0)
    used = result.budget_used or math.inf
    # A result has the budget used by its worst tensor alone.
    return {
        Fault.of(finding): used * (finding.error / largest) if finding.error else math.inf
        for finding in new or result.findings
    }


def main_fault(result: Result, issues: Sequence[KnownIssue]) -> tuple[Fault, float]:
    """The first that is clear, since a wrong output spoils the gradients, and how clear it is."""
    faults = faults_in(result, issues)
    clarity = min(max(faults.values()), CLEARLY)
    return next(fault for fault, used in faults.items() if used >= clarity), clarity
