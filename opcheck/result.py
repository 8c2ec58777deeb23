"""The verdict on one case, for one backend and one check."""

from dataclasses import dataclass
from enum import StrEnum

GRADIENT = "grad."
SYMPTOMS = (
    "value",
    "nonfinite",
    "shape",
    "dtype",
    "missing",
    "side-effect",
    "exception",
    "accepted",
    "crash",
)


class Status(StrEnum):
    """From the worst to the least informative."""

    CRASH = "crash"
    FAIL = "fail"
    IMPRECISE = "imprecise"
    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Finding:
    """One thing wrong with one tensor. `error` is a multiple of the budget."""

    tensor: str
    symptom: str
    text: str
    error: float | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    status: Status
    budget_used: float | None = None
    findings: tuple[Finding, ...] = ()
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class Result(Verdict):
    id: str
    op: str
    backend: str
    dtype: str
    check: str
    known: str | None = None
    rerun: str | None = None

    @property
    def conclusive(self) -> bool:
        return self.status not in (Status.INCONCLUSIVE, Status.UNSUPPORTED)

    def fails(self, strict: bool = False) -> bool:
        """Whether this result makes a run fail."""
        if self.status is Status.IMPRECISE:
            return strict and not self.known
        return self.status in (Status.FAIL, Status.CRASH) and not self.known

    @property
    def message(self) -> str:
        lines = [f"{finding.tensor}: {finding.text}" for finding in self.findings]
        lines += [self.note] if self.note else []
        lines += [f"known issue: {self.known}"] if self.known else []
        lines += [f"rerun: {self.rerun}"] if self.rerun else []
        body = "".join(f"\n  {line}" for text in lines for line in text.splitlines())
        return f"{self.status.upper()} {self.id}{body}"
