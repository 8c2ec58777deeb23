"""Finds the kind of values that a kernel gets wrong: huge, tiny, tied or not finite."""

from opcheck.causes.cause import OPEN, Cause, Kind
from opcheck.causes.failures import Failures
from opcheck.causes.least import LeastCase
from opcheck.core.clues import Form, Inputs, Role
from opcheck.core.dtypes import HALF_DTYPES, INTEGER_DTYPES

# Of a tensor's typical size.
_TINY = 2.0**-10
_OVERFLOW = Cause(
    Kind.OVERFLOW,
    "an intermediate result overflows or underflows",
    "It is right on ordinary values, and wrong on large ones.",
    "Subtract the maximum before an exp, and keep squares and sums in float32.",
)
_UNDERFLOW = Cause(
    Kind.OVERFLOW,
    "an intermediate result underflows",
    "It is right on ordinary values, and wrong on tiny ones.",
    "Keep squares, scales and epsilons in float32.",
)
_FLUSHED = Cause(
    Kind.OVERFLOW,
    "its smallest results are flushed to zero",
    advice="Look for a subnormal number, or a product that underflows before it is scaled.",
)
_UNSATURATED = Cause(
    Kind.OVERFLOW,
    "it overflows where the result is near its type's largest number",
    advice="Clamp before a conversion, and divide before a product overflows.",
)
_CANCELLATION = Cause(
    Kind.CANCELLATION,
    "a subtraction cancels, and the bits that are left are wrong",
    advice="Use a stable formula, such as log1p, expm1 or a variance in two passes.",
)
_NONFINITE = Cause(
    Kind.NONFINITE,
    "it mishandles NaN or infinity",
    advice="Look for inf - inf, 0 * inf, a mask that multiplies, or a max that drops NaN.",
)
_ZEROS = Cause(
    Kind.NONFINITE, "zeros in its inputs give NaN", advice="Look for 0 / 0, or 0 * log(0)."
)
_FROM_ZERO = Cause(
    Kind.FORMULA,
    "it gives 0 where all values lie below zero",
    advice="Start a running maximum, and pad a tile, with -inf.",
)
_EPSILON = Cause(
    Kind.FORMULA,
    "on small values, each row is off by a factor of its own",
    advice="Check the epsilon: its value, and whether it is added inside the square root.",
)
_TIES = Cause(
    Kind.TIES,
    "it mishandles ties, or values that lie exactly on a boundary",
    advice="Check < against <=, and which of two equal values wins.",
)
_AT_ZERO = Cause(
    Kind.TIES,
    "it gives 0 where an input is exactly zero",
    advice="Look for a guard against division by zero, or a test that skips zeros.",
)
# By the name of a pattern of hard values, for failures with no record of their inputs.
_BY_NAME = {
    **dict.fromkeys(("large", "larger", "saturated", "broad", "sunken"), _OVERFLOW),
    **dict.fromkeys(("nan", "signed_nan", "late_nan", "inf", "masked", "holes"), _NONFINITE),
    "few_unmasked": _NONFINITE,
    "offset": _CANCELLATION,
    "ties": _TIES,
}


def find_integer_overflow(least: LeastCase) -> Cause | None:
    if Inputs.LARGE_CODES not in least.reruns.inputs:
        return None
    evidence = "The same case passes with a quarter of each int8 value."
    advice = "Add up products in int32: two of them may not fit in int16."
    return Cause(Kind.OVERFLOW, "an integer result saturates or wraps round", evidence, advice)


def find_nonfinite(least: LeastCase) -> Cause | None:
    """Find why NaN or infinity stands for a number, or the other way round."""
    form, inputs = least.pattern.form, least.reruns.inputs
    if form is Form.LOST_NONFINITE:
        # On the usual call, an infinity that is wanted is an op's own mask.
        return _NONFINITE if least.reruns.needs else None
    if form is Form.UNSATURATED:
        return _UNSATURATED
    if form not in (Form.NAN, Form.INFINITY):
        return None
    if Inputs.NONFINITE in inputs and not least.passing_dtypes:
        # NaN that comes with a shape is padding, which no kernel should have read.
        return OPEN if {*least.reruns.needs.values()} == {Role.SHAPE} else _NONFINITE
    has_more_range = least.dtype != "bfloat16" and least.passing_dtypes
    if Inputs.LARGE in inputs or Inputs.TINY in inputs or has_more_range:
        return _UNDERFLOW if Inputs.TINY in inputs else _OVERFLOW
    if form is Form.INFINITY and not (inputs or least.passing_dtypes):
        return _OVERFLOW if least.list_needs(Role.VALUES) else None if least.is_plain else OPEN
    return _ZEROS if Inputs.ZEROS in inputs and least.list_needs(Role.VALUES) else OPEN


def find_hard_values(least: LeastCase) -> Cause | None:
    """Find the kind of values without which the case passes."""
    inputs = least.reruns.inputs
    form, size = least.pattern.form, least.pattern.size
    if form is Form.ZEROS and size is not None and size < _TINY and not least.pattern.tail:
        return _FLUSHED
    if not least.list_needs(Role.VALUES):
        return None
    if Inputs.NONFINITE in inputs:
        # Edge values hold a little of everything.
        # And a NaN that was mishandled leaves no ordinary numbers.
        return OPEN if Inputs.LARGE in inputs or not form else _NONFINITE
    if form is Form.ONE_STEP:
        return None
    if not least.passing_dtypes and least.is_gross and not least.reruns.acts_as:
        is_constant = Inputs.TIES in inputs and Inputs.OFFSET in inputs
        if form is Form.MOVED or (is_constant and least.dtype not in HALF_DTYPES):
            return _TIES
        if form is Form.ZEROS and inputs == (Inputs.ZEROS,):
            return _AT_ZERO
    if Inputs.OFFSET in inputs and form is Form.ZEROS:
        return _FROM_ZERO if "sunken" in str(least.list_needs(Role.VALUES)) else OPEN
    if Inputs.SMALL in inputs and form is Form.ROW_FACTORS:
        return _EPSILON
    if Inputs.OFFSET in inputs and Inputs.TIES not in inputs:
        return _CANCELLATION if (least.pattern.error or 0) < 1 / 2 else OPEN
    if Inputs.LARGE in inputs and least.is_gross:
        # What has overflowed on the way leaves a zero or a limit, and no ordinary number.
        is_float = least.dtype not in INTEGER_DTYPES
        return _OVERFLOW if is_float and (form or least.passing_dtypes) else OPEN
    if Inputs.TINY in inputs and least.is_gross:
        return _UNDERFLOW
    if Inputs.SMALL in inputs and not least.is_gross:
        return _CANCELLATION
    # Very many ties may outgrow a counter instead.
    is_tied = Inputs.TIES in inputs and least.is_gross and not least.passing_dtypes
    return _TIES if is_tied else None


def find_shared_values(failures: Failures) -> Cause | None:
    """Find one kind of hard values that every failing case has, while ordinary ones pass."""
    causes = set[Cause | None]()
    for sample in failures.failed:
        words = (sample.words.get(key, "") for key in ("values", "inputs", "scale"))
        causes.add(next(filter(None, (_BY_NAME.get(w.partition(".")[0]) for w in words)), None))
    # An offset makes an exponential overflow, too.
    causes -= {_CANCELLATION} if _OVERFLOW in causes else set()
    return causes.pop() if len(causes) == 1 and failures.passed else None
