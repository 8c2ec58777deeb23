"""Gives the gradient of a scale the error of the float8 product that the scale went into.

A kernel computes (A * s) @ B as (A @ B) * s, so its gradient of s sums G * (A @ B), with the tensor
cores' error. Autograd sums (G @ B.T) * A, which has no float8 product. So G @ B.T carries that
error aside until it meets A, and no other gradient gets it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opcheck.reference.frontends.aten.codes import find_coding
from opcheck.reference.frontends.aten.operation import Context, Operation, name_operation
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage, lay_out_as, view_as
from opcheck.reference.frontends.aten.slice_memory import SampleMemory
from opcheck.reference.rounding import Rounded

_PRODUCTS = ("mm", "bmm")
_FACTORS = ("mul", "div")
# What a backward pass does to a gradient between a product and the scale of its operand.
_LINEAR = (
    *("clone", "_to_copy", "neg", "add", "sum", "cat", "stack", "constant_pad_nd"),
    *("select_backward", "slice_backward", "index_put", "_index_put_impl", "index_add"),
)


def note_float8_product(call: Operation) -> None:
    """Keep the operands of a float8 product by its autograd node, if a scale may get a gradient."""
    codings = [find_coding(call.shadows, x) for x in call.tensors if x.requires_grad]
    if any(coding and coding.is_scaled for coding in codings):
        # The node is made before the call.
        number = torch.autograd._get_sequence_nr() - 1  # type: ignore[attr-defined]
        call.shadows.float8_products[number] = call.tensors


def follow_scale_errors(
    context: Context, function: Any, args: Sequence[Any], kwargs: Any, returned: Any
) -> None:
    """Start, carry on or hand over the error that a call of a backward pass holds aside."""
    shadows, name = context.shadows, name_operation(function)
    if not (shadows.float8_products and name in (*_PRODUCTS, *_FACTORS, *_LINEAR)):
        return
    node, shadow = torch._C._current_autograd_node(), shadows.find(returned)
    if not (node and shadow and returned.is_floating_point()):
        return
    call = Operation(function, args, kwargs, context)
    if name in _PRODUCTS:
        operands = shadows.float8_products.get(node._sequence_nr())
        error = _start(call, *operands) if operands else None
    else:
        error = _carry(call)
    if error is None:
        return
    codings = [find_coding(shadows, x) for x in call.tensors]
    if name == "mul" and any(coding and coding.is_float8 for coding in codings):
        shadow.memory = SampleMemory(lay_out_as(shadows.read(returned) + error, returned))
    else:
        shadow.scale_error = lay_out_as(error, returned)


def _start(call: Operation, a: Tensor, b: Tensor) -> Tensor | None:
    """Return the error for an operand's gradient. Autograd may compute that transposed."""
    first, second = call.tensors
    for own, other in ((a, b), (b.mT, a.mT)):
        if _is_same(second, other.mT) and (len(first), first.shape[-2]) == (
            len(own),
            own.shape[-2],
        ):
            return _spread_error(call, own, other, call.operands[0][:1])
        if _is_same(first, other) and second.shape[-1] == own.shape[-2]:
            error = _spread_error(call, own, other, call.operands[1][:1].mT)
            return None if error is None else error.mT
    return None


def _spread_error(call: Operation, a: Tensor, b: Tensor, upstream: Tensor) -> Tensor | None:
    """Return E such that E * a sums to upstream * (the error of a @ b) in each run of a row."""
    rounding = call.rounding
    if not (isinstance(rounding, Rounded) and a.numel() and b.numel()):
        return None
    run = a.shape[-1] if rounding.precision.fast_accum else rounding.precision.float8_promotion
    if not run:
        return None
    lefts, rights = call.shadows.read(a)[:1].split(run, -1), call.shadows.read(b)[:1].split(run, -2)
    parts = []
    for left, right in zip(lefts, rights, strict=True):
        factors = call.to_array(left), call.to_array(right)
        product = call.apply(rounding.truncate_float8_sum, left @ right, *factors)
        total = ((product - product[:1]) * upstream).sum(-1, keepdim=True)
        parts.append(total * (left / left.square().sum(-1, keepdim=True)))
    return torch.cat(parts, -1).nan_to_num_(0, 0, 0)


def _carry(call: Operation) -> Tensor | None:
    """Run a linear call on the errors that its operands hold aside."""
    errors = [_read_error(call.shadows, x) for x in call.tensors]
    held = [x for x in errors if x is not None]
    if not held or (call.name in _FACTORS and len(held) > 1):
        return None
    if call.name == "div" and errors[0] is None:
        return None

    def stand_in(x: Tensor) -> Tensor:
        exact = call.shadows.read(x)[:1]
        return torch.zeros_like(exact) if x.is_floating_point() and call.name in _LINEAR else exact

    operands = [stand_in(x) if e is None else e for x, e in zip(call.tensors, errors, strict=True)]
    rows = [call.run_sample(n, operands) for n in range(len(held[0]))]
    return torch.stack(rows).nan_to_num_(0, 0, 0)


def _read_error(shadows: ShadowStorage, x: Tensor) -> Tensor | None:
    shadow = shadows.find(x)
    return None if not shadow or shadow.scale_error is None else view_as(shadow.scale_error, x)


def _is_same(x: Tensor, y: Tensor) -> bool:
    return x.untyped_storage() is y.untyped_storage() and x.shape == y.shape
