"""Finds the tail of a tile, the threshold or the edge size that a kernel gets wrong."""

from dataclasses import astuple

from opcheck.causes.cause import OPEN, Cause, Kind
from opcheck.causes.conditions import Test
from opcheck.causes.failures import Failures
from opcheck.causes.least import LeastCase
from opcheck.core.clues import Role

_MASK = "Check the mask and the count of the last, partial tile."
_PATH = "Look for a path that is chosen by size, a fixed buffer, or a loop over blocks."
# No kernel changes its path below a warp. A case so short may need its size only by chance.
_SHORT = 32
_VECTOR = 4
_OTHER_ROLES = (Role.OPTION, Role.SHAPE, Role.VALUES, Role.DTYPE, Role.MODE)


def find_unread_end(least: LeastCase) -> Cause | None:
    """Find the end of an input that has no effect on the kernel's answer."""
    if not least.reruns.unread or least.list_needs(Role.SHAPE, Role.LAYOUT):
        return None
    name, axis, first, length = astuple(least.reruns.unread)
    evidence = "Changing those values changes the reference's answer, and not the kernel's."
    if not first:
        return Cause(Kind.OPTION, f"it ignores the values of {name}", evidence)
    if least.list_needs(Role.OPTION) and not least.list_needs(Role.SIZE):
        return None
    headline = f"it reads only the first {first:,} of {length:,} along axis {axis} of {name}"
    advice = "Check the count of tiles, their mask, and that a block covers the whole axis."
    return Cause(Kind.SIZE, headline, evidence, advice)


def find_tail(least: LeastCase) -> Cause | None:
    """Find a size at whose whole tiles the case passes."""
    for size in least.reruns.sizes:
        if (tile := least.find_tile(size)) and not least.is_rare:
            return _describe_tail(size, tile)
    return None


def find_tail_of_all(failures: Failures) -> Cause | None:
    """Find a tail that the plainest call has, or that alone sets many failures apart."""
    shared = failures.shared
    padded = [condition.key for condition in shared.conditions if condition.test is Test.PADDED]
    if padded and shared.passing <= shared.failing:
        evidence = f"It is right where {padded[0]} is a power of two."
        advice = "Check what the masked lanes of a block hold: -inf for a maximum, 0 for a sum."
        return Cause(Kind.SIZE, f"it mishandles the padding of {padded[0]}", evidence, advice)
    plain = (least for least in failures.least if not least.list_needs(*_OTHER_ROLES))
    if cause := next(filter(None, map(find_tail, plain)), None):
        return cause
    tests = [condition.test for condition in shared.conditions]
    if tests == [Test.TAIL] and not (failures.least or shared.passing):
        return _describe_tail(shared.conditions[0].key, shared.conditions[0].number)
    return None


def find_first_tiles(least: LeastCase) -> Cause | None:
    """Find a result that is right for some whole warps along an axis, and wrong from there on."""
    if not (tail := least.pattern.tail) or tail[0] % _SHORT or not least.is_gross:
        return None
    headline = f"{least.reruns.tensors[0]} is wrong from index {tail[0]:,} of an axis on"
    return Cause(Kind.SIZE, headline, f"That axis has {tail[1]:,} elements.", _PATH)


def find_threshold(least: LeastCase) -> Cause | None:
    """Find a length without which the case passes: a long one, or 0 or 1."""
    needed = {word: int(word.partition("=")[2]) for word in least.list_needs(Role.SIZE)}
    if edges := [word for word, length in needed.items() if length == 0]:
        return Cause(Kind.SIZE, f"it mishandles an empty input: {' and '.join(edges)}")
    long = [word for word, length in needed.items() if length > _SHORT]
    if not long:
        return OPEN if needed and not least.list_needs(Role.OPTION) else None
    if least.is_rare or not least.is_clear or least.list_needs(Role.VALUES):
        return OPEN
    evidence = f"A case that fails with {' and '.join(long)} passes at the usual size."
    return Cause(Kind.SIZE, "it goes wrong past some size", evidence, _PATH)


def find_shared_size(failures: Failures) -> Cause | None:
    """Find a length that alone sets the failing cases apart."""
    if all(result.check in ("long", "large") for result in failures.results):
        advice = "Look for an index or a count that outgrows its type, or the limit of a grid."
        return Cause(Kind.SIZE, "it goes wrong only at very large sizes", advice=advice)
    conditions = failures.shared.conditions
    if len(conditions) != 1 or failures.shared.passing > failures.shared.failing:
        return None
    if conditions[0].test is Test.AT_LEAST and conditions[0].number > _SHORT:
        return Cause(Kind.SIZE, "it goes wrong past some size", advice=_PATH)
    return None


def find_wrong_end(failures: Failures) -> Cause | None:
    """Find failures whose wrong elements lie at the end of an axis."""
    ends = [pattern.tail for pattern in failures.patterns if pattern.tail]
    if 2 * len(ends) <= len(failures.patterns):
        return None
    tensor = failures.main_tensor
    if all(length - first == 1 for first, length in ends):
        advice = "Look for a bound that is off by one."
        return Cause(Kind.SIZE, f"{tensor} is wrong only at the last index of an axis", "", advice)
    if 2 * sum(first % _VECTOR == 0 for first, _ in ends) <= len(ends):
        return OPEN  # no tile ends there
    evidence = f"In one case, those from {ends[0][0]:,} on, of {ends[0][1]:,}."
    return Cause(Kind.SIZE, f"{tensor} is wrong only at the end of an axis", evidence, _MASK)


def _describe_tail(size: str, tile: int) -> Cause:
    evidence = f"It is right where {size} is a multiple of {tile}."
    return Cause(Kind.SIZE, f"it mishandles the tail of {size}", evidence, _MASK)
