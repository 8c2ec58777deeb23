"""Rounds the noise samples of single values: results, constants and subnormal operands."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from opcheck.core.arrays import (
    Array,
    get_device,
    split_into_pieces,
)
from opcheck.core.dtypes import (
    Format,
)
from opcheck.core.noise_samples import mark_constant_errors
from opcheck.core.precision import Inside, Precision
from opcheck.reference import grids
from opcheck.reference.constants import bound_factor_error, is_representable
from opcheck.reference.dither import Dithered
from opcheck.reference.exactness import Exactness

_LIBRARY_ULPS = 2
# Equivalent formulas for a derivative differ by small factors in where they overflow.
_OVERFLOW_MARGIN = 8
# Rounding has few temporary arrays, so it takes this many of a device's pieces at once.
_PIECES_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class Storing(Dithered):
    """Computes each value in the format `compute`, and rounds it to `storage`.

    grid_dither: the shared dither of every stored result. By default each draws its own.
    exactness: given if the data are a few whole numbers, whose sums may be exact.
    """

    storage: Format
    compute: Format
    flush_below: float
    slack: float
    grid_dither: Array | None = None
    precision: Precision = field(default_factory=Precision)
    is_backward: bool = False
    factor_signs: dict[float, Array] = field(default_factory=dict)
    exactness: Exactness | None = None

    def fix_grid(self) -> Self:
        return replace(self, grid_dither=self._draw_shared_dither(1))

    def load(self, x: Array) -> Array:
        if self.exactness:
            self.exactness.require_whole(x[:1])
        return self._flush(x, self.flush_below) if self.flush_below else x

    def store(self, x: Array, library: bool = False, overwrite: bool = False) -> Array:
        if self.exactness:
            self.exactness.require_whole(x[:1])
            if self.is_16_bit and not library and self.exactness.spares_value(x):
                return x
        is_numpy = type(x) is np.ndarray
        if overwrite and not is_numpy and (pieces := _list_pieces(x)):
            on_one_grid = self.fix_grid() if self.grid_dither is None else self
            for piece in pieces:
                x[piece] = on_one_grid.store(x[piece], library, overwrite)
            return x
        unit = self._library_unit if library else self.storage.unit
        dither, tiny, limit = self._draw_grid(x, self.grid_dither), self.storage.tiny, self._limit
        if is_numpy and x.size and x.itemsize == 8 and not self.flush_below:
            quick = grids.store_ordinary(x, *dither, tiny, unit, limit, overwrite)
            if quick is not None:
                return quick
        grid: Any = (x[:1], np.float64(tiny), np.float64(unit))
        stored = grids.store(_get_noisy(x), *dither, self._mark(2, x)[1:], limit, *grid)
        return self.load(self._set_noisy(x, stored, overwrite))

    def round_constant(self, x: Array) -> Array:
        if x.item() % 1:
            self.allow_other_terms()
        return x if is_representable(x.item(), self.storage.unit) else self.store(x)

    def round_factor(self, x: Array, divides: bool = False) -> Array:
        number, form = abs(x.item()), self.storage
        if divides or number % 1:
            self.allow_other_terms()
        is_ordinary = form.tiny <= number <= min(1 / form.tiny, form.largest / _OVERFLOW_MARGIN)
        if not (self.is_16_bit and is_ordinary) or is_representable(number, form.unit):
            return self.round_constant(x)
        factor = 1 / number if divides else number
        # On one grid a constant errs the same way wherever it is used, forward and backward.
        known = {} if self.grid_dither is None else self.factor_signs
        signs = known.setdefault(factor, np.sign(self._draw_shared_dither(1)))
        is_off = np.append(False, mark_constant_errors(self.noise_samples, self._count_shared()))
        return x * (1 + is_off * signs * bound_factor_error(factor, form.unit))

    def add_operand_error(self, x: Array, sizes: Array) -> Array:
        grid: Any = (x[:1], sizes, np.float64(self.storage.unit))
        return self._set_noisy(
            x, grids.add_operand_error(_get_noisy(x), *self._draw_grid(x), *grid)
        )

    def allow_other_terms(self) -> None:
        if self.exactness:
            self.exactness.is_possible = False

    def flush_subnormals(self, x: Array) -> Array:
        # Vectorised exponentials compute half of their result first, and may flush that.
        return self._flush(x, max(self.storage.tiny, 2 * self.compute.tiny))

    def find_overflows(self, x: Array) -> Array:
        return ~(np.abs(x) <= self.storage.largest)

    @property
    def is_16_bit(self) -> bool:
        return self.storage.unit > self.compute.unit

    @cached_property
    def _library_unit(self) -> float:
        # Slack would stretch a 16-bit grid, and a second rounding would then shift all elements.
        step = self.compute.unit / (self.slack if self.is_16_bit else 1)
        return self.storage.unit + 2 * _LIBRARY_ULPS * step

    @cached_property
    def _limit(self) -> np.float64 | None:
        """The magnitude past which a textbook derivative may overflow, if that is allowed."""
        may_overflow = self.is_backward and not self._is_stable
        return np.float64(self.storage.largest / _OVERFLOW_MARGIN) if may_overflow else None

    @cached_property
    def _is_stable(self) -> bool:
        return isinstance(self.precision, Inside) and self.precision.is_stable

    def _flush(self, x: Array, below: float) -> Array:
        noisy, is_other = _get_noisy(x), self._mark(2, x)[1:]
        flushed = grids.flush(noisy, is_other, np.float64(below)) if is_other.any() else noisy
        return x if flushed is noisy else np.concatenate([x[:1], flushed])

    def _round(
        self, x: Array, find_step: Callable[..., Array], *args: object, overwrite: bool = False
    ) -> Array:
        """Round each noise sample to a dithered grid, whose step is `find_step(*args)`."""
        rounded = grids.round_to_grid(_get_noisy(x), *self._draw_grid(x), find_step, *args)
        return self._set_noisy(x, rounded, overwrite)

    def _set_noisy(self, x: Array, noisy: Array, overwrite: bool = False) -> Array:
        """Return the exact row of `x` with these noisy rows, in its own memory if `overwrite`."""
        if self.flush_below:
            noisy = self._keep_flushed_zeros(_get_noisy(x), x[:1], noisy)
        if not (overwrite and len(x) > 1 and type(x) is type(noisy)):
            return np.concatenate([x[:1], noisy])
        x[1:] = noisy
        return x

    def _keep_flushed_zeros(self, x: Array, exact: Array, noisy: Array) -> Array:
        """Keep noise off flushed values, since a pole or a test for zero sees an exact zero."""
        return np.where((x == 0) & (exact != 0), x, noisy) if self.flush_below else noisy


def _list_pieces(x: Array) -> list[tuple[slice, ...]]:
    """List the pieces in which to round samples on a device, or none if they go as a whole."""
    device = get_device(x)
    if not device or len(x) == 1 or x.size <= (most := _PIECES_AT_ONCE * device.piece_size):
        return []
    return [(slice(None), *piece) for piece in split_into_pieces(x.shape[1:], most // len(x))]


def _get_noisy(x: Array) -> Array:
    """Return the noisy rows. Where there are none yet, they start from the exact one."""
    return x[1:] if len(x) > 1 else x
