"""Reads a kernel's indices from the integers that it returns.

An index may have been cast, reshaped, sliced, scaled or offset on the way. Passes with made-up
indices show which element is which index, times a factor and plus an offset.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opcheck.core.dtypes import Array
from opcheck.reference.ties.candidates import NO_INDEX, repeats
from opcheck.reference.ties.probe import Probe
from opcheck.reference.ties.sites import Choices, Site

# Chance passes another function of the indices for such an element once in 2 to this power.
_CHECKED_BITS = 24


class Reading(NamedTuple):
    """By site: `labels` is the index at each position that `is_shown`.

    is_wrong: the elements whose index is out of range or repeats, whatever else was chosen.
    """

    labels: dict[int, Array]
    is_shown: dict[int, Array]
    is_wrong: Array


def read_indices(probe: Probe, sites: Mapping[int, Site]) -> Reading:
    indexed = {n: site for n, site in sites.items() if site.has_index and site.candidates.span > 1}
    reading = Reading({}, {}, np.zeros(len(probe.got), bool))
    for number, site in indexed.items():
        found = site.candidates
        labels, is_shown = np.full(len(found.start), NO_INDEX), np.zeros(len(found.start), bool)
        reading.labels[number], reading.is_shown[number] = labels, is_shown
        try:
            elements, positions, factor, offset = _trace(probe, site, indexed)
        except Exception:  # the reference may refuse made-up indices. Then they are searched for
            continue
        index = (probe.got[elements] - offset) / factor
        is_valid = (index == np.rint(index)) & (index >= 0) & (index < found.span)
        labels[positions[is_valid]], is_shown[positions] = index[is_valid], True
        row = np.arange(len(labels)) // found.width
        is_repeat = repeats(np.where(labels == NO_INDEX, NO_INDEX, row * found.span + labels))
        reading.is_wrong[elements[~is_valid | is_repeat[positions]]] = True
    return reading


def _trace(
    probe: Probe, site: Site, every: Mapping[int, Site]
) -> tuple[Array, Array, Array, Array]:
    """Return the elements that show an index, with its position, factor and offset."""
    elements = np.flatnonzero(probe.is_integer)
    span, count = site.candidates.span, len(site.candidates.start)

    def run(labels: Array | int, others: Mapping[int, Array] = {}) -> Array:
        if not len(elements):
            return np.zeros(0)
        unchecked = {**others, site.number: np.broadcast_to(labels, count)}
        return probe.run(Choices(unchecked=unchecked), with_gradients=False).values[elements]

    offset = run(0)
    factor = run(1) - offset
    keep = (factor != 0) & (run(span - 1) == offset + factor * (span - 1))
    elements, factor, offset = elements[keep], factor[keep], offset[keep]
    digits, place = np.zeros(len(elements)), 1
    while place < count:  # each pass gives one digit of the position
        digits += (run(np.arange(count) // place % span) - offset) / factor * place
        place *= span
    keep = (digits == np.rint(digits)) & (digits >= 0) & (digits < count)
    positions = np.where(keep, digits, 0).astype(int)
    for _ in range(math.ceil(_CHECKED_BITS / math.log2(span))):
        drawn = {
            number: probe.rng.integers(other.candidates.span, size=len(other.candidates.start))
            for number, other in every.items()
        }
        keep &= run(drawn[site.number], drawn) == offset + factor * drawn[site.number][positions]
    return elements[keep], positions[keep], factor[keep], offset[keep]
