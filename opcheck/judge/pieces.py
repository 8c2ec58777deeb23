"""The rules for single elements, applied to one piece of a tensor at a time.

A tensor on the host is one piece. On a device, pieces keep the temporary arrays small.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import (
    Array,
    DeviceArray,
    as_array,
    elementwise,
    get_device,
    move_to,
    split_into_pieces,
)
from opcheck.core.dtypes import (
    FORMATS,
    NARROW_DTYPES,
    Format,
    all_finite,
    any_nonzero,
    equal_or_nan,
    ignore_float_errors,
    max_or_zero,
    numpy_dtype,
    to_float64,
    zero_nonfinite,
)
from opcheck.core.quantising import NIBBLES
from opcheck.core.result import ERROR_CAP
from opcheck.judge.codes import lie_between
from opcheck.judge.samples import Summary

# The reference is not exact to the last bit, and a 16-bit result is rounded from a float32 one.
HALF_ULP = 0.5 + 2.0**-10
# A gradient that is not finite in more than this share of the noise samples is undefined.
_FEW = 0.25
# Within this factor of overflowing, noise samples leave a gradient undefined.
_NEAR_OVERFLOW = 8

Index = tuple[slice | Array | EllipsisType, ...]
WHOLE: Index = (...,)


def list_indices(values: Array) -> list[Index]:
    """List the indices of an array's pieces."""
    if not (device := get_device(values)):
        return [WHOLE]
    return [(*index, ...) for index in split_into_pieces(values.shape, device.piece_size)]


def split_alike(exact: Array, dtype: str, *others: Array) -> Iterator[list[Array]]:
    """Yield each piece of an exact tensor with those of the others, all in one type and place."""
    if not isinstance(exact, DeviceArray):
        yield [exact, *others]
        return
    for index in list_indices(exact):
        own = _take_exact(exact, index, dtype)
        yield [own, *(_take_like(own, other, index) for other in others)]


def _take_exact(exact: Array, index: Index, dtype: str) -> Array:
    if not isinstance(exact, DeviceArray):
        return exact[index]
    return to_float64(exact[index]) if dtype == "float64" else exact[index]


def _take_like(exact: Array, values: Array, index: Index) -> Array:
    if not isinstance(exact, DeviceArray):
        return values if index is WHOLE else values[index]
    return move_to(exact.device, values[index]).astype(exact.dtype, copy=False)


@ignore_float_errors
def compare_with_rounding(got: Array, exact: Array, dtype: str, is_gradient: bool) -> float:
    """Return the worst error over that of correct rounding. Up to 1, no budget is needed.

    Past 1, it is that of the first piece which is over.
    """
    worst, is_equal, is_undefined = 0.0, True, dtype not in FORMATS
    for wanted, own in split_alike(exact, dtype, got):
        if any_nonzero(own != wanted):
            is_equal = False
            worst = max(worst, _compare_piece_with_rounding(own, wanted, dtype, is_gradient))
            if worst > 1:
                return worst
    if is_undefined and not is_equal:  # if all is undefined, the budget will say that zeros pass
        pieces = split_alike(exact, dtype)
        return ERROR_CAP * all(_find_undefined(x, dtype, is_gradient).all() for (x,) in pieces)
    return worst


def _compare_piece_with_rounding(got: Array, exact: Array, dtype: str, is_gradient: bool) -> float:
    if dtype in FORMATS:
        share = _count_half_ulps(got - exact, got, exact, dtype)
        if math.isfinite(share):  # then so is every element, and none is excused
            return min(share, ERROR_CAP)
    wrong = ~(equal_or_nan(got, exact) | _find_undefined(exact, dtype, is_gradient))
    if dtype not in FORMATS:
        return ERROR_CAP * any_nonzero(wrong | _find_truncated(got, exact, dtype))
    if not any_nonzero(wrong):
        return 0
    got, exact = np.where(wrong, got, 0), np.where(wrong, exact, 0)
    share = _count_half_ulps(_compute_error(got, exact, dtype), got, exact, dtype)
    return share if share < ERROR_CAP else ERROR_CAP


class Signal(NamedTuple):
    """Exact / sigma at the elements that the statistics count, and zero at the others.

    counted: marks those elements in the flat piece. None if all are.
    subnormal_bias: the dot product of `values` with half a step of each subnormal element, in z.
    """

    values: Array
    counted: Array | None
    elements: int
    squares: float
    subnormal_bias: float


