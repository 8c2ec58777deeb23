"""Finds a smaller version of a large call that the reference, the kernel and the data all take.

A version maps the names of sizes to shorter lengths. Without a factory, a size is all axes of one
length.

Without a product or a convolution, leading axes are cut first and last axes after them. With one,
batch axes go first, and a last axis of up to 256 stays, since it is often a head's width. No cut is
made that changes a weight or a stated length, or that spoils offsets, groups or probabilities.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from torch import Tensor

from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.dry_runs import MANY_CALLS, DryRun
from opcheck.api.torch.hard_values import is_normalised
from opcheck.api.torch.indices import list_extents
from opcheck.cases.large_calls import list_cut_lengths
from opcheck.core.arrays import LARGE_ELEMENTS
from opcheck.core.case import Arguments
from opcheck.core.dtypes import INDEX_DTYPES
from opcheck.core.torch.array import to_tensor

Lengths = Mapping[str, int]

# Cutting a long recurrence ends at this many ATen calls.
_FEW_CALLS = 300
# Cutting ends at this many elements, where the host judges a case in a fraction of a second.
_FEW_ELEMENTS = 2**16
# Kernels for products may rely on whole tiles of this size. No width up to it is cut.
_TILE = 256
# More whole numbers than this are packed weights, whose order is not worth a sort.
_MAX_SORTED = 2**22


def is_costly(run: DryRun) -> bool:
    """True if a call is too costly to run all of its cases at the given size."""
    return run.largest > LARGE_ELEMENTS or count_calls(run) > MANY_CALLS


def count_calls(run: DryRun) -> int:
    return run.seen.total()


class VersionSearch:
    """Cuts the axes of one call, from those that a kernel is least likely to rely on.

    named: the sizes that the user has said may vary.
    constants: the call's arguments that are no tensors. One of them may state a length.
    kernel_takes: false if the kernel raises on these arguments.
    """

    def __init__(
        self,
        reference: TorchReference,
        named: Collection[str],
        constants: Iterable[object],
        kernel_takes: Callable[[Arguments], bool],
    ) -> None:
        self._reference, self._named, self._kernel_takes = reference, named, kernel_takes
        self._numbers = {n for n in constants if type(n) is int}
        self._arguments = {name: x for name, x in reference.tensors.items() if not x.is_captured}
        self._shapes = [x.shape for x in self._arguments.values()]
        free = (x.shape[:-1] if x.keeps_width else x.shape for x in self._arguments.values())
        self._sizes = self._name(n for shape in free for n in shape) | set(named)
        self._verdicts: dict[frozenset[tuple[str, int]], DryRun | None] = {}

    def find_version(self) -> Lengths:
        """Return the first version that is cheap, or else the smallest. It may cut nothing."""
        version: Lengths = {}
        run = self._reference.first_run
        for group, tile, goal in self._list_stages():
            for name in self._sort(group):
                if run.largest > goal:
                    version, run = self._cut(version, name, tile, group) or (version, run)
        for tile, name in product((32, 16, 8), self._sort(self._sizes)):
            # Only the axis that the reference loops over is cut to less than a tile.
            cut = count_calls(run) > _FEW_CALLS and self._cut(version, name, tile, ())
            if cut and count_calls(cut[1]) < count_calls(run):
                version, run = cut
        return version

    def keeps_data_valid(self, version: Lengths) -> bool:
        """False if the cuts break what a kernel may assume of offsets, indices or probabilities."""
        return (
            not version
            or bool(self._reference.factory)
            or self._given_facts <= self._list_facts(version)
        )

    @cached_property
    def _given_facts(self) -> set[tuple[object, ...]]:
        return self._list_facts({})

    def _name(self, lengths: Iterable[int]) -> set[str]:
        wanted = set(lengths)
        return {name for name, n in self._reference.sizes.items() if n in wanted}

    def _sort(self, names: Collection[str]) -> list[str]:
        """Put the longest sizes first, and equal ones in the order of their declaration."""
        sizes = self._reference.sizes
        return sorted(filter(names.__contains__, sizes), key=lambda name: -sizes[name])

    def _list_stages(self) -> Iterator[tuple[set[str], int, int]]:
        """Yield sizes, the tile to cut them to, and the tensor size that makes that needless."""
        named, sizes = set(self._named), self._reference.sizes
        # Ladders lengthen the named sizes again, so with those the other axes are cut further.
        few = _FEW_ELEMENTS // 4 if named else _FEW_ELEMENTS
        free, arguments = self._sizes - named, self._arguments.values()
        widths = free & self._name(
            x.shape[-1] for x in arguments if x.ndim > 1 and not x.keeps_width
        )
        leading, wide = free - widths, {name for name in widths if sizes[name] > _TILE}
        yield named, _TILE // 2, few
        if self._reference.has_products:
            rows = self._name(s[-2] for s in self._shapes if len(s) > 1)
            batches = {name for name in leading - rows if sizes[name] < _TILE}
            yield batches, 2, few
            for tile in (_TILE, _TILE // 2):
                yield from ((leading, tile, few), (wide, tile, few))
            yield batches & self._name(s[0] for s in self._shapes if s), 1, 2 * few
        else:
            yield from ((leading, tile, few) for tile in (_TILE // 2, 16, 4, 2))
            yield from ((wide, tile, 2 * few) for tile in (16 * _TILE, 4 * _TILE, _TILE))
        yield from ((named, tile, few // 4) for tile in (32, 8))

    def _cut(
        self, version: Lengths, name: str, tile: int, group: Collection[str]
    ) -> tuple[Lengths, DryRun] | None:
        cuts = _list_cuts(self._reference.sizes, version, name, tile, group)
        rounded = (
            {k: n + -n % self._reference.multiples.get(k, 1) for k, n in c.items()} for c in cuts
        )
        tried = ((each, self._try_version(each)) for each in rounded)
        return next(((each, run) for each, run in tried if run), None)

    def _try_version(self, version: Lengths) -> DryRun | None:
        if (key := frozenset(version.items())) not in self._verdicts:
            reference, run = self._reference, None
            if self.keeps_data_valid(version):
                run = reference.try_sizes(reference.dtype, version)
            # The kernel comes last, so that it never sees inputs that the reference refuses.
            is_sound = run is not None and run.fits >= reference.first_run.fits
            is_taken = is_sound and self._kernel_takes(self._make_arguments(version))
            self._verdicts[key] = run if is_taken else None
        return self._verdicts[key]

    def _make_arguments(self, version: Lengths) -> Arguments:
        return self._reference.make_arguments(self._reference.dtype, version)

    def _list_facts(self, version: Lengths) -> set[tuple[object, ...]]:
        """List what holds for the arguments in a version, in terms that suit every version."""
        operands = self._make_arguments(version)
        extents = list_extents(x.shape for x in operands.values())
        given = list_extents(x.shape for x in self._reference.tensors.values())
        # The kernel may trust a number such as max_seqlen, which the reference ignores.
        facts: set[tuple[object, ...]] = {e for e in enumerate(extents) if e[1] in self._numbers}
        for name, x in self._arguments.items():
            if is_normalised(to_tensor(x.source)):
                facts.add((name, "is normalised over", operands[name].shape[-1]))
            elif x.dtype in INDEX_DTYPES and x.size and not x.holds_codes:
                bound = min((n for n in given if n > x.source.max()), default=None)
                limits = [now for now, n in zip(extents, given, strict=True) if n == bound]
                prepare: Any = operands[name].prepare
                found = _describe_indices(to_tensor(prepare()).flatten(), extents, limits)
                facts |= {(name, fact) for fact in found}
        return facts


def _list_cuts(
    given: Lengths, version: Lengths, name: str, tile: int, group: Collection[str]
) -> Iterator[Lengths]:
    """Yield the version with one size cut to ever longer lengths, alone and with its multiples.

    A reference may fix the ratio of two lengths, as that of query heads to key heads.
    """
    n, now = given[name], {**given, **version}
    ratios = {m: given[m] // n for m in group if m != name and given[m] % n == 0}
    for length in list_cut_lengths(now[name], tile):
        yield {**version, name: length}
        if all(ratio * length <= now[m] for m, ratio in ratios.items()):
            yield {**version, name: length, **{m: ratio * length for m, ratio in ratios.items()}}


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
