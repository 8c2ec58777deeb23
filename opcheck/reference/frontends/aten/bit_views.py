"""Views of a tensor's bits as another dtype.

Samples hold values and not bits, so such a view is a copy, which is kept in step with its source.
"""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from opcheck.core.errors import Unmodelled
from opcheck.reference.frontends.aten.codes import find_coding, is_narrow, read_to_round
from opcheck.reference.frontends.aten.operation import Context
from opcheck.reference.frontends.aten.shadow_storage import PAIRS, ShadowStorage
from opcheck.reference.quantising import Coding

_IN_OTHER_STEPS = "Use torch.frexp, torch.round or a cast"


class _View(NamedTuple):
    """The source of a copy, and what it takes to make a tensor of the copy's storage."""

    source: Tensor
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    def restore(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)


# Each pass has storages of its own, and their entries go with them.
_views = WeakKeyDictionary[UntypedStorage, _View]()


def view_bits(context: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    shadows, like = context.shadows, x.view(dtype)
    shadow = shadows.find(x)
    if shadow is None or dtype == x.dtype:
        return like
    if dtype.itemsize >= 8 or x.is_complex() or dtype.is_complex or torch.bool is dtype:
        raise Unmodelled(f"a view of a tensor's bits as {dtype}", "View it as 32 bits or fewer")
    # Its bits depend on the very rounding that the noise stands for, as after adding 2**23.
    if x.is_floating_point() and not is_narrow(x.dtype) and shadow.made_by in ("add", "sub"):
        raise Unmodelled("a view of a sum's bits as another type", _IN_OTHER_STEPS)
    samples = _convert(shadows, read_to_round(context, x), x.dtype, dtype)
    y = shadows.create(like, dtype, samples, shadow.is_tested)
    _note_coding(shadows, x, y)
    _views[y.untyped_storage()] = _View(x.detach(), dtype, y.shape, y.stride())
    return y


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
