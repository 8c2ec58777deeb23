"""Empties one of the sequences or groups that a user's offsets bound."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import ge, le


def empty_one_segment(name: str, offsets: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    """Return new values for these offsets and their equals, or nothing if no segment can go.

    Its elements go to the other segments, and what a kernel may rely on stays true. No segment
    outgrows the longest, which `max_seqlen` may state. Lengths stay multiples of what they all
    were, and stay above or below those of other offsets, as queries stay below their keys.

    offsets: all those of the call. Each holds the ends of its segments, perhaps after a 0.
    """
    own = offsets[name]
    equals = [key for key, values in offsets.items() if values == own]
    lengths = _list_lengths(own)
    others = [_list_lengths(values) for key, values in offsets.items() if key not in equals]
    others = [other for other in others if len(other) == len(lengths)]
    ceilings = [other for other in others if all(map(le, lengths, other))]
    if 0 in lengths or any(all(map(ge, lengths, other)) for other in others):
        return {}
    most = [min([max(lengths), *(other[i] for other in ceilings)]) for i in range(len(lengths))]
    step = math.gcd(*lengths)
    for gone in sorted(range(len(lengths)), key=lengths.__getitem__):
        left, changed = lengths[gone], list[int]()
        for index, n in enumerate(lengths):
            taken = -n if index == gone else min(left, (most[index] - n) // step * step)
            left -= max(taken, 0)
            changed.append(n + taken)
        if not left:
            ends = list(accumulate(changed, initial=0))
            return dict.fromkeys(equals, ends[-len(own) :])
    return {}


def _list_lengths(offsets: Sequence[int]) -> list[int]:
    return [end - start for start, end in pairwise([0] * bool(offsets[0]) + [*offsets])]
