"""Chooses the long cases: which sizes get which lengths, under which options."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, cycle, islice, zip_longest
from typing import NamedTuple

from opcheck.cases.points import PointBuilder
from opcheck.cases.space import Point, Size
from opcheck.cases.stretching import LIMITS, Stretch, find_period, shorten_case
from opcheck.checks.stretches import count_elements, find_stretches
from opcheck.core.case import OFF, ON, Case
from opcheck.core.dtypes import HALF_DTYPES
from opcheck.reference.definition import OPS, Op
from opcheck.reference.evaluation import Evaluation

# Far enough past a limit that whole blocks lie beyond it, and odd.
_PAST = 1061
_PAST_12_BITS, _PAST_15_BITS, _PAST_16_BITS, _PAST_22_BITS, _PAST_24_BITS = (
    2**k + _PAST for k in (12, 15, 16, 22, 24)
)
# This one is a multiple of 64.
_PAST_17_BITS = 2**17 + 1088
# A path may be meant for the lengths between two limits, or miscount at exactly 2**16.
_RUNGS = (_PAST_15_BITS, 2**16, _PAST_16_BITS, _PAST_17_BITS)
# A length at which to measure how the operands grow.
_SAMPLE = 1024
# At `standard`: the dtypes that pass 2**24, and how many stretched and direct cases each dtype has.
_TOP_DTYPES = ("float32", "bfloat16")
_STRETCHED, _DIRECT, _DIRECT_PER_SIZE = 28, 2, 4
# Those that only pass 2**12 cost far less.
_SHORTER_DIRECT = 8
# At `full`, so many more points of each size pass 2**24.
_TOP_OPTIONS = 4
# Libraries loop over the samples or the groups of a convolution, and over the steps of a scan.
_STRETCHED_IF_SLOW, _SLOW_FAMILIES = 10, ("convolution",)
# Elements in the largest tensor of a stretched case and of a direct one, with gradients and
# without, and in all operands of one past 2**24.
_MAX_STRETCHED, _MAX_DIRECT, _MAX_DIRECT_FORWARD, _MAX_TOP = 9 << 18, 5 << 15, 9 << 16, 9 << 22
# Beyond this in all operands, even the search for a stretch is slow.
_MAX_TRIED = 2**18
# Spaces declare less than these where the reference or the kernels are slow.
_DIRECT_BULK, _TOP_BULK = 2**13, 2**15
_VECTOR = 8


def list_cases(op: Op, dtype: str, level: str) -> list[Case]:
    if level == "quick" or op.space.is_given:
        return []
    return _list_cached(op, dtype, level == "full")


@lru_cache(maxsize=2048)
def _list_cached(op: Op, dtype: str, is_full: bool) -> list[Case]:
    if op.spec.is_block:
        return list(_Chooser(op.space, dtype, op, is_full).list_block_cases())
    cases = [*_Chooser(op.space, dtype, op, False).list_cases()]
    cases += _Chooser(op.space, dtype, op, True).list_cases() if is_full else ()
    return list({case.id: case for case in cases}.values())


def is_unbounded(size: Size) -> bool:
    """False for a size whose ladder is short, as a head's width or a number of experts is."""
    return size.most > 1024


def has_room_for_reference(op: Op, case: Case) -> bool:
    """True if a long case can be judged directly."""
    name = str(case.long)
    if case.params[name] <= op.space.sizes[name].most:
        return True
    most = _MAX_DIRECT if case.grad_operands else _MAX_DIRECT_FORWARD
    is_linear = _is_linear(op, name) and not _has_square_scores(op, case)
    return is_linear and max(x.size for x in case.operands.values()) <= most


def _has_square_scores(op: Op, case: Case) -> bool:
    """True if a size other than the batch makes both the queries and the keys of attention long."""
    scores, name = op.space.attends, str(case.long)
    if not scores or name == next(iter(op.space.sizes)):
        return False
    shapes = (case.operands[each].shape for each in (scores.query, scores.key))
    return all(max(shape[:-1]) >= case.params[name] for shape in shapes)


