"""Makes operands of the user's own tensors, as they are or at other sizes and scales."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, islice
from operator import mul
from typing import Any

import numpy as np

from opcheck.cases.data import scale_to
from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Option, Point, Space
from opcheck.cases.triples import list_rare_views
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
from opcheck.core.case import UPSTREAM, Case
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
_MAX_RARE_VIEWS = 16
_MAX_FROZEN = 8
# A few whole numbers may be in order by chance.
_SORTED_BY_DESIGN = 3
# Where a size must be even, the usual ladder leaves only powers of two.
_EVEN_SIZES = (6, 80, 96)
_LONG_SIZES = (4097, 4096, 1024, 256)
# Past the 65,535 blocks of a grid's second axis, and past one chunk of 65,536 tokens.
MANY_ROWS = 2**16 + 33
# These have kernels of their own, which split a long axis in their own way.
_LONG_VIEWS = ("channels_last", "transposed")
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


class HardOption(Option):
    """Changes to a user's call. Each gets a case of its own, and is crossed with no other option.

    long: those that are tried along long axes too.
    refusable: those on which a kernel may raise, since they go beyond what its user has asked for.
    are_alternatives: only the first that makes a valid call is tried.
    """

    def __init__(
        self,
        usual: Any,
        apart: Sequence[Any],
        long: Sequence[Any] = (),
        refusable: Sequence[Any] | None = None,
        are_alternatives: bool = False,
    ) -> None:
        super().__init__(usual, apart=tuple(apart))
        self.long, self.refusable = long, apart if refusable is None else refusable
        self.are_alternatives = are_alternatives


class GivenSpace(Space):
    """The space of a user's own call, which may have hard options.

    A kernel may raise on `MANY_ROWS`, if that is far more than its user has given it.
    """

    def make_case(self, op: str, dtype: str, point: Point) -> Case | None:
        case = super().make_case(op, dtype, point)
        hard = list_hard_options(self).items()
        if case and (
            any(case.params[name] in option.refusable for name, option in hard)
            or any(case.params[n] >= MANY_ROWS > 2 * s.usual for n, s in self.sizes.items())
        ):
            return replace(case, may_refuse=True)
        return case


class LowBitSpace(GivenSpace):
    """The space of a call on codes. Tensor cores take those in few layouts, so others may raise."""

    def make_case(self, op: str, dtype: str, point: Point) -> Case | None:
        case = super().make_case(op, dtype, point)
        return replace(case, may_refuse=True) if case and case.layouts.keys() - {UPSTREAM} else case


def list_hard_options(space: Space) -> dict[str, HardOption]:
    return {name: o for name, o in space.options.items() if isinstance(o, HardOption)}


def list_long_hard_points(space: Space) -> list[Point]:
    """List the hard inputs that may need a long axis to show a fault."""
    return [{name: value} for name, o in list_hard_options(space).items() for value in o.long]


class GivenCaseGenerator(CaseGenerator):
    """Generates the cases of a user's own call. Captured tensors get fewer than arguments."""

    def quick(self) -> Iterator[Point]:
        yield from super().quick()
        for name, option in list_hard_options(self.space).items():
            points = filter(self.make_case, ({name: value} for value in option.apart))
            yield from islice(points, 1 if option.are_alternatives else None)

    def standard(self) -> Iterator[Point]:
        yield from super().standard()
        yield from list_rare_views(self, _MAX_RARE_VIEWS) if self.layouts else ()
        for name, size in self.space.sizes.items():
            yield from (self.resize(name, n) for n in _EVEN_SIZES if size.allows(n))
            longest = self._find_longest(name)
            yield from (longest | point for point in list_long_hard_points(self.space))
            yield from (longest | dict.fromkeys(self.layouts, view) for view in _LONG_VIEWS)
            if size.most > _LONG_SIZES[-1]:
                many = (own | {name: MANY_ROWS} for own in (self.small_sizes, self.minimum_sizes))
                yield from islice(filter(self.make_case, many), 1)

    def _find_longest(self, name: str) -> Point:
        """Return a valid point with one long size. Inputs may be too large at the very longest."""
        size = self.space.sizes[name]
        lengths = [n for n in _LONG_SIZES if size.allows(n)] or [size.most]
        points = (point for n in lengths for point in (self.resize(name, n), {name: n}))
        return next(filter(self.make_case, points), {})

    @cached_property
    def options(self) -> dict[str, Sequence[Any]]:
        hard = list_hard_options(self.space)
        return {name: values for name, values in super().options.items() if name not in hard}

    @cached_property
    def isolated_options(self) -> list[Point]:
        return [point for point in super().isolated_options if point.keys() <= self.options.keys()]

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
