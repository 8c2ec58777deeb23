"""Decides which cases each level has, for any space. Each level includes the ones below it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import Any, ClassVar

from opcheck.cases.ladder import list_aligned_points, make_ladder
from opcheck.cases.points import Factors, PointBuilder
from opcheck.cases.space import Point, Space, forget_built_arguments
from opcheck.cases.stacking import stack_triggers
from opcheck.cases.values import PATTERNS
from opcheck.cases.views import CONTIGUOUS
from opcheck.core.case import FILLED, LEVELS, OFF, ON, ORDINARY, UPSTREAM, Case

# Yields, level by level, the points that the level adds to those below it.
Stages = Callable[["CaseGenerator"], Iterator[Iterable[Point]]]

_QUICK_SIZES = (0, 1, 33)
_LONG = 4097
_NONFINITE = ("nan", "holes")
# Rounds of stacked cases at `quick`, if not one. Few fast paths are written for these dtypes.
_QUICK_ROUNDS = {"float64": 1 / 4, "int64": 1 / 2, "bool": 1 / 4}
_FULL_GROWTH = 4


def generate_parity_cases(space: Space, op: str, dtype: str, level: str) -> list[Case]:
    return generate_cases(_list_parity_stages, space, op, dtype, level)


def generate_cases(stages: Stages, space: Space, op: str, dtype: str, level: str) -> list[Case]:
    """Return the distinct valid cases at the points that `stages` yields up to a level."""
    return [case.for_op(op) for case in _generate_unnamed(stages, space, dtype, level)]


@lru_cache(maxsize=256)
def _generate_unnamed(stages: Stages, space: Space, dtype: str, level: str) -> list[Case]:
    """Generate cases without an op's name, so that ops which share a space share the work."""
    generator = _get_generator(space, dtype)
    count = LEVELS.index(level) + 1 - (0 if stages is _list_parity_stages else generator.lag)
    points = chain.from_iterable(islice(stages(generator), count))
    return list({case.id: case for case in map(generator.make_case, points) if case}.values())


@lru_cache(maxsize=16)
def _get_generator(space: Space, dtype: str) -> "CaseGenerator":
    """Return the generator of a space. Cached, so that all checks share what it works out."""
    return (space.generator or CaseGenerator)(space, dtype)


def group_by_technique(space: Space, op: str, dtype: str) -> dict[str, list[Case]]:
    """Return parity's cases at `quick` by technique. Several techniques may give the same case."""
    generator = _get_generator(space, dtype)
    return {
        name: [case.for_op(op) for case in map(generator.make_case, points) if case]
        for name, points in generator.techniques.items()
    }


def forget_cases() -> None:
    """Empty the caches of cases, which would keep a user's tensors alive."""
    _generate_unnamed.cache_clear()
    _get_generator.cache_clear()
    forget_built_arguments()


def _list_parity_stages(generator: "CaseGenerator") -> Iterator[Iterator[Point]]:
    return iter((generator.quick(), generator.standard(), generator.full()))


