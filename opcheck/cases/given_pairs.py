"""Points that pair the hard inputs of a user's call with sizes, with views and with each other.

Each takes runs of the reference to build, so they are dealt out, where an op's options are crossed.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, cycle, islice, permutations, product
from random import Random

from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point
from opcheck.cases.sweeps import MANY_TILES
from opcheck.cases.triples import lengthen
from opcheck.core.arrays import LARGE_ELEMENTS
from opcheck.core.case import OFF, UPSTREAM

# The cases of one kind of pair. Twice as many are tried, since some make no valid call.
_MOST = 16
_VIEWS = ("transposed", "channels_last", "transposed_all", "stepped", "padded")
_PAST_A_WARP, _TILE = 33, 16
_ROOMY, _WITH_RUNGS = 72, 3
_PAST_A_TILE, _MOST_SIZE_PAIRS = 136, 6


def list_roomy_sizes(generator: PointBuilder) -> list[Point]:
    sizes = generator.space.sizes
    return [{name: _ROOMY} for name, size in sizes.items() if size.usual < _ROOMY <= size.most]


def pair_rungs(
    generator: PointBuilder, changes: Sequence[Point], rungs: Sequence[Point]
) -> Iterator[Point]:
    """Try a few of the longest sizes under one of these changes, such as another `dim`."""
    alone = [point for point in changes if len(point) == 1]
    off = {"gradients": OFF} if generator.grad_arguments else {}
    longest = {max(p.keys() & generator.space.sizes, key=p.__getitem__): p for p in rungs}
    points = (rung | point | off for point in alone[:_WITH_RUNGS] for rung in longest.values())
    return islice(filter(generator.make_case, points), _WITH_RUNGS + 1)


def pair_sizes(generator: PointBuilder, names: Sequence[str]) -> Iterator[Point]:
    """Give two sizes several tiles each. Kernels visit those in groups of 8, and one is short."""
    sizes = generator.space.sizes
    points = (
        generator.minimum_sizes
        | {a: sizes[a].round_up(MANY_TILES), b: sizes[b].round_up(_PAST_A_TILE)}
        for a, b in permutations(names, 2)
    )
    small = (p for p in points if 0 < generator.count_largest(p) < LARGE_ELEMENTS)
    return islice(small, _MOST_SIZE_PAIRS)


def pair_changes(
    generator: PointBuilder,
    arguments: Sequence[Point],
    constants: Sequence[Point],
    values: Sequence[Point],
) -> Iterator[Point]:
    """arguments, constants, values: the valid points that change one of these."""
    rng, sizes = Random(f"pairs {generator.dtype}"), generator.space.sizes

    def take(points: Iterable[Point], most: int = _MOST) -> Iterator[Point]:
        every = list(points)
        tried = rng.sample(every, min(len(every), 2 * most))
        return islice(filter(generator.make_case, tried), most)

    def cross(a: Iterable[Point], b: Iterable[Point]) -> Iterator[Point]:
        return (x | y for x, y in product(a, b))

    options = [*arguments, *constants]
    inputs = [name for name in generator.layouts if name != f"@{UPSTREAM}"]
    views = [{name: view} for name in inputs[:1] for view in _VIEWS]
    empty = [{name: 0} for name in sizes]
    edges = [{name: n} for name in sizes for n in (1, _PAST_A_WARP) if sizes[name].allows(n)]
    aligned = [{name: _TILE for name, size in sizes.items() if size.allows(_TILE)}]
    long = [lengthen(generator, {}, name, turn) for name in sizes for turn in (1, 2)]
    aligned = [p for p in aligned if generator.count_largest(p) <= generator.space.bulk // 4]
    yield from empty
    yield from take(cross(constants, empty))
    yield from take(cross(options, [*edges, *aligned]))
    yield from take(cross(options, long), _MOST // 2)
    yield from take(cross(options, views[:1]))
    yield from take(cross(options, views[1:]))
    yield from take(a | b for a, b in combinations(options, 2) if a.keys().isdisjoint(b))
    yield from take(cross(cross(arguments, constants), views), _MOST // 2)
    yield from take(cross(constants, values))
    yield from take(cross(values, [*edges, *aligned]))
    yield from take(cross(values, views), _MOST // 2)
    # Inference has kernels of its own.
    off = [{"gradients": OFF}] * bool(generator.grad_arguments)
    yield from take(cross([*options, *long, *aligned], off), _MOST // 2)
    # A fast path may want one operand's view, and whole tiles or many rows.
    every = [{name: view} for name in generator.layouts for view in _VIEWS]
    turns = cycle([*aligned, *long] or [{}])
    yield from take((view | next(turns) for view in every), _MOST)
