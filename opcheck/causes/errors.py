"""Finds the cause that the errors show by their form, such as one factor or a clamp."""

import sys
from collections import Counter
from statistics import median

from opcheck.causes.cause import OPEN, Cause, Kind
from opcheck.causes.failures import Failures
from opcheck.causes.least import LeastCase
from opcheck.core.clues import Form, Role
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.core.result import ERROR_CAP, GRADIENT

# Factors that differ by less than this share of their distance from 1 are one factor.
_AGREEMENT = 0.2
# A normalised error that no rounding to float32 comes near.
_BEYOND_FLOAT32 = 1e-3
_FEW_SHAPES = 4


def find_form(failures: Failures) -> Cause | None:
    """Find errors of a form that has only one cause."""
    form, values = _find_main_form(failures)
    if form is Form.CLAMPED and len(set(values)) == 1:
        advice = "Look for a saturating conversion, or a sum in too narrow a type."
        return Cause(Kind.OVERFLOW, f"its results saturate at {values[0]:g}", advice=advice)
    if form is Form.WRAPPED:
        bits = int(min(values)).bit_length() - 1
        return Cause(Kind.OVERFLOW, f"an integer wraps round at {bits} bits")
    if form is Form.NIBBLES:
        return Cause(Kind.FORMULA, "the two 4-bit codes of each byte are swapped")
    return None


def find_earlier_call(least: LeastCase) -> Cause | None:
    """Find a failure that depends on the calls before it."""
    if least.reruns.is_erratic:
        headline = "its answer depends on earlier calls, or on memory that it never wrote"
        return Cause(Kind.STALE, headline, "The very same call passed when it was made again.")
    if least.list_needs(Role.VALUES, Role.SIZE) or (least.pattern.error or 0) < _BEYOND_FLOAT32:
        return None
    # A plan is cached by shape and dtype, so a call is right at those that are new to the kernel.
    is_right_anew = [not x for size in least.reruns.sizes for x in least.list_others(size)]
    if least.reruns.needs and len(is_right_anew) > _FEW_SHAPES and all(is_right_anew):
        evidence = "It is wrong at a shape that it has had before, and right at every new one."
        advice = "Check what the cache's key leaves out."
        return Cause(Kind.STALE, "a cache or a plan is stale", evidence, advice)
    # That, or a path for one dtype. Any other fault would show in float32 and float64 alike.
    return OPEN if least.passing_dtypes and least.dtype not in HALF_DTYPES else None


def find_unwritten_state(least: LeastCase) -> Cause | None:
    if least.pattern.form is not Form.UNCHANGED or least.reruns.needs:
        return None
    return Cause(
        Kind.STALE, f"it never writes {least.reruns.tensors[0]}", "", "Update it in place."
    )


def find_stray_values(least: LeastCase) -> Cause | None:
    """Find numbers, where exactly zero is due, that no formula would give."""
    if least.pattern.size != 0 or least.pattern.error is None:
        return None
    is_exact = least.budget_used >= ERROR_CAP  # no rounding at all may reach these zeros
    if 0 < least.pattern.error < sys.float_info.min:
        evidence = "They are subnormal, as integers and addresses are when read as floats."
    elif is_exact and least.is_plain and least.dtype == "float64" and least.passing_dtypes:
        evidence = f"They are gone in {least.passing_dtypes[0]}, so no formula gives them."
    else:
        return None
    advice = "Look for torch.empty where zeros are needed, or elements that no thread stores."
    headline = f"{least.reruns.tensors[0]} has stray values where zeros are due"
    return Cause(Kind.STALE, headline, evidence, advice)


def find_lost_sum(least: LeastCase) -> Cause | None:
    if not (copied := least.reruns.copied) or least.pattern.form or not least.is_gross:
        return None
    # At a tie, one element may get all of a gradient that it should share.
    if least.list_needs(Role.VALUES) or not least.reruns.tensors[0].startswith(GRADIENT):
        return None
    # A term is not always larger than its sum. These are copies that lack a factor.
    if least.pattern.above == 1:
        return None
    evidence = f"Each wrong element is one element of {copied}, and should be a sum of several."
    advice = "Where indices repeat or windows overlap, add atomically."
    return Cause(Kind.ACCUMULATION, "it stores where it must add", evidence, advice)


