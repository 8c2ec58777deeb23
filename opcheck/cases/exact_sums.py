"""Draws small whole numbers whose sums are exact and nearly cancel, so that one lost term shows.

Along each axis the indices form groups of four, in random places. The members of a group have the
same magnitudes, and signs that follow a Walsh function. So a sum along any axes cancels, group by
group, and leaves the few indices that are in no group. Its result is then so small that even its
rounding to 16 bits hides no term. Inputs, weights and upstream gradients follow three different
Walsh functions, so the sums of their products cancel too.

Both signs of each magnitude are equally common. Terms that a kernel scales first then round
symmetrically, and their errors do not add up.

A sum of squares cannot cancel. For its sake the group with the first and the last index of the
input's longest axis is heavy, so that a lost end takes a good share of the total with it.
"""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from opcheck.core.arrays import Array, Device, Shape, move_to
from opcheck.core.case import Case

# The name of the pattern, and of the hard input of `compare`.
CANCELLING = "cancelling"
# A shorter axis shows a lost term on ordinary values too.
LONG_AXIS = 256
# These fit float8, and their products bfloat16.
_VALUES = np.array([2, 3, 4, 5, -2, -3, -4, -5], np.int8)
_WALSH = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]], np.int8)
_GROUP = _WALSH.shape[1]
# A longer axis repeats the places of so many groups. It is a prime, which no tile divides.
_PERIOD = 16381
# The square of a heavy value must fit the dtype, and in float8 the value itself.
_HEAVIEST = {"float16": 2**5, "bfloat16": 2**8, "float32": 2**8, "float64": 2**8}


class Part(IntEnum):
    """What a tensor is to the op."""

    INPUT, WEIGHT, UPSTREAM = range(3)


class _Axis(NamedTuple):
    """By index: its group, and which member it is. Group 0 holds the ends, if there is a group."""

    group: Array
    member: Array
    groups: int


def has_exact_sums(case: Case) -> bool:
    """True if the case's values are drawn here."""
    if not case.is_given:
        return case.values == CANCELLING
    return any(case.params[name] == CANCELLING for name in case.changed)


def draw_cancelling(
    shape: Shape, part: Part, dtype: str, rng: Generator, device: Device | None = None
) -> Array:
    """Return float32 values. Tensors that share the length of an axis share its groups."""
    axes = list(map(_arrange_groups, shape))
    picks = rng.integers(len(_VALUES), size=[axis.groups for axis in axes], dtype=np.int8)
    values = move_to(device, np.asarray(_VALUES[picks], np.float32))
    longest = shape.index(max(shape)) if shape else None
    for number, axis in enumerate(axes):
        factors = _WALSH[part][axis.member].astype(np.float32)
        if part is Part.INPUT and number == longest and len(factors) >= LONG_AXIS:
            heavy = 1 << (len(factors).bit_length() - 3) // 2
            factors[axis.group == 0] *= min(heavy, _HEAVIEST.get(dtype, 1))
        factors = factors.reshape(-1, *[1] * (len(shape) - number - 1))
        values = values.take(axis.group, number) * move_to(device, factors)
    return values


@lru_cache(maxsize=4)
def _arrange_groups(length: int) -> _Axis:
    # One to four indices are left over, or every sum would be zero.
    whole = max(length - 1, 0) // _GROUP
    slots = np.arange(_GROUP * whole)
    rng, period = np.random.default_rng(length), _GROUP * _PERIOD
    inner = slots[_GROUP:]
    repeated = len(inner) - len(inner) % period
    if repeated:
        rounds = inner[:repeated].reshape(-1, period)
        rounds[:] = rounds[:, rng.permutation(period)]
    rng.shuffle(inner[repeated:])
    alone = _GROUP * np.arange(whole, length - (_GROUP - 1) * whole)
    if whole:
        places = [0, len(inner) // 3, 2 * len(inner) // 3, len(inner)]
        slots = np.insert(inner, places, slots[:_GROUP])
    slots = np.insert(slots, len(slots) // 2, alone)
    return _Axis(slots // _GROUP, (slots % _GROUP).astype(np.int8), whole + len(alone))
