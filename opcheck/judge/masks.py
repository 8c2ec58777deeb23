"""Tests whether dropout masks look like independent draws.

Each limit comes from Chernoff's, Hoeffding's or Azuma's inequality, so the false-alarm bound is no
estimate.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import rel_entr

from opcheck.core.arrays import Array

# The most that the chance can be that sound masks fail one case.
FALSE_ALARM = 1e-10
# For the share that is dropped, and for all other tests together.
_EACH_HALF = FALSE_ALARM / 2


def find_faults(kept: Array, seen: Array, rate: float) -> Iterator[str]:
    """Describe each failed test. `kept` has a mask for each call, known only under `seen`."""
    seen = np.broadcast_to(seen, kept.shape)
    excess = np.where(seen, kept - (1 - rate), 0)
    margin = _compute_margin(kept)

    def format_drop_rate(place: tuple[slice | int, ...]) -> str:
        return f"{1 - kept[place][seen[place]].mean():.4g}"

    if _measure_surprise(kept[seen], 1 - rate) > math.log(2 / _EACH_HALF):
        yield f"a share of {format_drop_rate(())} is dropped, wanted {rate:g}"
        return
    for axis in range(1, kept.ndim):
        others = tuple(other for other in range(kept.ndim) if other != axis)
        beyond = np.flatnonzero(np.abs(excess.sum(others)) > margin * np.sqrt(seen.sum(others)))
        if beyond.size:
            share = format_drop_rate((*[slice(None)] * axis, int(beyond[0])))
            yield f"at position {beyond[0]} of axis {axis - 1}, a share of {share} is dropped"

    # The masks end to end, against themselves at every distance.
    pairs = np.rint(_autocorrelate(seen.astype(float)))
    correlations = np.abs(_autocorrelate(excess)) / (
        max(rate, 1 - rate) * np.sqrt(np.maximum(pairs, 1))
    )
    if correlations.max(initial=0) > margin:
        distance = int(correlations.argmax()) + 1
        if distance % kept[0].size == 0:
            yield "one call's mask is like another's, in the next call or under another seed"
        else:
            yield f"elements that lie {distance:,} apart are not dropped independently"


def can_detect_repeats(kept: Array, seen: Array, rate: float) -> bool:
    """True if these masks are large enough to fail if all calls had drawn the same one."""
    pairs = np.broadcast_to(seen, kept.shape)[1:].sum()
    return bool(rate * (1 - rate) * math.sqrt(pairs) > max(rate, 1 - rate) * _compute_margin(kept))


def _measure_surprise(draws: Array, chance: float) -> float:
    """Return s such that a share this far off, or further, has at most the chance exp(-s)."""
    counts = np.array([draws.sum(), draws.size - draws.sum()])
    return float(rel_entr(counts, draws.size * np.array([chance, 1 - chance])).sum())


def _compute_margin(kept: Array) -> float:
    """Return m such that a sum of n terms of range 1 may be off by m * sqrt(n)."""
    tests = kept.size + sum(kept.shape)
    return math.sqrt(math.log(2 * tests / _EACH_HALF) / 2)


def _autocorrelate(values: Array) -> Array:
    """Return the sums of products of the elements that lie 1, 2, 3, ... apart."""
    length = 1 << (2 * values.size).bit_length()
    return np.fft.irfft(np.abs(np.fft.rfft(values.ravel(), length)) ** 2)[1 : values.size]
