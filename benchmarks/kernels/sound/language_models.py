"""Sound kernels for a language model's layers, which split their work or compute it again."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import checked, fused
from opcheck.backends.torch.kernels import KERNELS

_LOG2_E = math.log2(math.e)


def _standardise(rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    share = 1 / rows.shape[1]
    centred = rows - rows.sum(1, True) * share
    centred = centred - centred.sum(1, True) * share
    scale = ((centred * centred).sum(1, True) * share + eps).rsqrt()
    return centred * scale, scale


class _Standardised(torch.autograd.Function):
    """Saves only its input. The backward pass finds the statistics again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.eps = eps
        return _standardise(rows, eps)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        unit, scale = _standardise(ctx.saved_tensors[0], ctx.eps)
        along = unit * (unit * upstream).mean(1, True) + upstream.mean(1, True)
        return (upstream - along) * scale, None


def recomputing_layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    if not input.numel():
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    y = _Standardised.apply(input.reshape(-1, math.prod(normalized_shape)), eps).view(input.shape)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def unfused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """As model code does: the sum, the norm and the product are each rounded."""
    if not input.dtype == residual.dtype == weight.dtype:
        raise NotImplementedError("mixed dtypes")
    total = input + residual
    x = wide(total)
    return (x / (x.square().mean(-1, True) + eps).sqrt()).to(input.dtype) * weight, total


