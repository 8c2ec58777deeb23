"""Loops over several axes, as the kernels' `Layout` takes them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opcheck.backends.cupy.device import pack
from opcheck.backends.cupy.tensor import sort_axes
from opcheck.core.dtypes import Shape

MAX_RANK = 8
VECTOR_BYTES = 16


class Layout(NamedTuple):
    """By axis, the fastest first: its size, and its stride in each tensor."""

    sizes: Shape
    strides: tuple[Shape, ...]

    @classmethod
    def merge_axes(
        cls, shape: Shape, strides: Sequence[Shape], axes: Iterable[int] | None = None
    ) -> "Layout":
        """Over some axes, the slowest first, or else over all as the first tensor has them.

        Axes that follow each other in every tensor become one.
        """
        sizes: list[int] = []
        steps: list[Shape] = []
        for axis in reversed(sort_axes(strides[0]) if axes is None else list(axes)):
            own = tuple(tensor[axis] for tensor in strides)
            if sizes and own == tuple(step * sizes[-1] for step in steps[-1]):
                sizes[-1] *= shape[axis]
            elif shape[axis] != 1:
                sizes.append(shape[axis])
                steps.append(own)
        if len(sizes) > MAX_RANK:
            raise NotImplementedError(f"more than {MAX_RANK} axes that cannot be merged")
        return cls(tuple(sizes) or (1,), tuple(steps) or ((0,) * len(strides),))

    @property
    def length(self) -> int:
        return math.prod(self.sizes)

    @property
    def packed(self) -> bytes:
        spare = MAX_RANK - len(self.sizes)
        gaps = bytes(8 * spare), bytes(8 * spare * len(self.strides[0]))
        return pack([self.length, len(self.sizes), self.sizes, gaps[0], self.strides, gaps[1]])

    def get_fastest_stride(self, tensor: int) -> float:
        """How far apart the fastest axis lies in a tensor. Infinite if it does not move there."""
        return abs(self.strides[0][tensor]) or math.inf

    def is_aligned(self, tensor: int, elements: int, first_axis: int = 0) -> bool:
        return all(steps[tensor] % elements == 0 for steps in self.strides[first_axis:])


def unit_strides(axis: int, rank: int) -> Shape:
    """The strides whose offset is the index along one axis."""
    return tuple(int(each == axis) for each in range(rank))


def next_power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
