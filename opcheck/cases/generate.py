"""The techniques that turn any space into cases. Each level includes the ones below it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from random import Random
from typing import Any, ClassVar

from opcheck.cases.cover import build_cover
from opcheck.cases.space import Point, Size, Space
from opcheck.cases.stacking import stack_triggers
from opcheck.cases.values import PATTERNS
from opcheck.cases.views import CONTIGUOUS, VIEWS
from opcheck.core.case import FILLED, LEVELS, OFF, ON, ORDINARY, UPSTREAM, Case
from opcheck.core.dtypes import Shape

Factors = Mapping[str, Sequence[Any]]
# The points that each level adds.
Stages = Callable[["CaseGenerator"], Iterator[Iterable[Point]]]

_QUICK_RUNGS = (0, 1, 33)
_PRIMES = (2, 3, 5, 13, 97, 769, 3001)
_LONG = 4097
_EQUAL = 4
_NONFINITE = ("nan", "holes")
# Few fast paths are written for these.
_QUICK_ROUNDS = {"float64": 1 / 4, "int64": 1 / 2, "bool": 1 / 4}
# Beside a dimension longer than this, or one that makes an operand as large, the others shrink.
_SHRINK_BEYOND = 64
_SHRINK_ELEMENTS = 1024
_FULL_GROWTH = 4
_BROADCAST_ALLOWANCE = 4


def generate_parity_cases(space: Space, op: str, dtype: str, level: str) -> list[Case]:
    """Those of parity."""
    return generate_cases(_parity, space, op, dtype, level)


def generate_cases(stages: Stages, space: Space, op: str, dtype: str, level: str) -> list[Case]:
    return [case.for_op(op) for case in _nameless_cases(stages, space, dtype, level)]


@lru_cache(maxsize=256)
def _nameless_cases(stages: Stages, space: Space, dtype: str, level: str) -> list[Case]:
    """Many ops share a space."""
    generator = _generator(space, dtype)
    count = LEVELS.index(level) + 1 - (0 if stages is _parity else generator.lag)
    points = chain.from_iterable(islice(stages(generator), count))
    return list({case.id: case for case in map(generator.make_case, points) if case}.values())


@lru_cache(maxsize=16)
def _generator(space: Space, dtype: str) -> "CaseGenerator":
    """An item's checks share what is worked out about its space."""
    return (space.generator or CaseGenerator)(space, dtype)


def _parity(generator: "CaseGenerator") -> Iterator[Iterator[Point]]:
    return iter((generator.quick(), generator.standard(), generator.full()))


def make_ladder(size: Size, most: int) -> list[int]:
    around_powers = (2**k + d for k in range(1, most.bit_length()) for d in (-1, 0, 1))
    rungs = {0, most, *_PRIMES, *around_powers}
    # Past a few thousand a rung is costly, and only the ends have a chance to show more.
    return sorted(n for n in rungs if size.least <= n <= most and (n <= _LONG or n >= most - 2))