class Piece:
    """The errors that the elements at one index of a tensor may have.

    worst_limit: the limit on z. With no noise samples, the answer must be correctly rounded.
    """

    def __init__(
        self, summary: Summary, index: Index, dtype: str, is_gradient: bool, worst_limit: float
    ) -> None:
        self.index, self.exact = index, _take_exact(summary.exact, index, dtype)
        self._summary, self._dtype, self._is_gradient = summary, dtype, is_gradient
        self._worst_limit = worst_limit

    def take(self, tensor: Array) -> Array:
        """Return this piece of a tensor, in the type and the place of its exact values."""
        return _take_like(self.exact, tensor, self.index)

    @cached_property
    def allowed(self) -> Array:
        """The largest error that each element may have."""
        if self._dtype not in FORMATS:
            return np.zeros_like(self.exact)
        if self._summary.samples:
            return self.sigma * self._worst_limit
        ulp = FORMATS[self._dtype].ulp(self.finite_exact)
        return np.maximum(ulp / 2, _find_tiniest(self.exact))

    @cached_property
    def sigma(self) -> Array:
        return self.compute_sigma(self._dtype)

    @ignore_float_errors
    def compute_sigma(self, dtype: str, slack: float = 1) -> Array:
        """Return the samples' RMS deviation, or that of one rounding to `dtype` if it is more."""
        summary, root_count = self._summary, math.sqrt(max(self._summary.samples, 1))
        spread = np.zeros_like(self.exact) if summary.spread is None else self.take(summary.spread)
        if summary.nonfinite:
            finite = np.maximum(summary.samples - self._count_nonfinite(), 1)
            spread, root_count = spread / np.sqrt(finite), 1
        form, tiniest = FORMATS[dtype], _find_tiniest(self.exact)
        form = form if slack == 1 else replace(form, unit=form.unit * slack)
        return _compute_sigma(self.finite_exact, spread, root_count, form, tiniest)

    @property
    def finite_exact(self) -> Array:
        return self.exact if self._summary.is_finite else zero_nonfinite(self.exact)

    @cached_property
    def unconstrained(self) -> Array:
        """The elements for which any answer is right."""
        summary = self._summary
        if self._dtype not in FORMATS:
            # The bounds of nibbles are no values, and need not fit the type.
            ends = (self.exact, self.exact) if summary.codes == NIBBLES else self.bounds
            low, high = (_find_undefined(x, self._dtype, self._is_gradient) for x in ends)
            return as_array(low | high)
        if summary.is_finite or not (self._is_gradient or summary.nonfinite):
            return np.zeros_like(self.exact, dtype=bool)
        if summary.nonfinite and not self._is_gradient:
            # Where the reference itself breaks down at this precision, there is no budget.
            is_lost = self.take(summary.nonfinite[0]) == summary.samples
            return as_array(np.isfinite(self.exact) & is_lost)
        # Overflow on the way may leave any number, unless the result itself is what overflows.
        is_large = np.abs(self.exact) > FORMATS[self._dtype].largest / _NEAR_OVERFLOW
        count = self._count_nonfinite()
        in_many = (count > _FEW * summary.samples) & ~(is_large & (count < summary.samples))
        return as_array(~np.isfinite(self.exact) | in_many)

    @property
    def bounds(self) -> list[Array]:
        """The summary's bounds, or twice the exact value if it has none."""
        return [self.take(x) for x in self._summary.bounds or ()] or [self.exact] * 2

    @cached_property
    def nonfinite_answers(self) -> list[Array]:
        """Where NaN, where infinity and where minus infinity is as good as the right answer."""
        if not self._summary.nonfinite:
            return [np.zeros_like(self.exact, dtype=bool)] * 3
        kinds = [as_array(count[self.index] > 0) for count in self._summary.nonfinite]
        return [kinds[0] | kinds[1] | kinds[2]] * 3 if self._is_gradient else kinds

    @cached_property
    @ignore_float_errors
    def signal(self) -> Signal:
        form, size = FORMATS[self._dtype], np.abs(self.exact)
        values, counted = (self.exact / self.sigma).ravel(), size <= form.largest
        if not self._summary.is_finite:
            counted = counted & ~self.unconstrained
        if has_subnormals := any_nonzero(subnormal := size < form.tiny):
            # Exact zeros would dilute the statistics.
            assert self._summary.spread is not None
            counted = counted & ((size > 0) | (self._summary.spread[self.index] > 0))
        elements = int(np.count_nonzero(counted))
        mask = None if elements == size.size else counted.ravel()
        values = values if mask is None else np.where(mask, values, 0)
        bias = 0.0
        if has_subnormals:
            half_steps = np.where(subnormal, form.tiny * 2 * form.unit / self.sigma / 2, 0)
            bias = float(np.abs(values).dot(half_steps.ravel()))
        return Signal(values, mask, elements, float(values.dot(values)), bias)

    def _count_nonfinite(self) -> Array:
        """Return how many of each element's samples were not finite."""
        return sum(map(self.take, self._summary.nonfinite or ()), np.zeros_like(self.exact))

    def compare(self, got: Array) -> tuple[Array, Array | None]:
        """Return the errors, and the elements that are wrong whatever the budget, if any are.

        Those are wrong integers, and floats that are wrongly finite or not finite. A float's error
        is zero there, and wherever it is excused. NumPy's warnings must be off.
        """
        if self._summary.is_finite and all_finite(error := as_array(got - self.exact)):
            return error, None
        accepted = self.unconstrained | equal_or_nan(got, self.exact)
        low, high = self.bounds
        if self._dtype not in FORMATS:
            if self._summary.nonfinite:
                accepted = accepted | (np.isnan(got) & self.nonfinite_answers[0])
            wrong = ~(accepted | lie_between(got, self.exact, low, high, self._summary.codes))
            wrong, error = wrong | _find_truncated(got, self.exact, self._dtype), got - self.exact
        else:
            nan, above, below = self.nonfinite_answers
            is_drawn = ((got == np.inf) & above) | ((got == -np.inf) & below)
            error = _compute_error(got, self.exact, self._dtype)
            special = ~np.isfinite(error) | is_drawn
            accepted = accepted | is_drawn | (np.isnan(got) & nan) | (got == low) | (got == high)
            wrong = special & ~accepted
            error = np.where(special | self.unconstrained, 0, error)
        return error, as_array(wrong) if any_nonzero(wrong) else None

    @ignore_float_errors
    def compute_shares(self, got: Array) -> Array:
        """Return each element's error over its allowance."""
        error, wrong = self.compare(got)
        shares = np.zeros_like(self.exact)
        if self._dtype in FORMATS:
            shares = np.minimum(np.abs(error) / self.allowed, ERROR_CAP)
        return as_array(shares if wrong is None else np.where(wrong, ERROR_CAP, shares))


