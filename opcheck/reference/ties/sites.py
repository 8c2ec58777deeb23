"""The calls that pick among values in one pass of a reference, and the choices imposed on them."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import zero_nonfinite
from opcheck.reference.ties.candidates import Candidates, Edges

# Times the largest error of 8 noise samples: about 8 sigma, or the judge's 16 for a pair of values.
MARGIN = 5
# A sort of n equal values has n² edges. Past this many, gradients follow the indices.
_MAX_EDGES = 2**22

# From a kernel's tensors by name: each result's index, and whether they show it for certain.
Reader = Callable[[Mapping[str, Array]], tuple[Array, Array]]


class Margins(NamedTuple):
    """Exact values, how far rounding may move each, and one noise sample with a shared dither."""

    values: Array
    margin: Array
    rounded: Array


@dataclass(eq=False)
class Site:
    """One call that picks among values, numbered in the order of the forward pass.

    requested: the indices that it is to return. Where none are imposed, those that it returned.
    default_shares: by index, the reference's own shares, unless all goes to the picked candidate.
    upstream: the exact gradient that meets each edge, once a backward pass has come by.
    read: how to read its indices off the answer, if the call is in the op under test.
    """

    number: int
    candidates: Candidates
    has_index: bool
    has_gradient: bool
    requested: Array | None
    default_shares: Sequence[float] | None = None
    upstream: Array | None = None
    read: Reader | None = None

    @cached_property
    def picks(self) -> Array:
        return self.candidates.pick(self.requested)

    @property
    def indices(self) -> Array:
        return self.candidates.index[self.picks]

    @cached_property
    def edges(self) -> Edges:
        found = self.candidates.list_edges(self.picks, _MAX_EDGES) if self.has_gradient else None
        return found or Edges(np.zeros(0, int), np.zeros(0, int))

    @property
    def edge_count(self) -> int:
        return len(self.edges.result)

    @property
    def edge_offsets(self) -> Array:
        return self.candidates.offset[self.edges.candidate]

    @property
    def has_tied_index(self) -> bool:
        return self.has_index and bool(self.candidates.has_choice.any())

    @property
    def is_tied(self) -> bool:
        return self.edge_count > 0 or self.has_tied_index

    def normalise(self, weights: Array) -> Array:
        """Scale the weights of the edges so that each result's add up to 1."""
        result = self.edges.result
        weights = np.where(np.bincount(result, weights)[result] > 0, weights, 1)
        return np.asarray(weights / np.bincount(result, weights)[result])

    def give_all_to(self, picks: Array) -> Array:
        return self.normalise(1.0 * (self.edges.candidate == picks[self.edges.result]))


# Gives each edge's share of its result's gradient.
Policy = Callable[[Site], Array]


def share_by_default(site: Site) -> Array:
    if site.default_shares is None:
        return site.give_all_to(site.picks)
    return site.normalise(np.take(site.default_shares, site.candidates.index[site.edges.candidate]))


def share_evenly(site: Site) -> Array:
    return site.normalise(np.ones(site.edge_count))


COMMON_POLICIES: tuple[Policy, ...] = (
    share_by_default,
    share_evenly,
    lambda site: site.give_all_to(site.candidates.pick()),
    lambda site: site.give_all_to(site.candidates.pick_last()),
)


@dataclass(frozen=True, eq=False)
class Choices:
    """What a pass is to choose. The mappings are by site number.

    indices: the index for each result. One that is not valid is replaced by one that is.
    unchecked: indices that are used as they are, to trace where they go.
    impulses: values that are added to the gradient on each edge, to trace where it goes.

    The last two may have a leading axis of variants, which takes the place of the noise samples.
    """

    indices: Mapping[int, Array] = field(default_factory=dict)
    unchecked: Mapping[int, Array] = field(default_factory=dict)
    shares: Policy = share_evenly
    impulses: Mapping[int, Array] = field(default_factory=dict)


class Recorder:
    """Collects the sites of one forward pass. Without choices, it leaves the pass as it is.

    margins: by site, those of an earlier noisy pass. Without them, this pass measures them.
    """

    def __init__(
        self, choices: Choices | None, margins: dict[int, Margins] | None, has_many_near_ties: bool
    ) -> None:
        self.choices, self.has_many_near_ties = choices, has_many_near_ties
        self.margins, self._is_measuring = margins or {}, margins is None
        self.sites: dict[int, Site] = {}
        # Whether some noise sample returned another index than the exact one.
        self.has_flipped = False
        self._number = -1

    @property
    def has_picked(self) -> bool:
        """True if the pass has picked among values, with or without a tie."""
        return self._number >= 0

    def advance(self) -> None:
        """Begin the next call that could have a tie."""
        self._number += 1

    def measure(self, samples: Array) -> Margins:
        """Return the margins of the values that the current call picks among."""
        values, known = samples[0], self.margins.get(self._number)
        if self._is_measuring and len(samples) > 1:
            margin = MARGIN * zero_nonfinite(np.abs(samples[1:] - values).max(0))
            known = self.margins[self._number] = Margins(values.copy(), margin, samples[1].copy())
        if known is None or known.values.shape != values.shape:
            return Margins(values, np.zeros(()), values)
        # Another choice at an earlier site has changed these, as when it lifts a mask.
        changed = np.abs(values - known.values) > known.margin
        widest = known.margin.max(-1, keepdims=True, initial=0)
        rounded = np.where(changed, values, known.rounded)
        return Margins(values, np.where(changed, widest, known.margin), rounded)

    def add(self, candidates: Candidates, has_index: bool, has_gradient: bool) -> Site:
        requested = self._select(self.choices.indices, candidates) if self.choices else None
        site = Site(self._number, candidates, has_index, has_gradient, requested)
        self.sites[self._number] = site
        return site

    def impose_indices(self, site: Site) -> Array:
        """Return the flat indices that the current call is to return, with a row per variant."""
        assert self.choices
        unchecked = self._select(self.choices.unchecked, site.candidates)
        variants = np.atleast_2d(site.indices if unchecked is None else unchecked)
        found = np.empty(variants.shape)
        found[:, site.candidates.output] = variants
        return found

    def _select(self, by_site: Mapping[int, Array], candidates: Candidates) -> Array | None:
        """Return the current call's array, unless control flow has made it another call."""
        given = by_site.get(self._number)
        return given if given is not None and given.shape[-1] == len(candidates.output) else None


current_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
