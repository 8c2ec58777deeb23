"""Sound kernels for attention, which round where FlashAttention and vLLM do."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.backward_passes import by_hand
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    block_size,
    checked,
    finite_floor,
    stored,
)
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.attention import find_reach


def _attend_with_own_backward(scores: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """As FlashAttention-2: the row sums of the backward pass come from the rounded output."""

    def passes(s: Tensor, v: Tensor) -> tuple[Tensor, Kernel]:
        # The maximum and the sum stay apart, since the lowest finite mask would absorb the sum.
        powers = ((s - finite_floor(s.amax(-1, True))) * LOG2_E).exp2()
        total = powers.sum(-1, True)
        share = total.masked_fill(total == 0, 1).reciprocal()
        y = stored(stored(powers, dtype) @ v * share, dtype)

        def pull(g: Tensor) -> tuple[Tensor, Tensor]:
            chances = powers * share
            slopes = chances * (g @ v.mT - (g * y).sum(-1, True))
            return stored(slopes, dtype), stored(chances, dtype).mT @ g

        return y, pull

    return by_hand(passes, scores, values)


def _attend_online(
    scores: Tensor, values: Tensor, dtype: torch.dtype, sink: Any = None, slack: float = 0.0
) -> tuple[Tensor, Tensor]:
    """From the last block to the first. The maximum moves only when it grows by over `slack`."""
    start = scores.new_full((), -math.inf) if sink is None else sink
    peak = start.detach().expand(*scores.shape[:-1], 1)
    total, y = (start - finite_floor(peak)).exp(), scores[..., :0] @ values[..., :0, :]
    size = block_size(scores.shape[-1], 16, 8)
    for first in reversed(range(0, scores.shape[-1], size)):
        block, own = scores[..., first : first + size], values[..., first : first + size, :]
        highest = block.detach().amax(-1, True)
        old, peak = peak, highest.where(highest - peak > slack, peak)
        kept, powers = (((x - finite_floor(peak)) * LOG2_E).exp2() for x in (old, block))
        total = total * kept + powers.sum(-1, True)
        y = y * kept + stored(powers, dtype) @ own
    return y / total.masked_fill(total == 0, 1), (peak + total.detach().log())[..., 0]


def _attend_lazily(scores: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """As FlashAttention-4, which lets its exponentials reach 256 before it rescales."""
    return _attend_online(scores, values, dtype, slack=math.log(256))[0]


def attention(
    attend: Kernel,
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
    if dropout_p or not key.numel() or {key.dtype, value.dtype} != {query.dtype}:
        raise NotImplementedError("dropout, no keys or mixed dtypes")
    q, k, v = wide(query), wide(key), wide(value)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    if attn_mask is not None:
        bias = attn_mask if attn_mask.is_floating_point() else attn_mask.to(q.dtype).log()
        scores = scores + bias.to(q.dtype)
    return attend(scores, v, query.dtype).to(query.dtype)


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
    """The sink is the running sum's first term, and the scale is folded into the cap."""
    queries, keys, heads = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist(), q.shape[1]
    if not queries or (sum(queries), sum(keys)) != (len(q), len(k)):
        raise NotImplementedError("no sequence, or tokens outside of all")
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    (left, right), dtype = find_reach(window_size, causal), wide(q).dtype
    sink = None if sinks is None else sinks.to(dtype)[:, None, None]

    def attend(number: int, *operands: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (
            wide(x).repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in operands
        )
        scores = query @ key.mT
        scores = (scores * (scale / softcap)).tanh() * softcap if softcap else scores * scale
        rows, columns = (torch.arange(-n, 0, device=q.device) for n in scores.shape[1:])
        ahead = columns - rows[:, None]
        if alibi_slopes is not None:
            slopes = alibi_slopes.expand(len(keys), heads)[number, :, None, None].to(dtype)
            scores = scores - slopes * ahead.abs()
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)
        return _attend_online(scores, value, q.dtype, sink)

    results = map(attend, range(len(keys)), q.split(queries), k.split(keys), v.split(keys))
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
    """As vLLM's second kernel: each partition stores its chances and its output, normalised."""
    options = (scale, window, softcap, alibi_slopes, sinks, k_scale, v_scale)
    with torch.no_grad():  # to refuse invalid calls
        KERNELS["paged_attention"](query, key_cache, value_cache, block_tables, seq_lens, *options)
    (page, kv_heads), q = key_cache.shape[1:3], wide(query.detach())
    if not (query.numel() and (room := block_tables.shape[1] * page)):
        raise NotImplementedError("no query, or no pages")
    size = min(block_size(room, 16, 4), 512)
    positions = torch.arange(room + -room % size, device=q.device).view(-1, size)
    behind = (seq_lens[:, None, None] - 1 - positions)[:, None]
    is_seen = (behind >= 0) & (behind < (window or math.inf))
    pages = block_tables[:, positions.clamp(max=room - 1) // page].long()

    def read(cache: Tensor, factor: Tensor | None) -> Tensor:
        """As (batch, key heads, partitions, positions, head)."""
        rows = cache.detach()[pages, positions % page].to(q.dtype).movedim(3, 1)
        return (rows if factor is None else rows * factor).where(is_seen[..., None], 0)

    def by_group(x: Tensor) -> Tensor:
        return x.detach().to(q.dtype).expand(q.shape[:2]).unflatten(1, (kv_heads, 1, -1, 1))

    scores = q.unflatten(1, (kv_heads, 1, -1)) @ read(key_cache, k_scale).mT
    scores = scores * (q.shape[2] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    if alibi_slopes is not None:
        scores = scores - by_group(alibi_slopes) * behind[..., None, :]
    scores = scores.where(is_seen[..., None, :], -math.inf)
    peaks = scores.amax(-1, True)
    powers = (scores - finite_floor(peaks)).exp()
    sums = powers.sum(-1, True)
    chances = stored(powers / sums.masked_fill(sums == 0, 1), query.dtype)
    outputs = stored(chances @ read(value_cache, v_scale), query.dtype)

    sink = by_group(q.new_full((), -math.inf) if sinks is None else sinks)
    peak = finite_floor(peaks.amax(2, True).maximum(sink))
    shares = sums * (peaks - peak).exp()
    total = shares.sum(2, True) + (sink - peak).exp()
    y = (outputs * (shares / total.masked_fill(total == 0, 1))).sum(2).flatten(1, 2).to(query.dtype)
    lse = (peak + total.log()).masked_fill(peak == math.inf, math.inf).flatten(1)
    return (y, lse) if return_lse else y


def merge_attention(
    prefix_output: Tensor, prefix_lse: Tensor, suffix_output: Tensor, suffix_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """As ring attention does, from the difference of the logsumexps alone."""
    is_empty = prefix_lse.isinf() & suffix_lse.isinf()
    first, second = (
        x.masked_fill(x.isinf(), -math.inf).masked_fill(is_empty, 0)
        for x in (prefix_lse, suffix_lse)
    )
    lead = first - second
    shares = [x.sigmoid().masked_fill(is_empty, 0).T[..., None] for x in (lead, -lead)]
    y = prefix_output * shares[0] + suffix_output * shares[1]
    lse = first.where(lead >= 0, second) + (-lead).where(lead >= 0, lead).exp().log1p()
    return y.to(prefix_output.dtype), lse.masked_fill(is_empty, -math.inf)


_ATTENTION = "scaled_dot_product_attention"
SOUND: dict[str, tuple[str, Kernel]] = {
    "attention with FlashAttention's backward pass": checked(
        _ATTENTION, partial(attention, _attend_with_own_backward)
    ),
    "attention that rescales lazily": checked(_ATTENTION, partial(attention, _attend_lazily)),
    "varlen_attention online from the last block": checked("varlen_attention", varlen_attention),
    "paged_attention with stored partitions": ("paged_attention", paged_attention),
    "merge_attention by a sigmoid": checked("merge_attention", merge_attention),
}
