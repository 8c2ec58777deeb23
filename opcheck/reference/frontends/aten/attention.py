"""Allows for the backward pass of flash attention, which starts from its rounded output.

For O = P @ V, softmax's gradient needs the sum of dP * P along each row, where dP = dO @ V.T.
Flash attention takes the sum of dO * O instead. The two are equal, but where dP happens to cancel,
the first has almost no rounding error and the second still has that of O.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from opcheck.core.dtypes import ignore_float_errors
from opcheck.reference.frontends.aten.noise import allow_tf32
from opcheck.reference.frontends.aten.operation import Context
from opcheck.reference.frontends.aten.shadow_storage import lay_out_as
from opcheck.reference.frontends.aten.slice_memory import SampleMemory

aten: Any = torch.ops.aten
_WEIGHTS = {aten._softmax.default, aten._safe_softmax.default, aten.exp.default, aten.exp2.default}
_PRODUCTS = {aten.mm.default, aten.bmm.default}
# These multiply each element of the arguments at these positions by a factor of its own.
_SCALINGS = {
    **dict.fromkeys([aten.neg.default, aten.clone.default, aten._to_copy.default], (0,)),
    **dict.fromkeys([aten.mul.Scalar, aten.div.Scalar, aten.div.Tensor], (0,)),
    aten.masked_fill.Scalar: (0,),
    aten.mul.Tensor: (0, 1),
    aten.where.self: (1, 2),
}


class _Product(NamedTuple):
    """The exact values of a batch of matrix products."""

    left: Tensor
    right: Tensor
    result: Tensor


class FlashBackward:
    """Follows dP through one pass, however its softmax is written, and adds that error to sums."""

    def __init__(self) -> None:
        self._weight_sizes: set[int] = set()
        # The tensors that are a product with each element scaled, in the product's own layout.
        self._scaled = WeakKeyDictionary[UntypedStorage, _Product]()

    def follow_forward(self, _: Context, function: Any, args: Sequence[Any], y: Any) -> None:
        if function in _WEIGHTS:
            self._weight_sizes.add(y.numel())

    def follow_backward(self, context: Context, function: Any, args: Sequence[Any], y: Any) -> None:
        if not (self._weight_sizes and context.rounding.is_rounded and isinstance(y, Tensor)):
            return
        shadows, product = context.shadows, None
        if function in _PRODUCTS:
            # Weights may have been cut short, as by the column of an attention sink.
            if y.is_contiguous() and any(n // 2 <= y.numel() <= n for n in self._weight_sizes):
                exact = (shadows.read(x)[0] for x in (*args, y))
                product = _Product(*(x if x.ndim == 3 else x[None] for x in exact))
        elif function in _SCALINGS:
            operands = (args[n] for n in _SCALINGS[function] if _have_one_layout(args[n], y))
            product = next(filter(None, map(self._find, operands)), None)
        elif function is aten.slice_backward.default and (found := self._find(args[0])):
            product = _pad(found, shadows.read(y)[0], *args)
        elif function is aten.sum.dim_IntList and (found := self._find(args[0])):
            _add_error(context, found, args[0], args[1] or (), y)
        elif function._schema.is_mutable:
            self._scaled.pop(y.untyped_storage(), None)
        if product:
            self._scaled[y.untyped_storage()] = product

    def _find(self, x: Tensor) -> _Product | None:
        product = self._scaled.get(x.untyped_storage())
        is_whole = product and x.numel() == product.result.numel() and all(x.stride())
        return product if is_whole else None


def _have_one_layout(x: object, y: Tensor) -> bool:
    if not (isinstance(x, Tensor) and x.shape == y.shape):
        return False
    return all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), y.stride(), strict=True))


def _pad(
    product: _Product, padded: Tensor, x: Tensor, shape: Sequence[int], dim: int, *bounds: int
) -> _Product | None:
    """Return the product whose rows are padded with zeros as those of `x` have been."""
    left, right, result = product
    if not (x.is_contiguous() and dim % x.ndim == x.ndim - 1 and x.shape[-1] == result.shape[-1]):
        return None
    right = aten.slice_backward(right, [*right.shape[:2], shape[-1]], 2, *bounds)
    return _Product(left, right, padded.view(*result.shape[:2], -1))


def _add_error(
    context: Context, product: _Product, x: Tensor, dims: Sequence[int], total: Tensor
) -> None:
    """Give a sum along the product's rows or columns the error of a sum over the rounded output."""
    shadows, (left, right, result) = context.shadows, product
    summed = [(x.shape[d], x.stride(d)) for d in dims if x.ndim and x.shape[d] > 1]
    _, rows, columns = result.shape
    if summed not in ([(columns, 1)], [(rows, columns)]) or not shadows.find(total):
        return
    [(length, step)] = summed
    terms = shadows[x.untyped_storage()].memory.read()[0].view_as(result)
    weights = (terms / result).nan_to_num_(0, 0, 0)
    with allow_tf32(shadows):
        parts = left * (weights @ right.mT) if step == 1 else (right * (left.mT @ weights)).mT
    sizes = torch.linalg.vector_norm(parts, dim=-1).nan_to_num_(0, 0, 0).flatten()
    shape = [1 if (n, s) == (length, step) else n for n, s in zip(x.shape, x.stride(), strict=True)]
    sizes = sizes.as_strided(shape, [s // length if s > step else s for s in x.stride()])
    sizes = sizes.reshape(1, *total.shape)
    shadow = shadows[total.untyped_storage()]
    rounding = context.rounding_to(context.choose_grid(total.dtype, shadow.is_tested))
    error = (shadows.apply(ignore_float_errors(rounding.store), sizes) - sizes).nan_to_num_(0, 0, 0)
    shadow.memory = SampleMemory(lay_out_as(shadows.read(total) + error, total))
