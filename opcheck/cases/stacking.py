"""Cases that stack triggers: a kind of size, options, views and hard values, all at once.

Covers meet every pair, but many faults need three triggers, or a hard value in a long row.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random
from typing import TypeVar

from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point
from opcheck.cases.views import CONTIGUOUS, SWAPPED
from opcheck.core.case import ON, ORDINARY

T = TypeVar("T")

# Only for these patterns do references define what an isolated option value does.
MILD_VALUES = (ORDINARY, "positive", "ties", "near", "nan")
_TILE = 8
# Just past two blocks of 4,096, where kernels split a row.
_LONGEST = 2**13 + 3 * _TILE
_TRIES = 4
_ALREADY_LARGE = 4096
_MAX_ALIGNED_VOLUME = 2**13


def stack_triggers(
    generator: PointBuilder, key: str, rounds: float, fixed: Point, modes: Sequence[str] = ()
) -> Iterator[Point]:
    """Return random points that each combine several triggers.

    key: seeds the choice. fixed: goes into every point. modes: gradient modes to vary too.
    rounds: one round has about one case for each option value, pattern, size and tensor.
    """
    space = generator.space
    parts = (*generator.options.values(), generator.patterns, space.sizes, generator.layouts)
    count = round(rounds * sum(map(len, parts)))
    # Each dtype gets other cases, so that together they reach more triples.
    dealer = _Dealer(generator, Random(f"{key} {generator.dtype}"))
    points = dealer.deal_points(fixed, modes or [ON])
    return islice(filter(generator.make_case, islice(points, _TRIES * count)), count)


class _Dealer:
    """Deals the values of each factor from a shuffled deck, so that all come up about evenly."""

    def __init__(self, generator: PointBuilder, rng: Random) -> None:
        self._generator, self._rng = generator, rng

    def deal_points(self, fixed: Point, modes: Sequence[str]) -> Iterator[Point]:
        generator = self._generator
        apart = generator.isolated_options
        rare = self._deal([*apart, *[{}] * max(2 * len(apart), 5)])
        patterns = generator.patterns
        usual = [ORDINARY, *generator.same_sign.values()] * (1 + len(patterns) // 6)
        values = self._deal([*patterns, *usual])
        mild = self._deal([name for name in (*usual, *patterns) if name in MILD_VALUES])
        layouts, sizes = self._deal_layouts(), self._deal(self._list_size_kinds())
        for options, mode in zip(self._deal_options(), self._deal(modes), strict=True):
            point = options | (isolated := next(rare)) | next(layouts)
            point |= {"values": next(mild if isolated else values), "gradients": mode} | fixed
            yield self._choose_sizes(point, *next(sizes))

    def _deal_options(self) -> Iterator[Point]:
        """Deal option values. Half of the points change few, since fast paths want the usual."""
        options = self._generator.options
        values = {name: self._deal(own) for name, own in options.items()}
        unusual = {name: self._deal(own[1:]) for name, own in options.items() if own[1:]}
        names = self._deal(list(unusual))
        for count in self._deal((1, 2, 3, None, None, None)):
            if count and count < len(unusual):
                yield {name: next(unusual[name]) for name in islice(names, count)}
            else:
                yield {name: next(deck) for name, deck in values.items()}

    def _deal(self, deck: Sequence[T]) -> Iterator[T]:
        """Yield each item once, and then again in a new order, without end."""
        while True:
            yield from self._rng.sample(deck, len(deck))

    def _deal_layouts(self) -> Iterator[Point]:
        """Deal views to few operands, since a fast path wants its other operands contiguous."""
        layouts = self._generator.crossed_layouts
        views = {
            name: self._deal([*(view for view in own if view != CONTIGUOUS), SWAPPED])
            for name, own in layouts.items()
        }
        tensors = self._deal(list(layouts))
        for count in self._deal((0, 0, 1, 1, 2, len(layouts) // 2)):
            yield {name: next(views[name]) for name in islice(tensors, count)}

    def _list_size_kinds(self) -> list[tuple[str, str]]:
        sizes = self._generator.space.sizes
        kinds = [("long", name) for name in sizes] * 2 + [("small", "")] * len(sizes)
        return kinds + [("aligned", ""), ("ragged", ""), ("equal", "")] * max(len(sizes) // 2, 1)

    def _align(self, point: Point) -> Point:
        """Make sizes multiples of a tile, but only as many as keep the case small."""
        generator = self._generator
        sizes, bulk = generator.space.sizes, generator.space.bulk
        aligned = generator.grow(point, bulk // 64, _TILE, most_volume=bulk // 16)
        for name in self._rng.sample(list(sizes), len(sizes)):
            if math.prod(aligned.get(other, 1) for other in sizes) > _MAX_ALIGNED_VOLUME:
                aligned[name] = generator.small_sizes[name]
        return aligned

    def _choose_sizes(self, point: Point, kind: str, long: str) -> Point:
        """Give the point sizes of one kind. `long` names the dimension for the kind "long"."""
        generator, rng = self._generator, self._rng
        sizes, bulk = generator.space.sizes, generator.space.bulk
        if generator.count_largest(point) > _ALREADY_LARGE:
            return point
        if kind == "aligned":
            return self._align(point)
        if kind == "ragged":
            return generator.grow(point, bulk // 16, most_volume=bulk // 8)
        if kind == "equal":
            return point | generator.equal_sizes
        if kind == "small":
            name = rng.choice(list(sizes))
            edges = [n for n in (0, 1, 1, _TILE, _TILE) if sizes[name].allows(n)]
            n = rng.choice(edges or [sizes[name].usual])
            return generator.grow_for_pattern(point) | {name: n}
        most = min(sizes[long].most, _LONGEST)
        n = rng.choice((most, rng.randint(most // 4 + 1, most)))
        # Whole vectors take another path than ragged rows.
        n -= n % _TILE if n > 2 * _TILE and rng.random() < 1 / 3 else 0
        others = {
            name: max(generator.minimum_sizes[name], rng.choice((1, own, own)))
            for name, own in generator.small_sizes.items()
        }
        return generator.lengthen(point | others, long, n)
