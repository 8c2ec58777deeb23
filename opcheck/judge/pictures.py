"""A map and a histogram of a wrong tensor's errors, small enough to store with its result."""

from itertools import pairwise

import numpy as np

from opcheck.core.arrays import Array, to_host
from opcheck.core.result import HISTOGRAM_BOUNDS, Picture
from opcheck.judge.pieces import list_indices

_MAX_ROWS, _MAX_COLUMNS = 16, 48
# The largest share of its allowance that an element of each level, or in each bar, has.
_LEVELS = (1 / 8, 1, 4, 32)
_BARS = np.array(HISTOGRAM_BOUNDS)


def draw_picture(shares: Array) -> Picture:
    """Summarise `shares`, which is each element's error over its allowance."""
    worst = shares.reshape(-1, shares.shape[-1] if shares.ndim else 1)
    for axis, most in enumerate((_MAX_ROWS, _MAX_COLUMNS)):
        if (length := worst.shape[axis]) > most:
            edges = pairwise(number * length // most for number in range(most + 1))
            bands = (worst[:, a:b] if axis else worst[a:b] for a, b in edges)
            worst = np.stack([band.max(axis) for band in bands], axis)
    rows = ["".join(map(str, row)) for row in np.searchsorted(_LEVELS, to_host(worst)).tolist()]
    histogram = np.zeros(len(_BARS) + 1, int)
    for index in list_indices(shares):
        bars = np.searchsorted(_BARS, shares[index].ravel())
        histogram += to_host(np.bincount(bars, minlength=len(histogram)))
    return Picture(list(shares.shape), rows, histogram.tolist())
