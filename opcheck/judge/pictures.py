"""A map and a histogram of a wrong tensor's errors, small enough to store with its result."""

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.result import HISTOGRAM_BOUNDS, Picture

_MAX_ROWS, _MAX_COLUMNS = 16, 48
# The largest share of its allowance that an element of each level, or in each bar, has.
_LEVELS = (1 / 8, 1, 4, 32)
_BARS = np.array(HISTOGRAM_BOUNDS)


def draw_picture(shares: Array) -> Picture:
    """Summarise `shares`, which is each element's error over its allowance."""
    worst = shares.reshape(-1, shares.shape[-1] if shares.ndim else 1)
    for axis, most in enumerate((_MAX_ROWS, _MAX_COLUMNS)):
        if (length := worst.shape[axis]) > most:
            worst = np.maximum.reduceat(worst, np.arange(most) * length // most, axis)
    rows = ["".join(map(str, row)) for row in np.searchsorted(_LEVELS, worst).tolist()]
    histogram = np.bincount(np.searchsorted(_BARS, shares.ravel()), minlength=len(_BARS) + 1)
    return Picture(list(shares.shape), rows, histogram.tolist())
