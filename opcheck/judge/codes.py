"""Judges integers and quantised values: any from the least noise sample to the greatest is right.

Branches amplify noise, so the samples may skip values that lie between them. A packed byte is two
values, and its bounds are bytes that hold the bounds of each.
"""

from collections.abc import Callable

import numpy as np

from opcheck.core.arrays import Array, as_array
from opcheck.core.low_bit import PACKED_FORMATS, decode_nibbles, encode_nibbles, split_bytes


def widen_bounds(low: Array, high: Array, sample: Array, codes: str | None) -> tuple[Array, Array]:
    """Return bounds that include one more sample. `codes` names a low-bit format."""
    if codes is None:
        return np.minimum(low, sample), np.maximum(high, sample)
    if codes not in PACKED_FORMATS:  # NaN is a code of its own, and leaves the others bounded
        return np.fmin(low, sample), np.fmax(high, sample)

    def combine(pick: Callable[[Array, Array], Array], bound: Array) -> Array:
        first, second = map(pick, _decode_pair(bound, codes), _decode_pair(sample, codes))
        return as_array(encode_nibbles(first, codes) + 16 * encode_nibbles(second, codes))

    return combine(np.minimum, low), combine(np.maximum, high)


def lie_between(got: Array, low: Array, high: Array, codes: str | None) -> Array:
    if codes is None:
        return _is_within(got, np.rint(low), np.rint(high))
    if codes not in PACKED_FORMATS:
        return _is_within(got, low, high)
    first, second = map(_is_within, *(_decode_pair(x, codes) for x in (got, low, high)))
    return as_array(first & second)


def _is_within(got: Array, low: Array, high: Array) -> Array:
    return as_array((low <= got) & (got <= high))


def _decode_pair(packed: Array, codes: str) -> list[Array]:
    return [decode_nibbles(nibble, codes) for nibble in split_bytes(packed)]
