"""Tells whether two failures are the same fault, and whether each is beyond doubt."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from opcheck.core.known.entry import KnownIssue
from opcheck.core.known.matching import find_unexcused
from opcheck.core.result import Finding, Result

# An error of this many budgets is no accident of the data. A sound kernel stays far below 1, and
# other data changes a faulty kernel's error by a smaller factor.
CLEAR_ERROR = 4.0


@dataclass(frozen=True)
class Fault:
    """What is wrong with one tensor, apart from the sizes and numbers of the case.

    cause: the first line of an exception or a crash, with "#" for each number.
    """

    tensor: str
    symptom: str
    cause: str = ""

    @classmethod
    def from_finding(cls, finding: Finding) -> "Fault":
        has_cause = finding.symptom in ("exception", "crash")
        return cls(finding.tensor, finding.symptom, mask_numbers(finding.text) if has_cause else "")


def mask_numbers(message: str) -> str:
    """Return a message's first line, with "#" for each address, number or shape."""
    return re.sub(r"0x\w+|\d[\d, x]*", "#", "".join(message.splitlines()[:1]))


def measure_faults(result: Result, issues: Sequence[KnownIssue]) -> dict[Fault, float]:
    """Estimate each fault's error in budgets. Known faults count only if there is no other."""
    largest = max((finding.error or 0 for finding in result.findings), default=0)
    # A result records the budget used by its worst tensor alone, so the others are scaled from it.
    used = result.budget_used or math.inf
    return {
        Fault.from_finding(finding): used * (finding.error / largest) if finding.error else math.inf
        for finding in find_unexcused(result, issues) or result.findings
    }


def find_main_fault(result: Result, issues: Sequence[KnownIssue]) -> tuple[Fault, float]:
    """Return the first clear fault, and the error in budgets from which a fault counts as clear.

    The first is taken and not the worst, since a wrong output spoils the gradients.
    """
    faults = measure_faults(result, issues)
    threshold = min(max(faults.values()), CLEAR_ERROR)
    return next(fault for fault, error in faults.items() if error >= threshold), threshold
