"""Sound kernels for attention that attend to parts of the keys, and merge the results."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    checked,
    finite_floor,
    stored,
)
from benchmarks.kernels.sound.tiled_attention import attention
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.attention import find_reach


class _Part(NamedTuple):
    """The output for some keys, their greatest score, and the sum of exponentials below it."""

    y: Tensor
    peak: Tensor
    total: Tensor


def _divisor(total: Tensor) -> Tensor:
    return total.masked_fill(total == 0, 1)


def _attend(scores: Tensor, values: Tensor, dtype: torch.dtype) -> _Part:
    peak = scores.detach().amax(-1, True)
    powers = (scores - finite_floor(peak)).exp()
    total = powers.sum(-1, True)
    return _Part(stored(powers, dtype) / _divisor(total) @ values, peak, total)


def _merge(a: _Part, b: _Part) -> _Part:
    peak = a.peak.maximum(b.peak)
    first, second = (x.total * (x.peak - finite_floor(peak)).exp() for x in (a, b))
    total = first + second
    return _Part(a.y * (first / _divisor(total)) + b.y * (second / _divisor(total)), peak, total)


def _attend_round_a_ring(scores: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    shards = zip(scores.chunk(4, -1), values.chunk(4, -2), strict=True)
    return reduce(_merge, (_attend(*shard, dtype) for shard in shards)).y


def _attend_by_rounded_sums(scores: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """As where the tensor cores find the row sums too: they are of the rounded exponentials."""
    powers = stored(
        ((scores - finite_floor(scores.detach().amax(-1, True))) * LOG2_E).exp2(), dtype
    )
    return powers * _divisor(powers.sum(-1, True)).reciprocal() @ values


def attention_of_a_scaled_query(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, scale: Any = None, **options: Any
) -> Tensor:
    """As Triton's tutorial did: the query is scaled, and rounded for the tensor cores."""
    dtype = query.dtype
    if not key.numel() or {key.dtype, value.dtype} != {dtype}:
        raise NotImplementedError("no keys, or mixed dtypes")
    scaled = stored(wide(query) * (query.shape[-1] ** -0.5 if scale is None else scale), dtype)

    def attend(scores: Tensor, values: Tensor, _: torch.dtype) -> Tensor:
        return _attend(scores, values, dtype).y

    return attention(attend, scaled, wide(key), wide(value), *args, scale=1.0, **options).to(dtype)


def _attend_by_warps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ahead: Tensor,
    is_seen: Tensor,
    softcap: float,
    slopes: Tensor | None,
    sinks: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Keys are dealt round four warps, and the sink is one more part, with no output.

    The operands end in (heads, positions, head). A group's queries are rows of one product.
    """
    heads, rows = query.shape[-3:-1]
    packed = query.unflatten(-3, (key.shape[-3], heads // key.shape[-3])).flatten(-3, -2)
    scores = (packed @ key.mT).reshape(*query.shape[:-1], key.shape[-2])
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    if slopes is not None:
        scores = scores - slopes.to(scores.dtype)[..., None, None] * ahead.abs()
    scores = scores.where(is_seen, -math.inf).reshape(*packed.shape[:-1], key.shape[-2])
    sink = query.new_full((heads,), -math.inf) if sinks is None else sinks.to(query.dtype)
    sink = sink.repeat_interleave(rows).view(*packed.shape[-3:-1], 1)
    nothing, height = scores[..., :0] @ value[..., :0, :], sink.detach()
    parts = [
        _attend(scores[..., warp::4], value[..., warp::4, :], dtype)
        for warp in range(min(4, key.shape[-2]))
    ]
    power = (sink - finite_floor(height)).exp()
    y, peak, total = reduce(_merge, [*parts, _Part(nothing * power.detach(), height, power)])
    lse = (peak + _divisor(total).log()).where(peak.isfinite(), peak).expand(*y.shape[:-1], 1)
    return y.reshape(*query.shape[:-1], value.shape[-1]), lse.reshape(query.shape[:-1])


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    if not queries or (sum(queries), sum(keys)) != (len(q), len(k)):
        raise NotImplementedError("no sequence, or tokens outside of all")
    left, right = find_reach(window_size, causal)
    scaled = wide(q) * (q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale)

    def attend(number: int, *operands: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (x.to(scaled.dtype).transpose(0, 1) for x in operands)
        rows, columns = (torch.arange(-x.shape[1], 0, device=q.device) for x in (query, key))
        ahead = columns - rows[:, None]
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(keys), -1)[number]
        is_seen = (-left <= ahead) & (ahead <= right)
        return _attend_by_warps(query, key, value, ahead, is_seen, softcap, slopes, sinks, q.dtype)

    results = map(attend, range(len(keys)), scaled.split(queries), k.split(keys), v.split(keys))
    y, lse = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    y = y.transpose(0, 1).to(q.dtype).contiguous()
    return (y, lse) if return_lse else y


def paged_attention(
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
    """As FlashInfer does, it folds the keys' scale into the query and the values' into the end."""
    options = (scale, window, softcap, alibi_slopes, sinks, k_scale, v_scale)
    with torch.no_grad():  # to refuse invalid calls
        KERNELS["paged_attention"](query, key_cache, value_cache, block_tables, seq_lens, *options)
    if any(x is not None and (x.ndim or not x.isfinite()) for x in (k_scale, v_scale)):
        raise NotImplementedError("only one finite scale for each cache")
    q = wide(query) * (query.shape[2] ** -0.5 if scale is None else scale)
    q = q if k_scale is None else q * k_scale
    positions = torch.arange(block_tables.shape[1] * key_cache.shape[1], device=q.device)
    ahead = positions + 1 - seq_lens[:, None, None, None]
    is_seen = (ahead <= 0) & (ahead > -(window or math.inf))
    key, value = (
        x[block_tables.long()].to(q.dtype).flatten(1, 2).transpose(1, 2).where(is_seen.mT, 0)
        for x in (key_cache, value_cache)
    )
    y, lse = _attend_by_warps(
        q[:, :, None], key, value, ahead, is_seen, softcap, alibi_slopes, sinks, query.dtype
    )
    y = (y if v_scale is None else y * v_scale)[:, :, 0].to(query.dtype)
    return (y, lse[:, :, 0]) if return_lse else y


_ATTENTION = "scaled_dot_product_attention"
SOUND: dict[str, tuple[str, Kernel]] = {
    "ring attention": checked(_ATTENTION, partial(attention, _attend_round_a_ring)),
    "attention by sums of rounded exponentials": checked(
        _ATTENTION, partial(attention, _attend_by_rounded_sums)
    ),
    "attention of a scaled and rounded query": checked(_ATTENTION, attention_of_a_scaled_query),
    "varlen_attention with keys dealt round warps": checked("varlen_attention", varlen_attention),
    "paged_attention with folded scales": ("paged_attention", paged_attention),
}
