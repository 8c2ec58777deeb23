"""Judges integers and quantised values: any from the least noise sample to the greatest is right.

Branches amplify noise, so the samples may skip values that lie between them. A packed byte is two
values, and its bounds are bytes that hold the bounds of each. Nibbles of an unknown format have
no order, so there the bounds hold the two other codes that the samples took.
"""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from opcheck.core.arrays import Array, as_array
from opcheck.core.dtypes import to_float64
from opcheck.core.low_bit import PACKED_FORMATS, decode_nibbles, encode_nibbles, split_bytes
from opcheck.core.quantising import NIBBLES


def widen_bounds(
    exact: Array, low: Array, high: Array, sample: Array, codes: str | None
) -> tuple[Array, Array]:
    """Return bounds that include one more sample. `codes` names a low-bit format."""
    if codes is None:
        return np.minimum(low, sample), np.maximum(high, sample)
    if codes == NIBBLES:
        for place, (own, first, second, new) in _list_nibbles(exact, low, high, sample):
            is_new = (new != own) & (new != first)
            low = low + np.where(is_new & (first == own), (new - first) * place, 0)
            high = high + np.where(is_new & (first != own), (new - second) * place, 0)
        return low, high
    if codes not in PACKED_FORMATS:  # NaN is a code of its own, and leaves the others bounded
        return np.fmin(low, sample), np.fmax(high, sample)

    def combine(pick: Callable[[Array, Array], Array], bound: Array) -> Array:
        first, second = map(pick, _decode_pair(bound, codes), _decode_pair(sample, codes))
        return as_array(encode_nibbles(first, codes) + 16 * encode_nibbles(second, codes))

    return combine(np.minimum, low), combine(np.maximum, high)


def lie_between(got: Array, exact: Array, low: Array, high: Array, codes: str | None) -> Array:
    if codes == NIBBLES:
        nibbles = (each for _, each in _list_nibbles(got, exact, low, high))
        return reduce(np.logical_and, ((x == a) | (x == b) | (x == c) for x, a, b, c in nibbles))
    if codes is None:
        return _is_within(got, np.rint(low), np.rint(high))
    if codes not in PACKED_FORMATS:
        return _is_within(got, low, high)
    first, second = map(_is_within, *(_decode_pair(x, codes) for x in (got, low, high)))
    return as_array(first & second)


def _list_nibbles(*packed: Array) -> Iterator[tuple[float, list[Array]]]:
    """Yield each place of a 32-bit integer, with the nibbles there, in two's complement."""
    for place in (16.0**n for n in range(8)):
        yield place, [np.remainder(np.floor(to_float64(x) / place), 16) for x in packed]


def _is_within(got: Array, low: Array, high: Array) -> Array:
    return as_array((low <= got) & (got <= high))


def _decode_pair(packed: Array, codes: str) -> list[Array]:
    return [decode_nibbles(nibble, codes) for nibble in split_bytes(packed)]
