"""Names of layouts, and the algebra of orders of axes.

An order is the argument of `permute`: axis i of the result is axis order[i] of the input.
"""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
Order = tuple[int, ...]

_CHANNELS_FIRST = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


def channels_first(rank: int) -> Order:
    """The identity."""
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def permuted(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def compose(first: Order, then: Order) -> Order:
    return permuted(first, then)


def invert(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def name_of(order: Order) -> str:
    return "".join(permuted(_CHANNELS_FIRST[len(order)], order))


def order_of(name: str) -> Order:
    return tuple(map(_CHANNELS_FIRST[len(name)].index, name))


# By the rank of an image.
CHANNELS_LAST = {rank: name_of(channels_last(rank)) for rank in _CHANNELS_FIRST}