def _token_losses(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each row's loss and weight. Four shards of the classes share only a maximum."""
    counts = target != ignore_index
    labels, logits = target.long().where(counts, 0), logits.where(counts[:, None], 0)
    shifted = logits - logits.detach().amax(1, True)
    sums = torch.stack([shard.exp().sum(1) for shard in shifted.tensor_split(4, 1)])
    surprises = sums.sum(0).log()[:, None] - shifted
    weight = logits.new_ones(logits.shape[1]) if weight is None else weight
    losses = surprises.gather(1, labels[:, None])[:, 0] * weight[labels]
    if smoothing:
        losses = (1 - smoothing) * losses + (surprises * (weight / len(weight))).sum(1) * smoothing
    return losses.where(counts, 0), weight[labels].where(counts, 0)


def _reduce(losses: Tensor, weights: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def sharded_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if target.is_floating_point() or not input.numel():
        raise NotImplementedError("only class numbers as targets, and no empty input")
    rows = input.movedim(min(1, input.ndim - 1), -1).reshape(target.numel(), -1)
    losses, weights = _token_losses(rows, target.flatten(), weight, ignore_index, label_smoothing)
    return _reduce(losses.view(target.shape), weights, reduction)


class _Recomputed(torch.autograd.Function):
    """Keeps a function's operands, and runs it again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, function: Kernel, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        ctx.function = function
        return function(*operands)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        is_recorded, needed = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad():
            operands = [x.view_as(x) for x in ctx.saved_tensors]
            y = ctx.function(*operands)
        learning = [x for x, learns in zip(operands, needed, strict=True) if learns]
        grads = iter(torch.autograd.grad(y, learning, upstream, create_graph=is_recorded))
        return None, *(next(grads) if learns else None for learns in needed)


def recomputing_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The logits of a third of the tokens exist at a time, in either pass."""
    if input.ndim != 2 or target.is_floating_point() or not len(linear_weight):
        raise NotImplementedError("only a matrix of tokens, with class numbers as targets")

    def losses_of(labels: Tensor, *operands: Tensor) -> Tensor:
        logits = F.linear(*operands)
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        return _token_losses(logits, labels, weight, ignore_index, label_smoothing)[0]

    layer = [linear_weight] if linear_bias is None else [linear_weight, linear_bias]
    chunks = zip(input.tensor_split(3), target.tensor_split(3), strict=True)
    losses = [_Recomputed.apply(partial(losses_of, labels), x, *layer) for x, labels in chunks]
    counted = target[target != ignore_index].long()
    weights = input.new_ones(len(counted)) if weight is None else weight[counted]
    return _reduce(torch.cat(losses), weights, reduction)


def _attend_in_parts(
    scores: Tensor, values: Tensor, sink: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each of four parts of the keys has its own maximum and sum. Return the logsumexp too."""

    def peak_of(x: Tensor) -> tuple[Tensor, Tensor]:
        peak = x.detach().amax(-1, True)
        return peak, peak.masked_fill(peak == -math.inf, 0)

    peaks, sums, outputs = [], [], []
    for part, own in zip(scores.chunk(4, -1), values.chunk(4, -2), strict=True):
        peak, shift = peak_of(part)
        powers = ((part - shift) * _LOG2_E).exp2()
        peaks.append(peak)
        sums.append(powers.sum(-1, True))
        outputs.append(powers @ own)
    if sink is not None:
        peaks.append(sink)
        sums.append(torch.ones_like(sink))
        outputs.append(torch.zeros_like(outputs[0]))
    shift = peak_of(torch.cat(peaks, -1))[1]
    factors = [((peak - shift) * _LOG2_E).exp2() for peak in peaks]
    total, y = (torch.stack(list(map(torch.mul, x, factors))).sum(0) for x in (sums, outputs))
    lse = (shift + total.log()).masked_fill(shift == math.inf, math.inf)
    return y * total.masked_fill(total == 0, 1).reciprocal(), lse[..., 0]


def split_kv_attention(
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
    if dropout_p or not (query.numel() and key.numel() and value.numel()):
        raise NotImplementedError("no dropout, and no empty operand")
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError("the dtypes differ")
    q, k, v = wide(query), wide(key), wide(value)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.mT
    if is_causal:
        is_ahead = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(is_ahead, -math.inf)
    if attn_mask is not None:
        is_additive = attn_mask.is_floating_point()
        scores = scores + attn_mask if is_additive else scores.where(attn_mask, -math.inf)
    return _attend_in_parts(scores, v)[0].to(query.dtype)


def split_kv_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Flash decoding. A float8 cache's scales are folded into the query and the output."""
    options = (scale, window, softcap, alibi_slopes, sinks, k_scale, v_scale)
    with torch.no_grad():  # to refuse invalid calls
        KERNELS["paged_attention"](query, key_cache, value_cache, block_tables, seq_lens, *options)
    if not query.numel():
        raise NotImplementedError("no empty query")
    q, (page_size, kv_heads) = wide(query.detach()), key_cache.shape[1:3]
    q = q * (q.shape[2] ** -0.5 if scale is None else scale) * (1 if k_scale is None else k_scale)
    y, lse = q.new_zeros(*q.shape[:2], value_cache.shape[3]), q.new_full(q.shape[:2], -math.inf)
    sink = None if sinks is None else sinks.to(q.dtype).reshape(kv_heads, -1, 1)
    for row, length in enumerate(seq_lens.tolist()):
        seen = torch.arange(0 if window is None else max(length - window, 0), length)
        if not len(seen):
            lse[row] = -math.inf if sinks is None else sinks
            continue
        slots = (block_tables[row, seen // page_size].long(), seen % page_size)
        k, v = (x.detach()[slots].to(q.dtype).transpose(0, 1) for x in (key_cache, value_cache))
        scores = q[row].unflatten(0, (kv_heads, -1)) @ k.mT
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        if alibi_slopes is not None:
            slopes = alibi_slopes.expand(q.shape[:2])[row].to(q.dtype).reshape(kv_heads, -1, 1)
            scores = scores - slopes * (length - 1 - seen).to(q.device)
        y[row], lse[row] = (x.flatten(0, 1) for x in _attend_in_parts(scores, v, sink))
    y = (y if v_scale is None else y * v_scale).to(query.dtype)
    return (y, lse) if return_lse else y


def unfused_rotary_embedding(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """As model code does: the cosines, the sines and each product are in the storage type."""
    width = query.shape[-1] if rotary_dim is None else rotary_dim
    steps = torch.arange(0, width, 2, dtype=wide(query).dtype, device=query.device)
    angles = positions[:, None, None] * (1 / rope_theta ** (steps / width) / rope_scale)

    def rotate(x: Tensor) -> Tensor:
        cos, sin, turned = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x[..., :width]
        a, b = (turned[..., ::2], turned[..., 1::2]) if interleave else turned.tensor_split(2, -1)
        pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleave else -2)
        return torch.cat([pairs.flatten(-2), x[..., width:]], -1)

    return rotate(query), rotate(key)


SOUND: dict[str, tuple[str, Kernel]] = {
    "layer_norm that recomputes its statistics": fused("layer_norm", recomputing_layer_norm),
    "unfused add_rms_norm": checked("add_rms_norm", unfused_add_rms_norm),
    "cross_entropy in shards of classes": fused("cross_entropy", sharded_cross_entropy),
    "linear_cross_entropy that recomputes its logits": fused(
        "linear_cross_entropy", recomputing_linear_cross_entropy
    ),
    "split-KV attention": checked("scaled_dot_product_attention", split_kv_attention),
    "split-KV paged_attention": ("paged_attention", split_kv_paged_attention),
    "unfused rotary_embedding": checked("rotary_embedding", unfused_rotary_embedding),
}
