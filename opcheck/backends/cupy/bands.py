"""The guard bands on either side of what a kernel allocates."""

from collections.abc import Sequence

import numpy as np

from opcheck.core.call import Bands
from opcheck.core.dtypes import Array

# A multiple of every alignment that a kernel may count on.
BAND = 1024
# An unrolled recurrence allocates thousands of times, and in the same few places.
MOST_GUARDED = 128


def trespasses(sizes: Sequence[int], contents: Sequence[Array], poison: int) -> Bands:
    """contents: the bytes of both bands of each allocation."""
    written = (np.reshape(contents, (-1, 2, BAND)) != poison).sum(2)
    return Bands([f"{size:,} bytes" for size in sizes], written)
