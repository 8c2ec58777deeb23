"""Makes the tensors of a long case from those of a short one, and cuts its results back.

A short case has a few entries along one size. A stretch either repeats them to the long length, or
spreads them over it with a filler in between.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from opcheck.cases.data import make_rng
from opcheck.cases.space import Size, Space
from opcheck.cases.views import CONTIGUOUS, lay_out
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Buffer
from opcheck.core.case import Case
from opcheck.core.dtypes import get_dtype_name, ignore_float_errors, round_to, to_float64

# An index that wraps round by a multiple of the period finds the same data. This prime divides
# none of 2**k and 2**k ± 1, for k of 15, 16, 17 and 24.
_PERIOD = 23
# Where int16, uint16 and a grid's dimension end, twice that, and where float32 skips integers.
LIMITS = (2**15, 2**16, 2**17, 2**24)


def find_period(size: Size) -> int:
    """Return the length of a size in the short case."""
    period = _PERIOD * math.lcm(size.multiple, size.step)
    return period * (size.least // period + 1)


def resize_case(space: Space, case: Case, length: int) -> Case | None:
    """Return a long case as an ordinary one, with another length in place of the long one."""
    built = space.build_at(case.dtype, {**case.params, str(case.long): length})
    if built is None:
        return None
    return replace(case, params=built.params, arguments=built.arguments, long=None)


def shorten_case(space: Space, case: Case) -> Case:
    """Return the case whose data and reference stand for a long case's. Others stay as they are."""
    return (case.long and resize_case(space, case, find_period(space.sizes[case.long]))) or case


def find_axis(short: Shape, long: Shape, period: int, length: int) -> int | None:
    """Return the axis that grows with the size, if any. Raise ValueError for any other change."""
    axes = [axis for axis, (a, b) in enumerate(zip(short, long, strict=True)) if a != b]
    if axes[1:] or any(short[a] % period or short[a] * length != long[a] * period for a in axes):
        raise ValueError(f"{long} is no stretch of {short}")
    return axes[0] if axes else None


@dataclass(frozen=True)
class Stretch:
    """How a call with `period` entries along a size becomes one with `length`.

    axes: for each tensor that has the size, by the judge's name for it, the axis.
    is_spread: the entries count only at `places`. Elsewhere upstream gradients are zero, and
        results are not judged. Otherwise every repeat must give the short answer.
    fillers: what some operands hold between the places. The others repeat there.
    indices: the integer tensors whose values are positions along the size.
    given_places: where a spread's entries lie, if not at the usual places.
    """

    period: int
    length: int
    axes: Mapping[str, int]
    is_spread: bool = False
    fillers: Mapping[str, float] = field(default_factory=dict)
    indices: frozenset[str] = frozenset()
    given_places: tuple[int, ...] = ()

    @cached_property
    def places(self) -> Array:
        """Where the entries lie, in their order: at both ends, and on both sides of each limit.

        A case has few indices, so with those all places but the first lie past the last limit.
        """
        last, count = self.length - 1, self.period - 2
        if not self.is_spread:
            return np.arange(self.period)
        if self.given_places:
            return np.array(self.given_places)
        limits = [limit for limit in LIMITS if limit + 4 * count < last]
        start = limits[-1] if limits and self.indices else 0
        near = [] if self.indices else [limit + d for limit in limits for d in (-1, 0, 1)]
        # Odd, since float32 has only even integers past 2**24. Place 1 would be an entry's own.
        odd = make_rng(last).choice((last - start) // 2 - 1, count, replace=False) * 2 + start + 3
        inner = list(dict.fromkeys([*near, *odd.tolist()]))[:count]
        return np.array([0, *sorted(inner), last])

    def grow_shape(self, name: str, shape: Shape) -> Shape:
        axis = self.axes.get(name)
        return tuple(
            n // self.period * self.length if a == axis else n for a, n in enumerate(shape)
        )

    def grow(self, name: str, values: Array, filler: float | None = None) -> Array:
        """Return a tensor at the long length. It repeats wherever it has no entry or filler."""
        if name in self.indices:
            # The length itself is where a last offset ends.
            is_place = (values >= 0) & (values <= self.period)
            moved = np.append(self.places, self.length)[np.where(is_place, values, 0).astype(int)]
            values = np.where(is_place, moved, values).astype(values.dtype)
        if name not in self.axes:
            return values
        short = self._split(name, values, self.period)
        outer, _, inner = short.shape
        long = np.empty((outer, self.length, inner), values.dtype)
        if filler is None:
            whole = self.length - self.length % self.period
            long[:, :whole].reshape(outer, -1, self.period, inner)[...] = short[:, None]
            long[:, whole:] = short[:, : self.length - whole]
        else:
            long[...] = round_to(np.array(float(filler)), get_dtype_name(values.dtype))
        long[:, self.places] = short
        return long.reshape(self.grow_shape(name, values.shape))

    def grow_buffer(self, name: str, buffer: Buffer, layout: str, filler: float | None) -> Buffer:
        if name not in self.axes and name not in self.indices:
            return buffer
        values = self.grow(name, buffer.view(), filler)
        if layout == CONTIGUOUS:  # `lay_out` would copy it
            strides = tuple(math.prod(values.shape[a + 1 :]) for a in range(values.ndim))
            long = Buffer(values.reshape(-1), values.shape, strides)
        else:
            long = lay_out(values, layout)
        return replace(
            buffer, base=long.base, shape=long.shape, strides=long.strides, offset=long.offset
        )

    def cut(self, name: str, long: Array, places: Array) -> Array:
        """Return a result's entries at these places, in the shape of the short one."""
        if (axis := self.axes.get(name)) is not None:
            width = long.shape[axis] // self.length
            long = long.take((places[:, None] * width + np.arange(width)).ravel(), axis)
        if name not in self.indices:
            return long
        # An index that is no place stays wrong, and must not pass for an entry's number.
        entry = np.searchsorted(places, long).clip(max=self.period - 1)
        wrong = np.where((long >= 0) & (long < self.period), long + self.length, long)
        return np.where(places[entry] == long, entry, wrong).astype(long.dtype)

    @ignore_float_errors
    def find_furthest(self, name: str, long: Array) -> Array | None:
        """Return for each entry the place of the repeat that is furthest from its first one.

        Return None if all repeats have the same bits, as they mostly do.
        """
        period, values = self.period, self._split(name, long, self.length)
        bits, whole = values.view(f"u{values.itemsize}"), self.length - self.length % period
        repeats = bits[:, :whole].reshape(len(bits), -1, period, bits.shape[2])
        differ = repeats != repeats[:, :1], bits[:, whole:] != bits[:, : self.length - whole]
        if not any(part.any() for part in differ):
            return None
        places = np.flatnonzero(np.append(differ[0].any((0, 3)), differ[1].any((0, 2))))
        own, first = (to_float64(values[:, at]) for at in (places, places % period))
        is_same = (own == first) | (np.isnan(own) & np.isnan(first))
        gaps = np.where(is_same, 0, np.nan_to_num(np.abs(own - first), nan=np.inf))
        by_repeat = np.zeros((self.length // period + 1, period))
        by_repeat.reshape(-1)[places] = gaps.max((0, 2))
        return by_repeat.argmax(0) * period + np.arange(period)

    def _split(self, name: str, values: Array, length: int) -> Array:
        """Reshape to three axes, with the size in the middle."""
        return values.reshape(math.prod(values.shape[: self.axes[name]]), length, -1)
