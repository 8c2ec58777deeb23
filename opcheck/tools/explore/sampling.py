"""An op's declared space as a Hypothesis strategy: any size in range, with any options."""

import math
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.space import Point, Size, Space
from opcheck.cases.stacking import MILD_VALUES
from opcheck.cases.views import CONTIGUOUS
from opcheck.core.case import (
    ACCUMULATE,
    FILLED,
    OFF,
    ON,
    ONLY,
    ORDINARY,
    REPEAT,
    SECOND,
    WITHOUT,
    WRITE,
)
from opcheck.reference.definition import Op

# Most faults show in small cases, of which many more fit into the time.
_SHARES_OF_BULK = (1 / 64, 1 / 16, 1 / 4, 1)
_TILES = (8, 16, 32)


def points(op: Op, dtype: str) -> st.SearchStrategy[Point]:
    """Some make no valid call."""
    space = op.space
    generator = (space.generator or CaseGenerator)(space, dtype)
    axes = {
        name: _mostly(option.crossed, option.apart, odds=7)
        for name, option in space.options.items()
    }
    for name, (_, *views) in generator.layouts.items():
        odds = max(2, len(generator.layouts) - 1)
        axes[name] = _mostly([CONTIGUOUS], [*views, *[FILLED] * (name == "@upstream")], odds)
    axes["values"] = _mostly([ORDINARY], generator.patterns(), odds=1)
    frozen = [prefix + name for prefix in (WITHOUT, ONLY) for name in generator.grad_arguments]
    modes = [OFF, ACCUMULATE, WRITE, REPEAT, SECOND, *(frozen if frozen[2:] else ())]
    axes["gradients"] = _mostly([ON], modes if generator.grad_arguments else (), odds=2)
    sizes = _sizes(generator, space.usual | generator.grow({}, space.bulk))
    parts = st.tuples(st.fixed_dictionaries(axes), sizes)
    return parts.map(lambda pair: _judgeable(pair[0] | pair[1], space))


def _judgeable(point: Point, space: Space) -> Point:
    is_apart = any(point[name] in option.apart for name, option in space.options.items())
    return (
        point | {"values": ORDINARY} if is_apart and point["values"] not in MILD_VALUES else point
    )


def _mostly(usual: Sequence[Any], others: Sequence[Any], odds: int) -> st.SearchStrategy[Any]:
    """A kernel that refuses one rare value would otherwise see few cases."""
    choices = [usual] * odds + ([others] if others else [])
    return st.sampled_from(choices).flatmap(st.sampled_from)


@st.composite
def _sizes(draw: st.DrawFn, generator: CaseGenerator, biggest: Point) -> Point:
    """The first may take its whole range. Together they stay within the op's standard cases."""
    space = generator.space
    share = draw(st.sampled_from(_SHARES_OF_BULK))
    most_volume = share * math.prod(biggest[name] for name in space.sizes)
    point = {name: max(n, 1) for name, n in generator.small_sizes().items()}
    for index, name in enumerate(draw(st.permutations(list(space.sizes)))):
        size = space.sizes[name]
        others = math.prod(max(n, 1) for other, n in point.items() if other != name)
        room = max(int(most_volume // others), size.usual) if index else size.most
        point[name] = draw(_size(size, min(room, size.most)))
    return point


def _size(size: Size, most: int) -> st.SearchStrategy[int]:
    least = max(size.least, 1)
    anywhere = st.integers(least, max(most, least))
    # Evenly over each power of two, as thresholds are spread.
    octaves = st.integers(least.bit_length(), max(most, least).bit_length()).flatmap(
        lambda bits: st.integers(max(least, 2 ** (bits - 1)), max(least, min(most, 2**bits - 1)))
    )
    tiles = st.sampled_from([size.step] if size.step > 1 else _TILES)
    aligned = st.builds(
        lambda n, tile: n - n % tile if n - n % tile >= least else n, octaves, tiles
    )
    usual = st.integers(size.least, max(min(most, 2 * size.usual), size.least))
    return st.one_of(usual, octaves, anywhere, aligned)
