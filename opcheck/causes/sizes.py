"""Finds the tail of a tile, the threshold or the edge size that a kernel gets wrong."""

from dataclasses import astuple

from opcheck.causes.cause import Cause, Kind
from opcheck.causes.conditions import Test, find_shared
from opcheck.causes.failures import Failures
from opcheck.core.clues import Role

_MASK = "Check the mask and the count of the last, partial tile."


def find_unread_end(failures: Failures) -> Cause | None:
    """Find the end of an input that has no effect on the kernel's answer."""
    found = [reruns.unread for _, reruns in failures.rerun if reruns.unread]
    if not found or 2 * len(found) < len(failures.rerun):
        return None
    name, axis, first, length = astuple(found[0])
    evidence = "Changing those values changes the reference's answer, and not the kernel's."
    if not first:
        return Cause(Kind.OPTION, f"it ignores {name}", evidence)
    headline = f"it reads only the first {first:,} of {length:,} along axis {axis} of {name}"
    advice = "Check the count of tiles, their mask, and that a block covers the whole axis."
    return Cause(Kind.SIZE, headline, evidence, advice)


def find_tail(failures: Failures) -> Cause | None:
    """Find failures that whole tiles do not have, or that lie at the end of an axis."""
    tails = [c for c in find_shared(failures).conditions if c.test is Test.TAIL]
    if tails and failures.is_clear:
        headline = (
            f"the tail is wrong: the last {tails[0].key} % {tails[0].number} of {tails[0].key}"
        )
        return Cause(Kind.SIZE, headline, advice=_MASK)
    ends = [pattern.tail for pattern in failures.patterns if pattern.tail]
    if 2 * len(ends) > len(failures.patterns) and failures.is_clear:
        if all(length - first == 1 for first, length in ends):
            advice = "Look for a bound that is off by one."
            return Cause(Kind.SIZE, "the last element along an axis is wrong", advice=advice)
        return Cause(Kind.SIZE, "the elements at the end of an axis are wrong", advice=_MASK)
    return None


def find_size(failures: Failures) -> Cause | None:
    """Find a size from which on, or below which, the kernel fails."""
    conditions = [c for c in find_shared(failures).conditions if c.key in failures.sizes]
    needed = failures.list_needs(Role.SIZE)
    if not (conditions or needed):
        return None
    text = " and ".join([c.text for c in conditions] or needed)
    advice = "Look for a path that is chosen by size, a fixed buffer, or a loop over blocks."
    return Cause(Kind.SIZE, f"it is wrong only at some sizes: {text}", advice=advice)
