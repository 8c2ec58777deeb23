"""The space of a user's own call, and the cases that are picked from it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from functools import cached_property
from itertools import chain, islice
from typing import Any

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.given import Given
from opcheck.cases.given_pairs import list_roomy_sizes, pair_changes, pair_rungs, pair_sizes
from opcheck.cases.space import Option, Point, Size, Space
from opcheck.cases.triples import list_rare_views, take_share
from opcheck.cases.views import HALF_ALIGNED, PERMUTED_VIEWS, SLICED_VIEWS, SWAPPED
from opcheck.core.arrays import LARGE_ELEMENTS
from opcheck.core.case import OFF, UPSTREAM, Case

MAX_SIZE = 4097
# The hard input under which each row has its maximum in a place of its own.
DISTINCT = "distinct"
_MAX_RARE_VIEWS = 40
_MAX_FROZEN = 8
# Where a size must be even, the usual ladder leaves only powers of two.
_EVEN_SIZES = (6, 80, 96)
_LONG_SIZES = (4097, 4096, 1024, 256)
# Past the 65,535 blocks of a grid's second axis, and past one chunk of 65,536 tokens.
MANY_ROWS = 2**16 + 33
# The first two are for sizes that cannot afford that. The last is a multiple of 64.
_PAST_13_BITS, _PAST_15_BITS, _PAST_17_BITS = 2**13 + 24, 2**15 + 33, 2**17 + 64
_RUNGS = (_PAST_13_BITS, _PAST_15_BITS, MANY_ROWS, _PAST_17_BITS)
# These have kernels of their own, which split a long axis in their own way.
_LONG_VIEWS = ("channels_last", "transposed")
_MORE_VIEWS = (SWAPPED, *PERMUTED_VIEWS, *SLICED_VIEWS, HALF_ALIGNED)


class Aspect(IntEnum):
    """What a hard option changes. Those of one case are applied in this order."""

    ARGUMENTS = auto()
    CONSTANT = auto()
    VALUES = auto()


class HardOption(Option):
    """Changes to a user's call. Each gets a case of its own, and is kept out of all covers.

    apart: those of `quick`, which tries only the first of a constant that makes a valid call.
    long: those that are tried along long axes too.
    refusable: those on which a kernel may raise, since they go beyond what its user has asked for.
    due: those among them that models meet, so that only a plain refusal is excused.
    costly: those that get one case, at the least sizes.
    """

    def __init__(
        self,
        usual: Any,
        aspect: Aspect,
        apart: Sequence[Any],
        rare: Sequence[Any],
        long: Sequence[Any],
        refusable: Sequence[Any],
        due: Sequence[Any],
        costly: Sequence[Any],
    ) -> None:
        super().__init__(usual, apart=tuple(apart), rare=tuple(rare))
        self.aspect, self.long, self.refusable, self.due = aspect, long, refusable, due
        self.costly = costly


def is_far(size: Size, n: int) -> bool:
    """True for a length far past the ladder's end, and far more than the user has given."""
    return n > 2 * max(size.usual, MAX_SIZE)


class GivenSpace(Space):
    """The space of a user's own call, which may have hard options.

    A kernel may raise on a size of 0, and may plainly refuse one that `is_far`.
    """

    def make_case(self, op: str, dtype: str, point: Point) -> Case | None:
        if (case := super().make_case(op, dtype, point)) is None:
            return None
        params, hard = case.params, list_hard_options(self).items()
        due = [params[n] in option.due for n, option in hard if params[n] in option.refusable]
        due += [
            bool(params[n]) for n, s in self.sizes.items() if not params[n] or is_far(s, params[n])
        ]
        return replace(case, may_refuse=True, must_refuse_plainly=all(due)) if due else case

    def _parse_value(self, name: str, text: str, dtype: str, is_long: bool) -> Any:
        # A few cases lie beyond both ends of a ladder.
        if name in self.sizes and text in (
            "0",
            *(str(self.sizes[name].round_up(n)) for n in _RUNGS),
        ):
            return int(text)
        return super()._parse_value(name, text, dtype, is_long)


