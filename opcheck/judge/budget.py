"""One tensor's error budget, and how much of it a kernel's answer uses."""

import math
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import (
    FORMATS,
    all_finite,
    any_nonzero,
    equal_or_nan,
    ignore_float_errors,
    max_or_zero,
    numpy_dtype,
    zero_nonfinite,
)

# In standard deviations of the noise samples: for any one element, and for the tensor's RMS.
WORST_LIMIT = 16
RMS_LIMIT = 2
# How far a statistic of the whole tensor may be off, in standard deviations of the samples' own.
STATISTIC_LIMIT = 6
# The scale error that rounding may cause, in unit roundoffs of the storage and the compute type.
_STORAGE_BIAS = 0.1
_LIBRARY_BIAS = 4
# The reference is not exact to the last bit, and a 16-bit result is rounded from a float32 one.
_HALF_ULP = 0.5 + 2.0**-10
# A gradient that is not finite in more than this share of the noise samples is undefined.
_FEW = 0.25
# Within this factor of overflowing, noise samples leave a gradient undefined.
_NEAR_OVERFLOW = 8
# Ratios of errors stop here, so that they stay finite.
ERROR_CAP = 1e30
_TINIEST = 5e-324

Test = Literal["nonfinite", "worst", "rms", "scale"]


class Measure(NamedTuple):
    """An answer's result in the test that it does worst on.

    used: the share of the budget. shares: each element's share of its own allowance.
    got, limit: the statistic and its limit, in a test of the whole tensor.
    """

    used: float
    test: Test
    shares: Array
    error: Array
    got: float = 0
    limit: float = 0


class _Statistics(NamedTuple):
    """The limits on the whole tensor, over its `counted` elements, with z = error / sigma.

    scale_weights: their dot product with z is the least-squares s in error = s * exact.
    """

    counted: Array | slice
    rms_limit: float
    scale_weights: Array
    scale_limit: float


@ignore_float_errors
def compare_with_rounding(got: Array, exact: Array, dtype: str, is_gradient: bool) -> float:
    """Return the worst error over that of correct rounding. Up to 1, no budget is needed."""
    if not any_nonzero(got != exact):
        return 0
    if dtype in FORMATS:
        share = _count_half_ulps(got - exact, got, exact, dtype)
        if math.isfinite(share):  # then so is every element, and none is excused
            return min(share, ERROR_CAP)
    undefined = _find_undefined(exact, dtype, is_gradient)
    if dtype not in FORMATS and undefined.all():  # its budget will say that zeros pass too
        return ERROR_CAP
    wrong = ~(equal_or_nan(got, exact) | undefined) | _find_truncated(got, exact, dtype)
    if dtype not in FORMATS or not any_nonzero(wrong):
        return ERROR_CAP if any_nonzero(wrong) else 0
    got, exact = got[wrong], exact[wrong]
    share = _count_half_ulps(_compute_error(got, exact, dtype), got, exact, dtype)
    return share if share < ERROR_CAP else ERROR_CAP


