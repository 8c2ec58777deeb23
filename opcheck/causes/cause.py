"""A cause, and the failures that it explains."""

from dataclasses import dataclass
from enum import StrEnum
from textwrap import shorten

from opcheck.core.result import Result
from opcheck.core.wording import abbreviate

_HEADLINE_WIDTH = 79


class Kind(StrEnum):
    """The kinds of cause."""

    OVERFLOW = "overflow"  # or underflow
    SIZE = "size"  # a tail, a threshold or an empty input
    STRIDES = "strides"
    OPTION = "option"  # ignored or misapplied, or another axis
    FACTOR = "factor"  # or an offset
    FORMULA = "formula"
    TIES = "ties"
    NONFINITE = "nonfinite"
    CANCELLATION = "cancellation"
    PRECISION = "precision"
    ROUNDING = "rounding"
    DTYPE = "dtype"
    STALE = "stale"  # or unwritten memory
    BOUNDS = "bounds"
    OVERWRITE = "overwrite"  # of an input, or of a result that is still in use
    ACCUMULATION = "accumulation"
    DERIVATIVE = "derivative"  # a second or a forward-mode one
    STREAM = "stream"
    RACE = "race"
    RANDOMNESS = "randomness"
    BLOCK = "block"
    TOGGLE = "toggle"
    INHERITED = "inherited"  # from PyTorch's own kernel
    INTERFACE = "interface"  # an exception, a crash, or a result of the wrong shape or type


@dataclass(frozen=True)
class Cause:
    """Why some cases fail. evidence and advice are sentences, or empty."""

    kind: Kind
    headline: str
    evidence: str = ""
    advice: str = ""


# What a rule returns if its evidence fits several causes, so that no weaker rule may choose one.
OPEN = Cause(Kind.FORMULA, "")


@dataclass(frozen=True)
class CauseGroup:
    """The failures of one kernel that have one cause. The most telling comes first.

    cause: None if the evidence leaves it open.
    shared: what sets these cases apart from those that pass, or else "".
    """

    results: list[Result]
    cause: Cause | None
    shared: str

    @property
    def op(self) -> str:
        return self.results[0].op

    @property
    def headline(self) -> str:
        """The cause in under 80 characters or, if it is open, what is wrong."""
        tensors = dict.fromkeys(f.tensor for result in self.results for f in result.findings)
        text = self.cause.headline if self.cause else f"wrong {abbreviate(list(tensors), 3)}"
        return shorten(text, _HEADLINE_WIDTH, placeholder="...")
