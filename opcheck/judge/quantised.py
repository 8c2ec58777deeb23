"""Two further tests for a 16-bit tensor that is computed from codes which the reference rounds.

Its budget must cover every code that may flip, so it is several times a sound kernel's error, and
wide enough to hide a wrong rounding. Statistics of the whole tensor need no such margin. So they
are taken again, against noise samples in which only as many codes flip as in a kernel:

- the scale error;
- the best-fit share of the clear values that took their farther code. It is 0 for a sound kernel,
  about 0.25 for one that does not quantise, and 0.5 for `floor` in place of `round`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opcheck.core.arrays import Array, get_device, to_host
from opcheck.core.dtypes import FORMATS, ignore_float_errors, to_float64
from opcheck.core.noise_samples import mark_constant_errors
from opcheck.core.precision import Precision
from opcheck.core.quantising import CodeChoice, choosing_codes
from opcheck.judge.budget import Budget, Measure, Test
from opcheck.judge.limits import STATISTIC_LIMIT, bound_scale
from opcheck.judge.pieces import WHOLE, Index
from opcheck.judge.samples import SUBSET_SIZE, choose_subset
from opcheck.judge.sampling import BATCH, NEAR_MISS_SAMPLES, Tensors

# These samples have random streams of their own.
_FIRST_BATCH = 128
# A few codes may flip together, as equal values do, in the kernel and in none of the samples.
_MIN_SHARE = 0.03
# Past this share of a limit, a few samples are too few to tell.
_NEAR_MISS = 0.5


class CloseSamples:
    """The noise samples of one case under one precision, or a subset of a large one's."""

    def __init__(self, sampler: Any, is_large: bool, dtype: str, precision: Precision) -> None:
        self._sampler, self._is_large, self._precision = sampler, is_large, precision
        # A 16-bit value often lies right on a boundary, where a kernel may always go one way.
        self._bias = FORMATS[precision.storage_type(dtype)].unit
        self._indices: dict[str, Index] = {}
        self._drawn: dict[tuple[CodeChoice, int], dict[str, Array]] = {}

    def measure(self, name: str, got: Array, budget: Budget) -> Measure:
        """Return a tensor's result in the test that it does worse on."""
        if (found := self._measure(name, got, budget, 1)).used <= _NEAR_MISS:
            return found
        return self._measure(name, got, budget, NEAR_MISS_SAMPLES // BATCH)

    @ignore_float_errors
    def _measure(self, name: str, got: Array, budget: Budget, batches: int) -> Measure:
        drawn = np.stack([self._draw(CodeChoice.CLOSE, batch)[name] for batch in range(batches)])
        piece = budget.cut(self._indices[name])
        error, sigma = _flatten(piece.compare(piece.take(got))[0]), _flatten(piece.sigma)
        exact, deviations = drawn[0, 0], drawn[:, 1:] - drawn[:, :1]
        halves = np.split(deviations, 2, axis=1)  # those with a shared dither come first
        noise = np.concatenate([half.reshape(-1, len(exact)) for half in halves]) / sigma
        farther = self._draw(CodeChoice.FARTHER, 0)[name][0] - exact
        counted = np.isfinite(noise).all(0) & np.isfinite(farther / sigma + error / sigma)
        is_off = mark_constant_errors(len(noise), len(noise) // 2)
        worst = Measure(0, "scale")
        directions: dict[Test, Array] = {"scale": exact, "codes": farther}
        for test, direction in directions.items():
            signal = (direction / sigma)[counted]
            if not 1 < (squares := signal.dot(signal)) < np.inf:
                continue
            fit = float((error / sigma)[counted].dot(signal) / squares)
            z, weights = noise[:, counted], signal / squares
            if test == "scale":
                limit = bound_scale(z, weights, squares**-0.5, is_off) + self._bias
            else:
                limit = _bound_share(z, weights)
            used = float((abs(fit) if test == "scale" else fit) / limit)
            worst = max(worst, Measure(used, test, fit, limit))
        return worst

    def _draw(self, choice: CodeChoice, batch: int) -> dict[str, Array]:
        """Return flat rows for each tensor: the exact one, and for `CLOSE` a batch of samples."""
        if (choice, batch) not in self._drawn:
            count = BATCH if choice is CodeChoice.CLOSE else 1
            with choosing_codes(choice):
                passes = [self._cut(each) for each in self._run(_FIRST_BATCH + batch, count)]
            self._drawn[choice, batch] = {
                name: np.concatenate([rows[:1], *(each[name][1:] for each in passes)])
                for name, rows in passes[0].items()
            }
        return self._drawn[choice, batch]

    def _run(self, batch: int, count: int) -> Iterator[Tensors]:
        if not self._is_large:
            yield self._sampler.draw_samples(self._precision, 1, batch, count)
            return
        for number in range(batch * BATCH, batch * BATCH + count):
            yield self._sampler.draw_sample(self._precision, 1, number)

    def _cut(self, tensors: Tensors) -> dict[str, Array]:
        cut = {}
        for name, rows in tensors.items():
            if name not in self._indices:
                is_large = get_device(rows) and rows[0, ...].size > SUBSET_SIZE
                self._indices[name] = choose_subset(rows) if is_large else WHOLE
            cut[name] = np.stack([_flatten(row[self._indices[name]]) for row in _list_rows(rows)])
        return cut


def _bound_share(noise_z: Array, weights: Array) -> float:
    """Return the limit on the share. Close calls flip one way, which may shift it a little."""
    fits = noise_z.dot(weights)
    if_independent = np.sqrt(noise_z.var(0, ddof=1).dot(weights**2))
    spread = max(fits.std(ddof=1), if_independent)
    return float(max(fits.mean(), 0) + STATISTIC_LIMIT * spread + _MIN_SHARE)


def _list_rows(rows: Array) -> list[Array]:
    """List a pass's rows. A tensor that no rounding has touched has the exact one for each."""
    count = len(rows) if len(rows) > 1 else 2 if get_device(rows) else 1 + BATCH
    return [rows[number % len(rows), ...] for number in range(count)]


def _flatten(values: Array) -> Array:
    return to_float64(to_host(values)).ravel()
