"""The verdict on one case, for one backend and one check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any, Self

from msgspec import Meta, to_builtins

from opcheck.core.clues import Diagnosis, Fit, Pattern, Reruns
from opcheck.core.contract import Contract
from opcheck.core.grades import Grade
from opcheck.core.validation import Count, Finite, convert, refuse_unknown_keys

# A gradient is named after its tensor, with these prefixes.
GRADIENT = "grad."
SECOND_GRADIENT = GRADIENT * 2
# An output's forward-mode derivative, which is judged as a gradient is.
TANGENT = GRADIENT + "jvp."
# A normalised error beyond this is garbage, which differs from run to run.
GARBAGE_ERROR = 1e3
# Ratios of errors stop here, so that they stay finite.
ERROR_CAP = 1e30
# An answer with more than this share of its elements lost is no better than zeros.
MAX_LOST_SHARE = 0.5
# One sum that cancels to less than this may come out as exactly zero in a 16-bit accumulator.
CANCELLATION_LIMIT = 1 / 64
# The largest error of an element in each bar of a histogram, as a multiple of its allowance.
HISTOGRAM_BOUNDS = tuple(2.0**exponent for exponent in range(-5, 9))
# Opens the note of a case that a contract removes.
OUTSIDE_CONTRACT = "the case is outside the contract"
# Opens the note of a case whose `out=` or in-place form the backend lacks.
FORM_NOT_LISTED = "the backend does not list the op in"
TOO_SLOW = "at its pace on shorter calls, the kernel would take"
SYMPTOMS = (
    "value",
    "nonfinite",
    "grade",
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
    """A case's outcome. The members go from the worst to the least informative.

    crash: the kernel's process died, hung, lost its device or ran out of memory.
    fail: a value is beyond its budget, or a shape, a dtype or a side effect is wrong, or it raised.
    imprecise: it would pass if float32 and float64 were 5 bits coarser, or with the error of
        Winograd's convolution. That fails only under `strict`.
    pass: all is within its budget.
    inconclusive: the case could not have failed, as when zeros would pass or a toggle did nothing.
    unsupported: the kernel declines the case, or its contract removes it.
    """

    CRASH = "crash"
    FAIL = "fail"
    IMPRECISE = "imprecise"
    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"


class Unjudged(StrEnum):
    """Why a case could not have shown a tensor to be wrong.

    declined: the forward pass raised NotImplementedError. Narrow `dtypes=` or `where=`.
    raised: the kernel raised or crashed first.
    no-backward: the backward pass is absent. If that is meant, give `gradients=False`.
    no-backward-method: an autograd Function has no `backward`. Give the same.
    forward-only: the backend lists the op in `forward_only`. That fails nothing.
    zero-input: one of your inputs is all zeros, and this tensor all zeros or ones. Give other
        values.
    undefined: the reference gives NaN or infinity. Mend it, or freeze that input.
    zeros-pass, unchanged-passes: the budget is so wide that zeros, or state left as it was, would
        pass. Write a stable reference.
    tied: it depends on choices at ties that the results do not show. Return the indices too.
    """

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
UNCHECKED_STATUSES = (Status.INCONCLUSIVE, Status.UNSUPPORTED)
_STRICTLY_WRONG = (*WRONG_STATUSES, Status.IMPRECISE)
_CONTRACTS = ("contract", "explained_by")


# An observed integer stays one, and must be small enough to be printed as a float.
Observation = str | Annotated[int, Meta(ge=0, le=2**63 - 1)] | Finite


@dataclass(frozen=True)
class Picture:
    """Where a tensor's errors lie, and how large they are. `Finding` gives the scales."""

    shape: Sequence[Count]
    map: Sequence[str]
    histogram: Sequence[Count]

    def count_wrong(self, allowances: float = 1) -> tuple[int, int]:
        """Return how many elements err by over so many allowances, and how many there are."""
        first_bar = HISTOGRAM_BOUNDS.index(allowances) + 1
        return sum(self.histogram[first_bar:]), sum(self.histogram)


