"""Makes operands of the user's own tensors, as they are or at other sizes and scales."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from opcheck.cases.data import scale_to
from opcheck.core.arrays import (
    HOST_PIECE,
    LARGE_ELEMENTS,
    Array,
    Device,
    Shape,
    get_device,
    move_to,
    split_into_pieces,
)
from opcheck.core.dtypes import (
    FORMATS,
    INTEGER_DTYPES,
    NARROW_DTYPES,
    any_nonzero,
    get_dtype_name,
    ignore_float_errors,
    zero_nonfinite,
)
from opcheck.core.operand import Operand

# Squares of the smaller ones come near a usual epsilon, and exp overflows on the larger ones.
SCALES = {"given": 1.0, "smaller": 2.0**-10, "larger": 2.0**5}
# A few whole numbers may be in order by chance.
_SORTED_BY_DESIGN = 3
# Labels and lengths start near zero and seldom fill a byte. No index is as large as packed codes.
_LEAST_EXPONENT, _MOST_LABEL, _MOST_INDEX = 32, 223, 2**28


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Operand):
    """An operand whose values come from one of the user's tensors. Make it with `from_array`.

    source: a host copy of that tensor. A large one stays on its device, and is never written,
        since it may be the user's own memory.
    origin: the device of that tensor, where large versions of it are made.
    is_captured: it is a parameter, a buffer or the like, and no argument. Cases keep its layout
        and its scale, and vary only the axis lengths in `free_lengths`.
    keeps_width: its last axis must match a weight's, and stays where others of that length vary.
    keeps_order: at other sizes, its axes lie in memory in the same order.
    """

    dtype: str
    source: Array = field(repr=False)
    origin: Device | None = None
    is_captured: bool = False
    free_lengths: frozenset[int] = frozenset()
    keeps_width: bool = False
    keeps_order: bool = False

    @classmethod
    def from_array(cls, source: Array, **fields: Any) -> "Given":
        dtype = get_dtype_name(source.dtype)
        return cls(source.shape, dtype=dtype, source=source, prepare=lambda *_: source, **fields)

    def vary(self, lengths: Mapping[int, int], dtype: str, scale: float = 1) -> Operand:
        """Return the operand at other sizes, dtype and scale. Its values are computed on demand.

        lengths: maps the length of an axis to its new length.
        """
        if self.is_captured:
            lengths = {n: lengths[n] for n in lengths if n in self.free_lengths}
        shape = self._find_shape(lengths)
        return replace(
            self,
            shape=shape,
            dtype=dtype,
            prepare=lambda *_: scale_to(self._resample(lengths), dtype, scale),
            geometry=self.geometry if shape == self.shape else self.lay_out_densely(shape),
        )

    @cached_property
    def holds_codes(self) -> bool:
        """True for float8, and for whole numbers that look quantised or packed, unlike indices."""
        if self.dtype not in ("int8", "uint8", "int32") or not self.source.size:
            return self.dtype in NARROW_DTYPES
        least, most = int(self.source.min()), int(self.source.max())
        if self.dtype == "int32":
            return least < -_MOST_INDEX or _MOST_INDEX < most < 2**31 - 1
        return least < -1 or least >= _LEAST_EXPONENT or most > _MOST_LABEL

    def lay_out_densely(self, shape: Shape) -> tuple[Shape, int] | None:
        """Return the geometry of a tensor of this shape, or None if it is to be contiguous."""
        if not (self.keeps_order and self.geometry):
            return None
        own = self.geometry[0]
        order = sorted(range(len(shape)), key=lambda axis: (own[axis] or math.inf, -axis))
        strides = dict(
            zip(order, accumulate((shape[a] for a in order), mul, initial=1), strict=False)
        )
        return tuple(strides[axis] for axis in range(len(shape))), 0

    def _find_shape(self, lengths: Mapping[int, int]) -> tuple[int, ...]:
        shape = tuple(lengths.get(n, n) for n in self.source.shape)
        return (*shape[:-1], self.source.shape[-1]) if self.keeps_width else shape

    def _resample(self, lengths: Mapping[int, int]) -> Array:
        """Return the values at these lengths: on the host, unless there are many of them."""
        shape = self._find_shape(lengths)
        device = self.origin if math.prod(shape) > LARGE_ELEMENTS else None
        cut: Any = (..., *map(slice, shape))
        values = move_to(device, self.source[cut])
        for axis, (before, after) in enumerate(zip(self.source.shape, shape, strict=True)):
            if after > before:
                values = values.take(_pick_indices(before, after), axis)
        if self.dtype in INTEGER_DTYPES and values.size and lengths and not self.holds_codes:
            values = self._fit_whole_numbers(values, lengths)
        return values

    def _fit_whole_numbers(self, values: Array, lengths: Mapping[int, int]) -> Array:
        """Keep what may be indices or lengths within their axes, positive and in order."""
        source, given = self.source, values
        least, most = int(source.min()), int(source.max())
        for before, after in lengths.items():
            if after <= most < before:
                low = int(least > 0 and after > 1)
                values = np.where(values >= after, low + (values - low) % (after - low), values)
            elif after < most == before:
                values = np.where(values > after, after, values).astype(source.dtype)
        has_changed = values is not given or values.size > source.size
        if has_changed and source.ndim == 1 and source.size >= _SORTED_BY_DESIGN:
            is_sorted = not any_nonzero(source[1:] < source[:-1])
            return values.take(np.argsort(values), 0) if is_sorted else values
        return values


def choose_main_dtype(tensors: Mapping[str, Given]) -> str:
    """Return the coarsest type of 16 bits or more. Captured and 0-d tensors come last.

    With no such floats it is float32, in which float8 is computed, or else int64.
    """

    def rank(x: Given) -> tuple[bool, bool, bool, float]:
        is_weight = x.is_captured and x.requires_grad
        return bool(x.ndim), not x.is_captured, is_weight, FORMATS[x.dtype].unit

    floats = [x for x in tensors.values() if x.is_float]
    if floats:
        return max(floats, key=rank).dtype
    return "float32" if any(x.dtype in NARROW_DTYPES for x in tensors.values()) else "int64"


def find_scales(tensors: Mapping[str, Given]) -> list[str]:
    """Name the floats with no negative value beside larger codes, in a call that has float8."""
    if not any(x.dtype in NARROW_DTYPES for x in tensors.values()):
        return []
    most = max(x.size for x in tensors.values() if x.holds_codes)
    smaller = {name: x for name, x in tensors.items() if x.is_float and 0 < x.size < most}
    return [name for name, x in smaller.items() if not any_nonzero(x.source < 0)]


def find_activations(tensors: Mapping[str, Given]) -> set[str]:
    """Name the largest inputs that are safe to scale, unlike probabilities or tables of sines."""
    free = {name: x.size for name, x in tensors.items() if _is_unbounded(x)}
    return {name for name, size in free.items() if size == max(free.values())}


@ignore_float_errors
def _is_unbounded(x: Given) -> bool:
    """True if the finite values have both signs, and some lie beyond 1."""
    if not (x.is_float and x.source.size) or x.is_captured:
        return False
    device, least, most = get_device(x.source), 0.0, 0.0
    for piece in split_into_pieces(x.source.shape, device.piece_size if device else HOST_PIECE):
        values = zero_nonfinite(x.source[piece])
        least, most = min(least, float(values.min())), max(most, float(values.max()))
        if least < 0 < most and max(-least, most) > 1:
            return True
    return False


def _pick_indices(before: int, after: int) -> Array:
    """Return indices that extend an axis. Repeats are shuffled, so no period hides a bad index."""
    rng = np.random.default_rng(before)
    rounds = [rng.permutation(before) for _ in range(math.ceil(after / before) - 1)]
    return np.concatenate([np.arange(before), *rounds])[:after]
