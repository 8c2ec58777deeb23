"""Cases that stack triggers: a kind of size, options, views and hard values, all at once.

Covers meet every pair, but many faults need three triggers, or a hard value in a long row.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random
from typing import TYPE_CHECKING, TypeVar

from opcheck.cases.space import Point
from opcheck.cases.views import CONTIGUOUS, SWAPPED
from opcheck.core.case import ON, ORDINARY

if TYPE_CHECKING:
    from opcheck.cases.generate import CaseGenerator

T = TypeVar("T")

# References state what an option that is kept apart does with these values, and with no others.
MILD_VALUES = (ORDINARY, "positive", "ties", "near", "nan")
_TILE = 8
# Just past two blocks of 4,096, where kernels split a row.
_LONGEST = 2**13 + 3 * _TILE
_TRIES = 4
_ALREADY_LARGE = 4096
_MOST_ALIGNED_VOLUME = 2**13


def stack_triggers(
    generator: "CaseGenerator", key: str, rounds: float, held: Point, modes: Sequence[str] = ()
) -> Iterator[Point]:
    """A round has about one case for each value of an option, pattern, size and tensor.

    modes: of gradients, to be dealt out too.
    """
    space = generator.space
    parts = (*generator.options.values(), generator.patterns(), space.sizes, generator.layouts)
    count = round(rounds * sum(map(len, parts)))
    # Each dtype gets other cases, so that together they reach more triples.
    points = _Dealer(generator, Random(f"{key} {generator.dtype}")).points(held, modes or [ON])
    return islice(filter(generator.make_case, islice(points, _TRIES * count)), count)


class _Dealer:
    def __init__(self, generator: "CaseGenerator", rng: Random) -> None:
        self._generator, self._rng = generator, rng

    def points(self, held: Point, modes: Sequence[str]) -> Iterator[Point]:
        generator = self._generator
        apart = list(generator.isolated_options())
        rare = self._dealt([*apart, *[{}] * max(2 * len(apart), 5)])
        patterns = generator.patterns()
        usual = [ORDINARY, *generator.same_sign().values()] * (1 + len(patterns) // 6)
        values = self._dealt([*patterns, *usual])
        mild = self._dealt([name for name in (*usual, *patterns) if name in MILD_VALUES])
        layouts, sizes = self._layouts(), self._dealt(self._kinds_of_size())
        for options, mode in zip(self._options(), self._dealt(modes), strict=True):
            point = options | (odd := next(rare)) | next(layouts)
            point |= {"values": next(mild if odd else values), "gradients": mode} | held
            yield self._sized(point, *next(sizes))

    def _options(self) -> Iterator[Point]:
        """Half of the points change few, since a fast path wants the others as usual."""
        options = self._generator.options
        values = {name: self._dealt(own) for name, own in options.items()}
        unusual = {name: self._dealt(own[1:]) for name, own in options.items() if own[1:]}
        names = self._dealt(list(unusual))
        for count in self._dealt((1, 2, 3, None, None, None)):
            if count and count < len(unusual):
                yield {name: next(unusual[name]) for name in islice(names, count)}
            else:
                yield {name: next(deck) for name, deck in values.items()}

    def _dealt(self, deck: Sequence[T]) -> Iterator[T]:
        """Each once, in a new order every time round."""
        while True:
            yield from self._rng.sample(deck, len(deck))

    def _layouts(self) -> Iterator[Point]:
        """Mostly few views, since a fast path wants its other operands contiguous."""
        layouts = self._generator.crossed_layouts
        views = {
            name: self._dealt([*(view for view in own if view != CONTIGUOUS), SWAPPED])
            for name, own in layouts.items()
        }
        tensors = self._dealt(list(layouts))
        for count in self._dealt((0, 0, 1, 1, 2, len(layouts) // 2)):
            yield {name: next(views[name]) for name in islice(tensors, count)}

    def _kinds_of_size(self) -> list[tuple[str, str]]:
        sizes = self._generator.space.sizes
        kinds = [("long", name) for name in sizes] * 2 + [("small", "")] * len(sizes)
        return kinds + [("aligned", ""), ("ragged", ""), ("equal", "")] * max(len(sizes) // 2, 1)

    def _aligned(self, point: Point) -> Point:
        """Of many dimensions, only as many as keep the case small."""
        generator = self._generator
        sizes, bulk = generator.space.sizes, generator.space.bulk
        whole = generator.grow(point, bulk // 64, _TILE, most_volume=bulk // 16)
        for name in self._rng.sample(list(sizes), len(sizes)):
            if math.prod(whole.get(other, 1) for other in sizes) > _MOST_ALIGNED_VOLUME:
                whole[name] = generator.small_sizes()[name]
        return whole

    def _sized(self, point: Point, kind: str, long: str) -> Point:
        generator, rng = self._generator, self._rng
        sizes, bulk = generator.space.sizes, generator.space.bulk
        if generator.count_largest(point) > _ALREADY_LARGE:
            return point
        if kind == "aligned":
            return self._aligned(point)
        if kind == "ragged":
            return generator.grow(point, bulk // 16, most_volume=bulk // 8)
        if kind == "equal":
            return point | generator.equal_sizes()
        if kind == "small":
            name = rng.choice(list(sizes))
            edges = [
                n for n in (0, 1, 1, _TILE, _TILE) if sizes[name].least <= n <= sizes[name].most
            ]
            return generator.grow_for_pattern(point) | {
                name: rng.choice(edges or [sizes[name].usual])
            }
        most = min(sizes[long].most, _LONGEST)
        n = rng.choice((most, rng.randint(most // 4 + 1, most)))
        # Whole vectors take another path than ragged rows.
        n -= n % _TILE if n > 2 * _TILE and rng.random() < 1 / 3 else 0
        thinnest = generator.minimum_sizes()
        others = {
            name: max(thinnest[name], rng.choice((1, own, own)))
            for name, own in generator.small_sizes().items()
        }
        return generator.lengthen(point | others, long, n)
