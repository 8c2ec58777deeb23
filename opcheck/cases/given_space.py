"""The space of a user's own call, and the cases that are picked from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from opcheck.cases.generate import CaseGenerator
from opcheck.cases.given import Given
from opcheck.cases.space import Option, Point, Space
from opcheck.cases.triples import list_rare_views
from opcheck.core.case import UPSTREAM, Case

_MAX_RARE_VIEWS = 16
_MAX_FROZEN = 8
# Where a size must be even, the usual ladder leaves only powers of two.
_EVEN_SIZES = (6, 80, 96)
_LONG_SIZES = (4097, 4096, 1024, 256)
# Past the 65,535 blocks of a grid's second axis, and past one chunk of 65,536 tokens.
MANY_ROWS = 2**16 + 33
# These have kernels of their own, which split a long axis in their own way.
_LONG_VIEWS = ("channels_last", "transposed")


class HardOption(Option):
    """Changes to a user's call. Each gets a case of its own, and is crossed with no other option.

    long: those that are tried along long axes too.
    refusable: those on which a kernel may raise, since they go beyond what its user has asked for.
    are_alternatives: only the first that makes a valid call is tried.
    """

    def __init__(
        self,
        usual: Any,
        apart: Sequence[Any],
        long: Sequence[Any] = (),
        refusable: Sequence[Any] | None = None,
        are_alternatives: bool = False,
    ) -> None:
        super().__init__(usual, apart=tuple(apart))
        self.long, self.refusable = long, apart if refusable is None else refusable
        self.are_alternatives = are_alternatives


class GivenSpace(Space):
    """The space of a user's own call, which may have hard options.

    A kernel may raise on `MANY_ROWS`, if that is far more than its user has given it.
    """

    def make_case(self, op: str, dtype: str, point: Point) -> Case | None:
        case = super().make_case(op, dtype, point)
        hard = list_hard_options(self).items()
        if case and (
            any(case.params[name] in option.refusable for name, option in hard)
            or any(case.params[n] >= MANY_ROWS > 2 * s.usual for n, s in self.sizes.items())
        ):
            return replace(case, may_refuse=True)
        return case


class LowBitSpace(GivenSpace):
    """The space of a call on codes. Tensor cores take those in few layouts, so others may raise."""

    def make_case(self, op: str, dtype: str, point: Point) -> Case | None:
        case = super().make_case(op, dtype, point)
        return replace(case, may_refuse=True) if case and case.layouts.keys() - {UPSTREAM} else case


def list_hard_options(space: Space) -> dict[str, HardOption]:
    return {name: o for name, o in space.options.items() if isinstance(o, HardOption)}


def list_long_hard_points(space: Space) -> list[Point]:
    """List the hard inputs that may need a long axis to show a fault."""
    return [{name: value} for name, o in list_hard_options(space).items() for value in o.long]


class GivenCaseGenerator(CaseGenerator):
    """Generates the cases of a user's own call. Captured tensors get fewer than arguments."""

    def quick(self) -> Iterator[Point]:
        yield from super().quick()
        for name, option in list_hard_options(self.space).items():
            points = filter(self.make_case, ({name: value} for value in option.apart))
            yield from islice(points, 1 if option.are_alternatives else None)

    def standard(self) -> Iterator[Point]:
        yield from super().standard()
        yield from list_rare_views(self, _MAX_RARE_VIEWS) if self.layouts else ()
        for name, size in self.space.sizes.items():
            yield from (self.resize(name, n) for n in _EVEN_SIZES if size.allows(n))
            longest = self._find_longest(name)
            yield from (longest | point for point in list_long_hard_points(self.space))
            yield from (longest | dict.fromkeys(self.layouts, view) for view in _LONG_VIEWS)
            if size.most > _LONG_SIZES[-1]:
                many = (own | {name: MANY_ROWS} for own in (self.small_sizes, self.minimum_sizes))
                yield from islice(filter(self.make_case, many), 1)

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
