"""The calls that pick among values in one pass of a reference, and the choices imposed on them."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcheck.core.dtypes import Array
from opcheck.reference.ties.candidates import Candidates, Edges

# Times the largest error of 8 replays: about 8 standard deviations, or the judge's 16 for a pair.
_MARGIN = 5
# A long row of equal values has the square of its length. Past this, gradients follow the indices.
_MOST_EDGES = 2**22


class Margins(NamedTuple):
    """By value: how far rounding may move it, and what it was in a replay with a shared phase."""

    values: Array
    margin: Array
    rounded: Array


@dataclass(eq=False)
class Site:
    """One call, numbered in the order of the forward pass.

    wanted: the indices that it is to give. Where none are imposed, those that it gave.
    usual: by label, the shares that the reference gives by itself, unless they follow the index.
    upstream: the exact gradient of its flat result, once a backward pass has reached it.
    """

    number: int
    candidates: Candidates
    has_index: bool
    has_gradient: bool
    wanted: Array | None
    usual: Sequence[float] | None = None
    upstream: Array | None = None

    @cached_property
    def picks(self) -> Array:
        return self.candidates.pick(self.wanted)

    @property
    def labels(self) -> Array:
        return self.candidates.label[self.picks]

    @cached_property
    def edges(self) -> Edges:
        found = self.candidates.edges(self.picks, _MOST_EDGES) if self.has_gradient else None
        return found or Edges(np.zeros(0, int), np.zeros(0, int))

    @property
    def is_tied(self) -> bool:
        return bool(len(self.edges.member) or (self.has_index and self.candidates.contested.any()))

    def normalise(self, weights: Array) -> Array:
        """Scale the weights of the edges so that each result's add up to 1."""
        position = self.edges.position
        weights = np.where(np.bincount(position, weights)[position] > 0, weights, 1)
        return np.asarray(weights / np.bincount(position, weights)[position])

    def give_all_to(self, members: Array) -> Array:
        return self.normalise(1.0 * (self.edges.member == members[self.edges.position]))


# Gives each edge's share of its result's gradient.
Policy = Callable[[Site], Array]


def share_as_usual(site: Site) -> Array:
    if site.usual is None:
        return site.give_all_to(site.picks)
    return site.normalise(np.take(site.usual, site.candidates.label[site.edges.member]))


def share_evenly(site: Site) -> Array:
    return site.normalise(np.ones(len(site.edges.member)))


# What kernels commonly do.
POLICIES: tuple[Policy, ...] = (
    share_as_usual,
    share_evenly,
    lambda site: site.give_all_to(site.candidates.pick()),
    lambda site: site.give_all_to(site.candidates.pick_last()),
)


@dataclass(frozen=True, eq=False)
class Choices:
    """What a pass is to choose. Arrays are given by the number of their site.

    labels: the index for each position. One that is not valid is replaced by one that is.
    unchecked: indices, or lanes of them, that are used as they are, to trace where they go.
    pushes: lanes that are added to the gradient along each edge, to trace where it goes.
    """

    labels: Mapping[int, Array] = field(default_factory=dict)
    unchecked: Mapping[int, Array] = field(default_factory=dict)
    shares: Policy = share_evenly
    pushes: Mapping[int, Array] = field(default_factory=dict)


class Recorder:
    """Collects the sites of one forward pass. Without choices, it leaves the pass as it is.

    margins: by site, those of an earlier replay. Without them, this pass is to measure them.
    """

    def __init__(
        self, choices: Choices | None, margins: dict[int, Margins] | None, is_block: bool
    ) -> None:
        self.choices, self.margins, self.is_block = choices, margins or {}, is_block
        self._is_measuring = margins is None
        self.sites: dict[int, Site] = {}
        # Whether a replay returned another index than the exact pass.
        self.has_flipped = False
        self._number = -1

    def advance(self) -> None:
        """Begin the next call that could have a tie."""
        self._number += 1

    def measure(self, samples: Array) -> Margins:
        """Return the margins of the values that the current call picks among."""
        values, known = samples[0], self.margins.get(self._number)
        if self._is_measuring and len(samples) > 1:
            margin = _MARGIN * np.nan_to_num(np.abs(samples[1:] - values).max(0), posinf=0)
            known = self.margins[self._number] = Margins(values.copy(), margin, samples[1].copy())
        if known is None or known.values.shape != values.shape:
            return Margins(values, np.zeros(()), values)
        # Another choice at an earlier site has changed these, as when it lifts a mask.
        changed = np.abs(values - known.values) > known.margin
        widest = known.margin.max(-1, keepdims=True, initial=0)
        rounded = np.where(changed, values, known.rounded)
        return Margins(values, np.where(changed, widest, known.margin), rounded)

    def add(self, candidates: Candidates, has_index: bool, has_gradient: bool) -> Site:
        wanted = self._given(self.choices.labels, candidates) if self.choices else None
        site = Site(self._number, candidates, has_index, has_gradient, wanted)
        self.sites[self._number] = site
        return site

    def indices(self, site: Site) -> Array:
        """Return the lanes of the flat indices that the call is to give."""
        assert self.choices
        labels = self._given(self.choices.unchecked, site.candidates)
        samples = np.atleast_2d(site.labels if labels is None else labels)
        found = np.empty(samples.shape)
        found[:, site.candidates.output] = samples
        return found

    def _given(self, arrays: Mapping[int, Array], candidates: Candidates) -> Array | None:
        """A reference whose control flow follows an index may make other calls in another pass."""
        given = arrays.get(self._number)
        return given if given is not None and given.shape[-1] == len(candidates.output) else None


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