class LowBitSpace(GivenSpace):
    """The space of a call on codes. Tensor cores take those in few layouts, so others may raise."""

    def make_case(self, op: str, dtype: str, point: Point) -> Case | None:
        case = super().make_case(op, dtype, point)
        has_views = case and case.layouts.keys() - {UPSTREAM}
        return (
            replace(case, may_refuse=True, must_refuse_plainly=False)
            if case and has_views
            else case
        )


def list_hard_options(space: Space) -> dict[str, HardOption]:
    return {name: o for name, o in space.options.items() if isinstance(o, HardOption)}


def list_long_hard_points(space: Space, with_rare: bool = False) -> list[Point]:
    """List the hard inputs that may need a long axis to show a fault."""
    options = list_hard_options(space).items()
    return [{name: x} for name, o in options for x in o.long if with_rare or x in o.apart]


class GivenCaseGenerator(CaseGenerator):
    """Generates the cases of a user's own call. Captured tensors get fewer than arguments."""

    def quick(self) -> Iterator[Point]:
        yield from super().quick()
        for name, option in list_hard_options(self.space).items():
            points = filter(self.make_case, ({name: value} for value in option.apart))
            yield from islice(points, 1 if option.aspect is Aspect.CONSTANT else None)

    def standard(self) -> Iterator[Point]:
        changes = {aspect: [*self._list_changes(aspect)] for aspect in Aspect}
        yield from chain(*changes.values())
        yield from self._list_upstream_values()
        yield from super().standard()
        yield from list_rare_views(self, _MAX_RARE_VIEWS) if self.layouts else ()
        yield from take_share(
            [{k: view} for k in self.layouts for view in _MORE_VIEWS], self.dtype, _MAX_RARE_VIEWS
        )
        yield from pair_changes(self, *changes.values())
        for name, size in self.space.sizes.items():
            yield from (self.resize(name, n) for n in _EVEN_SIZES if size.allows(n))
            longest = self._find_longest(name)
            yield from (longest | point for point in list_long_hard_points(self.space, True))
            yield from (longest | dict.fromkeys(self.layouts, view) for view in _LONG_VIEWS)
        for name, option in list_hard_options(self.space).items():
            for value in option.costly:
                yield from self._find_first(own | {name: value} for own in self._list_cheap_sizes())
        looped = [name for name, s in self.space.sizes.items() if s.most < MAX_SIZE - s.multiple]
        free = [name for name in self.space.sizes if name not in looped]
        rungs = [point for name in free for point in self._list_rungs(name)]
        yield from rungs
        yield from pair_rungs(self, changes[Aspect.CONSTANT], rungs)
        yield from pair_rungs(self, list_long_hard_points(self.space), rungs)
        for point in pair_sizes(self, free):
            yield point
            yield from self._find_first(point | own for own in self._list_distinct_values())
        for name in looped:  # one such case takes as long as the whole ladder
            yield from self._find_first(
                own | {name: MAX_SIZE} for own in (self.minimum_sizes, self.small_sizes, {})
            )

    def grow(
        self, point: Point, elements: int, multiple: int = 1, most_volume: float = math.inf
    ) -> Point:
        """Stop short of a large case, as where the reference broadcasts its operands."""
        grown = super().grow(point, elements, multiple, most_volume)
        if (
            self._has_become_large(grown)
            and (fewer := super().count_largest(grown) // 2) < elements
        ):
            return self.grow(point, fewer, multiple, most_volume)
        return grown

    def count_largest(self, point: Point) -> int:
        """A large case counts as one, though its operands may be small."""
        return max(super().count_largest(point), LARGE_ELEMENTS * self._has_become_large(point))

    def _has_become_large(self, point: Point) -> bool:
        usual, own = (self.space.build_at(self.dtype, each) for each in ({}, point))
        before, after = (b and any(x.device for x in b.operands.values()) for b in (usual, own))
        return bool(after and not before)

    def _find_first(self, points: Iterable[Point]) -> list[Point]:
        return [*islice(filter(self.make_case, points), 1)]

    def _list_changes(self, aspect: Aspect) -> Iterator[Point]:
        # A larger constant may need larger sizes.
        tries = [{}, *list_roomy_sizes(self)] if aspect is Aspect.CONSTANT else [{}]
        for name, option in list_hard_options(self.space).items():
            for value in (*option.apart, *option.rare) if option.aspect is aspect else ():
                if value not in option.costly:
                    yield from self._find_first({name: value} | sizes for sizes in tries)

    def _list_distinct_values(self) -> list[Point]:
        off = {"gradients": OFF} if self.grad_arguments else {}
        points = list_long_hard_points(self.space, with_rare=True)
        return [p | off for p in points if str(*p.values()).startswith(DISTINCT)]

    def _list_cheap_sizes(self) -> list[Point]:
        """Sizes of 2 come first. At 1, no sample or row can be taken for another."""
        least = self.minimum_sizes
        return [{k: min(n, max(least[k], 2)) for k, n in self.small_sizes.items()}, least]

    def _list_upstream_values(self) -> Iterator[Point]:
        """Loss scaling makes an upstream gradient large, and a mean over a batch makes it tiny."""
        has_float16 = any(
            x.dtype == "float16" for c in self.single_option_cases for x in c.operands.values()
        )
        scaled = () if has_float16 else ("large", "tiny")
        for values in ("zero_rows", *scaled) if self.grad_arguments else ():
            yield {"values": f"{values}.{UPSTREAM}"}

    def _list_rungs(self, name: str) -> Iterator[Point]:
        """Pass the end of a size's ladder: with gradients, and then further without."""
        cheap, off = self._list_cheap_sizes(), {"gradients": OFF} if self.grad_arguments else {}
        lengths = (MANY_ROWS, _PAST_15_BITS, _PAST_13_BITS)
        yield from self._find_first(own | {name: n} for n in lengths for own in cheap)
        yield from self._find_first([cheap[-1] | off | {name: _PAST_17_BITS}])

    def _find_longest(self, name: str) -> Point:
        """Return a valid point with one long size. Inputs may be too large at the very longest."""
        size = self.space.sizes[name]
        lengths = [n for n in _LONG_SIZES if size.allows(n)] or [size.most]
        points = (point for n in lengths for point in (self.resize(name, n), {name: n}))
        return next(filter(self.make_case, points), {})

    @cached_property
    def options(self) -> dict[str, Sequence[Any]]:
        hard = list_hard_options(self.space)
        return {name: values for name, values in super().options.items() if name not in hard}

    @cached_property
    def isolated_options(self) -> list[Point]:
        return [point for point in super().isolated_options if point.keys() <= self.options.keys()]

    @cached_property
    def layouts(self) -> dict[str, Sequence[Any]]:
        """The layouts of arguments alone. A module's kernel may rely on its weights' strides."""
        every = super().layouts
        return {key: views for key, views in every.items() if key[1:] not in self._captured}

    @cached_property
    def grad_arguments(self) -> list[str]:
        """The tensors that gradient modes freeze in turn. Of many parameters, an even sample."""
        every = super().grad_arguments
        captured = [name for name in every if name in self._captured]
        sample = captured[:: math.ceil(len(captured) / _MAX_FROZEN) or 1]
        return [name for name in every if name not in captured or name in sample]

    @cached_property
    def _captured(self) -> set[str]:
        operands = (item for case in self.single_option_cases for item in case.operands.items())
        return {name for name, x in operands if isinstance(x, Given) and x.is_captured}
