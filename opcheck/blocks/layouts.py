"""Names of layouts, and the algebra of orders of axes.

An order is the argument of `permute`: axis i of the result is axis order[i] of the input.
"""

Order = tuple[int, ...]

# The name of the channels-last layout, by the rank of an image.
CHANNELS_LAST = {3: "NWC", 4: "NHWC", 5: "NDHWC"}


def channels_first(rank: int) -> Order:
    """Return the identity order."""
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def permute(items: tuple[int, ...], order: Order) -> tuple[int, ...]:
    """Permute a shape. Permuting an order gives the one that applies first it and then `order`."""
    return tuple(items[axis] for axis in order)


def invert(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
