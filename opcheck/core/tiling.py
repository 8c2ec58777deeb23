"""Describes large cases: a small case repeated, where each repeat must give the small answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from opcheck.core.arrays import Shape

# The name of the first large case that `batched` declares.
BATCHED = "31_bits"


@dataclass(frozen=True)
class Tile:
    """How one tensor repeats.

    axes: the axis that grows. With two, the copies lie on the diagonal, among zeros.
    blocks: how many parts the first axis has, such as gates, each of which repeats by itself.
    step: for indices into a tensor that repeats too, how much each repeat adds to the one before.
    """

    axes: tuple[int, ...] = (0,)
    blocks: int = 1
    step: int = 0

    def split(self, shape: Shape, count: int) -> tuple[Shape, tuple[int, ...]]:
        """Return the large shape with the repeats on axes of their own, and those axes."""
        parts: list[int] = []
        repeats = []
        for axis, n in enumerate(shape):
            if axis == 0 and self.blocks > 1:
                parts, n = [self.blocks], n // self.blocks
            if axis in self.axes or axis - len(shape) in self.axes:
                repeats.append(len(parts))
                parts.append(count)
            parts.append(n)
        return tuple(parts), tuple(repeats)

    def grow_shape(self, shape: Shape, count: int) -> Shape:
        axes = {axis % len(shape) for axis in self.axes}
        return tuple(n * count if axis in axes else n for axis, n in enumerate(shape))


@dataclass(frozen=True)
class Tiling:
    """How a small call is repeated into a large one.

    tiles: by argument, or by item of a list. Other tensors stay small, and get no gradient.
    elements: the largest tensor passes each of these sizes in turn, in one process.
    counts: the numbers of repeats, which follow from `elements` where that is given.
    scaled: whole-number arguments that grow with the count.
    autotune: cuDNN may benchmark its kernels for each size.
    is_large: the call may need most of the device's memory.
    """

    tiles: Mapping[str, Tile]
    elements: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    output: Tile = field(default_factory=Tile)
    scaled: tuple[str, ...] = ()
    autotune: bool = False
    is_large: bool = True

    def find_tile(self, operand: str) -> Tile | None:
        return self.tiles.get(operand) or self.tiles.get(operand.partition(".")[0])


@dataclass(frozen=True)
class LargeCase:
    """A large case as an op declares it.

    point: the small case. Sizes that it leaves out grow to multiples of `multiple`, if given.
    """

    name: str
    tiling: Tiling
    point: Mapping[str, Any]
    dtype: str = "float16"
    multiple: int | None = None


def batched(*operands: str, dtype: str = "float16", **point: Any) -> tuple[LargeCase, ...]:
    """Declare cases past 2**31 and 2**32 elements. These operands and the outputs share a batch.

    float32 suits ops whose 16-bit kernels commonly fail the small case, and so never get further.
    Those failures are mostly in the gradients, so float16 still gets a forward pass.
    """
    tiles = dict.fromkeys(operands, Tile())
    longer = point | ({"gradients": "off"} if dtype == "float32" else {})  # to fit 80 GB
    wider = LargeCase("32_bits", Tiling(tiles, (2**32,)), longer, dtype, multiple=8)
    return (
        LargeCase(BATCHED, Tiling(tiles, (2**31,)), point, dtype, multiple=1),
        wider,
        *[replace(wider, dtype="float16")] * (dtype == "float32"),
    )
