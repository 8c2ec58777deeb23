"""A wrong tensor's errors, made small enough to be stored with its result."""

import numpy as np

from opcheck.core.dtypes import Array
from opcheck.core.result import Picture

_MOST_ROWS, _MOST_COLUMNS = 16, 48
# The largest share of its allowance that an element of each level, or in each bar, has.
_LEVELS = (1 / 8, 1, 4, 32)
_BARS = 2.0 ** np.arange(-5, 9)


def draw_picture(shares: Array) -> Picture:
    """shares: each element's error over its allowance."""
    worst = shares.reshape(-1, shares.shape[-1] if shares.ndim else 1)
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        if (length := worst.shape[axis]) > most:
            worst = np.maximum.reduceat(worst, np.arange(most) * length // most, axis)
    rows = ["".join(map(str, row)) for row in np.searchsorted(_LEVELS, worst).tolist()]
    histogram = np.bincount(np.searchsorted(_BARS, shares.ravel()), minlength=len(_BARS) + 1)
    return Picture(list(shares.shape), rows, histogram.tolist())


def count_wrong(picture: Picture) -> tuple[int, int]:
    """Return how many elements are outside their allowance, and how many there are in all."""
    first_wrong_bar = int(np.searchsorted(_BARS, 1, side="right"))
    return sum(picture.histogram[first_wrong_bar:]), sum(picture.histogram)