class Budget:
    """The errors that a tensor may have, derived from its exact value and noise samples.

    samples: the exact tensor, then the noise samples with a shared dither, then as many others.
    With no noise samples, the answer must be correctly rounded.
    """

    def __init__(self, samples: Array, dtype: str, is_gradient: bool, compute_unit: float) -> None:
        self.exact, self.noisy, self.dtype = samples[0, ...], samples[1:], dtype
        self._samples, self._is_gradient, self._unit = samples, is_gradient, compute_unit
        # Most budgets are of finite floats throughout, and so need none of the masks.
        self._is_finite = dtype in FORMATS and all_finite(samples)

    @cached_property
    def allowed(self) -> Array:
        """The largest error that each element may have."""
        if self.dtype not in FORMATS:
            return np.zeros_like(self.exact)
        return self._sigma * WORST_LIMIT if len(self.noisy) else np.maximum(self._ulp / 2, _TINIEST)

    @cached_property
    def used_by_zeros(self) -> float:
        """The share of the budget that an answer of all zeros would use."""
        return self.measure(np.zeros_like(self.exact)).used

    @cached_property
    def passes_zeros(self) -> bool:
        """True if zeros would pass, although zero is not the answer."""
        answer = self._finite_exact
        beyond_budget = np.abs(answer) > self.allowed
        if any_nonzero(beyond_budget if self._is_finite else beyond_budget & ~self.unconstrained):
            return False
        if self.used_by_zeros > 1:
            return False
        if self.dtype not in FORMATS:
            return bool(answer.any()) and bool(self.unconstrained.all())
        # Where the maths cancels to zero, float64 leaves a residue far below the type's noise.
        residue = self._sigma * 2.0**-20
        return bool((np.abs(FORMATS[self.dtype].round(answer)) > residue).any())

    @ignore_float_errors
    def measure(self, got: Array) -> Measure:
        if self._is_finite and all_finite(error := np.asarray(got - self.exact)):
            return self._measure_finite(error)
        accepted = self.unconstrained | equal_or_nan(got, self.exact)
        if self.dtype not in FORMATS:
            # Branches amplify noise, so the samples may skip integers that lie between them.
            drawn = np.rint(self._samples)
            wrong = ~(accepted | ((drawn.min(0) <= got) & (got <= drawn.max(0))))
            wrong |= _find_truncated(got, self.exact, self.dtype)
            return Measure(
                ERROR_CAP * any_nonzero(wrong), "worst", wrong * ERROR_CAP, got - self.exact
            )
        error = _compute_error(got, self.exact, self.dtype)
        special = ~np.isfinite(error) | (np.isinf(got) & (got == self.noisy).any(0))
        special |= np.isinf(got) & self.may_be_nonfinite
        if any_nonzero(special & ~accepted):
            wrong = special & ~(
                accepted | equal_or_nan(got, self.noisy).any(0) | self.may_be_nonfinite
            )
            if any_nonzero(wrong):
                return Measure(ERROR_CAP, "nonfinite", wrong * ERROR_CAP, error)
        return self._measure_finite(np.where(special | self.unconstrained, 0, error))

    def _measure_finite(self, error: Array) -> Measure:
        shares = np.minimum(np.abs(error) / self.allowed, ERROR_CAP)
        worst = Measure(max_or_zero(shares), "worst", shares, error)
        if not (len(self.noisy) and (statistics := self.statistics)):
            return worst

        def measure_statistic(test: Test, got: float, limit: float) -> Measure:
            return Measure(min(abs(got) / limit, ERROR_CAP), test, shares, error, got, limit)

        z = (error / self._sigma).ravel()[statistics.counted]
        if worst.used * WORST_LIMIT >= ERROR_CAP:
            z = z.clip(-ERROR_CAP, ERROR_CAP)
        rms = measure_statistic("rms", _rms(z), statistics.rms_limit)
        scale = measure_statistic(
            "scale", float(z.dot(statistics.scale_weights)), statistics.scale_limit
        )
        return max(worst, rms, scale, key=lambda measure: measure.used)

    @cached_property
    def unconstrained(self) -> Array:
        """The elements for which any answer is right."""
        undefined = _find_undefined(self._samples, self.dtype, self._is_gradient)
        if self.dtype not in FORMATS:
            return np.asarray(undefined.any(0))
        # Overflow on the way may leave any number, unless the result itself is what overflows.
        is_large = np.abs(self.exact) > FORMATS[self.dtype].largest / _NEAR_OVERFLOW
        count = undefined[1:].sum(0)
        in_many = (count > _FEW * len(self.noisy)) & ~(is_large & (count < len(self.noisy)))
        return np.asarray(undefined[0] | in_many)

    @cached_property
    def may_be_nonfinite(self) -> Array:
        """The elements for which a gradient that is not finite is as good as the right one."""
        return np.asarray(~np.isfinite(self.noisy).all(0) & self._is_gradient)

    @property
    def _finite_exact(self) -> Array:
        return self.exact if self._is_finite else zero_nonfinite(self.exact)

    @property
    def _ulp(self) -> Array:
        return FORMATS[self.dtype].ulp(self._finite_exact)

    @cached_property
    @ignore_float_errors
    def _deviations(self) -> tuple[Array, Array | int]:
        """Each noise sample's error, zero where it is not finite, and how many were finite."""
        deviations = self.noisy - self.exact
        if all_finite(deviations):
            return deviations, max(len(deviations), 1)
        finite = np.isfinite(deviations)
        deviations[~finite] = 0
        return deviations, np.maximum(finite.sum(0), 1)

    @cached_property
    @ignore_float_errors
    def _sigma(self) -> Array:
        return np.maximum(
            _rms_over_samples(*self._deviations), np.maximum(self._ulp / math.sqrt(12), _TINIEST)
        )

    @property
    def _counted(self) -> Array | slice:
        """The elements of the statistics, in the flat tensor. Exact zeros would dilute them."""
        counted = np.abs(self.exact) <= FORMATS[self.dtype].largest
        if not self._is_finite:
            counted &= ~self.unconstrained
        if any_nonzero(zero := self.exact == 0):
            counted &= ~zero | self._deviations[0].any(0)
        return slice(None) if np.count_nonzero(counted) == counted.size else counted.ravel()

    @cached_property
    def statistics(self) -> _Statistics | None:
        counted, sigma = self._counted, self._sigma
        signal = (self.exact / sigma).ravel()[counted]
        if not signal.size:
            return None
        z = (self._deviations[0] / sigma).reshape(len(self.noisy), -1)
        z = z if isinstance(counted, slice) else z.compress(counted, 1)
        weights = signal / max(float(signal.dot(signal)), 1)
        scale_limit = self._bound_scale(z, weights) + self._bound_subnormal_bias(counted, weights)
        return _Statistics(counted, _bound_rms(z), weights, scale_limit)

    def _bound_subnormal_bias(self, counted: Array | slice, weights: Array) -> float:
        """Allow for a shared factor, such as a mean's 1/n, being subnormal and half a step off."""
        if not any_nonzero(subnormal := np.abs(self.exact) < FORMATS[self.dtype].tiny):
            return 0
        half_steps = np.where(subnormal, self._ulp / self._sigma / 2, 0)
        return float(np.abs(weights).dot(half_steps.ravel()[counted]))

    def _bound_scale(self, noise_z: Array, weights: Array) -> float:
        each = noise_z.dot(weights)
        # Where values repeat, as when expanded, only a shared dither moves the whole tensor.
        shared, apart = each[: len(each) // 2], each[len(each) // 2 :]
        repeated = math.sqrt(max(shared.dot(shared) - apart.dot(apart), 0) / len(apart))
        own = max(_rms(each), repeated)
        # Output rounding alone, which noise samples miss where they leave an element untouched.
        floor = math.sqrt(weights.dot(weights))
        bias = _STORAGE_BIAS * FORMATS[self.dtype].unit + _LIBRARY_BIAS * self._unit
        return STATISTIC_LIMIT * max(own, floor) + bias


def _bound_rms(noise_z: Array) -> float:
    """Return the limit on the RMS of z. Few elements, or errors of one cause, make it vary more."""
    each = np.sqrt(np.vecdot(noise_z, noise_z) / noise_z.shape[1])
    return RMS_LIMIT + STATISTIC_LIMIT * _rms(each - math.fsum(each.tolist()) / len(each))


def _rms(vector: Array) -> float:
    return math.sqrt(vector.dot(vector) / len(vector))


def _rms_over_samples(deviations: Array, count: Array | int) -> Array:
    try:
        with np.errstate(over="raise", under="raise"):
            return np.sqrt(np.add.reduce(np.square(deviations)) / count)
    except FloatingPointError:  # squares of float64 deviations may overflow or vanish
        largest = np.abs(deviations).max(0, initial=_TINIEST)
        return largest * np.sqrt(np.square(deviations / largest).sum(0) / count)


def _count_half_ulps(error: Array, got: Array, exact: Array, dtype: str) -> float:
    ulp = FORMATS[dtype].ulp(np.minimum(np.abs(got), np.abs(exact)))
    return max_or_zero(np.abs(error) / ulp) / _HALF_ULP


def _find_undefined(exact: Array, dtype: str, is_gradient: bool) -> Array:
    """Mark gradients that are not finite, and integers too large for their type or float64."""
    if dtype in FORMATS or dtype == "bool":
        return ~np.isfinite(exact) & is_gradient
    limits = np.iinfo(numpy_dtype(dtype))
    return ~((max(limits.min, -(2**53)) <= exact) & (exact <= min(limits.max, 2**53)))


def _find_truncated(got: Array, exact: Array, dtype: str) -> Array:
    """Mark answers under 2**32 for an int64 so large that float64 cannot give its digits."""
    size = np.abs(exact)
    return np.asarray((dtype == "int64") & (size > 2**54) & (size <= 2**63) & (abs(got) < 2**32))


def _compute_error(got: Array, exact: Array, dtype: str) -> Array:
    """Return got - exact. An infinity is as wrong as the exact value is short of overflowing."""
    if not any_nonzero(np.isinf(got)):
        return got - exact
    largest = FORMATS[dtype].largest
    overflowed = np.isinf(got) & np.isfinite(exact) & (got * exact > 0)
    overflowed &= np.abs(exact) > largest / 2
    shortfall = np.maximum(largest - np.abs(exact) + FORMATS[dtype].ulp(np.array(largest)) / 2, 0)
    return np.where(overflowed, np.copysign(shortfall, exact), got - exact)
