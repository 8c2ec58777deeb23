"""Memory layouts: the same values behind other strides."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from opcheck.core.arrays import Array, DeviceArray, Shape
from opcheck.core.call import Buffer
from opcheck.core.case import FILLED
from opcheck.core.contract import Contract

CONTIGUOUS = "contiguous"
VIEWS = ("transposed", "stepped", "padded", "offset", "expanded", "channels_last")
# The first two axes swapped, as attention's heads and positions often are. Only in stacked cases.
SWAPPED = "swapped"
# Each of these gets a few cases of its own, from `standard` on.
RARE_VIEWS = (
    "padded_aligned",  # a slice of a fused projection: rows have gaps, and keep their alignment
    "stepped_first",  # every other sample of a batch
    "transposed_padded",  # column-major, with a leading dimension
    "transposed_all",  # all axes reversed, as in Fortran
    "channels_last_sliced",  # some of the channels of a channels-last tensor
    "expanded_second",  # as one key head is for all query heads
    "expanded_last",
    "overlapping",  # rows that share elements, as `unfold` makes them
)
# Axes of length 1 may have any stride, in a tensor that still counts as contiguous.
UNIT_VIEWS = ("unit_strides_1", "unit_strides_large")
# Dense, with the axes in another order. These meet every option value, from `standard` on.
PERMUTED_VIEWS = (
    "transposed_all",
    "swapped_inner",  # the second and third axes swapped, as attention's heads and positions are
    "transposed_first",  # the first axis innermost
)
# Parts of a larger tensor, which start past its first element and keep its alignment.
SLICED_VIEWS = (
    "padded_columns",  # a later chunk of a fused projection
    "padded_rows",  # the used positions of a cache: each matrix is dense, with gaps between them
    "padded_second",  # some of the channels, or of the heads
)
# Contiguous, and aligned for a narrow vector but not for the widest.
HALF_ALIGNED = "offset_2"
# Those that are contiguous and misaligned, with their offsets.
OFFSETS = {"offset": 1, HALF_ALIGNED: 2}
_LATER_VIEWS = (*RARE_VIEWS, *UNIT_VIEWS, *PERMUTED_VIEWS[1:], *SLICED_VIEWS)
ALL_VIEWS = (*VIEWS, SWAPPED, FILLED, *_LATER_VIEWS, HALF_ALIGNED)

_ROW_PADDING, _ALIGNED_PADDING, _ALIGNED_OFFSET = 3, 16, 256


@lru_cache(maxsize=4096)
def layout_applies(layout: str, shape: Shape) -> bool:
    """True if the layout differs from the contiguous one at this shape."""
    if math.prod(shape) == 0:
        return False
    strides, offset = _compute_geometry(layout, shape)
    dense = _compute_dense_strides(shape, range(len(shape)))
    if layout in UNIT_VIEWS:
        return strides != dense
    return offset > 0 or any(
        n > 1 and a != b for n, a, b in zip(shape, strides, dense, strict=True)
    )


def keeps_contract(contract: Contract, tensor: str, layout: str) -> bool:
    """True if a tensor may have this view. The view "offset" is contiguous, but misaligned."""
    if layout in OFFSETS:
        return contract.get_alignment(tensor) == 1
    return not contract.needs_contiguous(tensor)


def lay_out(values: Array, layout: str | tuple[Shape, int], **details: Any) -> Buffer:
    """Place values in a buffer whose gaps are poisoned. Repeating layouts drop some values.

    On a device, the buffer shares the memory of values that are laid out that way already.

    layout: a name, or strides and an offset. details: the buffer's other fields.
    """
    strides, offset = _compute_geometry(layout, values.shape) if isinstance(layout, str) else layout
    if layout == CONTIGUOUS and not isinstance(values, DeviceArray):
        return Buffer(values.flatten(), values.shape, strides, **details)
    extent = 1 + sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True))
    length = offset + extent if values.size else 0
    if isinstance(values, DeviceArray) and length == values.size and _has_strides(values, strides):
        return Buffer(values.as_strided((length,), (1,), 0), values.shape, strides, **details)
    # Integers may be indices: a kernel that reads a gap should be wrong, and not crash its caller.
    poison = 1 if values.dtype.kind in "biu" else np.nan
    base = np.full_like(values, poison, shape=(length,))
    buffer = Buffer(base, values.shape, strides, offset, **details)
    buffer.write(values)
    return buffer


def _has_strides(values: Array, strides: Shape) -> bool:
    """True if the values fill their memory with these strides, with no gap and no repeat."""
    own = tuple(stride // values.itemsize for stride in values.strides)
    axes = sorted(range(values.ndim), key=lambda axis: -own[axis])
    dense = _compute_dense_strides(values.shape, axes)
    return all(
        n == 1 or a == b == c for n, a, b, c in zip(values.shape, own, strides, dense, strict=True)
    )


def find_layout(shape: Shape, strides: Shape) -> str | None:
    """Return the name of the layout with these strides, if there is one."""

    def fits(layout: str) -> bool:
        pairs = zip(shape, strides, _compute_geometry(layout, shape)[0], strict=True)
        return all(n == 1 or own == theirs for n, own, theirs in pairs)

    return next(filter(fits, (CONTIGUOUS, *VIEWS, SWAPPED, FILLED)), None)


def refill(buffer: Buffer, values: Array) -> Buffer:
    """Return the same operand, contiguous and with these values."""
    dense = lay_out(values, CONTIGUOUS)
    return replace(buffer, base=dense.base, strides=dense.strides, offset=0)


@lru_cache(maxsize=4096)
def _compute_geometry(layout: str, shape: Shape) -> tuple[Shape, int]:
    """Return the strides and the offset, in elements, of a named layout."""
    axes = list(range(len(shape)))
    long_axes = [axis for axis in axes if shape[axis] > 1]
    if layout in _LATER_VIEWS:
        strides = _compute_rare_strides(layout, shape, long_axes)
        is_sliced = layout in SLICED_VIEWS and strides != _compute_dense_strides(shape, axes)
        return strides, _ALIGNED_OFFSET * is_sliced
    if layout == "transposed" and len(long_axes) >= 2:
        a, b = long_axes[-2:]
        axes[a], axes[b] = b, a
    elif layout == "channels_last" and len(shape) >= 3:
        axes = [0, *axes[2:], 1]
    elif layout == SWAPPED and len(shape) >= 2:
        axes[:2] = 1, 0
    elif layout == "padded" and shape:
        shape = (*shape[:-1], shape[-1] + _ROW_PADDING)
    elif layout == "expanded" and long_axes:
        shape = tuple(1 if axis == long_axes[0] else n for axis, n in enumerate(shape))
        strides = _compute_dense_strides(shape, axes)
        return tuple(0 if axis == long_axes[0] else s for axis, s in enumerate(strides)), 0
    step = {"stepped": 2, FILLED: 0}.get(layout, 1)
    offset = OFFSETS.get(layout, 0)
    return tuple(step * stride for stride in _compute_dense_strides(shape, axes)), offset


def _compute_rare_strides(layout: str, shape: Shape, long_axes: list[int]) -> Shape:
    """Return contiguous strides where the shape has too few axes for the layout."""
    axes = list(range(len(shape)))
    dense = _compute_dense_strides(shape, axes)

    def widen(axis: int, extent: int, order: Sequence[int]) -> Shape:
        return _compute_dense_strides((*shape[:axis], extent, *shape[axis + 1 :]), order)

    if layout in UNIT_VIEWS:
        # A large stride stays a multiple of any alignment.
        stride = 1 if layout == "unit_strides_1" else _ALIGNED_PADDING * math.prod(shape)
        return tuple(stride if n == 1 else own for n, own in zip(shape, dense, strict=True))
    if len(long_axes) < 2:
        return dense
    row, last = long_axes[-2:]
    if layout in ("padded_aligned", "padded_columns"):
        return widen(last, shape[last] + _ALIGNED_PADDING, axes)
    if layout == "stepped_first":
        return tuple(own * (1 + (axis == long_axes[0])) for axis, own in enumerate(dense))
    if layout == "transposed_padded":
        axes[row], axes[last] = last, row
        return widen(row, shape[row] + _ALIGNED_PADDING, axes)
    if layout == "transposed_all" and len(long_axes) > 2:
        return _compute_dense_strides(shape, axes[::-1])
    if layout == "swapped_inner" and len(shape) > 3:
        return _compute_dense_strides(shape, [0, 2, 1, *axes[3:]])
    if layout == "transposed_first" and len(long_axes) > 2:
        return _compute_dense_strides(shape, sorted(axes, key=lambda axis: axis == long_axes[0]))
    if layout == "padded_rows" and len(long_axes) > 2:
        return widen(row, shape[row] + 2, axes)
    if layout == "padded_second" and len(long_axes) > 3:
        return widen(long_axes[1], shape[long_axes[1]] + 1, axes)
    if layout == "channels_last_sliced" and len(shape) > 2:
        return widen(1, 2 * shape[1], [0, *axes[2:], 1])
    if layout == "overlapping":
        return widen(last, shape[last] // 2, axes)
    if layout == "expanded_last" or (layout == "expanded_second" and len(long_axes) > 2):
        repeated = last if layout == "expanded_last" else long_axes[1]
        return tuple(own * (axis != repeated) for axis, own in enumerate(widen(repeated, 1, axes)))
    return dense


def _compute_dense_strides(shape: Shape, slowest_first: Sequence[int]) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(slowest_first):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)
