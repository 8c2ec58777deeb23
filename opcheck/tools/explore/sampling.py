"""Draws points from an op's declared space with Hypothesis: any size in range, any options."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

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


class _TimeIsUp(BaseException):
    """Hypothesis would take an Exception for a failing example."""


def climb(
    op: Op,
    dtype: str,
    score: Callable[[Point], float | None],
    examples: int,
    deadline: float,
    seed: int,
) -> None:
    """Call `score` on random points, and steer towards those for which it is high."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=examples,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(_draw_point(op, dtype))
    def search(point: Point) -> None:
        if (value := score(point)) is not None:
            hypothesis.target(value)
        if monotonic() > deadline:
            raise _TimeIsUp

    with suppress(_TimeIsUp):
        search()


@contextmanager
def keep_hypothesis_files_private() -> Iterator[None]:
    """Keep Hypothesis from leaving a .hypothesis folder in the user's own."""
    with tempfile.TemporaryDirectory(prefix="opcheck-") as folder:
        set_hypothesis_home_dir(folder)
        yield


def _draw_point(op: Op, dtype: str) -> st.SearchStrategy[Point]:
    """Draw sizes, options, layouts, values and a gradient mode. Some points make no valid call."""
    space = op.space
    generator = (space.generator or CaseGenerator)(space, dtype)
    axes = {
        name: _draw_mostly(option.crossed, option.apart, odds=7)
        for name, option in space.options.items()
    }
    for name, (_, *views) in generator.layouts.items():
        odds = max(2, len(generator.layouts) - 1)
        axes[name] = _draw_mostly([CONTIGUOUS], [*views, *[FILLED] * (name == "@upstream")], odds)
    axes["values"] = _draw_mostly([ORDINARY], generator.patterns, odds=1)
    modes = [OFF, ACCUMULATE, WRITE, REPEAT, SECOND]
    if len(generator.grad_arguments) > 1:  # with only one, these would be ON and OFF again
        modes += [prefix + name for prefix in (WITHOUT, ONLY) for name in generator.grad_arguments]
    axes["gradients"] = _draw_mostly([ON], modes if generator.grad_arguments else (), odds=2)
    sizes = _draw_sizes(generator, space.usual | generator.grow({}, space.bulk))
    parts = st.tuples(st.fixed_dictionaries(axes), sizes)
    return parts.map(lambda pair: _make_judgeable(pair[0] | pair[1], space))


def _make_judgeable(point: Point, space: Space) -> Point:
    """Pair an option that kernels may refuse with mild values only, as the fixed cases do."""
    is_apart = any(point[name] in option.apart for name, option in space.options.items())
    if is_apart and point["values"] not in MILD_VALUES:
        return point | {"values": ORDINARY}
    return point


def _draw_mostly(usual: Sequence[Any], others: Sequence[Any], odds: int) -> st.SearchStrategy[Any]:
    """Favour `usual` by `odds` to 1, so that a kernel that refuses the others still gets cases."""
    choices = [usual] * odds + ([others] if others else [])
    return st.sampled_from(choices).flatmap(st.sampled_from)


@st.composite
def _draw_sizes(draw: st.DrawFn, generator: CaseGenerator, biggest: Point) -> Point:
    """Draw one size from its whole range, and the others within the volume of a standard case."""
    space = generator.space
    share = draw(st.sampled_from(_SHARES_OF_BULK))
    max_volume = share * math.prod(biggest[name] for name in space.sizes)
    point = {name: max(n, 1) for name, n in generator.small_sizes.items()}
    for index, name in enumerate(draw(st.permutations(list(space.sizes)))):
        size = space.sizes[name]
        others = math.prod(max(n, 1) for other, n in point.items() if other != name)
        limit = max(int(max_volume // others), size.usual) if index else size.most
        point[name] = draw(_draw_size(size, min(limit, size.most)))
    return point


def _draw_size(size: Size, most: int) -> st.SearchStrategy[int]:
    least = max(size.least, 1)
    anywhere = st.integers(least, max(most, least))
    # Each power of two is equally likely, since kernels' thresholds are spread that way.
    octaves = st.integers(least.bit_length(), max(most, least).bit_length()).flatmap(
        lambda bits: st.integers(max(least, 2 ** (bits - 1)), max(least, min(most, 2**bits - 1)))
    )
    tiles = st.sampled_from([size.step] if size.step > 1 else _TILES)
    aligned = st.builds(
        lambda n, tile: n - n % tile if n - n % tile >= least else n, octaves, tiles
    )
    usual = st.integers(size.least, max(min(most, 2 * size.usual), size.least))
    return st.one_of(usual, octaves, anywhere, aligned)
