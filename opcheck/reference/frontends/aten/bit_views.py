"""Views of a tensor's bits as another dtype.

Samples hold values and not bits, so such a view is a copy, which is kept in step with its source.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from opcheck.core.errors import Unmodelled
from opcheck.reference.frontends.aten.codes import find_coding, is_narrow, read_to_round
from opcheck.reference.frontends.aten.operation import Context, Operation
from opcheck.reference.frontends.aten.shadow_storage import (
    PAIRS,
    ShadowStorage,
    lay_out_as,
    view_as,
)
from opcheck.reference.quantising import Coding

_IN_OTHER_STEPS = "Use torch.frexp, torch.round or a cast"
# The least constant that is added to a float32 to round it: it leaves steps of e5m2's subnormals.
_LEAST_ROUNDER = 2**7


class _View(NamedTuple):
    """The source of a copy, and what it takes to make a tensor of the copy's storage."""

    source: Tensor
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def restore(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)


class _Sum(NamedTuple):
    """A tensor plus a constant that rounds it. like: has the sum's strides, and no data."""

    term: Tensor
    constant: float
    like: Tensor


# Each pass has storages of its own, and their entries go with them.
_views = WeakKeyDictionary[UntypedStorage, _View]()
_sums = WeakKeyDictionary[UntypedStorage, _Sum]()


def view_bits(context: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    shadows, like = context.shadows, x.view(dtype)
    shadow = shadows.find(x)
    if shadow is None or dtype == x.dtype:
        return like
    if dtype.itemsize >= 8 or x.is_complex() or dtype.is_complex or torch.bool is dtype:
        raise Unmodelled(f"a view of a tensor's bits as {dtype}", "View it as 32 bits or fewer")
    added = _sums.get(x.untyped_storage())
    if added and not any(own and own.is_written for own in (shadow, shadows.find(added.term))):
        total = read_to_round(context, added.term) + added.constant
        rows = view_as(lay_out_as(total, added.like), x)
    elif x.is_floating_point() and not is_narrow(x.dtype) and shadow.made_by in ("add", "sub"):
        # Its bits may depend on the very rounding that the noise stands for.
        raise Unmodelled("a view of a sum's bits as another type", _IN_OTHER_STEPS)
    else:
        rows = read_to_round(context, x)
    y = shadows.create(like, dtype, _convert(shadows, rows, x.dtype, dtype), shadow.is_tested)
    if (
        y.is_floating_point() and not x.is_floating_point()
    ):  # the noise of bits has been amplified already
        own = shadows[y.untyped_storage()]
        own.perturbed = own.memory.read().clone()
    _note_coding(shadows, x, y)
    _views[y.untyped_storage()] = _View(x.detach(), dtype, y.shape, y.stride())
    return y


def note_rounding_sum(call: Operation, y: Any) -> None:
    """Note a float32 to which a constant such as 2**23 or 1.5 * 2**23 was added."""
    if call.name != "add" or call.kwargs or y.dtype is not torch.float32:
        return
    for x, constant in (call.args[:2], call.args[1::-1]):
        if isinstance(x, Tensor) and x.shape == y.shape and (by := _read_rounder(call, constant)):
            _sums[y.untyped_storage()] = _Sum(x.detach(), by, torch.empty_like(y, device="meta"))


def _read_rounder(call: Operation, constant: Tensor | float) -> float | None:
    if isinstance(constant, Tensor):
        if constant.ndim or len((rows := call.shadows.read(constant)).unique()) > 1:
            return None
        constant = float(rows[0])
    is_rounder = constant >= _LEAST_ROUNDER and math.frexp(constant)[0] in (0.5, 0.75)
    return constant if is_rounder else None


def follow_writes(shadows: ShadowStorage, written: Iterable[Tensor]) -> None:
    """Carry new values over to the views of these tensors, and to what they are views of."""
    pending, done = [x.untyped_storage() for x in written] if _views else [], set[UntypedStorage]()
    while pending:
        done.add(changed := pending.pop())
        for storage, view in list(_views.items()):
            pair = view.restore(storage), view.source
            for source, target in (pair, pair[::-1]):
                if source.untyped_storage() is changed and target.untyped_storage() not in done:
                    samples = _convert(shadows, shadows.read(source), source.dtype, target.dtype)
                    shadows.write(target, samples, shadows[changed].is_tested)
                    _note_coding(shadows, source, target)
                    pending.append(target.untyped_storage())


def _note_coding(shadows: ShadowStorage, source: Tensor, target: Tensor) -> None:
    if (coding := find_coding(shadows, source)) and not target.is_floating_point():
        is_float4 = source.dtype is PAIRS and target.dtype is torch.uint8
        is_packed = coding.is_packed or source.dtype is PAIRS
        shadows[target.untyped_storage()].coding = Coding(is_packed=is_packed, is_float4=is_float4)


def _convert(
    shadows: ShadowStorage, samples: Tensor, source: torch.dtype, target: torch.dtype
) -> Tensor:
    stored, viewed = (torch.uint8 if dtype is PAIRS else dtype for dtype in (source, target))
    bits = samples.to(stored, memory_format=torch.contiguous_format, copy=True)
    return bits.view(viewed).to(shadows.choose_dtype(target))
