"""The techniques that turn any space into cases. Each level includes the ones below it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from random import Random
from typing import Any, ClassVar

from opcheck.cases.cover import cover
from opcheck.cases.space import Point, Size, Space
from opcheck.cases.stacking import stacked
from opcheck.cases.values import PATTERNS
from opcheck.cases.views import CONTIGUOUS, VIEWS
from opcheck.core.case import FILLED, LEVELS, OFF, ON, ORDINARY, UPSTREAM, Case
from opcheck.core.dtypes import Shape

Factors = Mapping[str, Sequence[Any]]
# The points that each level adds.
Stages = Callable[["Techniques"], Iterator[Iterable[Point]]]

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


def cases_of(space: Space, op: str, dtype: str, level: str) -> list[Case]:
    """Those of parity."""
    return cases_at(_parity, space, op, dtype, level)


def cases_at(stages: Stages, space: Space, op: str, dtype: str, level: str) -> list[Case]:
    return [case.of(op) for case in _nameless_cases(stages, space, dtype, level)]


@lru_cache(maxsize=256)
def _nameless_cases(stages: Stages, space: Space, dtype: str, level: str) -> list[Case]:
    """Many ops share a space."""
    techniques = _techniques(space, dtype)
    count = LEVELS.index(level) + 1 - (0 if stages is _parity else techniques.lag)
    points = chain.from_iterable(islice(stages(techniques), count))
    return list({case.id: case for case in map(techniques.case, points) if case}.values())


@lru_cache(maxsize=16)
def _techniques(space: Space, dtype: str) -> "Techniques":
    """An item's checks share what is worked out about its space."""
    return (space.techniques or Techniques)(space, dtype)


def _parity(techniques: "Techniques") -> Iterator[Iterator[Point]]:
    return iter((techniques.quick(), techniques.standard(), techniques.full()))


def ladder(size: Size, most: int) -> list[int]:
    around_powers = (2**k + d for k in range(1, most.bit_length()) for d in (-1, 0, 1))
    rungs = {0, most, *_PRIMES, *around_powers}
    # Past a few thousand a rung is costly, and only the ends have a chance to show more.
    return sorted(n for n in rungs if size.least <= n <= most and (n <= _LONG or n >= most - 2))


