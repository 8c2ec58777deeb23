"""Finds the kind of values that a kernel gets wrong: huge, tiny, tied or not finite."""

from collections import Counter

from opcheck.causes.cause import Cause, Kind
from opcheck.causes.failures import Failures
from opcheck.core.clues import Form, Inputs, Reruns, Role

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
_CANCELLATION = Cause(
    Kind.CANCELLATION,
    "a subtraction cancels, and the bits that are left are wrong",
    advice="Use a stable formula, such as log1p, expm1 or a variance in two passes.",
)
_NONFINITE = Cause(
    Kind.NONFINITE,
    "it mishandles NaN or infinity in its inputs",
    advice="Look for inf - inf, 0 * inf, a mask that multiplies, or a max that drops NaN.",
)
_TIES = Cause(
    Kind.TIES,
    "it mishandles ties, or values that lie exactly on a boundary",
    advice="Check < against <=, and which of two equal values wins.",
)


def find_hard_values(failures: Failures) -> Cause | None:
    votes = Counter(_judge_values(reruns) for _, reruns in failures.rerun)
    return votes.most_common(1)[0][0] if votes else None


def _judge_values(reruns: Reruns) -> Cause | None:
    inputs, pattern = reruns.inputs, reruns.pattern
    if Role.VALUES not in reruns.needs.values() or not pattern:
        return None
    if Inputs.NONFINITE in inputs:
        return _NONFINITE
    if Inputs.OFFSET in inputs and pattern.form not in (Form.NAN, Form.INFINITY):
        return _CANCELLATION
    if Inputs.LARGE in inputs:
        return _OVERFLOW
    if Inputs.TINY in inputs:
        return _UNDERFLOW
    return _TIES if Inputs.TIES in inputs else None
