"""Points at the sizes and option values that real models use, for which kernels have fast paths.

Covers and ladders keep to a few small values of each argument, and change one size at a time. A
library's special kernel wants more: one head size, a wide filter, or two sizes that are both large.
Such points are many, so each dtype takes a share of them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice, permutations
from random import Random
from typing import Any

from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point
from opcheck.cases.stacking import MILD_VALUES
from opcheck.cases.triples import deal_sizes, take_share
from opcheck.cases.views import HALF_ALIGNED, PERMUTED_VIEWS, SLICED_VIEWS
from opcheck.core.case import OFF, format_value

# Head sizes, channels, hidden sizes and vocabularies that no ladder has.
_WIDTHS = (
    *(10, 14, 28, 36, 48, 56, 60, 88, 104, 112, 120, 160, 224, 288, 384, 448, 576, 640, 896),
    *(1152, 1280, 1792, 2304, 2560, 3072, 3584, 4608, 5120, 6144, 7168, 8192, 8193, 10240),
    *(11008, 12288, 14336, 16384, 20011, 24576, 32000, 32768, 50257),
)
# The shorter of two sizes that are both large.
_SHORTER = (8, 16, 17, 32, 48, 64, 65, 128, 130)
_TILE = 64
# Past eight tiles of 128.
MANY_TILES = 1168
_MODEL_VIEWS = ("channels_last", "transposed", "swapped_inner", "padded_rows")
# Each with the declared pattern that makes it valid.
_PLACED = {"masked": "masked", "masked_tail": "masked", "broad_last": "sunken"}
# A typical call whose two longest sizes have a greater product gets few changes.
_COSTLY_AREA = 10**5
_TRIES = 4


def list_swept_options(generator: PointBuilder, most: int) -> list[Point]:
    """Try each swept value in the plainest call that takes it, and some under other options.

    Most special paths begin at some threshold, so the last value stands for the others in a cover.
    """
    plain: list[Point] = []
    extreme: list[Point] = []
    further: list[Point] = []
    for name, option in generator.space.options.items():
        for held in ({name: value} for value in option.sweep[-1:]):
            extreme += generator.cover(generator.options, "extreme", held)
        for held in ({name: value} for value in option.sweep):
            rng = Random(f"{held} {generator.dtype}")
            calls = [held, *(change | held for change in _list_changes(generator, name))]
            plain += islice(filter(generator.make_case, calls), 1)
            further += *rng.sample(calls[1:], min(len(calls) - 1, _TRIES)), held
    chosen = take_share(list(filter(generator.make_case, further)), generator.dtype, most // 4)
    return [
        *take_share(plain, generator.dtype, most),
        *take_share(extreme, generator.dtype, most // 2),
        *(_vary(generator, point) for point in chosen),
    ]


def list_mixed_options(generator: PointBuilder, most: int) -> list[Point]:
    """Let rare and swept values meet each other, and the crossed ones."""
    options, rng = generator.space.options, Random(f"mixed {generator.dtype}")
    edges = {name: o.rare + o.sweep for name, o in options.items() if o.rare or o.sweep}

    def deal() -> Point:
        point = {name: rng.choice(o.crossed) for name, o in options.items() if rng.random() < 0.5}
        return point | {name: rng.choice(edges[name]) for name in rng.sample(list(edges), 2)}

    points = (deal() for _ in range(_TRIES * most * (len(edges) > 1)))
    count = min(most, sum(map(len, edges.values())))
    return [_vary(generator, p) for p in islice(filter(generator.make_case, points), count)]


def list_model_widths(generator: PointBuilder, most: int) -> list[Point]:
    """Give one size a model's width. Every other such point has unusual options."""
    rows = cycle(row for other in generator.option_cover for row in ({}, other))
    sizes = generator.space.sizes
    widths = [{name: n} for name in sizes for n in _WIDTHS if sizes[name].allows(n)]
    return [
        generator.lengthen(row | generator.small_sizes, name, n)
        if n <= generator.space.bulk // 8
        else row | generator.minimum_sizes | {name: n}
        for point, row in zip(take_share(widths, generator.dtype, most), rows, strict=False)
        for name, n in point.items()
    ]


