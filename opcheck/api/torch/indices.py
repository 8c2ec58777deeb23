"""What a user's whole numbers say of the other arguments, which other sizes must keep true."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

from torch import Tensor

from opcheck.cases.given import Given
from opcheck.core.arrays import Shape
from opcheck.core.dtypes import INDEX_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.torch.array import to_tensor

# Takes a tensor's values, and the shapes of all tensors by name.
Rule = Callable[[Tensor, Mapping[str, Shape]], bool]

# With a repeated index, the result of these depends on the order of the writes.
_SCATTERS = ("scatter", "index_put", "index_copy", "put")
CUSTOM = "::"
# These read through an invalid index and do not raise, so they cannot be asked which are valid.
TRUSTS_INDICES = (
    rf"{CUSTOM}|ctc_loss|embedding_bag|unpool|margin_loss|(\b|_)lu_|ldl_|segment_reduce"
    "|repeat_interleave"
)
_HOLDS_OFFSETS = "holds offsets that end at"


def list_extents(shapes: Iterable[Shape]) -> list[int]:
    """List what an index or a count may refer to: each axis, and leading axes taken as one."""
    return [n for shape in shapes for n in (*shape, *accumulate(shape, mul))]


def read_values(operand: Operand) -> Tensor:
    """Return an operand's values. They may be the user's own, and must not be written."""
    prepare: Any = operand.prepare
    return to_tensor(prepare())


def is_index(x: Given) -> bool:
    is_free = not (x.is_captured or x.updated)
    return x.dtype in INDEX_DTYPES and x.size > 0 and is_free and not x.holds_codes


class IndexRules:
    """The rules that a call's offsets, counts, slots and page tables follow.

    A reference that slices takes any offset, so it cannot be left to refuse the invalid ones.

    seen: the reference's ATen calls.
    """

    def __init__(self, tensors: Mapping[str, Given], seen: Collection[str]) -> None:
        self._tensors, self._scatters = tensors, any(name in seen for name in _SCATTERS)
        self._shapes = {name: x.shape for name, x in tensors.items()}
        self._rules = [
            (name, *rule)
            for name, x in tensors.items()
            if is_index(x)
            for rule in self._infer(name)
        ]

    def find_broken(self, operands: Mapping[str, Operand]) -> str | None:
        """Describe a rule that these operands break, if there is one."""
        shapes = {name: operands[name].shape for name in self._shapes}
        for name, words, holds in self._rules if shapes != self._shapes else ():
            if not holds(read_values(operands[name]).flatten(), shapes):
                return f"{name} {words}"
        return None

    def has_structure(self, name: str) -> bool:
        """True for offsets, counts, lengths of pages and sorted groups, unlike free indices."""
        values = read_values(self._tensors[name]).flatten()
        is_grouped = len(values) > 4 and _are_sorted(values) and not _are_distinct(values)
        return is_grouped or any(n == name and r is not _are_distinct for n, _, r in self._rules)

    def may_repeat(self, name: str) -> bool:
        """True for free indices that have repeats as they are given, and that nothing scatters."""
        is_distinct = _are_distinct(read_values(self._tensors[name]).flatten())
        return not (is_distinct or self._scatters or self.has_structure(name))

    def list_offsets(self) -> list[str]:
        """Name the offsets, unless there are other whole numbers, which may depend on them."""
        names = [name for name, words, _ in self._rules if words.startswith(_HOLDS_OFFSETS)]
        whole = [n for n, x in self._tensors.items() if x.dtype in INDEX_DTYPES and x.ndim]
        return names if all(n in names or self._tensors[n].holds_codes for n in whole) else []

    def _infer(self, name: str) -> Iterator[tuple[str, Rule]]:
        own, shapes = self._tensors[name], self._shapes
        values = read_values(own).flatten()
        if self._scatters and len(values) > 1 and _are_distinct(values):
            yield "holds no index twice", _are_distinct
        if own.ndim != 1 or values.min() < 0:
            return
        most = int(values.max())
        others = {key: shape for key, shape in shapes.items() if key != name}
        extents = list_extents(others.values())

        def list_matches(n: int, now: Mapping[str, Shape]) -> list[int]:
            pairs = zip(extents, list_extents(now[key] for key in others), strict=True)
            return [after for before, after in pairs if before == n]

        # They are labels or lengths if a tensor has an axis for them, and one that they fit.
        is_per_row = any(s[1:] and s[0] == own.size and max(s[1:]) >= most for s in others.values())
        may_be_offsets = not is_per_row or (values[0] == 0 and len(values) > 2)
        if len(values) > 1:
            if may_be_offsets and most in extents and _are_sorted(values):
                yield (
                    f"{_HOLDS_OFFSETS} {most}",
                    partial(_ends_at, partial(list_matches, most)),
                )
            elif not is_per_row and (total := int(values.sum())) in extents:
                yield (
                    f"holds counts that add up to {total}",
                    partial(_adds_up, partial(list_matches, total)),
                )
        for key, table in self._tensors.items():
            if is_index(table) and table.ndim == 2 and table.shape[0] == own.size:
                yield from self._infer_paging(key, most)

    def _infer_paging(self, table: str, most: int) -> Iterator[tuple[str, Rule]]:
        """Yield the rule that lengths fit the pages of a table, if some axis may be the page."""
        shapes, pages = self._shapes, self._shapes[table][1]
        last = int(read_values(self._tensors[table]).max())
        choices = [
            (shape[axis], key, axis)
            for key, shape in shapes.items()
            for axis in range(1, len(shape))
            if self._tensors[key].dtype not in (*INDEX_DTYPES, "bool")
            if shape[0] > last and pages * shape[axis] >= most
        ]
        if choices and most > pages:
            _, key, axis = min(choices)
            words = f"holds lengths that must fit the pages in {table}"
            yield words, lambda values, now: int(values.max()) <= now[table][1] * now[key][axis]


def _are_distinct(values: Tensor, *_: object) -> bool:
    used = values[values >= 0]
    return len(used.unique()) == len(used)


def _are_sorted(values: Tensor) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _ends_at(list_ends: Callable[..., list[int]], values: Tensor, shapes: object) -> bool:
    return _are_sorted(values) and int(values[-1]) in list_ends(shapes)


def _adds_up(list_totals: Callable[..., list[int]], values: Tensor, shapes: object) -> bool:
    return int(values.sum()) in list_totals(shapes)