@dataclass(frozen=True)
class Techniques:
    space: Space
    dtype: str
    # By how many levels the checks beside parity start later.
    lag: ClassVar[int] = 0

    def quick(self) -> Iterator[Point]:
        yield {}
        yield self.smallest()
        for name, size in self.space.sizes.items():
            yield from ({name: n} for n in _QUICK_RUNGS if size.least <= n <= size.most)
            yield self.rung(name, min(size.most, _LONG)) | self.same_sign()
        yield from self.covering(self.options | self.crossed_layouts, "quick")
        yield from (self.hard({"values": values}) for values in self.patterns())
        yield from self.apart()
        yield self.grown({}, self.space.bulk // 8)
        yield from stacked(
            self, "quick", _QUICK_ROUNDS.get(self.dtype, 1), {}, self.some_forward_only
        )
        if self.is_leading:
            yield from self.typeless()

    def typeless(self) -> Iterator[Point]:
        """For faults that are likely to be the same in every dtype."""
        for name, size in self.space.sizes.items():
            yield from self.hard_and_long(name)
            if size.least == 0:
                yield from self.covering(self.options, f"empty {name}", {name: 0})
        for values in filter(_NONFINITE.__contains__, self.patterns()):
            yield from self.covering(self.options, "nonfinite", {"values": values})
        if self.learning and "nan" in self.patterns():
            yield from self.covering(self.options, "inference", {"values": "nan", "gradients": OFF})

    def standard(self) -> Iterator[Point]:
        options, layouts = self.options, self.layouts
        # One change at a time: easy to read, and within reach of kernels that refuse the rest.
        for name, values in (options | layouts).items():
            yield from ({name: value} for value in values[1:])
        if self.learning:
            yield {f"@{UPSTREAM}": FILLED}
            yield {"gradients": OFF}
        for name, size in self.space.sizes.items():
            yield from (self.rung(name, n) for n in ladder(size, size.most))
            yield from self.long(name, min(size.most // 2 + 1, _LONG // 4 + 1))
            yield from self.long_beside_one(name)
        yield from self.typeless()
        yield from self.pairwise("standard", self.crossed_layouts, main_layouts=2)
        yield from self.covering(options, "smallest", self.smallest())
        yield from self.covering(options, "equal", self.equal())
        yield from self.hard_crossed()
        for point in self.apart():
            yield from self.covering(options, "apart", point)
            if "nan" in self.patterns():
                yield point | {"values": "nan"}
        yield from self.big(self.space.bulk)
        yield from (self.grown(p, self.space.bulk // 3) for p in self.covering(options, "big"))
        yield from stacked(self, "standard", 2, {}, self.some_forward_only)

    def full(self) -> Iterator[Point]:
        options, layouts = self.options, self.layouts
        for name, size in self.space.sizes.items():
            most = (size.most - 1) * _FULL_GROWTH + 1
            yield from (self.rung(name, n) for n in (*ladder(size, min(most, _LONG)), most))
            yield from self.long(name, min(size.most, _LONG))
        yield from self.pairwise("full", layouts, main_layouts=len(layouts))
        for point in self.covering(options | layouts, "full bulk"):
            yield self.grown(point, self.space.bulk // 4, multiple=8)
        if "every" in self.space.values and self.dtype in PATTERNS["every"].dtypes:
            yield self.hard({"values": "every"})
        yield from self.big(self.space.bulk * _FULL_GROWTH)
        yield from stacked(self, "full", 4, {}, self.some_forward_only)

    @cached_property
    def options(self) -> dict[str, Sequence[Any]]:
        return {name: option.crossed for name, option in self.space.options.items()}

    @cached_property
    def one_option_at_a_time(self) -> list[Case]:
        points = [{name: value} for name, values in self.options.items() for value in values[1:]]
        return list(filter(None, map(self.case, [{}, *points])))

    @cached_property
    def varied(self) -> list[Point]:
        """Every option value, in an order that differs with the dtype."""
        points = self.covering(self.options, "varied") or [{}]
        return Random(self.dtype).sample(points, len(points))

    @cached_property
    def learning(self) -> list[str]:
        """The arguments that get a gradient under some option value."""
        cases = self.one_option_at_a_time
        return list(dict.fromkeys(n.partition(".")[0] for case in cases for n in case.learning))

    @property
    def is_leading(self) -> bool:
        """Whether `quick` does in this dtype what it leaves to `standard` in the others."""
        return self.dtype == "float32"

    @property
    def some_forward_only(self) -> list[str]:
        """Inference has kernels of its own."""
        return [ON] * 4 + [OFF] * bool(self.learning)

    @cached_property
    def layouts(self) -> dict[str, Sequence[Any]]:
        """A layout factor for each tensor argument that some option value brings in."""
        names = [name.partition(".")[0] for c in self.one_option_at_a_time for name in c.operands]
        names += [UPSTREAM] if self.learning else []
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

    def smallest(self) -> Point:
        """An off-by-one in a count, lost in rounding on a big case, is plain on this one."""
        return {
            name: min(size.usual, max(size.least, size.step, 2 + index % 2))
            for index, (name, size) in enumerate(self.space.sizes.items())
        }

    def equal(self) -> Point:
        """Where sizes are equal, a wrong axis raises no error, and plans may share a key."""
        sizes = self.space.sizes
        n = max((size.step for size in sizes.values()), default=1)
        return {name: min(max(n, _EQUAL, size.least), size.most) for name, size in sizes.items()}

    def long_and_thin(self, point: Point, name: str, n: int) -> Point:
        """The other sizes give way first where an operand grows too large."""
        most = self.space.bulk // 2
        if self.largest(point | {name: n}) <= most:
            return point | {name: n}
        least = self.thinnest()
        excess = max(self.largest(point | least | {name: n}) / most, 1)
        return point | least | {name: max(int(n / excess), least[name])}

    def thinnest(self) -> Point:
        return {name: max(size.least, size.step, 1) for name, size in self.space.sizes.items()}

    def rung(self, name: str, n: int) -> Point:
        costly = n > _SHRINK_BEYOND or self.largest({name: n}) > _SHRINK_ELEMENTS
        return (self.smallest() if costly else {}) | {name: n}

    def long(self, name: str, n: int) -> Iterator[Point]:
        """A long dimension under every option value, with mixed and same-sign values."""
        signs = {"values": (ORDINARY, *self.same_sign().values())}
        yield from self.covering(self.options | signs, f"long {name}", self.rung(name, n))
        if "masked" in self.patterns():
            yield self.rung(name, n) | {"values": "masked"}

    def hard_and_long(self, name: str) -> Iterator[Point]:
        """Each pattern along a dimension that is too long for one block of threads."""
        n = min(self.space.sizes[name].most, _LONG)
        for values in (own for own in self.patterns() if PATTERNS[own].elements < _LONG // 4):
            yield self.long_and_thin({"values": values} | self.smallest(), name, n)

    def long_beside_one(self, name: str) -> Iterator[Point]:
        """One query, row or sample has kernels of its own, which split the long dimension."""
        sizes = self.space.sizes
        long = self.rung(name, min(sizes[name].most, _LONG // 4 + 1))
        yield from (long | {other: 1} for other, size in sizes.items() if size.least <= 1)

    def apart(self) -> Iterator[Point]:
        for name, option in self.space.options.items():
            yield from ({name: value} for value in option.apart)

    def hard(self, point: Point) -> Point:
        elements = PATTERNS[point["values"]].elements
        # Operands that broadcast are far smaller than their result.
        return self.grown(point, elements, most_volume=_BROADCAST_ALLOWANCE * elements)

    def hard_crossed(self) -> Iterator[Point]:
        """Each pattern under every option value, on vectorised and on strided paths."""
        first_layout = next(iter(self.layouts))
        factors = self.options | {first_layout: (CONTIGUOUS, "stepped", "channels_last")}
        for values in self.patterns():
            yield from map(self.hard, self.covering(factors, values, {"values": values}))

    def big(self, elements: int) -> Iterator[Point]:
        """All dimensions large at once: ragged against every tile, and aligned to it."""
        yield self.grown({}, elements)
        yield self.grown({}, elements // 4, multiple=8)
        for layout in ("channels_last", "transposed"):
            point = dict.fromkeys(self.layouts, layout)
            yield self.grown(point, elements // 8, multiple=8)

    def grown(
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
            shapes = self.shapes(point | scaled)
            largest = max(map(math.prod, shapes), default=0)
            if stuck or largest >= elements or math.prod(scaled.values()) >= most_volume:
                # A size that these options leave unused stays usual.
                used = {
                    name: n
                    for name, n in scaled.items()
                    if self.shapes(point | scaled | {name: sizes[name].usual}) != shapes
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

        return self.covering({**options, **layouts, **self.size_classes()}, key, crosses=crosses)

    def covering(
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
            if (built := self.space.built(self.dtype, point)) is None:
                return None
            layouts = built.layouts(point)
            return {
                name: value
                for name, value in row.items()
                if name[0] != "@" or value == CONTIGUOUS or name[1:] in layouts
            }

        # Each dtype gets other rows, so that together they reach more triples.
        return [row | held for row in cover(free, effective, f"{key} {self.dtype}", crosses)]

    def shapes(self, point: Point) -> list[Shape]:
        built = self.space.built(self.dtype, point)
        return built.shapes if built else []

    def largest(self, point: Point) -> int:
        return max(map(math.prod, self.shapes(point)), default=0)

    def case(self, point: Point) -> Case | None:
        return self.space.case("", self.dtype, point)
