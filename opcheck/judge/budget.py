"""One tensor's error budget, and how much of it a kernel's answer uses."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from opcheck.core.arrays import Array, DeviceArray, get_device, to_host
from opcheck.core.dtypes import (
    FORMATS,
    any_nonzero,
    ignore_float_errors,
    max_magnitude,
    max_or_zero,
    to_float64,
    zero_nonfinite,
)
from opcheck.core.noise_samples import mark_constant_errors
from opcheck.core.result import ERROR_CAP
from opcheck.judge.limits import bound_rms, bound_scale, find_worst_limit
from opcheck.judge.pieces import WHOLE, Index, Piece, list_indices
from opcheck.judge.samples import Summary

# The scale error that rounding may cause, in unit roundoffs of the storage and the compute type.
_STORAGE_BIAS = 0.1
_LIBRARY_BIAS = 4
# Where the maths cancels to zero, float64 leaves a residue below this share of sigma.
_RESIDUE = 2.0**-20
# Past this z, a sum of squares might overflow float32.
_HUGE_Z = 1e12

Test = Literal["nonfinite", "worst", "rms", "scale", "codes"]


class Measure(NamedTuple):
    """An answer's result in the test that it does worst on.

    used: the share of the budget.
    got, limit: the statistic and its limit, in a test of the whole tensor.
    """

    used: float
    test: Test
    got: float = 0
    limit: float = 0


class Limits(NamedTuple):
    """The limits on the RMS of error / sigma, and on the best-fit s in error = s * exact."""

    rms: float
    scale: float


class _Totals(NamedTuple):
    """The sums of a tensor's `Signal`s."""

    elements: int = 0
    squares: float = 0
    subnormal_bias: float = 0