def find_factor(failures: Failures) -> Cause | None:
    """Find one factor or offset, by which most failures are off."""
    form, values = _find_main_form(failures)
    if form not in (Form.FACTOR, Form.OFFSET):
        return None
    value, right, tensor = median(values), float(form is Form.FACTOR), failures.main_tensor
    if any(abs(other - value) > _AGREEMENT * abs(value - right) for other in values):
        advice = "Look for a count that is off, such as n for n - 1."
        return Cause(Kind.FACTOR, f"all of {tensor} is off by one {form}, which varies", "", advice)
    if form is Form.FACTOR:
        return Cause(Kind.FACTOR, f"{tensor} is off by a constant factor of {value:.6g}")
    return Cause(Kind.FACTOR, f"{tensor} is off by a constant offset of {value:+.3g}")


def find_formula(least: LeastCase) -> Cause | None:
    """Find a kernel that is wrong on the plainest call, for none of the other causes."""
    if not least.is_plain or least.is_rare or not least.is_clear:
        return None
    if least.pattern.size == 0:  # where zero is wanted, memory may have been left as it was
        return None
    tensor, form = least.reruns.tensors[0], least.pattern.form
    evidence = "It is wrong on the usual call, and no lower precision errs like this."
    if form is Form.MOVED:
        return Cause(Kind.FORMULA, f"{tensor} has the right values in the wrong places", evidence)
    if form is Form.ROW_FACTORS:
        return _describe_row_factors(tensor, evidence)
    if form is Form.SMOOTH and not least.is_gross:
        evidence = "The errors are small, and vary smoothly with the result, as rounding's do not."
        return Cause(Kind.FORMULA, f"{tensor} follows another formula or approximation", evidence)
    if form in (Form.INFINITY, Form.LOST_NONFINITE):
        return Cause(Kind.FORMULA, f"{tensor} has infinities in the wrong places", evidence)
    if least.pattern.share < 1 / 2 and not form and not least.pattern.tail:
        return None  # a formula that most elements bear out is not the fault
    if not (least.reruns.sizes or tensor.startswith(GRADIENT)):
        headline = f"the formula for {tensor} is wrong, or the path for this shape"
        return Cause(
            Kind.FORMULA,
            headline,
            evidence,
            "Only one shape was tried. In compare, sizes= varies it.",
        )
    if tensor.startswith(GRADIENT):
        headline = f"the outputs are right, and the formula for {tensor} is wrong"
        return Cause(Kind.FORMULA, headline, evidence)
    return Cause(Kind.FORMULA, f"the formula for {tensor} is wrong", evidence)


def find_row_factors(failures: Failures) -> Cause | None:
    """Find rows that are all too small, or all too large, each by one factor."""
    is_one_sided = len({p.above for p in failures.patterns if p.form is Form.ROW_FACTORS}) == 1
    if _find_main_form(failures)[0] is Form.ROW_FACTORS and is_one_sided:
        return _describe_row_factors(failures.main_tensor, "")
    return None


def _describe_row_factors(tensor: str, evidence: str) -> Cause:
    advice = "Check what each row is divided by: its sum, its count and its epsilon."
    headline = f"each row of {tensor} is off by a factor of its own"
    return Cause(Kind.FORMULA, headline, evidence, advice)


def _find_main_form(failures: Failures) -> tuple[Form | None, list[float]]:
    """Return the form that most failures have, if one does, and the value of each."""
    patterns = failures.patterns
    form, count = next(iter(Counter(p.form for p in patterns).most_common(1)), (None, 0))
    values = [p.value for p in patterns if p.form is form and p.value is not None]
    return (form, values) if 2 * count > len(patterns) else (None, [])
