"""Reads a kernel's indices from the integers that it returns.

An index may have been cast, reshaped, sliced, scaled or offset on the way. Passes with made-up
indices show which element is which index, times a factor and plus an offset.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.reference.ties.candidates import NO_INDEX, mark_repeats
from opcheck.reference.ties.probe import Probe
from opcheck.reference.ties.sites import Choices, Site

# Another function of the indices is mistaken for such an element once in 2 to this power.
CHECKED_BITS = 24


class ReturnedIndices(NamedTuple):
    """By site, the kernel's index for each result, and whether the answer shows that.

    is_wrong: the elements whose index is out of range or repeats, whatever else was chosen.
    """

    indices: dict[int, Array]
    is_shown: dict[int, Array]
    is_wrong: Array

    def fill_in(self, number: int, guess: Array | None) -> Array:
        """Return a site's indices, with the guess wherever the answer does not show them."""
        if guess is None or len(guess) != len(self.indices[number]):
            return self.indices[number]
        return np.where(self.is_shown[number], self.indices[number], guess)

    def find_hidden(self, site: Site) -> Array:
        """Mark the results that have a choice of index, which the answer does not show."""
        is_shown = self.is_shown[site.number]
        has_choice = site.candidates.has_choice
        return has_choice & ~is_shown if len(is_shown) == len(has_choice) else has_choice


def read_indices(probe: Probe, sites: Mapping[int, Site]) -> ReturnedIndices:
    indexed = {n: x for n, x in sites.items() if x.has_index and x.candidates.extent > 1}
    returned = ReturnedIndices({}, {}, np.zeros(len(probe.got), bool))
    for number, site in indexed.items():
        if direct := _read_directly(probe, site):
            returned.indices[number], returned.is_shown[number] = direct
            continue
        extent, count = site.candidates.extent, len(site.candidates.start)
        indices = returned.indices[number] = np.full(count, NO_INDEX)
        is_shown = returned.is_shown[number] = np.zeros(count, bool)
        try:
            elements, results, index = _trace(probe, site, indexed)
        except Exception:  # the reference may refuse made-up indices. Then they are searched for
            continue
        is_valid = _is_index(index, extent)
        indices[results[is_valid]], is_shown[results] = index[is_valid], True
        row = np.arange(count) // site.candidates.width
        is_repeat = mark_repeats(np.where(indices == NO_INDEX, NO_INDEX, row * extent + indices))
        returned.is_wrong[elements[~is_valid | is_repeat[results]]] = True
    return returned


def _read_directly(probe: Probe, site: Site) -> tuple[Array, Array] | None:
    """Read the indices as the op itself says. In a block, the answer is not the op's own."""
    if not site.read or probe.reference.op.spec.is_block:
        return None
    try:
        indices, is_shown = site.read(probe.answer)
    except KeyError:  # a tensor of the wrong shape is left out of the answer, and fails for that
        return None
    is_valid = _is_index(indices, site.candidates.extent)
    return np.where(is_valid, indices, NO_INDEX).astype(int), is_shown


def _trace(probe: Probe, site: Site, every: Mapping[int, Site]) -> tuple[Array, Array, Array]:
    """Return the elements that show one of the site's indices, each one's result, and the index."""
    elements = np.flatnonzero(probe.is_integer)
    extent, count = site.candidates.extent, len(site.candidates.start)

    def run(indices: Array | int, others: Mapping[int, Array] = {}) -> Array:
        if not len(elements):
            return np.zeros(0)
        unchecked = {**others, site.number: np.broadcast_to(indices, count)}
        return probe.run(Choices(unchecked=unchecked), with_gradients=False).values[elements]

    offset = run(0)
    factor = run(1) - offset
    keep = (factor != 0) & (run(extent - 1) == offset + factor * (extent - 1))
    elements, factor, offset = elements[keep], factor[keep], offset[keep]
    numbers, place = np.zeros(len(elements)), 1
    while place < count:  # each pass gives one digit of the result's number
        numbers += (run(np.arange(count) // place % extent) - offset) / factor * place
        place *= extent
    keep = _is_index(numbers, count)
    results = np.where(keep, numbers, 0).astype(int)
    for _ in range(math.ceil(CHECKED_BITS / math.log2(extent))):
        drawn = {
            number: probe.rng.integers(other.candidates.extent, size=len(other.candidates.start))
            for number, other in every.items()
        }
        keep &= run(drawn[site.number], drawn) == offset + factor * drawn[site.number][results]
    return elements[keep], results[keep], ((probe.got[elements] - offset) / factor)[keep]


def _is_index(numbers: Array, extent: int) -> Array:
    return np.asarray((numbers == np.rint(numbers)) & (numbers >= 0) & (numbers < extent))