@dataclass(frozen=True)
class Finding:
    """One thing wrong with one tensor.

    error: the largest normalised error, which a known issue's ceiling bounds. That is an element's
        error over its exact size or the tensor's typical one, whichever is greater.
    lost: the share of the elements that are no nearer to their exact values than zero is.
    only_zeros: set if the answer is zero throughout, and more than a few elements should not be.
    budget_under: the share of its budget that the tensor uses under each known issue's precision.
    pattern: what the wrong elements have in common.
    rejudge: computes such a share, from the fields of `Precision` to change. It is never stored.
    tensor, symptom, text: the tensor's name, the kind of fault, and the message.
    picture: its `shape`, and a `map` and a `histogram` of each element's error over what it is
        allowed. The map has a digit for each patch, from 0 up to 1/8, 1, 4 and 32 to 4 beyond. The
        histogram counts up to each power of two from 2^-5 to 2^8, and beyond.
    """

    tensor: str
    symptom: str
    text: str
    error: Finite | None = None
    picture: Picture | None = field(default=None, repr=False, compare=False)
    lost: Finite | None = None
    only_zeros: bool | None = None
    budget_under: Mapping[str, Finite] | None = field(default=None, compare=False)
    pattern: Pattern | None = field(default=None, repr=False, compare=False)
    rejudge: Callable[[Mapping[str, Any]], float] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def kind(self) -> tuple[str, str]:
        """The tensor and the symptom. A NaN counts as a wrong value, as garbage may be either."""
        return self.tensor, "value" if self.symptom == "nonfinite" else self.symptom

    @property
    def first_line(self) -> str:
        """The part of the text that a known issue's `messages` are matched against."""
        return self.text.strip().partition("\n")[0]

    def to_json(self) -> dict[str, Any]:
        stored = {key: value for key, value in vars(self).items() if value is not None}
        stored |= {"pattern": _drop_defaults(self.pattern)} if self.pattern else {}
        return stored | ({"picture": vars(self.picture)} if self.picture else {})


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What a check concludes about one case.

    observed: properties that are neither right nor wrong, such as whether the bits repeat.
    counts: what a block's run did, such as its kernel launches.
    judged, unjudged: the tensors that this case could have shown to be wrong, and why it could
        not for the others. A tensor whose answer is all zeros or all ones is in neither.
    grades: how accurate each tensor of a parity case is, of those that passed and were graded.
    explained_by: what a contract would have to say for this failure to go.
    fits: the lower precisions under which this failure would pass. None if none was tried.
    reruns: what the case showed with one change at a time. Only a few failures have them.
    diagnose: looks for a failure's cause. That is costly, so a known failure goes without.
    status: the outcome.
    budget_used: the largest share of a budget, if any value was compared.
    findings: what is wrong with each tensor.
    note: more on a failure, or why the case is unsupported or inconclusive.
    """

    status: Status
    budget_used: Finite | None = None
    findings: tuple[Finding, ...] = ()
    note: str | None = None
    observed: Mapping[str, Observation] | None = None
    counts: Mapping[str, Count] | None = None
    judged: tuple[str, ...] = ()
    unjudged: Mapping[str, Unjudged] | None = None
    grades: Mapping[str, Grade] | None = None
    explained_by: Contract | None = None
    fits: tuple[Fit, ...] | None = None
    reruns: Reruns | None = field(default=None, repr=False, compare=False)
    diagnose: Callable[[], Diagnosis] | None = field(default=None, repr=False, compare=False)

    def with_diagnosis(self, wanted: bool = True) -> Self:
        """Return a copy without `diagnose`, whose answer opens the note if it is wanted."""
        found = self.diagnose() if self.diagnose and wanted else Diagnosis(fits=self.fits)
        note = "\n".join(filter(None, [found.note, self.note])) or None
        return replace(self, note=note, fits=found.fits, diagnose=None)


@dataclass(frozen=True, kw_only=True)
class Result(Verdict):
    """A verdict, and the case that it is about. Its fields are a line of the results file.

    id, op, backend, dtype, check: which case it is. These and `status` are always there.
    kernel: which of the op's kernels ran, if it has several.
    contract: the one that the case ran under.
    known: the names of the known issues that cover the findings, separated by spaces.
    rerun: the command that shows a finding again.
    find_seed: the seed of a saved find.
    confirmed: whether the library's own float64 code sides with the reference, if it was asked.
    seconds: the time since the worker's previous result.
    """

    id: str
    op: str
    backend: str
    dtype: str
    check: str
    kernel: str | None = None
    contract: Contract | None = None
    known: str | None = None
    rerun: str | None = None
    find_seed: Count | None = None
    confirmed: bool | None = None
    seconds: Finite | None = field(default=None, repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        stored = {"id": self.id} | {k: v for k, v in vars(self).items() if v is not None}
        stored["findings"] = [finding.to_json() for finding in self.findings]
        stored |= {key: getattr(self, key).to_json() for key in _CONTRACTS if key in stored}
        stored |= {"fits": list(map(_drop_defaults, self.fits))} if self.fits is not None else {}
        stored |= {"reruns": _drop_defaults(self.reruns)} if self.reruns else {}
        for key in ("findings", "judged"):
            if not getattr(self, key):
                stored.pop(key, None)
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Validate a parsed line of the results file, and return its result."""
        result = convert(stored, cls, "the result")
        for finding in stored.get("findings", ()):
            refuse_unknown_keys(finding, Finding)
            refuse_unknown_keys(finding.get("picture") or {}, Picture)
        for key in _CONTRACTS:
            refuse_unknown_keys(stored.get(key) or {}, Contract)
        return result

    @property
    def settings(self) -> str:
        """The last part of the id, such as "rows=5,cols=19"."""
        return self.id.rpartition(":")[2]

    def fails(self, strict: bool = False) -> bool:
        """True if this result makes a run fail."""
        return self.status in (_STRICTLY_WRONG if strict else WRONG_STATUSES) and not self.known

    @property
    def explanation(self) -> str | None:
        """The contract that would explain this failure, and what it would give up."""
        if not (fields := self.explained_by):
            return None
        return f"opcheck.{fields!r} would explain this, and give up {fields.describe_losses()}"

    @property
    def message(self) -> str:
        lines = [f"{finding.tensor}: {finding.text}" for finding in self.findings]
        lines += [self.note] if self.note else []
        lines += filter(None, [self.explanation])
        lines += [f"{key}: {value}" for key, value in (self.observed or {}).items()]
        lines += [", ".join(f"{key} {n}" for key, n in self.counts.items())] if self.counts else []
        lines += ["this case is a saved find"] if self.find_seed is not None else []
        lines += [f"known issue: {self.known}"] if self.known else []
        lines += [f"rerun: {self.rerun}"] if self.rerun else []
        body = "".join(f"\n  {line}" for text in lines for line in text.splitlines())
        return f"{self.status.upper()} {self.id}{body}"


def _drop_defaults(clue: object) -> dict[str, Any]:
    """Return a clue's fields as JSON holds them, less those that are None."""
    stored = {key: value for key, value in vars(clue).items() if value is not None}
    return {
        key: _drop_defaults(x) if isinstance(x, Pattern) else to_builtins(x)
        for key, x in stored.items()
    }


def checked_something(results: Sequence[Result]) -> bool:
    """True if some result is conclusive. Where parity ran, it must have compared a value."""
    parity = [result for result in results if result.check == "parity"]
    if parity:
        return any(r.judged or r.budget_used is not None or r.findings for r in parity)
    return any(result.status is Status.PASS or result.findings for result in results)
