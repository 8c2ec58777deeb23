"""The cases of a large call: few at the user's own shape, and most on a smaller version."""

from collections.abc import Iterator
from dataclasses import dataclass

from opcheck.cases.exact_sums import CANCELLING
from opcheck.cases.given_space import GivenCaseGenerator, list_long_hard_points
from opcheck.cases.promotion import FRONT_LOADED
from opcheck.cases.space import Point, Space
from opcheck.core.case import UPSTREAM, Case

_VIEWS = ("padded", "offset")


@dataclass(frozen=True)
class SmallerCaseGenerator(GivenCaseGenerator):
    """Picks points around a smaller version of a call, as if the user had given that.

    space: that of the smaller version. whole: that of the call, in which the cases have their ids.
    version: the smaller version's point in `whole`.
    """

    whole: Space
    version: Point

    def make_case(self, point: Point) -> Case | None:
        if self.space.build_at(self.dtype, point) is None:
            return None
        return self.whole.make_case("", self.dtype, self.version | point)


def list_full_size_points(space: Space, dtype: str) -> Iterator[tuple[str, Point]]:
    """Yield the points at the user's own shape, with their checks. All have the same answer."""
    yield "parity", {}
    generator = GivenCaseGenerator(space, dtype)
    for key in generator.layouts:
        # Padded rows are both strided and misaligned. A vector has no rows to pad.
        choices = ({key: "transposed" if key[1:] == UPSTREAM else view} for view in _VIEWS)
        found = [point for point in choices if (c := generator.make_case(point)) and c.layouts]
        yield from (("parity", point) for point in found[:1])
    yield "determinism", {"ordeal": "repeats"}
    yield "memory", {"ordeal": "guards"}


def list_climbing_points(space: Space, version: Point, level: str) -> Iterator[Point]:
    """Yield points at which the named sizes reach their given lengths and pass them.

    Each climbs alone, from the smaller `version`. Then all climb together, from the given shape.
    Hard inputs that need a long axis meet each size that was cut at its given length. Those that
    show what a sum loses meet the given shape, at which a kernel splits its sums as it will in use.
    """
    if level != "quick":
        yield from _list_whole_sums(space)
    for name, size in space.sizes.items() if level != "quick" else ():
        hard = list_long_hard_points(space) if version[name] != size.usual else []
        yield from (version | {name: size.usual} | point for point in hard)
    given = {name: size.usual for name, size in space.sizes.items() if not size.is_implicit}
    for name, n in given.items():
        below = n - space.sizes[name].multiple  # the space rounds the others up
        lengths = [n + 1] if level == "quick" else [below, n, n + 1, 2 * n]
        yield from (version | {name: length} for length in lengths if length)
    if given and level != "quick":
        yield {name: n // 2 + 1 for name, n in given.items()}
        yield {name: n + 1 for name, n in given.items()}
        yield {name: n + max(n // 8, 1) for name, n in given.items()}


def _list_whole_sums(space: Space) -> Iterator[Point]:
    for point in list_long_hard_points(space):
        if any(str(value).startswith((CANCELLING, FRONT_LOADED)) for value in point.values()):
            yield point


def list_cut_lengths(n: int, tile: int) -> list[int]:
    """List lengths below `n`: the tile and its doubles, each with the tail that `n` leaves."""
    tiles = (tile << k for k in range(n.bit_length()))
    return [each + n % each for each in tiles if 2 * each <= n]