class Budget:
    """The errors that a tensor may have, derived from its exact value and noise samples.

    An answer on the host is in float64. Against a budget on a device it may be in any type.

    is_16_bit: the samples were rounded to such a type, and some have their constants off.
    """

    def __init__(
        self,
        summary: Summary,
        dtype: str,
        is_gradient: bool,
        compute_unit: float,
        is_16_bit: bool = False,
    ) -> None:
        self._is_16_bit = is_16_bit
        self.exact, self.dtype, self.samples = summary.exact, dtype, summary.samples
        self.worst_limit = find_worst_limit(self.exact.size, summary.samples)
        self.summary, self._is_gradient, self._unit = summary, is_gradient, compute_unit
        self._whole = None if isinstance(self.exact, DeviceArray) else self.cut(WHOLE)
        # The limits on the whole tensor, from the first answer that is measured against them.
        self.limits: Limits | None = None
        self._passes_zeros: bool | None = None

    def cut(self, index: Index) -> Piece:
        return Piece(self.summary, index, self.dtype, self._is_gradient, self.worst_limit)

    def split(self) -> Iterable[Piece]:
        """Return the pieces. On a device each is made anew, so that its arrays are soon freed."""
        return (self._whole,) if self._whole else map(self.cut, list_indices(self.exact))

    def assemble(self, compute: Callable[[Piece], Array]) -> Array:
        """Return the whole tensor of which `compute` gives each piece."""
        if self._whole:
            return compute(self._whole)
        whole = None
        for piece in self.split():
            part = compute(piece)
            whole = np.empty_like(self.exact, dtype=part.dtype) if whole is None else whole
            whole[piece.index] = part
        assert whole is not None
        return whole

    def compute_shares(self, got: Array) -> Array:
        """Return each element's error over its allowance."""
        return self.assemble(lambda piece: piece.compute_shares(piece.take(got)))

    def make_zeros(self) -> Array:
        """Return an answer of all zeros, which takes no memory."""
        return np.broadcast_to(np.zeros_like(self.exact, shape=()), self.exact.shape)

    def count_unconstrained(self) -> int:
        """Count the elements for which any answer is right."""
        if self.summary.is_finite:
            return 0
        return sum(int(np.count_nonzero(piece.unconstrained)) for piece in self.split())

    def list_nonzero_sizes(self) -> Array:
        """Return the finite, nonzero magnitudes of the exact tensor, or a fair sample of them.

        What float64 leaves of a sum that cancels lies far below its noise, and counts as zero. On
        a device the exact pass may be in float32, whose residues cannot be told from answers.
        """
        exact = self.exact[subset] if (subset := self.summary.subset) else self.exact
        sizes = np.abs(zero_nonfinite(to_float64(to_host(exact))))
        spread = None if get_device(self.exact) else self.summary.spread
        return sizes[sizes > (0 if spread is None else zero_nonfinite(spread) * _RESIDUE)]

    @cached_property
    def used_by_zeros(self) -> float:
        """The share of the budget that an answer of all zeros would use."""
        return self.measure(self.make_zeros()).used

    def passes_zeros(self, compute_in_float64: Callable[[], Array]) -> bool:
        """True if zeros would pass, although zero is not the answer.

        In float32, what is left of a cancellation may be a small answer or a mere residue. Only
        then is the function called, for the exact tensor.
        """
        if self._passes_zeros is None:
            self._passes_zeros = self._admits_zeros() and self._is_nonzero(compute_in_float64)
        return self._passes_zeros

    def _admits_zeros(self) -> bool:
        for piece in self.split():
            beyond = np.abs(piece.finite_exact) > piece.allowed
            if any_nonzero(beyond if self.summary.is_finite else beyond & ~piece.unconstrained):
                return False
        return self.used_by_zeros <= 1

    def _is_nonzero(self, compute_in_float64: Callable[[], Array]) -> bool:
        if self.dtype not in FORMATS:
            is_nonzero = any(any_nonzero(piece.finite_exact) for piece in self.split())
            return is_nonzero and self.count_unconstrained() == self.exact.size
        exact = self.exact if self.exact.dtype == np.float64 else compute_in_float64()
        rounded = FORMATS[self.dtype].round
        return any(
            any_nonzero(np.abs(rounded(zero_nonfinite(exact[p.index]))) > p.sigma * _RESIDUE)
            for p in self.split()
        )

    @ignore_float_errors
    def measure(self, got: Array) -> Measure:
        worst, z_squares, z_by_signal, totals = 0.0, 0.0, 0.0, _Totals()
        for piece in self.split():
            error, wrong = piece.compare(piece.take(got))
            if wrong is not None:
                return Measure(ERROR_CAP, "nonfinite" if self.dtype in FORMATS else "worst")
            if self.dtype not in FORMATS:
                continue
            if not self.samples:
                worst = max(worst, _cap(max_or_zero(np.abs(error) / piece.allowed)))
                continue
            z, signal = (error / piece.sigma).ravel(), piece.signal
            worst_z, values = max_magnitude(z), signal.values
            worst = max(worst, _cap(worst_z / self.worst_limit))
            if signal.counted is not None:
                z = np.where(signal.counted, z, 0)
            if worst_z > _HUGE_Z:
                z, values = to_float64(z).clip(-ERROR_CAP, ERROR_CAP), to_float64(values)
            z_squares += float(z.dot(z))
            z_by_signal += float(z.dot(values))
            totals = _Totals(
                totals.elements + signal.elements,
                totals.squares + signal.squares,
                totals.subnormal_bias + signal.subnormal_bias,
            )
        found = Measure(worst, "worst")
        if totals.elements and (limits := self.limits or self._derive_limits(totals)):
            self.limits = limits
            statistics: list[tuple[Test, float, float]] = [
                ("rms", math.sqrt(z_squares / totals.elements), limits.rms),
                ("scale", z_by_signal / max(totals.squares, 1), limits.scale),
            ]
            for test, value, limit in statistics:
                if (used := min(abs(value) / limit, ERROR_CAP)) > found.used:
                    found = Measure(used, test, value, limit)
        return found

    def _derive_limits(self, totals: _Totals) -> Limits | None:
        """Derive the limits from the noise samples' own statistics, where those were kept."""
        summary = self.summary
        kept = self._whole or self.cut(summary.subset or WHOLE)
        signal = kept.signal
        if not signal.elements:
            return None
        z = np.concatenate([*summary.shared, *summary.independent]) / kept.sigma.ravel()
        values = signal.values
        if signal.counted is not None:
            z, values = z.compress(signal.counted, 1), values[signal.counted]
        # The fit to a subset is scaled as that to the whole tensor is.
        divisor = max(totals.squares, 1)
        weights = values * (totals.squares / divisor / signal.squares if signal.squares else 0.0)
        # Output rounding alone, which noise samples miss where they leave an element untouched.
        floor = max(math.sqrt(weights.dot(weights)), math.sqrt(totals.squares) / divisor)
        # A float32 reference's library functions are as biased as the kernel's.
        libraries = 2 if self.exact.itemsize == 4 else 1
        bias = _STORAGE_BIAS * FORMATS[self.dtype].unit + libraries * _LIBRARY_BIAS * self._unit
        # A shared factor, such as a mean's 1/n, may be subnormal and half a step off.
        bias += totals.subnormal_bias / divisor
        is_off = mark_constant_errors(len(z), len(z) // 2) & self._is_16_bit
        return Limits(bound_rms(z, is_off), bound_scale(z, weights, floor, is_off) + bias)


def _cap(share: float) -> float:
    """Keep a share finite. A NaN must not pass for a small one."""
    return share if share < ERROR_CAP else ERROR_CAP
