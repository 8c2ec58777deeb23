"""Makes operands of the user's own tensors, as they are or at other sizes and scales."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from opcheck.cases.data import scale_to
from opcheck.cases.generate import CaseGenerator
from opcheck.core.arrays import (
    HOST_PIECE,
    LARGE_ELEMENTS,
    Array,
    Device,
    get_device,
    move_to,
    split_into_pieces,
)
from opcheck.core.dtypes import (
    FORMATS,
    INTEGER_DTYPES,
    get_dtype_name,
    ignore_float_errors,
    zero_nonfinite,
)
from opcheck.core.operand import Operand

# Squares of the smaller ones come near a usual epsilon, and exp overflows on the larger ones.
SCALES = {"given": 1.0, "smaller": 2.0**-10, "larger": 2.0**5}
_MAX_FROZEN = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Given(Operand):
    """An operand whose values come from one of the user's tensors. Make it with `from_array`.

    source: a host copy of that tensor. A large one stays on its device, and is never written,
        since it may be the user's own memory.
    origin: the device of that tensor, where large versions of it are made.
    is_captured: it is a parameter, a buffer or the like, and no argument. Cases keep its layout
        and its scale, and vary only the axis lengths in `free_lengths`.
    keeps_width: its last axis must match a weight's, and stays where others of that length vary.
    """

    dtype: str
    source: Array = field(repr=False)
    origin: Device | None = None
    is_captured: bool = False
    free_lengths: frozenset[int] = frozenset()
    keeps_width: bool = False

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
            geometry=self.geometry if shape == self.shape else None,
        )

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
        if self.dtype in INTEGER_DTYPES and values.size:
            # Whole numbers that fit an axis which has shrunk may well be indices into it.
            for before, after in lengths.items():
                if after < before and after <= self.source.max() < before:
                    values = np.where(values >= 0, values % after, values)
        return values


class GivenCaseGenerator(CaseGenerator):
    """Generates the cases of a user's own call. Captured tensors get fewer than arguments."""

    @cached_property
    def layouts(self) -> dict[str, Sequence[Any]]:
        """The layouts of arguments alone. A module's kernel may rely on its weights' strides."""
        every = super().layouts
        return {key: views for key, views in every.items() if key[1:] not in self._captured}

    @cached_property
    def grad_arguments(self) -> list[str]:
        """The tensors that gradient modes freeze in turn. Of many parameters, an even sample."""
        every = super().grad_arguments
        captured = [name for name in every if name in self._captured]
        sample = captured[:: math.ceil(len(captured) / _MAX_FROZEN) or 1]
        return [name for name in every if name not in captured or name in sample]

    @cached_property
    def _captured(self) -> set[str]:
        operands = (item for case in self.single_option_cases for item in case.operands.items())
        return {name for name, x in operands if isinstance(x, Given) and x.is_captured}


def choose_main_dtype(tensors: Mapping[str, Given]) -> str:
    """Return the coarsest floating-point type, or int64. Captured and 0-d tensors come last."""

    def rank(x: Given) -> tuple[bool, bool, bool, float]:
        is_weight = x.is_captured and x.requires_grad
        return bool(x.ndim), not x.is_captured, is_weight, FORMATS[x.dtype].unit

    floats = [x for x in tensors.values() if x.is_float]
    return max(floats, key=rank).dtype if floats else "int64"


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
