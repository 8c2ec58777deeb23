"""Finds a smaller version of a large call that the reference, the kernel and the data all take.

A version maps lengths of the user's axes to shorter ones. All axes of one length are cut together.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, product
from operator import mul
from typing import Any

from torch import Tensor

from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.dry_runs import MANY_CALLS, DryRun
from opcheck.cases.given import Given
from opcheck.cases.large_calls import list_cut_lengths
from opcheck.core.arrays import LARGE_ELEMENTS, Shape
from opcheck.core.dtypes import INDEX_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.torch.array import to_tensor

Lengths = Mapping[int, int]

# Cutting a long recurrence ends at this many ATen calls.
_FEW_CALLS = 300
# Cutting ends at this many elements, where the host judges a case in a fraction of a second.
_FEW_ELEMENTS = 2**16
# Kernels for products may rely on whole tiles of this size. No width up to it is cut.
_TILE = 256
# How far a row of probabilities may be from adding up to 1, in the coarsest dtype.
_SUM_TOLERANCE = 0.02
# More whole numbers than this are packed weights, whose order is not worth a sort.
_MAX_SORTED = 2**22


def is_costly(run: DryRun) -> bool:
    """True if a call is too costly to run all of its cases at the given size."""
    return run.largest > LARGE_ELEMENTS or count_calls(run) > MANY_CALLS


def count_calls(run: DryRun) -> int:
    return run.seen.total()


class VersionSearch:
    """Cuts the axes of one call, from those that a kernel is least likely to rely on.

    named: the lengths that the user has said may vary.
    constants: the call's arguments that are no tensors. One of them may state a length.
    kernel_takes: false if the kernel raises on these operands.
    """

    def __init__(
        self,
        reference: TorchReference,
        named: Collection[int],
        constants: Iterable[object],
        kernel_takes: Callable[[Mapping[str, Operand]], bool],
    ) -> None:
        self._reference, self._named, self._kernel_takes = reference, named, kernel_takes
        self._numbers = {n for n in constants if type(n) is int}
        self._arguments = {name: x for name, x in reference.tensors.items() if not x.is_captured}
        self._shapes = [x.shape for x in self._arguments.values()]
        self._lengths = {
            n
            for x in self._arguments.values()
            for n in (x.shape[:-1] if x.keeps_width else x.shape)
        }
        self._verdicts: dict[frozenset[tuple[int, int]], DryRun | None] = {}

    def find_version(self) -> Lengths:
        """Return the first version that is cheap, or else the smallest. It may cut nothing."""
        version: Lengths = {}
        run = self._reference.first_run
        for group, tile, goal in self._list_stages():
            for n in sorted(group, reverse=True):
                if run.largest > goal:
                    version, run = self._cut(version, n, tile, group) or (version, run)
        for tile, n in product((32, 16, 8), sorted(self._lengths, reverse=True)):
            # Only the axis that the reference loops over is cut to less than a tile.
            cut = count_calls(run) > _FEW_CALLS and self._cut(version, n, tile, ())
            if cut and count_calls(cut[1]) < count_calls(run):
                version, run = cut
        return version

    def keeps_data_valid(self, version: Lengths) -> bool:
        """False if the cuts break what a kernel may assume of offsets, indices or probabilities."""
        return not version or self._given_facts <= self._list_facts(version)

    @cached_property
    def _given_facts(self) -> set[tuple[object, ...]]:
        return self._list_facts({})

    def _list_stages(self) -> Iterator[tuple[set[int], int, int]]:
        """Yield lengths, the tile to cut them to, and the tensor size that makes that needless."""
        named = set(self._named)
        # Ladders lengthen the named sizes again, so with those the other axes are cut further.
        few = _FEW_ELEMENTS // 4 if named else _FEW_ELEMENTS
        free, arguments = self._lengths - named, self._arguments.values()
        widths = free & {x.shape[-1] for x in arguments if x.ndim > 1 and not x.keeps_width}
        leading, wide = free - widths, {n for n in widths if n > _TILE}
        yield named, _TILE // 2, few
        if self._reference.has_products:
            rows = {s[-2] for s in self._shapes if len(s) > 1}
            batches = {n for n in leading - rows if n < _TILE}
            yield batches, 2, few
            for tile in (_TILE, _TILE // 2):
                yield from ((leading, tile, few), (wide, tile, few))
            yield batches & {s[0] for s in self._shapes if s}, 1, 2 * few
        else:
            yield from ((leading, tile, few) for tile in (_TILE // 2, 16, 4, 2))
            yield from ((wide, tile, 2 * few) for tile in (16 * _TILE, 4 * _TILE, _TILE))
        yield from ((named, tile, few // 4) for tile in (32, 8))

    def _cut(
        self, version: Lengths, n: int, tile: int, group: Collection[int]
    ) -> tuple[Lengths, DryRun] | None:
        tried = ((each, self._try_version(each)) for each in _list_cuts(version, n, tile, group))
        return next(((each, run) for each, run in tried if run), None)

    def _try_version(self, version: Lengths) -> DryRun | None:
        if (key := frozenset(version.items())) not in self._verdicts:
            reference, run = self._reference, None
            if self.keeps_data_valid(version):
                sizes = {name: version.get(n, n) for name, n in reference.sizes.items()}
                run = reference.try_sizes(reference.dtype, sizes)
            # The kernel comes last, so that it never sees inputs that the reference refuses.
            is_sound = run is not None and run.fits >= reference.first_run.fits
            is_taken = is_sound and self._kernel_takes(self._make_operands(version))
            self._verdicts[key] = run if is_taken else None
        return self._verdicts[key]

    def _make_operands(self, version: Lengths) -> dict[str, Operand]:
        return self._reference.make_operands(self._reference.dtype, version)

    def _list_facts(self, version: Lengths) -> set[tuple[object, ...]]:
        """List what holds for the arguments in a version, in terms that suit every version."""
        operands = self._make_operands(version)
        extents = _list_extents(x.shape for x in operands.values())
        given = _list_extents(x.shape for x in self._reference.tensors.values())
        # The kernel may trust a number such as max_seqlen, which the reference ignores.
        facts: set[tuple[object, ...]] = {e for e in enumerate(extents) if e[1] in self._numbers}
        for name, x in self._arguments.items():
            if _is_normalised(x):
                facts.add((name, "is normalised over", operands[name].shape[-1]))
            elif x.dtype in INDEX_DTYPES and x.size:
                bound = min((n for n in given if n > x.source.max()), default=None)
                limits = [now for now, n in zip(extents, given, strict=True) if n == bound]
                prepare: Any = operands[name].prepare
                found = _describe_indices(to_tensor(prepare()).flatten(), extents, limits)
                facts |= {(name, fact) for fact in found}
        return facts


def _list_cuts(version: Lengths, n: int, tile: int, group: Collection[int]) -> Iterator[Lengths]:
    """Yield the version with `n` cut to ever longer lengths, alone and then with its multiples.

    A reference may fix the ratio of two lengths, as that of query heads to key heads.
    """
    multiples = [m for m in sorted(group) if m > n and m % n == 0]
    for length in list_cut_lengths(version.get(n, n), tile):
        yield {**version, n: length}
        if all(m // n * length <= version.get(m, m) for m in multiples):
            yield {**version, n: length, **{m: m // n * length for m in multiples}}


def _list_extents(shapes: Iterable[Shape]) -> list[int]:
    """List what an index or a count may refer to: each axis, and leading axes taken as one."""
    return [n for shape in shapes for n in (*shape, *accumulate(shape, mul))]


def _describe_indices(values: Tensor, extents: Sequence[int], limits: Sequence[int]) -> set[str]:
    """Describe whole numbers that may be labels, offsets, counts or a permutation."""
    least, most, total = int(values.min()), int(values.max()), int(values.sum())
    facts = {"in range": all(most < n for n in limits), "positive": least > 0}
    if len(values) <= _MAX_SORTED:
        facts["ascending"] = bool((values[1:] >= values[:-1]).all())
        facts["distinct"] = len(values.unique()) == len(values)
    facts |= {f"ends at extent {i}": most == n for i, n in enumerate(extents)}
    facts |= {f"adds up to extent {i}": total == n for i, n in enumerate(extents)}
    return {fact for fact, holds in facts.items() if holds}


def _is_normalised(x: Given) -> bool:
    """True if the first row holds probabilities, or their logarithms."""
    if not (x.is_float and x.ndim and x.size):
        return False
    row = to_tensor(x.source)[(0,) * (x.ndim - 1)].float()
    return any(p.min() >= 0 and abs(p.sum() - 1) < _SUM_TOLERANCE for p in (row, row.exp()))
