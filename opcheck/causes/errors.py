"""Finds the cause that the errors show by their form, such as one factor or a clamp."""

from collections import Counter
from statistics import median

from opcheck.causes.cause import Cause, Kind
from opcheck.causes.failures import Failures
from opcheck.core.clues import Form

# Factors that differ by less than this share of their distance from 1 are one factor.
_AGREEMENT = 0.2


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
    if copied := next((reruns.copied for _, reruns in failures.rerun if reruns.copied), None):
        evidence = f"Each wrong element is one element of {copied}, and should be a sum of several."
        advice = "Where indices repeat or windows overlap, add atomically."
        return Cause(Kind.ACCUMULATION, "it stores where it must add", evidence, advice)
    return None


def find_factor(failures: Failures) -> Cause | None:
    """Find one factor or offset, by which most failures are off."""
    form, values = _find_main_form(failures)
    if form not in (Form.FACTOR, Form.OFFSET):
        return None
    value, right, tensor = median(values), float(form is Form.FACTOR), failures.tensors[0]
    if any(abs(other - value) > _AGREEMENT * abs(value - right) for other in values):
        advice = "Look for a count that is off, such as n for n - 1."
        return Cause(Kind.FACTOR, f"all of {tensor} is off by one {form}, which varies", "", advice)
    if form is Form.FACTOR:
        return Cause(Kind.FACTOR, f"{tensor} is off by a constant factor of {value:.6g}")
    return Cause(Kind.FACTOR, f"{tensor} is off by a constant offset of {value:+.3g}")


def find_formula(failures: Failures) -> Cause | None:
    """Find a kernel that is wrong on the plainest call, at any size."""
    if not any(not reruns.needs for _, reruns in failures.rerun):
        return None
    return Cause(Kind.FORMULA, "the formula is wrong")


def _find_main_form(failures: Failures) -> tuple[Form | None, list[float]]:
    """Return the form that most failures have, if one does, and the value of each."""
    patterns = failures.patterns
    form, count = next(iter(Counter(p.form for p in patterns).most_common(1)), (None, 0))
    values = [p.value for p in patterns if p.form is form and p.value is not None]
    return (form, values) if 2 * count > len(patterns) else (None, [])