def _is_linear(op: Op, name: str) -> bool:
    """True if the reference's cost is low and linear in a size. A user's may be quadratic."""
    space = op.space
    return (
        op.spec.name in OPS
        and not op.spec.is_block
        and space.bulk >= _DIRECT_BULK
        and space.sizes[name].most > 256
    )


class _Fit(NamedTuple):
    """A point's first stretch, and the elements that each entry adds to its largest tensor."""

    stretch: Stretch
    elements: float


@dataclass(frozen=True)
class _Chooser(PointBuilder):
    """Tries points at a short length first, since some spaces take seconds to build a long one."""

    op: Op
    is_full: bool

    @property
    def _is_slow(self) -> bool:
        is_slow = self.op.spec.family in _SLOW_FAMILIES or self.space.bulk < _DIRECT_BULK
        return is_slow and not self.is_full

    def list_cases(self) -> Iterator[Case]:
        sizes = self.space.sizes
        # With one option changed, the usual operands are there too, and their gradients.
        singles = [{name: value} for name, own in self.options.items() for value in own[1:]]
        points = [*self.option_cover, *(p for p in singles if p not in self.option_cover)]
        count = 2 * (len(points) + len(_RUNGS))
        if not self.is_full:
            share = (_STRETCHED_IF_SLOW if self._is_slow else _STRETCHED) // (len(sizes) + 1)
            count = min(count // 2, max(share, 1))
        direct: list[list[Case]] = []
        tops: dict[str, Case | None] = {}
        deck = cycle(points)
        for turn, name in enumerate(sizes):
            unfit: list[Point] = []
            # The first size is mostly the batch, which models make longest.
            own = count if turn else min(2 * count, max(count, len(points) + len(_RUNGS)))
            found = [*islice(self._list_stretched(name, deck, turn, unfit), own)]
            for index, (case, stretch) in enumerate(found):
                is_cheap = max(x.size for x in case.operands.values()) <= _MAX_STRETCHED
                is_likely = is_unbounded(sizes[name]) or not stretch.is_spread
                if index == 0 or (is_likely and (is_cheap or self.is_full)):
                    yield case
                kind = "indices" if stretch.indices else "sums" if stretch.is_spread else "elements"
                key = f"{kind} {name} {min(index, _TOP_OPTIONS)}" if self.is_full else kind
                if key not in tops and self._wants_top(kind, name):
                    tops[key] = self._make_top(case, kind, is_narrow=self.is_full and index > 0)
            if found and found[0][1].is_spread:
                yield from self._list_three_levels(name)
            others = [] if found else self.option_cover
            direct.append([*islice(self._list_direct(name, unfit + others), _DIRECT_PER_SIZE)])
            if self.is_primary_dtype and {} in unfit:
                yield from islice(self._list_direct(name, self._find_longer_axes(name)), 1)
        yield from chain(*direct) if self.is_full else self._take_turns(direct)
        chosen = [top for _, top in sorted(tops.items(), reverse=True) if top]
        yield from chosen if self.is_full or self.is_primary_dtype else chosen[:1]

    def _list_three_levels(self, name: str) -> Iterator[Case]:
        """Yield two rows of over 2,048 blocks of 2,048, whose partial sums need a third pass."""
        is_due = self.is_primary_dtype and self.space.sizes[name].most > LIMITS[1]
        point = dict.fromkeys(self.space.sizes, 2)
        if is_due and (found := self._make_stretched(point, name, _PAST_22_BITS, _MAX_TOP / 4)):
            yield found[0]

    def list_block_cases(self) -> Iterator[Case]:
        """Lengthen a block's first size, for what fusion adds to the faults of its ops.

        A block has a limit on its elements, so the largest ones get no case.
        """
        for name in list(self.space.sizes)[: self.is_full or self.dtype in _TOP_DTYPES]:
            modes = {option: values[-1] for option, values in self.options.items()}
            # A compiler fuses more where no backward pass needs the inner results.
            gradients = (OFF, ON) if self.is_primary_dtype else (ON, OFF)
            for length, mode in zip((_PAST_15_BITS, _PAST_16_BITS), gradients, strict=True):
                point = self.small_sizes | modes | {"gradients": mode}
                if stretched := self._make_stretched(point, name, length, _MAX_STRETCHED):
                    yield stretched[0]

    def _list_stretched(
        self, name: str, deck: Iterator[Point], turn: int, unfit: list[Point]
    ) -> Iterator[tuple[Case, Stretch]]:
        """Yield the usual options past 2**16 and 2**15, and then other options and layouts.

        unfit: gains the points that cannot be stretched.
        """
        # Such as a loss that is not reduced, or a norm in inference.
        independent = self.space.batching[1] if self.space.batching else {}
        high = [_PAST_16_BITS] if self._is_slow else [_PAST_17_BITS, _PAST_16_BITS]
        # Most options come past 2**16, where they also meet every limit below.
        lengths = chain([_PAST_15_BITS, high[0], 2**16], cycle(high[::-1]))
        tries = len(self.option_cover) + 1 if is_unbounded(self.space.sizes[name]) else 3
        options: Point = {}
        found, misses, length = 0, 0, _PAST_16_BITS
        while misses < tries:
            point = self._vary(options | self.small_sizes, name, length, found + turn)
            misses += 1
            for each in [point] if point | independent == point else [point, point | independent]:
                if stretched := self._make_stretched(each, name, length, _MAX_STRETCHED):
                    yield stretched
                    found, misses, length = found + 1, 0, next(lengths)
                    break
                unfit.append(options)
            options = next(deck) if found != 1 or misses else options

    def _vary(self, point: Point, name: str, length: int, index: int) -> Point:
        """Give some points whole vectors along the last size, no gradients, or another layout."""
        sizes = self.space.sizes
        for last in [other for other in sizes if other != name and length % _VECTOR == 0][-1:]:
            width = math.lcm(_VECTOR, sizes[last].step)
            point = point | ({last: width} if sizes[last].allows(width) else {})
        if index % 7 == 4 and self.grad_arguments:  # inference has kernels of its own
            point = point | {"gradients": OFF}
        if index % 4 < 3:
            return point
        has_channels = max(map(len, self.list_shapes(point)), default=0) > 3
        return point | dict.fromkeys(
            self.layouts, "channels_last" if has_channels else "transposed"
        )

    def _make_stretched(
        self, point: Point, name: str, length: int, most: float
    ) -> tuple[Case, Stretch] | None:
        """Make the case, if a stretch fits. Sizes shrink while a tensor has over `most`."""
        fit = self._try_stretch(point, name)
        for smaller in (self.small_sizes, self.minimum_sizes):
            for other in (other for other in self.space.sizes if other != name):
                is_smaller = smaller[other] < point.get(other, math.inf)
                if fit and fit.elements * length > most and is_smaller:
                    fit = self._try_stretch(point := point | {other: smaller[other]}, name)
        if not fit or fit.elements * length > 4 * most:
            return None
        case = self._make_long(point, name, length)
        stretches = case and find_stretches(self._evaluate_short(case), case)
        return (case, stretches[0]) if case and stretches else None

    def _try_stretch(self, point: Point, name: str) -> _Fit | None:
        length = 4 * find_period(self.space.sizes[name])
        is_used = self.list_shapes(point) != self.list_shapes(point | {name: length})
        case = self._make_long(point, name, length)
        if not (case and is_used and not shorten_case(self.space, case).long):
            return None
        if sum(operand.size for operand in case.operands.values()) > _MAX_TRIED:
            return None
        short = self._evaluate_short(case)
        stretches = find_stretches(short, case)
        return (
            _Fit(stretches[0], count_elements(short, stretches[0]) / length) if stretches else None
        )

    def _list_direct(self, name: str, points: list[Point]) -> Iterator[Case]:
        """Yield cases that the reference runs whole, with the other sizes at their least."""
        size = self.space.sizes[name]
        if size.most > LIMITS[1] or not _is_linear(self.op, name):  # some ladders go that far
            return
        length = _PAST_16_BITS if is_unbounded(size) else _PAST_12_BITS

        def count(point: Point) -> float:
            return self.count_largest(point | {name: _SAMPLE}) / _SAMPLE * length

        least = [p | self.minimum_sizes for i, p in enumerate(points) if p not in points[:i]]
        used = [p for p in least if self.list_shapes(p) != self.list_shapes(p | {name: _SAMPLE})]
        for point in sorted(used, key=lambda point: count(point) > _MAX_DIRECT):
            case = count(point) <= _MAX_DIRECT_FORWARD and self._make_long(point, name, length)
            forms = (case, case.without_gradients()) if case else ()
            yield from islice((c for c in forms if has_room_for_reference(self.op, c)), 1)

    def _find_longer_axes(self, name: str) -> list[Point]:
        """List options under which one more axis grows as far as a size, as a cache's pages do."""

        def count_long_axes(point: Point) -> list[int]:
            shapes = self.list_shapes(point | self.minimum_sizes | {name: _SAMPLE})
            return [sum(n >= _SAMPLE for n in shape) for shape in shapes]

        usual = count_long_axes({})
        singles = ({option: value} for option, own in self.options.items() for value in own[1:])
        counts = ((point, count_long_axes(point)) for point in singles)
        # Without gaps, the errors of a quotient that wraps round and of its remainder cancel.
        gaps = dict.fromkeys(self.layouts, "stepped_first")
        return [p | gaps for p, own in counts if len(own) == len(usual) and sum(own) > sum(usual)]

    def _take_turns(self, by_size: list[list[Case]]) -> list[Case]:
        """Choose a few, and others in each dtype: the innermost size first, and usual options."""
        direct = [case for row in zip_longest(*by_size[::-1]) for case in row if case]
        dtypes = sorted(self.op.spec.dtypes, key=lambda dtype: dtype != "float32")
        turn = dtypes.index(self.dtype) if self.dtype in dtypes else 0
        longer = [case for case in direct if case.params[str(case.long)] > LIMITS[0]]
        shorter = [case for case in direct if case not in longer]
        return [
            case
            for cases, count in ((longer, _DIRECT), (shorter, _SHORTER_DIRECT))
            for case in islice(cycle(cases), turn * count, turn * count + min(count, len(cases)))
        ]

    def _wants_top(self, kind: str, name: str) -> bool:
        if kind == "elements":
            is_quick = self.space.bulk >= _TOP_BULK and not self._is_slow
        elif not is_unbounded(self.space.sizes[name]):
            return False
        else:
            is_quick = kind == "indices"
        return self.is_full or (is_quick and self.dtype in _TOP_DTYPES)

    def _make_top(self, case: Case, kind: str, is_narrow: bool) -> Case | None:
        """Pass 2**24 in a tensor's elements if the size repeats, and else in its own length.

        is_narrow: the other sizes are small, so that there are millions of rows.
        """
        name, point = str(case.long), {key: case.params[key] for key in self.space.options}
        point |= self.small_sizes if is_narrow else {}
        if kind == "elements" and (fit := self._try_stretch(point, name)):
            length = int(LIMITS[-1] / fit.elements) + _PAST | 1
            found = self._make_stretched(point, name, length, math.inf)
        else:
            found = self._make_stretched(
                point | self.small_sizes, name, _PAST_24_BITS, _MAX_TOP / 2
            )
        if not found or (elements := sum(x.size for x in found[0].operands.values())) > _MAX_TOP:
            return None
        takes_much_memory = elements > _MAX_TOP / 2 and self.dtype not in HALF_DTYPES
        return found[0].without_gradients() if takes_much_memory else found[0]

    def _make_long(self, point: Point, name: str, length: int) -> Case | None:
        point = point | {name: length, "long": name}
        return self.space.make_case(self.op.spec.name, self.dtype, point)

    def _evaluate_short(self, case: Case) -> Evaluation:
        return Evaluation(self.op, shorten_case(self.space, case), 0)
