"""Points that meet three triggers at once by construction, where stacked cases do so by luck.

Each kind of triple is listed in full. Where that would cost too much, the dtypes share it out.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, cycle, islice, product
from random import Random

from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point
from opcheck.cases.stacking import MILD_VALUES
from opcheck.cases.views import CONTIGUOUS, RARE_VIEWS, UNIT_VIEWS
from opcheck.core.case import OFF, ON, ORDINARY, REPEATING
from opcheck.core.dtypes import FLOAT_DTYPES

# Past a warp and two, whole tiles of any size, past a block of threads, and vectors with a tail.
_LENGTHS = (67, 256, 1031, 4104)
# The place of each dtype among those that share the work.
_TURNS = {"float32": 0, "float16": 1, "bfloat16": 2, "float64": 3, "int32": 1, "bool": 2}
_TILE = 8
_TRIES = 6
_PAST_A_WARP = 33
_EVEN_SIZES = (12, 18, 6, 100)
_COSTLY = 129
_COMMON_VIEWS = ("transposed", "channels_last", "stepped")


def take_share(points: Sequence[Point], dtype: str, most: int) -> list[Point]:
    """Return `most` of the points, and others for each dtype."""
    if len(points) <= most:
        return list(points)
    shuffled = Random("share").sample(points, len(points))
    start = _TURNS.get(dtype, 0) * most
    return [shuffled[(start + index) % len(points)] for index in range(most)]


def lengthen(generator: PointBuilder, point: Point, name: str, turn: int) -> Point:
    """Make one dimension a few tiles long. Each of four turns in a row gives another length."""
    size = generator.space.sizes[name]
    n = _LENGTHS[turn % len(_LENGTHS)]
    if size.most <= _COSTLY:  # a short ladder marks a costly dimension, such as steps in a loop
        part = size.most // (2 if n == _LENGTHS[2] else 4)
        n = max(part + n % _TILE % 4, size.usual)
    elif n > size.most:
        n = size.most - size.most % _TILE * (n % _TILE == 0 and size.most > _TILE)
    point = generator.small_sizes | point
    if generator.count_largest(point | {name: n}) > generator.space.bulk // 4:
        point |= generator.minimum_sizes
    return generator.lengthen(point, name, n - n % size.step)


def list_pattern_triples(generator: PointBuilder, most: int) -> list[Point]:
    """Try each pattern along each long dimension under each option value.

    Over four dtypes, each such triple meets each of the lengths. One in three has no gradients.
    """
    # The same rows in every dtype, if they are valid there.
    common = (
        PointBuilder(generator.space, "float32") if generator.dtype in FLOAT_DTYPES else generator
    )
    modes = cycle([ON, ON, OFF] if generator.grad_arguments else [ON])
    points = [
        row | {"values": values, "gradients": next(modes), "along": (name, index + place)}
        for place, (values, name) in enumerate(
            product([ORDINARY, *generator.patterns], generator.space.sizes)
        )
        for index, row in enumerate(common.cover(generator.options, f"{values} {name}") or [{}])
    ]
    found = []
    for point in take_share(points, generator.dtype, most):
        name, turn = point.pop("along")
        found.append(lengthen(generator, point, name, turn + _TURNS.get(generator.dtype, 0)))
    return found


def list_option_pairs(generator: PointBuilder, most: int) -> list[Point]:
    """Change two options and leave the rest usual, as the fast paths that covers miss want them.

    The values that are kept out of covers take part.
    """
    changes = [
        {name: value}
        for name, option in generator.space.options.items()
        for value in (*option.crossed[1:], *option.apart)
    ]
    pairs = [a | b for a, b in combinations(changes, 2) if a.keys() != b.keys()]
    chosen = take_share(pairs, generator.dtype, most)
    points = (deal_sizes(generator, pair, Random(f"{pair} {generator.dtype}")) for pair in chosen)
    return list(filter(generator.make_case, points))


def list_view_triples(generator: PointBuilder, most: int) -> list[Point]:
    """Try each common view of the first tensor along each long dimension under each option."""
    first = next(iter(generator.layouts))
    points = [
        row | {"along": (name, 2 + (index + place) % 2)}
        for place, (view, name) in enumerate(product(_COMMON_VIEWS, generator.space.sizes))
        for index, row in enumerate(generator.cover(generator.options, name, {first: view}))
        if (case := generator.make_case(row)) and case.layouts
    ]
    return [
        lengthen(generator, point, *point.pop("along"))
        for point in take_share(points, generator.dtype, most)
    ]


def list_rare_views(generator: PointBuilder, most: int) -> list[Point]:
    """Give each rare view to each tensor alone and to all at once, in a plain call and another."""

    def find_first(points: Iterable[Point]) -> list[Point]:
        cases = ((point, generator.make_case(point)) for point in islice(points, _TRIES))
        return [*islice((point for point, case in cases if case and case.layouts), 1)]

    space, names = generator.space, list(generator.layouts)
    every = [{}, *generator.cover(generator.options, "rare views")]
    rows = cycle(every[1:] or every)
    units = [{name: 1} for name, size in space.sizes.items() if size.least <= 1]
    groups = [[name] for name in names] + [names] * (len(names) > 1)
    # Kernels that lose the device on a misaligned row must get aligned ones.
    views = [v for v in RARE_VIEWS if not (space.layouts_apart and v == "overlapping")]
    plain: list[Point] = []
    dealt: list[Point] = []
    for view, group in product((*views, *UNIT_VIEWS), groups):
        if view in REPEATING and group[1:]:  # terms that are all equal round alike
            continue
        layouts, rng = dict.fromkeys(group, view), Random(f"{view} {group} {generator.dtype}")
        for sizes in units if view in UNIT_VIEWS else [{}]:
            plain += find_first(row | layouts | sizes for row in every)
        sizes = rng.choice(units) if units and view in UNIT_VIEWS else {}
        tries = (deal_sizes(generator, row, rng, view in REPEATING) for row in rows)
        dealt += find_first(point | layouts | sizes for point in tries)
    return [p for own in (plain, dealt) for p in take_share(own, generator.dtype, most)]


def list_even_sizes(generator: PointBuilder) -> list[Point]:
    """Try sizes that suit a narrow vector and no wider one. Ladders have odd and aligned ones."""
    rows = cycle(generator.option_cover)
    return [
        point | generator.resize(name, n)
        for name, size in generator.space.sizes.items()
        for n, point in zip(_EVEN_SIZES, cycle([{}, next(rows)]))
        if size.allows(n) and (size.most > _COSTLY or n < _PAST_A_WARP)
    ]


def deal_sizes(generator: PointBuilder, point: Point, rng: Random, is_short: bool = False) -> Point:
    """Leave the sizes usual, make one long, or align some, or put some just past a tile."""
    sizes, kind = generator.space.sizes, rng.choice(["usual", "long", "aligned", "aligned", "past"])
    if kind == "usual" or not sizes:
        return point
    if kind == "long" and not is_short:
        return lengthen(generator, point, rng.choice(list(sizes)), rng.randrange(3))
    for name in rng.sample(list(sizes), min(rng.choice([1, 2, 2, 3]), len(sizes))):
        size, tile = sizes[name], rng.choice([4, _TILE, _TILE, 2 * _TILE])
        n = size.usual + -size.usual % tile if kind == "aligned" else _PAST_A_WARP
        grown = point | {name: min(n + -n % size.step, size.most)}
        is_cheap = size.most > _COSTLY or n <= 2 * _TILE
        if is_cheap and generator.count_largest(grown) <= generator.space.bulk // 8:
            point = grown
    return point


def vary_around(generator: PointBuilder, held: Point, key: str) -> Iterator[Point]:
    """Yield points with `held` that meet each long dimension, mild pattern and view in turn."""
    options = {name: own for name, own in generator.options.items() if name not in held}
    rows = cycle(generator.cover(options, key, held) or [held])
    turn = Random(key).randrange(len(_LENGTHS)) + _TURNS.get(generator.dtype, 0)
    for index, name in enumerate(generator.space.sizes):
        yield lengthen(generator, next(rows), name, turn + index)
    if "values" not in held:
        for values in filter(MILD_VALUES.__contains__, generator.patterns):
            yield next(rows) | {"values": values}
    rng = Random(f"{key} {generator.dtype}")
    name, views = rng.choice(list(generator.crossed_layouts.items()))
    yield next(rows) | {name: rng.choice([view for view in views if view != CONTIGUOUS])}
