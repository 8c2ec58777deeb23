"""Attention from products and softmax. Its weights are recomputed, a few samples at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opcheck.backends.cupy import generator
from opcheck.backends.cupy.arrays import arange, convert, copy
from opcheck.backends.cupy.autograd import record_joint_vjp, requires_grad
from opcheck.backends.cupy.formulas import Value, evaluate
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.ops.dropout import compute_dropout_scale
from opcheck.backends.cupy.ops.reductions import softmax_backward, softmax_forward
from opcheck.backends.cupy.ops.shape import broadcast_to, reshape
from opcheck.backends.cupy.product import contract
from opcheck.backends.cupy.tensor import Tensor, empty, get_compute_dtype
from opcheck.core.dtypes import promote_dtypes

_SCORES_AT_ONCE = 2**27
_ALL = slice(None)


def _multiply(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return a @ b.T for each sample and head, summed over a group of heads if `out` has one."""
    if out is None:
        out = empty((*a.shape[:4], b.shape[3]), a.dtype)
    contract(out[(*[_ALL] * 5, None)], a[(*[_ALL] * 4, None)], b[(*[_ALL] * 3, None)])
    return out


def _transpose(x: Tensor) -> Tensor:
    return x.permute((0, 1, 2, 4, 3))


@dataclass
class _Attention:
    """One call, with tensors as (sample, key head, query head in its group, row, column)."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    kept: Tensor | None
    is_causal: bool
    scale: float
    gain: float

    def forward(self, dtype: str) -> Tensor:
        y = empty((*self.query.shape[:4], self.value.shape[4]), dtype)
        for part, query, key, value in self._split_batch():
            weights = self._drop(self._compute_weights(part, query, key), part)
            copy(y[part], _multiply(weights, _transpose(value)))
        return y

    def backward(self, g: Tensor) -> list[Tensor | None]:
        found = [empty(x.shape, x.dtype) for x in (self.query, self.key, self.value)]
        to_mask = None
        if self.mask and requires_grad(self.mask):
            to_mask = empty(self.mask.shape, get_compute_dtype(g.dtype))
        for part, query, key, value in self._split_batch():
            weights = self._compute_weights(part, query, key)
            upstream = convert(g[part], query.dtype)
            to_scores = softmax_backward(self._drop(_multiply(upstream, value), part), weights, 4)
            if to_mask:
                copy(to_mask[part], to_scores)
            to_scores = evaluate("a * b", query.dtype, a=to_scores, b=self.scale)
            factors = [(to_scores, key), (_transpose(to_scores), query)]
            factors.append((_transpose(self._drop(weights, part)), upstream))
            for gradient, (a, b) in zip(found, factors, strict=True):
                own = gradient[part]
                copy(own, _multiply(a, _transpose(b), empty(own.shape, query.dtype)))
        return [*found, to_mask]

    def _split_batch(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        tensors = (self.query, self.key, self.value)
        exact = get_compute_dtype(promote_dtypes(x.dtype for x in tensors))
        scores = math.prod(self.query.shape[1:4]) * self.key.shape[3]
        step = max(_SCORES_AT_ONCE // max(scores, 1), 1)
        for start in range(0, self.query.shape[0], step):
            part = slice(start, start + step)
            query, key, value = (convert(x[part], exact) for x in tensors)
            yield part, query, key, value

    def _compute_weights(self, part: slice, query: Tensor, key: Tensor) -> Tensor:
        scores, expression = _multiply(query, key), "x * scale"
        operands: dict[str, Value] = {"x": scores, "scale": self.scale}
        if self.mask:
            operands["mask"] = self.mask[part]
            is_bool = self.mask.dtype == "bool"
            expression = "mask ? x * scale : -infinity<T>()" if is_bool else "x * scale + mask"
        if self.is_causal:
            rows, columns = arange(scores.shape[3])[:, None], arange(scores.shape[4])
            operands["seen"] = evaluate("j <= i", "bool", i=rows, j=columns)
            expression = f"seen ? ({expression}) : -infinity<T>()"
        logits = evaluate(expression, scores.dtype, **operands)
        return softmax_forward(logits, 4, zeroes_masked_rows=True)

    def _drop(self, x: Tensor, part: slice) -> Tensor:
        if self.kept is None:
            return x
        return evaluate("x * (kept * gain)", x.dtype, x=x, kept=self.kept[part], gain=self.gain)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    need(query.ndim == key.ndim == value.ndim >= 2, "query, key and value must have one rank")
    need(query.shape[-1] == key.shape[-1], "query and key must have the same last axis")
    need(key.shape[:-1] == value.shape[:-1], "key and value must agree but in the last axis")
    heads, shared = (x.shape[-3] if x.ndim > 2 else 1 for x in (query, key))
    fits = heads == shared or shared == 1 or (enable_gqa and shared and heads % shared == 0)
    need(fits, f"{heads} heads of queries cannot share {shared} of keys")
    if query.shape[:-3] != key.shape[:-3]:
        raise NotImplementedError("batch axes are not broadcast")
    samples, members = math.prod(query.shape[:-3]), heads // max(shared, 1)

    def split_heads(x: Tensor, members: int) -> Tensor:
        return reshape(x, (samples, shared, members, *x.shape[-2:]))

    mask = attn_mask and broadcast_to(attn_mask, (*query.shape[:-1], key.shape[-2]))
    mask = mask and split_heads(mask, members)
    tensors = [split_heads(query, members), split_heads(key, 1), split_heads(value, 1)]
    gain = compute_dropout_scale(dropout_p)
    scores_shape = (*tensors[0].shape[:4], key.shape[-2])
    kept = generator.draw_mask(scores_shape, dropout_p) if dropout_p else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    attention = _Attention(tensors[0], tensors[1], tensors[2], mask, kept, is_causal, scale, gain)
    y = attention.forward(promote_dtypes(x.dtype for x in tensors))
    [y] = record_joint_vjp([y], [*tensors, mask], attention.backward)
    return reshape(y, (*query.shape[:-1], value.shape[-1]))


KERNELS = {"scaled_dot_product_attention": scaled_dot_product_attention}
