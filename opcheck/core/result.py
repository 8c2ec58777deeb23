"""The verdict on one case, for one backend and one check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

GRADIENT = "grad."
SECOND_GRADIENT = GRADIENT * 2
# A relative error beyond this is garbage, which differs from run to run.
GARBAGE = 1e3
# An answer with more than this share of its elements lost is no better than zeros.
MOSTLY = 0.5
SYMPTOMS = (
    "value",
    "nonfinite",
    "shape",
    "dtype",
    "storage",
    "randomness",
    "missing",
    "side-effect",
    "out-of-bounds",
    "overwritten",
    "varies",
    "toggle",
    "replay",
    "unoptimised",
    "sanitizer",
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


class Unjudged(StrEnum):
    """Why a case could not have shown a tensor to be wrong."""

    DECLINED = "declined"
    RAISED = "raised"
    NO_BACKWARD = "no-backward"
    NO_BACKWARD_METHOD = "no-backward-method"
    FORWARD_ONLY = "forward-only"
    ZERO_INPUT = "zero-input"
    UNDEFINED = "undefined"
    ZEROS_PASS = "zeros-pass"
    UNCHANGED_PASSES = "unchanged-passes"
    TIED = "tied"


WRONG_STATUSES = (Status.FAIL, Status.CRASH)
UNTELLING_STATUSES = (Status.INCONCLUSIVE, Status.UNSUPPORTED)
_STRICTLY_WRONG = (*WRONG_STATUSES, Status.IMPRECISE)


@dataclass(frozen=True)
class Picture:
    """Where a tensor's errors lie, and how large they are. docs/results.md gives the scales."""

    shape: Sequence[int]
    map: Sequence[str]
    histogram: Sequence[int]


@dataclass(frozen=True)
class Finding:
    """One thing wrong with one tensor.

    error: the largest relative error, which a known issue's ceiling bounds.
    lost: the share of the elements that are no nearer to their exact values than zero is.
    budget_under: the share of its budget that it uses under each precision of a known issue.
    rejudge: computes that, from the fields of the precision to change. Results do not keep it.
    """

    tensor: str
    symptom: str
    text: str
    error: float | None = None
    picture: Picture | None = field(default=None, repr=False, compare=False)
    lost: float | None = None
    budget_under: Mapping[str, float] | None = field(default=None, compare=False)
    rejudge: Callable[[Mapping[str, Any]], float] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def kind(self) -> tuple[str, str]:
        """Its tensor and symptom. Whether garbage happens to be finite tells nothing."""
        return self.tensor, "value" if self.symptom == "nonfinite" else self.symptom

    def to_json(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if value is not None}
        return fields | ({"picture": vars(self.picture)} if self.picture else {})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Finding":
        picture = fields.get("picture")
        typed: dict[str, Any] = {"picture": picture and Picture(**picture)}
        return cls(**fields | typed)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """observed: properties that are neither right nor wrong.

    counts: what a block's run did.
    judged, unjudged: the tensors that this case could have shown to be wrong, and why it could
        not for the others. A tensor whose answer is all zeros or all ones is in neither.
    diagnose: gives the opening of the note. It is costly, so a known failure goes without.
    """

    status: Status
    budget_used: float | None = None
    findings: tuple[Finding, ...] = ()
    note: str | None = None
    observed: Mapping[str, str | float] | None = None
    counts: Mapping[str, int] | None = None
    judged: Sequence[str] = ()
    unjudged: Mapping[str, str] | None = None
    diagnose: Callable[[], str] | None = field(default=None, repr=False, compare=False)

    def diagnosed(self, wanted: bool = True) -> Self:
        lines = [self.diagnose() if self.diagnose and wanted else None, self.note]
        return replace(self, note="\n".join(filter(None, lines)) or None, diagnose=None)


@dataclass(frozen=True, kw_only=True)
class Result(Verdict):
    id: str
    op: str
    backend: str
    dtype: str
    check: str
    kernel: str | None = None
    known: str | None = None
    rerun: str | None = None
    # Only a saved find has a seed of its own.
    find_seed: int | None = None
    # Whether the library's own float64 code sides with the reference. None if it was not asked.
    confirmed: bool | None = None
    # The time from the worker's previous result to this one.
    seconds: float | None = field(default=None, repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        fields = {"id": self.id} | {k: v for k, v in vars(self).items() if v not in (None, ())}
        if self.findings:
            fields["findings"] = [finding.to_json() for finding in self.findings]
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Result":
        findings = tuple(map(Finding.from_json, fields.get("findings") or ()))
        typed: dict[str, Any] = {"status": Status(fields["status"]), "findings": findings}
        typed["judged"] = tuple(fields.get("judged", ()))
        return cls(**fields | typed)

    @property
    def settings(self) -> str:
        """The last part of its id."""
        return self.id.rpartition(":")[2]

    def fails(self, strict: bool = False) -> bool:
        """Whether this result makes a run fail."""
        return self.status in (_STRICTLY_WRONG if strict else WRONG_STATUSES) and not self.known

    @property
    def message(self) -> str:
        lines = [f"{finding.tensor}: {finding.text}" for finding in self.findings]
        lines += [self.note] if self.note else []
        lines += [f"{key}: {value}" for key, value in (self.observed or {}).items()]
        lines += [", ".join(f"{key} {n}" for key, n in self.counts.items())] if self.counts else []
        lines += ["this case is a saved find"] if self.find_seed is not None else []
        lines += [f"known issue: {self.known}"] if self.known else []
        lines += [f"rerun: {self.rerun}"] if self.rerun else []
        body = "".join(f"\n  {line}" for text in lines for line in text.splitlines())
        return f"{self.status.upper()} {self.id}{body}"


def checked_something(results: Sequence[Result]) -> bool:
    """True if some result is conclusive. Where parity ran, it must have compared a value."""
    parity = [result for result in results if result.check == "parity"]
    if parity:
        return any(r.judged or r.budget_used is not None or r.findings for r in parity)
    return any(result.status is Status.PASS or result.findings for result in results)
