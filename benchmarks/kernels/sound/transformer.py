"""Sound kernels for a transformer's ops, in the forms that libraries have."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from opcheck.backends.torch.kernels.attention import count_group, find_reach, merge_attention
from opcheck.backends.torch.kernels.transformer import rotary_embedding


def rotate_by_complex_product(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """The frequencies come from an exponential, as in many CUDA kernels."""
    rotary_embedding(query, key, positions, rotary_dim)  # it vets the call
    width = rotary_dim or query.shape[-1]
    steps = torch.arange(width // 2, dtype=wide(query).dtype, device=query.device)
    frequencies = (steps * (-2 * math.log2(rope_theta) / width)).exp2() * (1 / rope_scale)
    angles = positions[:, None, None] * frequencies
    turns, axis = torch.polar(torch.ones_like(angles), angles), -1 if interleave else -2

    def rotate(x: Tensor) -> Tensor:
        pairs = wide(x[..., :width]).unflatten(-1, (-1, 2) if interleave else (2, -1))
        turned = torch.complex(*pairs.unbind(axis)) * turns
        flat = torch.stack([turned.real, turned.imag], axis).flatten(-2)
        return torch.cat([flat.to(x.dtype), x[..., width:]], -1)

    return rotate(query), rotate(key)


def merge_in_base_2(
    prefix_output: Tensor, prefix_lse: Tensor, suffix_output: Tensor, suffix_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """It keeps its logsumexps in base 2, as FlashInfer does."""
    merge_attention(prefix_output, prefix_lse, suffix_output, suffix_lse)  # it vets the call
    parts = torch.stack([prefix_lse, suffix_lse])
    is_empty = parts.isinf().all(0)
    parts = parts.masked_fill(parts.isinf(), -math.inf).masked_fill(is_empty, 0) * math.log2(math.e)
    peak = parts.detach().amax(0)
    powers = (parts - peak).exp2()
    first, second = powers.masked_fill(is_empty, 0).mT[..., None]
    y = (prefix_output * first + suffix_output * second) / powers.sum(0).T[..., None]
    lse = (powers.sum(0).log2() + peak) * math.log(2)
    return y.to(prefix_output.dtype), lse.masked_fill(is_empty, -math.inf)


def attend_sequence_by_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Any,
) -> Tensor:
    """PyTorch's fused attention on each sequence, with an additive mask."""
    group, slopes = count_group(q, k), options.get("alibi_slopes")
    if options.keys() & {"softcap", "sinks", "return_lse"}:
        raise NotImplementedError
    left, right = find_reach(options.get("window_size", (-1, -1)), options.get("causal", False))

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not len(key):  # PyTorch would spread one NaN over all these queries
            return query * 0 + (key + value).sum()
        rows, cols = (torch.arange(-len(x), 0, device=q.device) for x in (query, key))
        ahead = cols - rows[:, None]
        bias = 0.0 * ahead if slopes is None else -slopes[:, None, None].double() * ahead.abs()
        bias = bias.masked_fill((ahead < -left) | (ahead > right), -math.inf).to(wide(q).dtype)
        query, key, value = (
            x.repeat_interleave(n, 1).transpose(0, 1)
            for x, n in ((query, 1), (key, group), (value, group))
        )
        scale = options.get("softmax_scale")
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale).transpose(0, 1)

    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    return torch.cat(list(map(attend, q.split(queries), k.split(keys), v.split(keys))))


SOUND: dict[str, tuple[str, Kernel]] = {
    "rotary_embedding by a complex product": ("rotary_embedding", rotate_by_complex_product),
    "merge_attention in base 2": ("merge_attention", merge_in_base_2),
    "varlen_attention sequence by sequence": ("varlen_attention", attend_sequence_by_sequence),
}