def _find_tiniest(values: Array) -> float:
    """Return the least positive number of an array's type, which keeps sigma above zero."""
    if math.ulp(0.0) > 0:
        return 2.0**-149 if values.itemsize == 4 else 5e-324
    return FORMATS[values.dtype.name].tiny  # this process flushes subnormal numbers to zero


@elementwise
def _compute_sigma(
    exact: Array, spread: Array, root_count: float, form: Format, tiniest: float
) -> Array:
    return np.maximum(spread / root_count, np.maximum(form.ulp(exact) / math.sqrt(12), tiniest))


@elementwise
def _count_ulps(error: Array, got: Array, exact: Array, form: Format) -> Array:
    return np.abs(error) / form.ulp(np.minimum(np.abs(got), np.abs(exact)))


def _count_half_ulps(error: Array, got: Array, exact: Array, dtype: str) -> float:
    return max_or_zero(_count_ulps(error, got, exact, FORMATS[dtype])) / HALF_ULP


def _find_undefined(exact: Array, dtype: str, is_gradient: bool) -> Array:
    """Mark gradients that are not finite, and integers too large for their type or float64."""
    if dtype in FORMATS or dtype == "bool":
        return ~np.isfinite(exact) & is_gradient
    if dtype in NARROW_DTYPES:
        return np.zeros_like(exact, dtype=bool)
    limits = np.iinfo(numpy_dtype(dtype))
    return ~((max(limits.min, -(2**53)) <= exact) & (exact <= min(limits.max, 2**53)))


def _find_truncated(got: Array, exact: Array, dtype: str) -> Array:
    """Mark answers under 2**32 for an int64 so large that float64 cannot give its digits."""
    size = np.abs(exact)
    return as_array((size > 2.0**54) & (size <= 2.0**63) & (abs(got) < 2**32) & (dtype == "int64"))


def _compute_error(got: Array, exact: Array, dtype: str) -> Array:
    """Return got - exact. An infinity is as wrong as the exact value is short of overflowing."""
    if not any_nonzero(np.isinf(got)):
        return got - exact
    largest = FORMATS[dtype].largest
    overflowed = np.isinf(got) & np.isfinite(exact) & (got * exact > 0)
    overflowed = overflowed & (np.abs(exact) > largest / 2)
    half_step = float(FORMATS[dtype].ulp(np.array(largest))) / 2
    shortfall = np.maximum(largest - np.abs(exact) + half_step, 0)
    return np.where(overflowed, np.copysign(shortfall, exact), got - exact)
