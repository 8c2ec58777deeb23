"""Guard bands around what a kernel allocates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.call import GuardBands

# Bytes in a band: a multiple of every alignment that a kernel may count on.
BAND = 1024
# A float of any type that is made of this byte is NaN.
NAN_BYTE = 0xFF
# An unrolled recurrence allocates thousands of times, and in the same few places.
_MOST_GUARDED = 128


class Arena:
    """Places allocations between guard bands, and afterwards finds the bands that were written.

    An adapter hooks its library's allocator, and sends each allocation here.
    """

    def __init__(self, poison: int) -> None:
        self.poison = poison
        self._descriptions: list[str] = []
        self._bands: list[Any] = []

    @property
    def is_full(self) -> bool:
        """True if the bands of further allocations will not be inspected."""
        return len(self._descriptions) == _MOST_GUARDED

    def allocate(
        self, size: int, allocate_poisoned: Callable[[int], Any], description: str = ""
    ) -> Any:
        """Return `size` bytes of poison, as a slice of what `allocate_poisoned(length)` gives."""
        block = allocate_poisoned(BAND + size + BAND)
        if not self.is_full:
            self._descriptions.append(description or f"{size:,} bytes")
            self._bands += [block[:BAND], block[BAND + size :]]
        return block[BAND : BAND + size]

    def inspect(self, count_unequal: Callable[[Sequence[Any], int], Array]) -> GuardBands:
        """Count the bytes that the kernel wrote before and after each allocation."""
        written = count_unequal(self._bands, self.poison) if self._bands else np.zeros(0, int)
        return GuardBands(self._descriptions, written.reshape(-1, 2))
