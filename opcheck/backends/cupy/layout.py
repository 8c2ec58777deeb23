"""Loops over several axes, as the kernels' `Layout` takes them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opcheck.backends.cupy.device import pack
from opcheck.backends.cupy.tensor import sort_axes
from opcheck.core.arrays import Shape

MAX_RANK = 8
VECTOR_BYTES = 16


class Layout(NamedTuple):
    """A loop's axes, the fastest first: each one's size, and its stride in each tensor."""

    sizes: Shape
    strides: tuple[Shape, ...]

    @classmethod
    def merge_axes(
        cls, shape: Shape, strides: Sequence[Shape], axes: Iterable[int] | None = None
    ) -> "Layout":
        """Build a loop in which axes that are contiguous in every tensor become one.

        `axes` come slowest first. By default they are all, in the first tensor's order.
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
        """Return a tensor's stride along the fastest axis, or infinity if that is 0."""
        return abs(self.strides[0][tensor]) or math.inf

    def is_aligned(self, tensor: int, elements: int, first_axis: int = 0) -> bool:
        return all(steps[tensor] % elements == 0 for steps in self.strides[first_axis:])


def unit_strides(axis: int, rank: int) -> Shape:
    """Return the strides under which an element's offset is its index along `axis`."""
    return tuple(int(each == axis) for each in range(rank))


def next_power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
