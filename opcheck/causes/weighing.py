"""Weighs the evidence on wrong values that no check has explained by itself.

Most faults need several things at once to show, so the rules go from what only one cause explains
to what many do. A wrong cause costs more than none: where two stay likely, none is given.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from opcheck.causes import errors, inputs, options, precision, sizes
from opcheck.causes.cause import OPEN, Cause, Kind, list_zeroed
from opcheck.causes.failures import Failures
from opcheck.causes.least import LeastCase

_FIRST_NODE = re.compile("the first node that goes wrong: (.*)")


def _find_block_fault(failures: Failures) -> Cause | None:
    if failures.has_note("no node goes wrong while"):
        evidence = "It is right while the result of every node is read."
        return Cause(Kind.BLOCK, "a fusion or a rewrite changes what the block computes", evidence)
    matches = (_FIRST_NODE.search(result.note or "") for result in failures.results)
    if match := next(filter(None, matches), None):
        advice = "If that op passes by itself, look at the passes that fuse or rewrite it."
        return Cause(Kind.BLOCK, f"the block goes wrong at {match[1]}", advice=advice)
    return None


# For one least case. These show what the kernel computes, and so outweigh any other case.
_PROOFS: Sequence[Callable[[LeastCase], Cause | None]] = (
    errors.find_stray_values,
    errors.find_earlier_call,
    errors.find_unwritten_state,
    options.find_ignored_option,
    inputs.find_integer_overflow,
    sizes.find_unread_end,
    errors.find_lost_sum,
)
# For one least case. Each has a vote.
_SIGNS: Sequence[Callable[[LeastCase], Cause | None]] = (
    options.find_layout,
    options.find_mode,
    inputs.find_nonfinite,
    precision.find_narrow_count,
    inputs.find_hard_values,
    precision.find_narrow_step,
    sizes.find_tail,
    precision.find_rounding,
    sizes.find_threshold,
    sizes.find_first_tiles,
    options.find_needed_option,
    errors.find_formula,
)


def _find_proof(failures: Failures) -> Cause | None:
    found = (rule(least) for rule in _PROOFS for least in failures.least)
    return next(filter(None, found), None)


def _count_votes(failures: Failures) -> Cause | None:
    """Return the cause of most least cases. A fault of the plainest call explains all others."""
    plain = [least for least in failures.least if least.is_plain and least.is_clear]
    voters = plain or failures.least
    each = [next(filter(None, (rule(x) for rule in _SIGNS)), OPEN) for x in voters]
    causes = [cause for cause in each if cause is not OPEN]
    doubts = sum(cause is OPEN and x.is_clear for cause, x in zip(each, voters, strict=True))
    # One wrong first derivative refutes that only the higher ones are wrong.
    if any(result.check == "parity" for result in failures.results):
        causes = [cause for cause in causes if cause.kind is not Kind.DERIVATIVE]
    # An option says when a fault shows, and any other cause says what it is.
    causes = [cause for cause in causes if cause.kind is not Kind.OPTION] or causes
    # What overflows on large values goes wrong on infinite ones too.
    if any(cause.kind is Kind.OVERFLOW for cause in causes):
        causes = [cause for cause in causes if cause.kind is not Kind.NONFINITE]
    votes = Counter(cause.kind for cause in causes).most_common(2)
    if not votes or votes[0][1] < doubts or (votes[1:] and votes[0][1] == votes[1][1]):
        # Where no other case may be run, as under a filter, the reruns have shown nothing.
        return OPEN if any(x.is_plain or x.reruns.needs for x in failures.least) else None
    cause = next(cause for cause in causes if cause.kind is votes[0][0])
    if cause.kind is Kind.FORMULA:
        return sizes.find_wrong_end(failures) or errors.find_factor(failures) or cause
    return cause


_RULES: Sequence[Callable[[Failures], Cause | None]] = (
    _find_block_fault,
    errors.find_form,
    _find_proof,
    sizes.find_tail_of_all,
    precision.find_precision,
    precision.find_rounded_factor,
    precision.find_16_bit_noise,
    _count_votes,
    # Without reruns, as for large cases and old results, only what the cases share is left.
    options.find_shared_mode,
    inputs.find_shared_values,
    precision.find_narrower_type,
    sizes.find_shared_size,
    sizes.find_wrong_end,
    options.find_shared_option,
    errors.find_factor,
    errors.find_row_factors,
)


def find_cause(failures: Failures) -> Cause | None:
    """Return the one cause of these wrong values, or None if the evidence leaves it open."""
    cause = next(filter(None, (rule(failures) for rule in _RULES)), OPEN)
    # No loss of bits leaves a whole tensor zero, however small the other tensors' errors are.
    is_refuted = cause.kind in (Kind.PRECISION, Kind.ROUNDING) and list_zeroed(failures.results)
    return None if cause is OPEN or is_refuted else cause