def list_size_pairs(generator: PointBuilder, most: int) -> list[Point]:
    """Make two sizes large at once: one of a tile or two, and the other as long as has room."""
    sizes, bulk = generator.space.sizes, generator.space.bulk
    rng, rows = Random(f"pairs {generator.dtype}"), [{}, {}, *generator.option_cover]
    pairs = [{"pair": pair} for pair in permutations(sizes, 2)] * 2
    found = []
    for short, long in (own["pair"] for own in take_share(pairs, generator.dtype, most)):
        least = rng.choice(rows) | generator.minimum_sizes
        fitting = [n for n in _SHORTER if n <= sizes[short].most // 2 + 1 and n * n <= bulk // 4]
        n = rng.choice(fitting or [sizes[short].usual])
        point = least | {short: max(n, sizes[short].least), long: sizes[long].most}
        while point[long] > _TILE and (
            generator.count_largest(point) > bulk // 2 or point[short] * point[long] > bulk // 2
        ):
            point[long] = point[long] // 2 + 1
        # Whole tiles take another path than ragged ones.
        point[long] -= point[long] % _TILE * (point[long] > _TILE and n % 8 == 0)
        found.append(point)
    return found


def list_model_views(generator: PointBuilder, most: int) -> list[Point]:
    """Permute and slice each tensor, and the first under every value of each option.

    Most such views need three axes or more, which only some option values give.
    """
    space, names = generator.space, list(generator.layouts)
    calls = [{}, *_list_changes(generator, with_edges=True)]
    groups = [[name] for name in names] + [names] * (len(names) > 1)
    plain: list[Point] = []
    further: list[Point] = []
    for view in (*PERMUTED_VIEWS, *SLICED_VIEWS):
        for group in groups:
            takers = _select_takers(generator, calls, dict.fromkeys(group, view))
            plain += islice(takers, 1)
            further += takers if view in PERMUTED_VIEWS and group is groups[0] else ()
    # Kernels that lose the device on a misaligned row must get aligned ones.
    if not space.layouts_apart:
        aligned = generator.grow({}, space.bulk // 64, multiple=8)
        plain += (aligned | dict.fromkeys(group, HALF_ALIGNED) for group in groups)
    return [p for own in (plain, further) for p in take_share(own, generator.dtype, most // 2)]


def list_typical_calls(generator: PointBuilder, most: int) -> Iterator[Point]:
    """Yield each value of each typical call, and a share of those calls with one more change."""
    changes = [
        *_list_changes(generator),
        *({"values": values} for values in generator.patterns if values in (*MILD_VALUES, "tiny")),
        *(dict.fromkeys(generator.layouts, view) for view in _MODEL_VIEWS),
        *[{"gradients": OFF}] * bool(generator.grad_arguments),
    ]
    for index, given in enumerate(generator.space.typical):
        calls = {name: _match_values(generator, name, values) for name, values in given.items()}
        rng = Random(f"typical {index} {generator.dtype}")
        yield from _deal_values(calls, rng, max(map(len, calls.values())))
        free = [change for change in changes if calls.keys().isdisjoint(change)]
        rows = zip(free, _deal_values(calls, rng, len(free)), strict=True)
        changed = [row | change for change, row in rows if generator.make_case(row | change)]
        longest = sorted(max(calls[name]) for name in generator.space.sizes if name in calls)
        is_costly = math.prod(longest[-2:]) > _COSTLY_AREA
        yield from take_share(changed, generator.dtype, most // 4 if is_costly else most)


def list_longest_rows(generator: PointBuilder) -> Iterator[Point]:
    """Try the patterns that fill part of a row, on rows that are as long as a vocabulary."""
    declared = {*generator.patterns}
    patterns = [name for name, base in _PLACED.items() if base in declared]
    for name, size in generator.space.sizes.items():
        point = dict.fromkeys(generator.space.sizes, 2) | {name: _WIDTHS[-1]}
        if size.most >= _WIDTHS[-1] and 0 < generator.count_largest(point) <= 2 * _WIDTHS[-1]:
            yield from (point | {"values": values} for values in patterns)


def _match_values(generator: PointBuilder, name: str, values: Sequence[Any]) -> list[Any]:
    """Take an option's own form of each value, since an id does not tell 5 from (5,)."""
    option = generator.space.options.get(name)
    by_label = {format_value(value): value for value in option.values} if option else {}
    return [by_label.get(format_value(value), value) for value in values]


def _deal_values(calls: Mapping[str, Sequence[Any]], rng: Random, count: int) -> list[Point]:
    """Return points in which each value occurs about as often as the others of its name."""

    def deal(values: Sequence[Any]) -> list[Any]:
        rounds = range(math.ceil(count / len(values)))
        return [value for _ in rounds for value in rng.sample(values, len(values))]

    decks = {name: deal(values) for name, values in calls.items()}
    return [{name: deck[index] for name, deck in decks.items()} for index in range(count)]


def _list_changes(
    generator: PointBuilder, beside: str = "", with_edges: bool = False
) -> list[Point]:
    """List the points that change one option, other than `beside`."""
    return [
        {name: value}
        for name, option in generator.space.options.items()
        for value in (option.values if with_edges else option.crossed)[1:]
        if name != beside
    ]


def _select_takers(generator: PointBuilder, calls: list[Point], layouts: Point) -> Iterator[Point]:
    """Yield the small calls in which some of these layouts take effect."""
    for point in (call | layouts for call in calls):
        built = generator.space.build_at(generator.dtype, point)
        is_small = generator.count_largest(point) <= generator.space.bulk // 8
        if built and is_small and built.select_layouts(point):
            yield point


def _vary(generator: PointBuilder, point: Point) -> Point:
    """Give a point other sizes, and now and then no gradients, since inference has its own path."""
    rng = Random(f"{point} {generator.dtype}")
    is_inference = generator.grad_arguments and rng.random() < 0.25
    return deal_sizes(generator, point, rng) | ({"gradients": OFF} if is_inference else {})
