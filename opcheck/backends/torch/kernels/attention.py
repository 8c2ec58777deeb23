"""Variable-length, paged and merged attention, composed from PyTorch's own operations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.composed import widen


class Packing(NamedTuple):
    """Where the positions of padded sequences lie in a packed tensor.

    from_end: for each sequence and position, its row less the sequence's end. Padding is 0 or more.
    """

    cu_seqlens: Tensor
    from_end: Tensor

    @classmethod
    def make(cls, cu_seqlens: Tensor, longest: int) -> "Packing":
        positions = torch.arange(max(longest, 1), device=cu_seqlens.device)
        return cls(cu_seqlens, positions - cu_seqlens.diff()[:, None])

    def pad(self, x: Tensor) -> Tensor:
        """Turn (tokens, heads, head) into (batch, heads, positions, head)."""
        rows = torch.where(self.from_end < 0, self.from_end + self.cu_seqlens[1:, None], len(x))
        return F.pad(x, (0, 0, 0, 0, 0, 1))[rows].transpose(1, 2)

    def pack(self, x: Tensor, tokens: int) -> Tensor:
        """Undo `pad`."""
        rows = torch.arange(tokens, device=x.device)
        sequences = (rows[:, None] >= self.cu_seqlens[1:]).sum(1)
        return x[sequences, :, rows - self.cu_seqlens[sequences]]


def count_group(query: Tensor, key: Tensor) -> int:
    """Return how many query heads share a key head. Heads are the last axis but one."""
    if query.shape[-2] % key.shape[-2] or query.shape[-1] != key.shape[-1]:
        raise ValueError("the query needs the key's head size, and a multiple of its heads")
    return query.shape[-2] // key.shape[-2]


def find_reach(window_size: Sequence[int], causal: bool) -> tuple[int, int]:
    """Return how many keys a query sees to its left and to its right."""
    left, right = (2**30 if reach < 0 else reach for reach in window_size)
    return left, 0 if causal else right


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ahead: Tensor,
    visible: Tensor,
    scale: float | None,
    softcap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Attend in float32 or float64. ahead: how far each key lies to the right of each query."""
    group = query.shape[1] // key.shape[1]
    key, value = (widen(x)[:, :, None].expand(-1, -1, group, -1, -1) for x in (key, value))
    scores = widen(query) @ key.flatten(1, 2).mT
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(scores.dtype)[..., None, None] * ahead.abs()[:, None]
    scores = scores.masked_fill(~visible[:, None], -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, widen(sinks)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights, lse = _normalise(scores)
    return (weights[..., : visible.shape[-1]] @ value.flatten(1, 2)).to(query.dtype), lse


def _normalise(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the last axis's softmax and logsumexp. A row of -inf has no NaN, even backward."""
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    return scores.softmax(-1).masked_fill(is_empty, 0), lse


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
) -> Tensor | tuple[Tensor, Tensor]:
    count_group(q, k)
    queries = Packing.make(cu_seqlens_q, max_seqlen_q)
    keys = Packing.make(cu_seqlens_k, max_seqlen_k)
    ahead = keys.from_end[:, None] - queries.from_end[:, :, None]
    left, right = find_reach(window_size, causal)
    visible = (keys.from_end[:, None] < 0) & (-left <= ahead) & (ahead <= right)
    padded = queries.pad(q), keys.pad(k), keys.pad(v)
    y, lse = _attend(*padded, ahead, visible, softmax_scale, softcap, alibi_slopes, sinks)
    y = queries.pack(y, len(q))
    return (y, queries.pack(lse, len(q)).T) if return_lse else y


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
) -> Tensor | tuple[Tensor, Tensor]:
    count_group(query, key_cache)
    positions = torch.arange(block_tables.shape[1] * key_cache.shape[1], device=query.device)
    ahead = (positions + 1 - seq_lens[:, None])[:, None]
    visible = (ahead <= 0) & (ahead > -(window or math.inf))

    def read(cache: Tensor, factor: Tensor | None) -> Tensor:
        # Few kernels take float8, so its pages are gathered as bytes.
        pages = (cache.view(torch.uint8) if cache.itemsize == 1 else cache)[block_tables]
        rows = pages.view(cache.dtype).flatten(1, 2).transpose(1, 2).to(widen(query).dtype)
        return torch.where(visible[..., None], rows if factor is None else rows * factor, 0)

    key, value = read(key_cache, k_scale), read(value_cache, v_scale)
    y, lse = _attend(
        query[:, :, None], key, value, ahead, visible, scale, softcap, alibi_slopes, sinks
    )
    return (y[:, :, 0], lse[:, :, 0]) if return_lse else y[:, :, 0]


def merge_attention(
    prefix_output: Tensor, prefix_lse: Tensor, suffix_output: Tensor, suffix_lse: Tensor
) -> tuple[Tensor, Tensor]:
    parts = torch.stack([prefix_lse, suffix_lse], -1)
    shares, lse = _normalise(parts.masked_fill(parts == math.inf, -math.inf))
    first, second = shares.transpose(0, 1).split(1, -1)
    return (prefix_output * first + suffix_output * second).to(prefix_output.dtype), lse


ATTENTIONS: dict[str, Kernel] = {
    "varlen_attention": varlen_attention,
    "paged_attention": paged_attention,
    "merge_attention": merge_attention,
}
