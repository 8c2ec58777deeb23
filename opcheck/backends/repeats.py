"""Where the repeats of a small tensor lie in the large one that is made of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opcheck.core.arrays import Shape
from opcheck.core.call import Buffer
from opcheck.core.tiling import Tile

# Most elements that one launch of ours touches, so that it does not rely on 64-bit offsets itself.
CHUNK = 2**30


class View(NamedTuple):
    """A shape, and strides that count elements."""

    shape: Shape
    strides: Shape


class RepeatLayout(NamedTuple):
    """How to fill flat memory of `size` elements so that the view `large` is the tiled tensor.

    Reshape the small tensor to `single`, and broadcast it along `axis` into the view `places`.
    has_gaps: the repeats lie on a diagonal, and the rest of the memory must be zero.
    """

    size: int
    large: View
    single: Shape
    places: View
    axis: int
    has_gaps: bool


def lay_out_repeats(small: Buffer, tile: Tile, count: int) -> RepeatLayout:
    """Make the large tensor contiguous, except that a channels-last batch stays channels-last."""
    is_batch = tile == Tile() and len(small.shape) > 2
    is_channels_last = is_batch and small.strides[1] == 1 and not small.view().flags.c_contiguous
    grown = tile.grow_shape(small.shape, count)
    split, axes = tile.split(small.shape, count)
    shape, strides = list(split), _compute_strides(split, 2 if is_channels_last else -1)
    for other in axes[1:]:
        shape[other] = 1
        strides[axes[0]] += strides[other]
    return RepeatLayout(
        size=math.prod(grown),
        large=View(grown, tuple(_compute_strides(grown, 1 if is_channels_last else -1))),
        single=tuple(1 if axis in axes else n for axis, n in enumerate(split)),
        places=View(tuple(shape), tuple(strides)),
        axis=axes[0],
        has_gaps=len(axes) > 1,
    )


def _compute_strides(shape: Sequence[int], fastest: int) -> list[int]:
    """Return row-major strides, but with the axis `fastest` moved innermost."""
    order = list(range(len(shape)))
    order.append(order.pop(fastest))
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= shape[axis] or 1
    return strides
