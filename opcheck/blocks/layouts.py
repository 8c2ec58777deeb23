"""Names of layouts, and the algebra of orders of axes.

An order is the argument of `permute`: axis i of the result is axis order[i] of the input.
"""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
Order = tuple[int, ...]

_CHANNELS_FIRST = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


def channels_first(rank: int) -> Order:
    """Return the identity order."""
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def permute(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def compose(first: Order, then: Order) -> Order:
    return permute(first, then)


def invert(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def format_order(order: Order) -> str:
    """Name an order of image axes, as in "NHWC"."""
    return "".join(permute(_CHANNELS_FIRST[len(order)], order))


def parse_order(name: str) -> Order:
    return tuple(map(_CHANNELS_FIRST[len(name)].index, name))


# The name of the channels-last layout, by the rank of an image.
CHANNELS_LAST = {rank: format_order(channels_last(rank)) for rank in _CHANNELS_FIRST}
