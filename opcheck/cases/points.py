"""Tools for picking points of an op's space: covers of its factors, and sizes of each kind."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from random import Random
from typing import Any

from opcheck.cases.cover import build_cover
from opcheck.cases.space import Point, Size, Space
from opcheck.cases.values import PATTERNS
from opcheck.cases.views import CONTIGUOUS, VIEWS
from opcheck.core.arrays import Shape
from opcheck.core.case import UPSTREAM, Case

Factors = Mapping[str, Sequence[Any]]

_EQUAL_SIZE = 4
# Beside a dimension longer than this, or one that makes an operand as large, the others shrink.
_SHRINK_BEYOND = 64
_SHRINK_ELEMENTS = 1024
_BROADCAST_ALLOWANCE = 4
# How many steps of growth are skipped at once, while the operands are far too small.
_STRIDE = 6


@dataclass(frozen=True)
class PointBuilder:
    """Picks points of one op's space in one dtype. Results that many checks need are cached."""

    space: Space
    dtype: str

    @cached_property
    def options(self) -> dict[str, Sequence[Any]]:
        """The values of each option that are crossed with everything else."""
        options = self.space.options.items()
        return {name: option.crossed for name, option in options if not option.is_only_swept}

    @cached_property
    def single_option_cases(self) -> list[Case]:
        """The usual case, and then one for each other option value."""
        points = [{name: value} for name, values in self.options.items() for value in values[1:]]
        return list(filter(None, map(self.make_case, [{}, *points])))

    @cached_property
    def option_cover(self) -> list[Point]:
        """Points in which every option value occurs, in an order that differs with the dtype."""
        points = self.cover(self.options, "varied") or [{}]
        return Random(self.dtype).sample(points, len(points))

    @cached_property
    def grad_arguments(self) -> list[str]:
        """The arguments that get a gradient under some option value."""
        names = (name for case in self.single_option_cases for name in case.grad_operands)
        return list(dict.fromkeys(name.partition(".")[0] for name in names))

    @property
    def is_primary_dtype(self) -> bool:
        """True if `quick` covers in this dtype what it leaves to `standard` in the others."""
        return self.dtype == "float32"

    @cached_property
    def layouts(self) -> dict[str, Sequence[Any]]:
        """The layouts of each tensor argument that exists under some option value."""
        names = [name.partition(".")[0] for c in self.single_option_cases for name in c.operands]
        names += [UPSTREAM] if self.grad_arguments else []
        return {f"@{name}": (CONTIGUOUS, *VIEWS) for name in names}

    @cached_property
    def crossed_layouts(self) -> dict[str, Sequence[Any]]:
        """The layouts that are crossed with other factors: all but `Space.layouts_apart`."""
        crossed = [name for name in (CONTIGUOUS, *VIEWS) if name not in self.space.layouts_apart]
        return dict.fromkeys(self.layouts, crossed)

    @cached_property
    def patterns(self) -> list[str]:
        """The patterns of hard values that suit the dtype, other than the costly "every"."""
        suited = (name for name in self.space.values if self.dtype in PATTERNS[name].dtypes)
        return [name for name in suited if name != "every"]

    @cached_property
    def same_sign(self) -> Point:
        """The point that makes all values positive, so that errors add up, if the op allows it."""
        return {"values": "positive"} if "positive" in self.patterns else {}

    @cached_property
    def isolated_options(self) -> list[Point]:
        """One point for each option value that is kept out of covers."""
        options = self.space.options.items()
        return [{name: value} for name, option in options for value in option.apart]

    @cached_property
    def small_sizes(self) -> Point:
        """Sizes of 2 or 3, at which an off-by-one in a count is not lost in rounding."""
        return {
            name: min(size.usual, max(size.least, size.step, 2 + index % 2))
            for index, (name, size) in enumerate(self.space.sizes.items())
        }

    @cached_property
    def equal_sizes(self) -> Point:
        """Equal sizes, at which a wrong axis raises no error and cached plans may share a key."""
        sizes = self.space.sizes
        n = max([_EQUAL_SIZE, *(size.step for size in sizes.values())])
        return {name: min(max(n, size.least), size.most) for name, size in sizes.items()}

    @cached_property
    def minimum_sizes(self) -> Point:
        return {name: max(size.least, size.step, 1) for name, size in self.space.sizes.items()}

    def resize(self, name: str, n: int) -> Point:
        """Set one size. The others shrink if that would make the case costly."""
        costly = n > _SHRINK_BEYOND or self.count_largest({name: n}) > _SHRINK_ELEMENTS
        return (self.small_sizes if costly else {}) | {name: n}

    def lengthen(self, point: Point, name: str, n: int) -> Point:
        """Set one size to `n`. If an operand grows too large, the others shrink first, then it."""
        most = self.space.bulk // 2
        if self.count_largest(point | {name: n}) <= most:
            return point | {name: n}
        least = self.minimum_sizes
        excess = max(self.count_largest(point | least | {name: n}) / most, 1)
        return point | least | {name: max(int(n / excess), least[name])}

    def grow_for_pattern(self, point: Point) -> Point:
        """Grow the point until the data is large enough for its pattern to show."""
        elements = PATTERNS[point["values"]].elements
        # Operands that broadcast are far smaller than their result.
        return self.grow(point, elements, most_volume=_BROADCAST_ALLOWANCE * elements)

    def grow(
        self, point: Point, elements: int, multiple: int = 1, most_volume: float = math.inf
    ) -> Point:
        """Scale all sizes up until the largest operand has that many elements.

        multiple: sizes are rounded up to a multiple of this, or with 1 to an odd number.
        most_volume: growth also stops once the product of all sizes reaches this.
        """
        sizes = self.space.sizes
        steps = _list_growth(tuple(sizes.items()), multiple)

        def is_enough(step: int, least: float) -> bool:
            is_last = step == len(steps) - 1 or math.prod(steps[step].values()) >= most_volume
            return is_last or self.count_largest(point | steps[step]) >= least

        def is_far(step: int) -> bool:
            return not is_enough(step, elements / 2) and is_enough(step, 1)

        # Ragged operands do not grow steadily, so from half the size on every step is tried.
        start = 0
        while is_far(ahead := min(start + _STRIDE, len(steps) - 1)):
            start = ahead
        step = next(step for step in range(start, len(steps)) if is_enough(step, elements))
        scaled, shapes = steps[step], self.list_shapes(point | steps[step])
        # A size that these options leave unused stays usual.
        used = {
            name: n
            for name, n in scaled.items()
            if self.list_shapes(point | scaled | {name: sizes[name].usual}) != shapes
        }
        # Operands that stay small may still broadcast to a huge result.
        is_stuck = step == len(steps) - 1
        return point if is_stuck and math.prod(used.values()) > elements else point | used

    def cover(
        self,
        factors: Factors,
        key: str,
        fixed: Mapping[str, Any] = {},
        crosses: Callable[[str, str], bool] | None = None,
    ) -> list[Point]:
        """Return points in which each value of each factor occurs.

        key: seeds the choice. fixed: goes into every point.
        crosses: says, for two factors, whether all pairs of their values must occur too.
        """
        free = {name: values for name, values in factors.items() if name not in fixed}

        def select_effective(row: Point) -> Point | None:
            point = {**row, **fixed}
            if (built := self.space.build_at(self.dtype, point)) is None:
                return None
            layouts = built.select_layouts(point)
            return {
                name: value
                for name, value in row.items()
                if name[0] != "@" or value == CONTIGUOUS or name[1:] in layouts
            }

        # Each dtype gets other rows, so that together they reach more triples.
        rows = build_cover(free, select_effective, f"{key} {self.dtype}", crosses)
        return [{**row, **fixed} for row in rows]

    def list_shapes(self, point: Point) -> list[Shape]:
        built = self.space.build_at(self.dtype, point)
        return built.shapes if built else []

    def count_largest(self, point: Point) -> int:
        """Return the number of elements in the largest operand at a point."""
        return max(map(math.prod, self.list_shapes(point)), default=0)

    def make_case(self, point: Point) -> Case | None:
        return self.space.make_case("", self.dtype, point)


@lru_cache(maxsize=64)
def _list_growth(named: tuple[tuple[str, Size], ...], multiple: int) -> list[dict[str, int]]:
    """List ever larger sizes, by a tenth at each step, from the usual ones up to the most."""
    sizes, steps, factor = dict(named), [], 1.0
    while True:
        scaled = {name: int(size.usual * factor) for name, size in sizes.items()}
        if multiple > 1:
            scaled = {name: -(-n // multiple) * multiple for name, n in scaled.items()}
        elif factor > 1:
            scaled = {name: n | 1 for name, n in scaled.items()}
        scaled = {name: min(n, sizes[name].most) for name, n in scaled.items()}
        steps.append({name: n - n % sizes[name].step for name, n in scaled.items()})
        # A usual size of 0 never grows.
        if all(n == sizes[name].most or not sizes[name].usual for name, n in scaled.items()):
            return steps
        factor *= 1.1
