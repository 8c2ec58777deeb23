"""Notices writes to the arrays that opcheck keeps on a device, such as a kernel's stray ones.

Each such array is tracked from its creation, so no caller lists them and none can be forgotten.
"""

import gc
import threading
from collections.abc import Iterable
from typing import Any
from weakref import ref

import numpy as np

from opcheck.core.arrays import Array, split_into_pieces, view_bits

# One sum would miss values that are moved, and a round number written 2**n times. So there are many
# interleaved ones. Their count has a large prime factor, and still allows vector loads.
_SUMS = 4 * 1021
# A view with gaps is copied, this many elements at a time.
_PIECE = 2**24


class _Reference(ref[Array]):
    """A weak reference that a set can hold, though its array has no hash."""

    __slots__ = ()
    __hash__ = object.__hash__


class _Tracked(threading.local):
    """The live arrays that this thread made. Those of another may change at any time."""

    def __init__(self) -> None:
        self.references: set[ref[Array]] = set()


_tracked = _Tracked()


def track(array: Any) -> None:
    references = _tracked.references
    references.add(_Reference(array, references.discard))


def list_live_arrays() -> list[Array]:
    return _list_alive(_tracked.references.copy())


class Checksums:
    """The checksums of all live arrays, as they are now. It keeps none of those arrays alive."""

    def __init__(self) -> None:
        self._saved = [(ref(x), _compute_checksum(x)) for x in list_live_arrays() if x.size]

    def find_changed(self) -> list[Array]:
        """Return those of the arrays whose bits have changed since."""
        changed = [weak for weak, before in self._saved if _has_changed(weak(), before)]
        if changed:
            gc.collect()  # an earlier call's garbage may view a tensor that is now the kernel's
        return _list_alive(changed)


def _list_alive(references: Iterable[ref[Array]]) -> list[Array]:
    return [array for weak in references if (array := weak()) is not None]


def _has_changed(array: Array | None, checksum: Array) -> bool:
    return array is not None and not np.array_equal(_compute_checksum(array), checksum)


def _compute_checksum(array: Array) -> Array:
    """Sum the elements' bits as wrapping integers of their own width, which needs no copy."""
    bits = view_bits(array)[None]
    bits = bits.transpose(sorted(range(bits.ndim), key=lambda axis: -bits.strides[axis]))
    sums = np.zeros_like(bits, shape=(min(bits.size, _SUMS),))
    for piece in split_into_pieces(bits.shape, _PIECE):
        words = bits[piece].ravel()
        rows, rest = divmod(len(words), len(sums))
        whole = rows * len(sums)
        sums += words[:whole].reshape(rows, len(sums)).sum(0, dtype=sums.dtype)
        sums[:rest] += words[whole:]
    return sums
