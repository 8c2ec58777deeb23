"""A cause, and the failures that it explains."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from textwrap import shorten

from opcheck.core.result import Result
from opcheck.core.wording import abbreviate

_HEADLINE_WIDTH = 79


class Kind(StrEnum):
    """The kinds of cause.

    overflow: an intermediate result overflows, underflows, saturates or wraps round.
    size: the tail of a tile, a size past some threshold, or an empty input.
    strides: a view's strides or alignment are ignored.
    option: an option or an input is ignored or misapplied, or the kernel works along another axis.
    factor: a tensor is off by one factor or offset.
    formula: it is wrong on the usual call, and not as rounding is.
    ties: equal values, or values on a boundary.
    nonfinite: NaN or infinity is gained or lost.
    cancellation: a subtraction of nearly equal numbers.
    precision: a narrower type inside. A `Precision` is offered only if all cases bear it out.
    rounding: results are one step off.
    dtype: an operand is read as another type.
    stale: memory that was never written, or a stale cache, plan or graph.
    bounds: a read or a write out of bounds.
    overwrite: an input is overwritten, or a result that is still in use.
    accumulation: it stores where it must add.
    derivative: only second or forward-mode derivatives are wrong.
    stream: work is launched on another stream.
    race: the same call gives other bits.
    randomness: masks are not fair, fresh and repeatable.
    block: a block goes wrong at some node, or only when it is fused.
    toggle: it is wrong only under some setting.
    inherited: in `check`, PyTorch's own kernel gives the same results, in a known fault.
    interface: an exception, a crash, or a result of the wrong shape or type.
    """

    OVERFLOW = "overflow"
    SIZE = "size"
    STRIDES = "strides"
    OPTION = "option"
    FACTOR = "factor"
    FORMULA = "formula"
    TIES = "ties"
    NONFINITE = "nonfinite"
    CANCELLATION = "cancellation"
    PRECISION = "precision"
    ROUNDING = "rounding"
    DTYPE = "dtype"
    STALE = "stale"
    BOUNDS = "bounds"
    OVERWRITE = "overwrite"
    ACCUMULATION = "accumulation"
    DERIVATIVE = "derivative"
    STREAM = "stream"
    RACE = "race"
    RANDOMNESS = "randomness"
    BLOCK = "block"
    TOGGLE = "toggle"
    INHERITED = "inherited"
    INTERFACE = "interface"


@dataclass(frozen=True)
class Cause:
    """Why some cases fail. evidence and advice are sentences, or empty."""

    kind: Kind
    headline: str
    evidence: str = ""
    advice: str = ""


# What a rule returns if its evidence fits several causes, so that no weaker rule may choose one.
OPEN = Cause(Kind.FORMULA, "")


def list_zeroed(results: Sequence[Result]) -> list[str]:
    """List the tensors that are zero throughout, if over a quarter of the failures have one."""
    each = [[f.tensor for f in result.findings if f.only_zeros] for result in results]
    is_common = 4 * sum(map(bool, each)) > len(each)
    return list(dict.fromkeys(name for names in each for name in names)) if is_common else []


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
        if not self.cause and (zeroed := list_zeroed(self.results)):
            text = f"only zeros in {abbreviate(zeroed, 3)}"
        return shorten(text, _HEADLINE_WIDTH, placeholder="...")
