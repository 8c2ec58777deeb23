"""The user's own tensors as operands, as they are or at other sizes and scales."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from opcheck.cases.generate import CaseGenerator
from opcheck.core.case import Operand
from opcheck.core.dtypes import (
    FLOAT_DTYPES,
    FORMATS,
    INTEGER_DTYPES,
    Array,
    Shape,
    get_dtype_name,
    max_or_zero,
    round_to,
    to_float64,
)

# Squares of the smaller ones come near a usual epsilon, and exp overflows on the larger ones.
SCALES = {"given": 1.0, "smaller": 2.0**-10, "larger": 2.0**5}
_MOST_FROZEN = 8


@dataclass(frozen=True, eq=False)
class Given:
    """geometry: its strides and offset, unless it is contiguous. updated: the call writes it.

    is_captured: it is no argument, but a parameter, a buffer or the like. Cases keep its layout
        and its scale, and vary only the lengths in `free_lengths`.
    """

    values: Array
    geometry: tuple[Shape, int] | None = None
    requires_grad: bool = False
    updated: bool = False
    on_host: bool = False
    is_captured: bool = False
    free_lengths: frozenset[int] = frozenset()

    @property
    def dtype(self) -> str:
        return get_dtype_name(self.values.dtype)

    def operand(
        self, lengths: Mapping[int, int] = {}, dtype: str = "", scale: float = 1
    ) -> Operand:
        """lengths: what each axis of some length becomes."""
        if self.is_captured:
            lengths = {n: lengths[n] for n in lengths if n in self.free_lengths}
        shape = tuple(lengths.get(n, n) for n in self.values.shape)
        return Operand(
            shape,
            "data",
            dtype or self.dtype,
            prepare=lambda *_: self.at(lengths) * scale,
            on_host=self.on_host,
            requires_grad=self.requires_grad,
            updated=self.updated,
            geometry=self.geometry if shape == self.values.shape else None,
        )

    def at(self, lengths: Mapping[int, int]) -> Array:
        values = self.values
        for axis, n in enumerate(values.shape):
            values = values.take(_picks(n, lengths[n]), axis) if lengths.get(n, n) != n else values
        values = to_float64(values)
        if self.dtype in INTEGER_DTYPES and values.size:
            # Whole numbers that fit an axis which has shrunk may well be indices into it.
            for before, after in lengths.items():
                if after <= self.values.max() < before:
                    values = np.where(values >= 0, values % after, values)
        return values

    def resized(self, lengths: Mapping[int, int]) -> "Given":
        values = round_to(self.at(lengths), self.dtype)
        return replace(self, values=values, geometry=self.operand(lengths).geometry)


class GivenCaseGenerator(CaseGenerator):
    """Makes the cases of a call that has captured tensors. A subclass names them."""

    captured: ClassVar[Sequence[str]] = ()

    @cached_property
    def layouts(self) -> dict[str, Sequence[Any]]:
        """A module lays out its own weights, so its kernel may rely on their strides."""
        every = CaseGenerator(self.space, self.dtype).layouts
        return {name: views for name, views in every.items() if name[1:] not in self.captured}

    @cached_property
    def grad_arguments(self) -> list[str]:
        """Those that gradient modes freeze in turn: of many parameters, an even sample."""
        every = CaseGenerator(self.space, self.dtype).grad_arguments
        captured = [name for name in every if name in self.captured]
        sample = captured[:: math.ceil(len(captured) / _MOST_FROZEN) or 1]
        return [name for name in every if name not in captured or name in sample]


def make_generator_class(tensors: Mapping[str, Given]) -> type:
    captured = [name for name, x in tensors.items() if x.is_captured]
    return type(GivenCaseGenerator.__name__, (GivenCaseGenerator,), {"captured": captured})


def choose_main_dtype(tensors: Mapping[str, Given]) -> str:
    """Return the coarsest floating-point type, or int64. Captured and 0-d tensors come last."""
    floats = [x for x in tensors.values() if x.dtype in FLOAT_DTYPES]
    if not floats:
        return "int64"
    return max(floats, key=_rank).dtype


def _rank(x: Given) -> tuple[bool, bool, bool, float]:
    is_weight = x.is_captured and x.requires_grad
    return bool(x.values.ndim), not x.is_captured, is_weight, FORMATS[x.dtype].unit


def find_activations(tensors: Mapping[str, Given]) -> set[str]:
    """The largest of those that are no probabilities, tables of sines or the like."""
    free = {name: x.values.size for name, x in tensors.items() if _is_unbounded(x)}
    return {name for name, size in free.items() if size == max(free.values())}


def _is_unbounded(x: Given) -> bool:
    if x.dtype not in FLOAT_DTYPES or x.is_captured:
        return False
    values = to_float64(x.values)
    values = values[np.isfinite(values)]
    return max_or_zero(np.abs(values)) > 1 and bool(values.min() < 0 < values.max())


def _picks(before: int, after: int) -> Array:
    """The first ones, and then all of them shuffled, so that no period hides a wrong index."""
    rng = np.random.default_rng(before)
    rounds = [rng.permutation(before) for _ in range(math.ceil(after / before) - 1)]
    return np.concatenate([np.arange(before), *rounds])[:after]
