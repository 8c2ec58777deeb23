"""Points that meet three triggers at once by construction, where stacked cases do so by luck.

Each kind of triple is listed in full. Where that would cost too much, the dtypes share it out.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, cycle, product
from random import Random

from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point
from opcheck.cases.stacking import MILD_VALUES
from opcheck.cases.views import CONTIGUOUS
from opcheck.core.case import OFF, ON, ORDINARY
from opcheck.core.dtypes import FLOAT_DTYPES

# Past a warp and two, whole tiles of any size, past a block of threads, and vectors with a tail.
_LENGTHS = (67, 256, 1031, 4104)
# The place of each dtype among those that share the work.
_TURNS = {"float32": 0, "float16": 1, "bfloat16": 2, "float64": 3, "int32": 1, "bool": 2}
_TILE = 8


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
    if n > size.most:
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

    The values that are kept out of covers take part. Every other point has aligned sizes.
    """
    changes = [
        {name: value}
        for name, option in generator.space.options.items()
        for value in (*option.crossed[1:], *option.apart)
    ]
    pairs = [a | b for a, b in combinations(changes, 2) if a.keys() != b.keys()]
    aligned = {
        name: size.usual + -size.usual % _TILE if index >= len(generator.space.sizes) - 2 else n
        for index, ((name, size), n) in enumerate(
            zip(generator.space.sizes.items(), generator.small_sizes.values(), strict=True)
        )
    }
    sizes = cycle([{}, aligned][:: -1 if _TURNS.get(generator.dtype, 0) % 2 else 1])
    points = [pair | next(sizes) for pair in pairs]
    return list(filter(generator.make_case, take_share(points, generator.dtype, most)))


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
