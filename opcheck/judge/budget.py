"""One tensor's error budget, and how much of it a kernel's answer uses."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from opcheck.dtypes import FORMATS, Array, numpy_dtype

# In standard deviations of the replays: for any one element, and for the tensor's RMS.
WORST_LIMIT = 16
RMS_LIMIT = 2
# How far a statistic of the whole tensor may stray, in standard deviations of the replays' own.
STATISTIC_LIMIT = 6
_STORAGE_BIAS = 0.1
_LIBRARY_BIAS = 4
# The reference is not exact to the last bit, and a 16-bit result is rounded from a float32 one.
_HALF_ULP = 0.5 + 2.0**-10
MOST = 1e30
_LEAST = 5e-324

Test = Literal["nonfinite", "worst", "rms", "scale"]


@dataclass(frozen=True)
class Measure:
    """`used` is the share of the budget, by the test that the answer does worst on.

    `shares` is each element's share of its own allowance. `got` and `limit` are the statistic.
    """

    used: float
    test: Test
    shares: Array
    error: Array
    got: float = 0
    limit: float = 0


def rounding_share(got: Array, exact: Array, dtype: str, is_gradient: bool) -> float:
    """The worst error over that of correct rounding. Up to 1, no replay is needed."""
    wrong = ~(_same(got, exact) | _undefined(exact, dtype, is_gradient))
    if dtype not in FORMATS or not wrong.any():
        return MOST if wrong.any() else 0
    got, exact, form = got[wrong], exact[wrong], FORMATS[dtype]
    ulp = form.ulp(np.minimum(np.abs(got), np.abs(exact)))
    with np.errstate(all="ignore"):
        shares = _error(got, exact, dtype) / ulp / _HALF_ULP
    return float(np.fmin(np.abs(shares).max(), MOST))


class Budget:
    """`lanes[0]` is the exact tensor and the rest are replays. With none, it must be exact."""

    def __init__(self, lanes: Array, dtype: str, is_gradient: bool, compute_unit: float) -> None:
        self.exact, self._replays, self.dtype = lanes[0, ...], lanes[1:], dtype
        self._compute_unit = compute_unit
        may_be_undefined = is_gradient or dtype not in FORMATS
        self._free = _undefined(lanes if may_be_undefined else lanes[:1], dtype, is_gradient).any(0)

    @cached_property
    def allowed(self) -> Array:
        """The largest error that each element may have."""
        if self.dtype not in FORMATS:
            return np.zeros_like(self.exact)
        return (
            self._sigma * WORST_LIMIT if len(self._replays) else np.maximum(self._ulp / 2, _LEAST)
        )

    @cached_property
    def zeros_use(self) -> float:
        """The share of the budget that an answer of all zeros would use."""
        return self.measure(np.zeros_like(self.exact)).used

    @cached_property
    def is_blind(self) -> bool:
        """Whether zeros would pass although zero is not the answer."""
        answer = np.where(np.isfinite(self.exact), self.exact, 0)
        if (np.abs(answer) > self.allowed)[~self._free].any() or self.zeros_use > 1:
            return False
        if self.dtype not in FORMATS:
            return bool(answer.any()) and bool(self._free.all())
        # Where the maths cancels to zero, float64 leaves a residue far below the type's noise.
        residue = self._sigma * 2.0**-20
        return bool((np.abs(FORMATS[self.dtype].round(answer)) > residue).any())

    def measure(self, got: Array) -> Measure:
        with np.errstate(all="ignore"):
            settled = self._free | _same(got, self.exact)
            if self.dtype not in FORMATS:
                wrong = ~(settled | (got == np.rint(self._replays)).any(0))
                return Measure(MOST * wrong.any(), "worst", wrong * MOST, got - self.exact)
            error = _error(got, self.exact, self.dtype)
            special = ~np.isfinite(error)
            if special.any():
                wrong = special & ~(settled | _same(got, self._replays).any(0))
                if wrong.any():
                    return Measure(MOST, "nonfinite", wrong * MOST, error)
            return self._measure_finite(np.where(special | self._free, 0, error))

    def _measure_finite(self, error: Array) -> Measure:
        shares = np.minimum(np.abs(error) / self.allowed, MOST)
        worst = Measure(float(shares.max(initial=0)), "worst", shares, error)
        if not (len(self._replays) and self._counted.any()):
            return worst

        def whole(test: Test, got: float, limit: float) -> Measure:
            return Measure(min(abs(got) / limit, MOST), test, shares, error, got, limit)

        z = np.clip(error / self._sigma, -MOST, MOST)[self._counted]
        rms = whole("rms", float(np.sqrt(np.mean(z**2))), self._rms_limit)
        scale = whole("scale", float(z @ self._scale_weights), self._scale_limit)
        return max(worst, rms, scale, key=lambda measure: measure.used)

    @cached_property
    def _ulp(self) -> Array:
        return FORMATS[self.dtype].ulp(np.where(np.isfinite(self.exact), self.exact, 0))

    @cached_property
    def _strays(self) -> tuple[Array, Array]:
        """Each replay's deviation, zero where it is not finite, and how many were finite."""
        with np.errstate(all="ignore"):
            strays = self._replays - self.exact
        finite = np.isfinite(strays)
        if finite.all():
            return strays, np.array(max(len(strays), 1))
        strays[~finite] = 0
        return strays, np.maximum(finite.sum(0), 1)

    @cached_property
    def _sigma(self) -> Array:
        strays, count = self._strays
        # Relative to the largest, since squares of float64 deviations may overflow or vanish.
        largest = np.maximum(np.abs(strays).max(0, initial=0), self._ulp)
        with np.errstate(under="ignore"):
            scaled = strays / largest
            spread = largest * np.sqrt(np.square(scaled, out=scaled).sum(0) / count)
            return np.maximum(spread, np.maximum(self._ulp / np.sqrt(12), _LEAST))

    @cached_property
    def _counted(self) -> Array:
        """The elements of the statistics. Exact zeros would only dilute them."""
        in_range = np.abs(self.exact) <= FORMATS[self.dtype].largest
        return ~self._free & in_range & ((self.exact != 0) | self._strays[0].any(0))

    @cached_property
    def _replay_z(self) -> Array:
        z = (self._strays[0] / self._sigma).reshape(len(self._replays), -1)
        return z if self._counted.all() else z.compress(self._counted.ravel(), 1)

    @cached_property
    def _rms_limit(self) -> float:
        """Wider where few elements, or errors with one common cause, make the RMS itself vary."""
        squares = np.vecdot(self._replay_z, self._replay_z)
        return RMS_LIMIT + STATISTIC_LIMIT * float(np.sqrt(squares / self._replay_z.shape[1]).std())

    @cached_property
    def _scale_weights(self) -> Array:
        """Weights on z that give the least-squares s in: error = s * exact."""
        signal = (self.exact / self._sigma)[self._counted]
        return signal / max(float(signal @ signal), 1)

    @cached_property
    def _scale_limit(self) -> float:
        own = float(np.sqrt(np.mean((self._replay_z @ self._scale_weights) ** 2)))
        # Output rounding alone, which replays miss where they leave an element untouched.
        floor = float(np.linalg.norm(self._scale_weights))
        bias = _STORAGE_BIAS * FORMATS[self.dtype].unit + _LIBRARY_BIAS * self._compute_unit
        return STATISTIC_LIMIT * max(own, floor) + bias


def _same(a: Array, b: Array) -> Array:
    return (a == b) | (np.isnan(a) & np.isnan(b))


def _undefined(exact: Array, dtype: str, is_gradient: bool) -> Array:
    """Gradients that are not finite, and integers that do not fit their type or the reference."""
    if dtype in FORMATS or dtype == "bool":
        return ~np.isfinite(exact) & is_gradient
    return ~(np.abs(exact) <= min(np.iinfo(numpy_dtype(dtype)).max, 2**53))


def _error(got: Array, exact: Array, dtype: str) -> Array:
    """got - exact. An overflow is only as wrong as the exact value is short of overflowing."""
    if not np.isinf(got).any():
        return got - exact
    largest = FORMATS[dtype].largest
    overflowed = np.isinf(got) & np.isfinite(exact) & (got * exact > 0)
    overflowed &= np.abs(exact) > largest / 2
    shortfall = np.maximum(largest - np.abs(exact) + FORMATS[dtype].ulp(np.array(largest)) / 2, 0)
    return np.where(overflowed, np.copysign(shortfall, exact), got - exact)
