"""Batches of sequences with different lengths."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from opcheck.core.arrays import Array


def make_ragged_lengths(batch: int, longest: int, shortest: int) -> tuple[int, ...]:
    """Return unsorted lengths that start with a middling one, the longest and the shortest."""
    span = max(longest - shortest, 0)
    first = (span - span // 2, span, 0) if batch > 1 else (span // 2,)
    extra = np.append(first, 7 * np.arange(len(first), batch) % (span + 1))
    return tuple(np.minimum(shortest + extra[:batch], longest).tolist())


def poison_padding(
    lengths: tuple[int, ...], time_axis: int, poison: float = np.nan
) -> Callable[[Array, Generator], Array]:
    """Return an `Operand.prepare` that fills the padding. Axes 0 and 1 are time and batch."""

    def prepare(values: Array, rng: Generator) -> Array:
        padding = np.arange(values.shape[time_axis])[:, None] >= np.array(lengths)
        values[padding.T if time_axis else padding] = poison
        return values

    return prepare