@dataclass(frozen=True)
class CaseGenerator:
    space: Space
    dtype: str
    # By how many levels the checks beside parity start later.
    lag: ClassVar[int] = 0

    def quick(self) -> Iterator[Point]:
        yield {}
        yield self.small_sizes()
        for name, size in self.space.sizes.items():
            yield from ({name: n} for n in _QUICK_RUNGS if size.least <= n <= size.most)
            yield self.resize(name, min(size.most, _LONG)) | self.same_sign()
        yield from self.cover(self.options | self.crossed_layouts, "quick")
        yield from (self.grow_for_pattern({"values": values}) for values in self.patterns())
        yield from self.isolated_options()
        yield self.grow({}, self.space.bulk // 8)
        yield from stack_triggers(
            self, "quick", _QUICK_ROUNDS.get(self.dtype, 1), {}, self.gradient_mix
        )
        if self.is_primary_dtype:
            yield from self.dtype_independent()

    def dtype_independent(self) -> Iterator[Point]:
        """For faults that are likely to be the same in every dtype."""
        for name, size in self.space.sizes.items():
            yield from self.hard_and_long(name)
            if size.least == 0:
                yield from self.cover(self.options, f"empty {name}", {name: 0})
        for values in filter(_NONFINITE.__contains__, self.patterns()):
            yield from self.cover(self.options, "nonfinite", {"values": values})
        if self.grad_arguments and "nan" in self.patterns():
            yield from self.cover(self.options, "inference", {"values": "nan", "gradients": OFF})

    def standard(self) -> Iterator[Point]:
        options, layouts = self.options, self.layouts
        # One change at a time: easy to read, and within reach of kernels that refuse the rest.
        for name, values in (options | layouts).items():
            yield from ({name: value} for value in values[1:])
        if self.grad_arguments:
            yield {f"@{UPSTREAM}": FILLED}
            yield {"gradients": OFF}
        for name, size in self.space.sizes.items():
            yield from (self.resize(name, n) for n in make_ladder(size, size.most))
            yield from self.long(name, min(size.most // 2 + 1, _LONG // 4 + 1))
            yield from self.long_beside_one(name)
        yield from self.dtype_independent()
        yield from self.pairwise("standard", self.crossed_layouts, main_layouts=2)
        yield from self.cover(options, "smallest", self.small_sizes())
        yield from self.cover(options, "equal", self.equal_sizes())
        yield from self.hard_crossed()
        for point in self.isolated_options():
            yield from self.cover(options, "apart", point)
            if "nan" in self.patterns():
                yield point | {"values": "nan"}
        yield from self.big(self.space.bulk)
        yield from (self.grow(p, self.space.bulk // 3) for p in self.cover(options, "big"))
        yield from stack_triggers(self, "standard", 2, {}, self.gradient_mix)

    def full(self) -> Iterator[Point]:
        options, layouts = self.options, self.layouts
        for name, size in self.space.sizes.items():
            most = (size.most - 1) * _FULL_GROWTH + 1
            yield from (self.resize(name, n) for n in (*make_ladder(size, min(most, _LONG)), most))
            yield from self.long(name, min(size.most, _LONG))
        yield from self.pairwise("full", layouts, main_layouts=len(layouts))
        for point in self.cover(options | layouts, "full bulk"):
            yield self.grow(point, self.space.bulk // 4, multiple=8)
        if "every" in self.space.values and self.dtype in PATTERNS["every"].dtypes:
            yield self.grow_for_pattern({"values": "every"})
        yield from self.big(self.space.bulk * _FULL_GROWTH)
        yield from stack_triggers(self, "full", 4, {}, self.gradient_mix)

    @cached_property
    def options(self) -> dict[str, Sequence[Any]]:
        return {name: option.crossed for name, option in self.space.options.items()}

    @cached_property
    def single_option_cases(self) -> list[Case]:
        points = [{name: value} for name, values in self.options.items() for value in values[1:]]
        return list(filter(None, map(self.make_case, [{}, *points])))

    @cached_property
    def option_cover(self) -> list[Point]:
        """Every option value, in an order that differs with the dtype."""
        points = self.cover(self.options, "varied") or [{}]
        return Random(self.dtype).sample(points, len(points))

    @cached_property
    def grad_arguments(self) -> list[str]:
        """The arguments that get a gradient under some option value."""
        cases = self.single_option_cases
        return list(
            dict.fromkeys(n.partition(".")[0] for case in cases for n in case.grad_operands)
        )

    @property
    def is_primary_dtype(self) -> bool:
        """Whether `quick` does in this dtype what it leaves to `standard` in the others."""
        return self.dtype == "float32"

    @property
    def gradient_mix(self) -> list[str]:
        """Inference has kernels of its own."""
        return [ON] * 4 + [OFF] * bool(self.grad_arguments)

    @cached_property
    def layouts(self) -> dict[str, Sequence[Any]]:
        """A layout factor for each tensor argument that some option value brings in."""
        names = [name.partition(".")[0] for c in self.single_option_cases for name in c.operands]
        names += [UPSTREAM] if self.grad_arguments else []
        return {f"@{name}": (CONTIGUOUS, *VIEWS) for name in names}

    @cached_property
    def crossed_layouts(self) -> dict[str, Sequence[Any]]:
        crossed = [name for name in (CONTIGUOUS, *VIEWS) if name not in self.space.layouts_apart]
        return dict.fromkeys(self.layouts, crossed)

    def size_classes(self) -> dict[str, Sequence[Any]]:
        """Degenerate, odd and aligned sizes, to be crossed with options and layouts."""
        classes: dict[str, Sequence[Any]] = {}
        for name, size in self.space.sizes.items():
            # A dimension with a short ladder is a costly one, such as the steps of a sequence.
            aligned = min(size.most // 8, 8 if size.usual < 8 else 16)
            classes[name] = sorted({max(size.least, 1), size.usual, aligned})
        return classes

    def patterns(self) -> list[str]:
        suited = (name for name in self.space.values if self.dtype in PATTERNS[name].dtypes)
        return [name for name in suited if name != "every"]

    def same_sign(self) -> Point:
        return {"values": "positive"} if "positive" in self.patterns() else {}

    def small_sizes(self) -> Point:
        """An off-by-one in a count, lost in rounding on a big case, is plain on this one."""
        return {
            name: min(size.usual, max(size.least, size.step, 2 + index % 2))
            for index, (name, size) in enumerate(self.space.sizes.items())
        }

    def equal_sizes(self) -> Point:
        """Where sizes are equal, a wrong axis raises no error, and plans may share a key."""
        sizes = self.space.sizes
        n = max((size.step for size in sizes.values()), default=1)
        return {name: min(max(n, _EQUAL, size.least), size.most) for name, size in sizes.items()}

    def lengthen(self, point: Point, name: str, n: int) -> Point:
        """The other sizes give way first where an operand grows too large."""
        most = self.space.bulk // 2
        if self.count_largest(point | {name: n}) <= most:
            return point | {name: n}
        least = self.minimum_sizes()
        excess = max(self.count_largest(point | least | {name: n}) / most, 1)
        return point | least | {name: max(int(n / excess), least[name])}

    def minimum_sizes(self) -> Point:
        return {name: max(size.least, size.step, 1) for name, size in self.space.sizes.items()}

    def resize(self, name: str, n: int) -> Point:
        costly = n > _SHRINK_BEYOND or self.count_largest({name: n}) > _SHRINK_ELEMENTS
        return (self.small_sizes() if costly else {}) | {name: n}

    def long(self, name: str, n: int) -> Iterator[Point]:
        """A long dimension under every option value, with mixed and same-sign values."""
        signs = {"values": (ORDINARY, *self.same_sign().values())}
        yield from self.cover(self.options | signs, f"long {name}", self.resize(name, n))
        if "masked" in self.patterns():
            yield self.resize(name, n) | {"values": "masked"}

    def hard_and_long(self, name: str) -> Iterator[Point]:
        """Each pattern along a dimension that is too long for one block of threads."""
        n = min(self.space.sizes[name].most, _LONG)
        for values in (own for own in self.patterns() if PATTERNS[own].elements < _LONG // 4):
            yield self.lengthen({"values": values} | self.small_sizes(), name, n)

    def long_beside_one(self, name: str) -> Iterator[Point]:
        """One query, row or sample has kernels of its own, which split the long dimension."""
        sizes = self.space.sizes
        long = self.resize(name, min(sizes[name].most, _LONG // 4 + 1))
        yield from (long | {other: 1} for other, size in sizes.items() if size.least <= 1)

    def isolated_options(self) -> Iterator[Point]:
        for name, option in self.space.options.items():
            yield from ({name: value} for value in option.apart)

    def grow_for_pattern(self, point: Point) -> Point:
        elements = PATTERNS[point["values"]].elements
        # Operands that broadcast are far smaller than their result.
        return self.grow(point, elements, most_volume=_BROADCAST_ALLOWANCE * elements)

    def hard_crossed(self) -> Iterator[Point]:
        """Each pattern under every option value, on vectorised and on strided paths."""
        first_layout = next(iter(self.layouts))
        factors = self.options | {first_layout: (CONTIGUOUS, "stepped", "channels_last")}
        for values in self.patterns():
            yield from map(self.grow_for_pattern, self.cover(factors, values, {"values": values}))

    def big(self, elements: int) -> Iterator[Point]:
        """All dimensions large at once: ragged against every tile, and aligned to it."""
        yield self.grow({}, elements)
        yield self.grow({}, elements // 4, multiple=8)
        for layout in ("channels_last", "transposed"):
            point = dict.fromkeys(self.layouts, layout)
            yield self.grow(point, elements // 8, multiple=8)

    def grow(
        self, point: Point, elements: int, multiple: int = 1, most_volume: float = math.inf
    ) -> Point:
        """The point with all sizes scaled up until its largest operand has that many elements."""
        sizes, factor = self.space.sizes, 1.0
        while True:
            scaled = {name: int(size.usual * factor) for name, size in sizes.items()}
            if multiple > 1:
                scaled = {name: -(-n // multiple) * multiple for name, n in scaled.items()}
            elif factor > 1:
                scaled = {name: n | 1 for name, n in scaled.items()}
            scaled = {name: min(n, sizes[name].most) for name, n in scaled.items()}
            stuck = all(n == sizes[name].most for name, n in scaled.items())
            scaled = {name: n - n % sizes[name].step for name, n in scaled.items()}
            shapes = self.list_shapes(point | scaled)
            largest = max(map(math.prod, shapes), default=0)
            if stuck or largest >= elements or math.prod(scaled.values()) >= most_volume:
                # A size that these options leave unused stays usual.
                used = {
                    name: n
                    for name, n in scaled.items()
                    if self.list_shapes(point | scaled | {name: sizes[name].usual}) != shapes
                }
                # Operands that stay small may still broadcast to a huge result.
                return point if stuck and math.prod(used.values()) > elements else point | used
            factor *= 1.1

    def pairwise(self, key: str, layouts: Factors, main_layouts: int) -> list[Point]:
        """All pairs, but the layouts of later operands are crossed with the options alone."""
        options = self.options
        minor = set(list(layouts)[main_layouts:]) - {f"@{UPSTREAM}"}

        def crosses(a: str, b: str) -> bool:
            return a in options or b in options or not minor & {a, b}

        return self.cover({**options, **layouts, **self.size_classes()}, key, crosses=crosses)

    def cover(
        self,
        factors: Factors,
        key: str,
        fixed: Point | None = None,
        crosses: Callable[[str, str], bool] | None = None,
    ) -> list[Point]:
        held = fixed or {}
        free = {name: values for name, values in factors.items() if name not in held}

        def effective(row: Point) -> Point | None:
            point = row | held
            if (built := self.space.build_at(self.dtype, point)) is None:
                return None
            layouts = built.layouts(point)
            return {
                name: value
                for name, value in row.items()
                if name[0] != "@" or value == CONTIGUOUS or name[1:] in layouts
            }

        # Each dtype gets other rows, so that together they reach more triples.
        return [row | held for row in build_cover(free, effective, f"{key} {self.dtype}", crosses)]

    def list_shapes(self, point: Point) -> list[Shape]:
        built = self.space.build_at(self.dtype, point)
        return built.shapes if built else []

    def count_largest(self, point: Point) -> int:
        return max(map(math.prod, self.list_shapes(point)), default=0)

    def make_case(self, point: Point) -> Case | None:
        return self.space.case("", self.dtype, point)
