"""The lengths that are tried for each size, alone and for all sizes at once."""

import math
from collections.abc import Iterator
from itertools import cycle, product
from random import Random

from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point, Size

_LONG = 4097
_PRIMES = (2, 3, 5, 13, 97, 769, 3001)
# Widths of heads and the like, which kernels pad to a power of two.
_BETWEEN_POWERS = tuple(odd << k for odd in (3, 5, 7) for k in range(7))
# Whole vectors and whole tiles, which take a fast path, and yet leave part of a padded block empty.
_ALIGNED = (24, 40, 72, 80, 96, 192, 320, 768, 1536)
# Whole vectors of four, and not of eight.
_HALF_ALIGNED = (12, 20)
# With many divisors, a ratio to another length is often whole, and a rounded one misses it.
_COMPOSITE = (24, 96)
# Hard values may show in only some rows of several blocks each.
_SEVERAL_BLOCKS, _SEVERAL_ROWS = 1536, 16
# For all sizes at once: multiples of 8, of 16 or 32, and of 64.
_ALIGNED_TOGETHER = ((24, 40), (72, 24), (80, 48), (96, 48), (192, 320), (320, 192))
_VECTOR = 8
# Sizes whose product exceeds the largest operand by more than this make the reference slow.
_VOLUME_ALLOWANCE = 32


def make_ladder(size: Size, most: int) -> list[int]:
    """Return the lengths to try for one size: 0, primes, multiples of 8, and 2**k with neighbours.

    For a size that is a multiple of some step, those count its steps.
    """
    step = size.multiple
    around_powers = (2**k + d for k in range(1, most.bit_length()) for d in (-1, 0, 1))
    sizes = {step * n for n in (0, most // step, *_PRIMES, *around_powers)}
    sizes |= {
        n for n in (*_ALIGNED, *_HALF_ALIGNED, *_BETWEEN_POWERS * (step > 1)) if n % step == 0
    }
    # Past a few thousand a size is costly, and only the ends have a chance to show more.
    near_end = most - 2 * step
    return sorted(n for n in sizes if size.least <= n <= most and (n <= _LONG or n >= near_end))


def list_aligned_points(generator: PointBuilder) -> Iterator[Point]:
    """Yield multiples of 8 that are no powers of two, under the options in turn.

    First each size has them alone, and then as many sizes together as the case has room for.
    """
    sizes, rng = generator.space.sizes, Random(f"aligned {generator.dtype}")
    options = cycle(generator.option_cover)
    for name, size in sizes.items():
        lengths = [n for n in _ALIGNED if size.allows(n) and n < _LONG // 4]
        for n in rng.sample(lengths, min(len(lengths), len(generator.option_cover) - 1)):
            yield generator.lengthen(next(options) | generator.small_sizes, name, n)
        if size.most > _LONG:
            yield from _lengthen_rows(generator, name)
    for name in list(sizes)[-1:]:
        for point, n in product(generator.option_cover, filter(sizes[name].allows, _COMPOSITE)):
            yield generator.lengthen(point | generator.small_sizes, name, n)
    for index, lengths_together in enumerate(_ALIGNED_TOGETHER):
        point = (next(options) if index % 2 else {}) | generator.small_sizes
        names = rng.sample(list(sizes), len(sizes))
        for wanted in ([_VECTOR], lengths_together[1:], lengths_together):
            for name, n in zip(names, cycle(wanted)):
                if sizes[name].allows(n) and _is_affordable(generator, point | {name: n}):
                    point[name] = n
        yield point


def _lengthen_rows(generator: PointBuilder, name: str) -> Iterator[Point]:
    """Try each pattern on many long rows at once."""
    sizes = generator.space.sizes
    others = [other for other in sizes if other != name and sizes[other].allows(_SEVERAL_ROWS)]
    point = generator.small_sizes | dict.fromkeys(others[:1], _SEVERAL_ROWS)
    if _is_affordable(generator, point := point | {name: _SEVERAL_BLOCKS}):
        yield from (point | {"values": values} for values in generator.patterns)


def _is_affordable(generator: PointBuilder, point: Point) -> bool:
    bulk = generator.space.bulk
    volume = math.prod(point[name] for name in generator.space.sizes)
    return volume <= _VOLUME_ALLOWANCE * bulk and generator.count_largest(point) <= bulk
