"""Finds which elements of an answer depend on the choices that are still open."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from opcheck.core.arrays import Array
from opcheck.reference.ties.probe import ExactPass, Probe
from opcheck.reference.ties.search import MAX_CANDIDATES
from opcheck.reference.ties.shares import draw_shares
from opcheck.reference.ties.sites import Choices, Site


def find_used(probe: Probe, choices: Choices, site: Site, is_open: Array) -> Array:
    """Return the open results whose index reaches the answer, as the first few of a sort may."""
    if not is_open.any():
        return is_open
    candidates, base = site.candidates, probe.run(choices).values
    first, counts = candidates.ranges
    column = np.arange(len(is_open)) % candidates.width

    def matters(results: Array) -> bool:
        others = (candidates.rotate(site.picks, 1), first, first + counts - 1)
        tried = (candidates.index[np.where(is_open & results, x, site.picks)] for x in others)
        runs = probe.try_indices(choices, site, (x for x in tried if (x != site.indices).any()))
        return any(probe.find_changes(base, values).any() for values in runs)

    if not matters(is_open):
        return np.zeros_like(is_open)
    end = bisect_left(range(candidates.width), True, 1, key=lambda n: not matters(column >= n))
    start = bisect_left(range(end - 1), True, key=lambda n: matters(column <= n))
    return np.asarray(is_open & (start <= column) & (column < end))


def find_shared(probe: Probe, choices: Choices) -> Array:
    """Mark the elements that depend on how tied gradients are shared."""
    if not probe.is_gradient.any():
        return probe.is_gradient
    base, other = probe.run(choices), probe.run(replace(choices, shares=draw_shares(probe.rng)))
    return probe.find_changes(base.values, other.values)


def measure_influence(probe: Probe, choices: Choices, hidden: Mapping[int, Array]) -> Array:
    """Return the most that another index at the hidden results changes each element."""
    peak = np.zeros(len(probe.got))
    if not any(is_open.any() for is_open in hidden.values()):
        return peak
    base = probe.run(choices)
    for site, is_open in pair_with_sites(hidden, base):
        most = site.candidates.ranges[1][is_open].max(initial=0)
        tried = (rotate_indices(site, is_open, n) for n in range(1, min(most, MAX_CANDIDATES)))
        for values in probe.try_indices(choices, site, tried):
            change = np.nan_to_num(np.abs(values - base.values), nan=1, posinf=1)
            peak = np.maximum(peak, np.where(probe.find_changes(base.values, values), change, 0))
        if most > MAX_CANDIDATES:
            for part in probe.slices.values():  # the candidates that were left out may be anywhere
                peak[part] = peak[part].max()
    return peak


def pair_with_sites(masks: Mapping[int, Array], run: ExactPass) -> Iterator[tuple[Site, Array]]:
    """Yield each mask of results with its site, unless control flow has changed that call."""
    for number, mask in masks.items():
        if (site := run.sites.get(number)) and len(mask) == len(site.picks):
            yield site, mask


def rotate_indices(site: Site, is_open: Array, steps: Array | int) -> Array:
    """Return the site's indices, with the open results moved on by so many candidates."""
    picks = np.where(is_open, site.candidates.rotate(site.picks, steps), site.picks)
    return site.candidates.index[picks]