class CaseGenerator(PointBuilder):
    """Yields the points that each level adds to the parity check, one method a level."""

    # How many levels later than parity the other checks start.
    lag: ClassVar[int] = 0

    def quick(self) -> Iterator[Point]:
        return chain(*self.techniques.values())

    @cached_property
    def techniques(self) -> dict[str, list[Point]]:
        """The points of `quick`, by the name of the way in which they are picked."""
        sizes, rounds = self.space.sizes.items(), _QUICK_ROUNDS.get(self.dtype, 1)
        return {
            "usual": [{}],
            "small": [self.small_sizes],
            "edge sizes": [{name: n} for name, s in sizes for n in _QUICK_SIZES if s.allows(n)],
            "long": [self.resize(name, min(s.most, _LONG)) | self.same_sign for name, s in sizes],
            "options and views": self.cover(self.options | self.crossed_layouts, "quick"),
            "optional tensors": self._list_optional_tensors(),
            "patterns": [self.grow_for_pattern({"values": values}) for values in self.patterns],
            "isolated options": self.isolated_options,
            "bulk": [self.grow({}, self.space.bulk // 8)],
            "stacked": list(stack_triggers(self, "quick", rounds, {}, self._gradient_mix)),
            **(self._cover_dtype_independent_faults() if self.is_primary_dtype else {}),
        }

    def _list_optional_tensors(self) -> list[Point]:
        """Bring in each tensor that the usual call lacks, with no view that a kernel may refuse."""
        seen: set[str] = set()
        points = []
        for point in ({}, *({name: x} for name, own in self.options.items() for x in own[1:])):
            if not (case := self.make_case(point)):
                continue
            judged = {*case.grad_operands, *(n for n, o in case.operands.items() if o.is_state)}
            if new := {name.partition(".")[0] for name in judged} - seen:
                seen |= new
                points.append(point)
        return points

    def _cover_dtype_independent_faults(self) -> dict[str, list[Point]]:
        """Aim at faults that are likely to be the same in every dtype."""
        sizes, cover = self.space.sizes, partial(self.cover, self.options)
        empty = (cover(f"empty {name}", {name: 0}) for name in sizes if sizes[name].least == 0)
        nonfinite = [cover("nonfinite", {"values": v}) for v in self.patterns if v in _NONFINITE]
        if self.grad_arguments and "nan" in self.patterns:
            nonfinite.append(cover("inference", {"values": "nan", "gradients": OFF}))
        return {
            "long patterns": [point for name in sizes for point in self._lengthen_patterns(name)],
            "empty": list(chain(*empty)),
            "nonfinite": list(chain(*nonfinite)),
        }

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
            yield from self._cover_long_axis(name, min(size.most // 2 + 1, _LONG // 4 + 1))
            yield from self._lengthen_beside_one(name)
        yield from chain(*self._cover_dtype_independent_faults().values())
        yield from self._cover_pairs("standard", self.crossed_layouts, main_layouts=2)
        yield from self.cover(options, "smallest", self.small_sizes)
        yield from self.cover(options, "equal", self.equal_sizes)
        yield from self._cover_patterns()
        for point in self.isolated_options:
            yield from self.cover(options, "apart", point)
            if "nan" in self.patterns:
                yield point | {"values": "nan"}
        yield from self._grow_all_sizes(self.space.bulk)
        yield from list_aligned_points(self)
        yield from (self.grow(p, self.space.bulk // 3) for p in self.cover(options, "big"))
        yield from stack_triggers(self, "standard", 2, {}, self._gradient_mix)

    def full(self) -> Iterator[Point]:
        options, layouts = self.options, self.layouts
        for name, size in self.space.sizes.items():
            most = (size.most - 1) * _FULL_GROWTH + 1
            yield from (self.resize(name, n) for n in (*make_ladder(size, min(most, _LONG)), most))
            yield from self._cover_long_axis(name, min(size.most, _LONG))
        yield from self._cover_pairs("full", layouts, main_layouts=len(layouts))
        for point in self.cover(options | layouts, "full bulk"):
            yield self.grow(point, self.space.bulk // 4, multiple=8)
        if "every" in self.space.values and self.dtype in PATTERNS["every"].dtypes:
            yield self.grow_for_pattern({"values": "every"})
        yield from self._grow_all_sizes(self.space.bulk * _FULL_GROWTH)
        yield from stack_triggers(self, "full", 4, {}, self._gradient_mix)

    @property
    def _gradient_mix(self) -> list[str]:
        """Gradient modes to deal from. One in five is off, since inference has its own kernels."""
        return [ON] * 4 + [OFF] * bool(self.grad_arguments)

    def _list_size_classes(self) -> dict[str, Sequence[Any]]:
        """Return degenerate, odd and aligned sizes, to be crossed with options and layouts."""
        classes: dict[str, Sequence[Any]] = {}
        for name, size in self.space.sizes.items():
            # A dimension with a short ladder is a costly one, such as the steps of a sequence.
            aligned = min(size.most // 8, 8 if size.usual < 8 else 16)
            classes[name] = sorted({max(size.least, 1), size.usual, aligned})
        return classes

    def _cover_long_axis(self, name: str, n: int) -> Iterator[Point]:
        """Try a long dimension under every option value, with mixed and same-sign values."""
        signs = {"values": (ORDINARY, *self.same_sign.values())}
        yield from self.cover(self.options | signs, f"long {name}", self.resize(name, n))
        if "masked" in self.patterns:
            yield self.resize(name, n) | {"values": "masked"}

    def _lengthen_patterns(self, name: str) -> Iterator[Point]:
        """Try each pattern along a dimension that is too long for one block of threads."""
        n = min(self.space.sizes[name].most, _LONG)
        for values in (own for own in self.patterns if PATTERNS[own].elements < _LONG // 4):
            yield self.lengthen({"values": values} | self.small_sizes, name, n)

    def _lengthen_beside_one(self, name: str) -> Iterator[Point]:
        """Try a long dimension beside one of size 1. Kernels for one query or row split it."""
        sizes = self.space.sizes
        long = self.resize(name, min(sizes[name].most, _LONG // 4 + 1))
        yield from (long | {other: 1} for other, size in sizes.items() if size.least <= 1)

    def _cover_patterns(self) -> Iterator[Point]:
        """Try each pattern under every option value, on vectorised and on strided paths."""
        first_layout = next(iter(self.layouts))
        factors = self.options | {first_layout: (CONTIGUOUS, "stepped", "channels_last")}
        for values in self.patterns:
            yield from map(self.grow_for_pattern, self.cover(factors, values, {"values": values}))

    def _grow_all_sizes(self, elements: int) -> Iterator[Point]:
        """Make all dimensions large at once: ragged against every tile, and aligned to it."""
        yield self.grow({}, elements)
        yield self.grow({}, elements // 4, multiple=8)
        for layout in ("channels_last", "transposed"):
            point = dict.fromkeys(self.layouts, layout)
            yield self.grow(point, elements // 8, multiple=8)

    def _cover_pairs(self, key: str, layouts: Factors, main_layouts: int) -> list[Point]:
        """Cover all pairs, but cross the layouts of later operands with the options alone."""
        options = self.options
        minor = set(list(layouts)[main_layouts:]) - {f"@{UPSTREAM}"}

        def crosses(a: str, b: str) -> bool:
            return a in options or b in options or not minor & {a, b}

        return self.cover({**options, **layouts, **self._list_size_classes()}, key, crosses=crosses)
