"""The evidence on a failure's cause that needs tensors or a kernel, and so is stored with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from opcheck.core.validation import Count, Finite


class Form(StrEnum):
    """What all the wrong elements of a tensor have in common."""

    NAN = "nan"  # where a number is wanted
    INFINITY = "infinity"  # likewise
    UNSATURATED = "unsaturated"  # either, where one of the type's largest numbers is wanted
    LOST_NONFINITE = "lost-nonfinite"  # NaN or an infinity is wanted
    ZEROS = "zeros"
    UNCHANGED = "unchanged"  # state holds what it held before the call
    CLAMPED = "clamped"
    WRAPPED = "wrapped"
    FACTOR = "factor"
    OFFSET = "offset"
    ONE_STEP = "one-step"  # a neighbour of the right number or code
    NIBBLES = "nibbles"  # the halves of each byte are swapped
    MOVED = "moved"  # the right values, in other places
    ROW_FACTORS = "row-factors"  # each line along some axis has a factor of its own
    SMOOTH = "smooth"  # results that are close together are off alike, as rounding never is


@dataclass(frozen=True)
class Pattern:
    """What the errors of one tensor look like. Of a large one, only a part is looked at.

    share: of the elements, those that are wrong.
    error: the median of their normalised errors. above: the share of them that are too large.
    size: the median of their exact magnitudes, over the tensor's typical one.
    value: the factor, the offset, the clamp's limit or the modulus.
    tail: if they all lie at the end of an axis, the first one's index and the axis's length.
    held_by: a narrower dtype that holds every wrong element exactly, and not the right ones.
    """

    share: Finite
    form: Form | None = None
    value: Finite | None = None
    error: Finite | None = None
    above: Finite | None = None
    size: Finite | None = None
    tail: tuple[Count, Count] | None = None
    held_by: str | None = None


class Role(StrEnum):
    """What one word of a case's id changes in the call."""

    SCENARIO = "scenario"
    MODE = "mode"
    LAYOUT = "layout"
    SIZE = "size"
    SHAPE = "shape"  # an option that only changes the tensors' shapes
    DTYPE = "dtype"  # of one operand
    OPTION = "option"
    VALUES = "values"


class Inputs(StrEnum):
    """What is unusual about the values on which a kernel fails."""

    NONFINITE = "nonfinite"
    LARGE = "large"
    LARGE_CODES = "large-codes"  # int8, and the case passes with a quarter of each
    SMALL = "small"
    TINY = "tiny"  # their squares underflow
    OFFSET = "offset"  # their mean is far above their spread
    ZEROS = "zeros"
    TIES = "ties"


@dataclass(frozen=True)
class Fit:
    """A lower precision under whose budget a failure would pass.

    precision: as source text. is_alike: its own errors have the failure's size, spread and place.
    rank: of two precisions, the more drastic has the higher.
    """

    words: str
    precision: str
    is_alike: bool
    rank: Count = 0


@dataclass(frozen=True)
class Unread:
    """The end of an input's axis, from the index `first` on, that has no effect on the outputs."""

    tensor: str
    axis: Count
    first: Count
    length: Count


@dataclass(frozen=True)
class Reruns:
    """What a failing case showed when it was run again with one change at a time.

    usual: each size and option, as it is where an id does not name it. sizes: which are sizes.
    least: the settings of the plainest case that still failed. None if there were no reruns.
    needs: the words of `least` without any one of which it passed.
    failed: whether each rerun failed, by its dtype and settings, as in "float32:rows=5,cols=64".
    is_erratic: the very same call passed when it was made again.
    pattern, inputs, tensors: the plainest case's errors, its values, and what is wrong in it.
    copied: the input whose elements the wrong ones equal, where the right ones do not.
    acts_as: the word, such as "dim=0", under which the reference gives the kernel's answer.
    swapped_axes: the reference gives that answer with these axes of the input `swapped` swapped.
    unread: a part of an input that the answer should depend on, and does not.
    """

    usual: Mapping[str, str]
    sizes: tuple[str, ...]
    least: str | None = None
    needs: Mapping[str, Role] = field(default_factory=dict)
    failed: Mapping[str, bool] = field(default_factory=dict)
    is_erratic: bool = False
    pattern: Pattern | None = None
    inputs: tuple[Inputs, ...] = ()
    tensors: tuple[str, ...] = ()
    copied: str | None = None
    acts_as: str | None = None
    swapped: str | None = None
    swapped_axes: tuple[Count, Count] | None = None
    unread: Unread | None = None


class Diagnosis(NamedTuple):
    """What a check adds to a failure, once that is known to be new.

    fits: empty if no lower precision would pass, and None if none was tried.
    """

    note: str | None = None
    fits: tuple[Fit, ...] | None = None

    def after(self, line: str) -> "Diagnosis":
        """Return this diagnosis with a line before its note."""
        return self._replace(note="\n".join(filter(None, [line, self.note])))
