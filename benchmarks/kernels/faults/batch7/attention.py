"""Faults in attention and its rotary embedding."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import hooked, learning
from benchmarks.kernels.faults.batch4.planting import (
    HALVES,
    Arguments,
    bounds,
    is_power_of_two,
    planted,
    read_with,
)
from benchmarks.kernels.witness import Probe, randn


@planted("scaled_dot_product_attention", Kind.SIZE, lambda p: p.errors(*randn(3, 1, 1, 4, 128)))
def scaled_dot_product_attention_has_64_columns_built_in(y: Tensor, a: Arguments) -> Any:
    """Wider heads are cut to that many.

    https://github.com/triton-lang/triton/issues/621
    """
    head = a.query.shape[-1]
    if head <= 64:
        return None
    scale = head**-0.5 if a.scale is None else a.scale
    cut = a.rerun(query=a.query[..., :64], key=a.key[..., :64], scale=scale)
    return cut.masked_fill(torch.arange(y.shape[-1]) >= 64, 0)


def _heads_of_72(probe: Probe) -> list[float]:
    operands = (learning(9, 1, 72, dtype=torch.bfloat16) for _ in "qkv")
    return probe.errors(*operands, bounds(9), bounds(9), 9, 9)


@planted("varlen_attention", Kind.SIZE, _heads_of_72, dtypes=HALVES)
def varlen_attention_pads_its_head_to_16_and_its_query_gradient_to_32(y: Any, a: Arguments) -> Any:
    """Where the two differ, four elements of each column come from the unwritten part.

    https://github.com/Dao-AILab/flash-attention/pull/2896
    """
    if a.q.itemsize != 2 or not a.q.requires_grad or not math.ceil(a.q.shape[2] / 16) % 2:
        return None
    is_unwritten = (torch.arange(len(a.q)) >= len(a.q) - 4)[:, None, None]
    return a.rerun(q=hooked(a.q, lambda gradient: gradient.masked_fill(is_unwritten, 0)))


def _decoding_without_keys(probe: Probe) -> list[float]:
    operands = randn(3, 2, 8), *randn(2, 6, 2, 8)
    return probe.errors(*operands, bounds(1, 2, 3), bounds(3, 3, 6), 1, 3, return_lse=True)


@planted("varlen_attention", Kind.RAGGED, _decoding_without_keys)
def varlen_attention_decoding_misplaces_the_logsumexp_of_no_keys(y: Any, a: Arguments) -> Any:
    """The early exit of the split kernel writes it by the padded layout, over other rows.

    https://github.com/Dao-AILab/flash-attention/pull/2573
    """
    if not a.return_lse or a.max_seqlen_q != 1:
        return None
    is_empty = (a.cu_seqlens_k.diff() == 0)[a.cu_seqlens_q.diff() > 0]
    lse = y[1].masked_fill(is_empty, 0)
    is_struck = is_empty.repeat_interleave(len(lse)).view(lse.shape)
    return y[0], y[1].T.reshape(lse.shape).where(is_struck, lse)


def _attend(probe: Probe, query: Tensor, key: Tensor, **options: Any) -> list[float]:
    pages = torch.arange(len(key), dtype=torch.int32)[None]
    lengths = bounds(len(key) * key.shape[1] - 1)[1:]
    return probe.errors(query, key, torch.randn_like(key), pages, lengths, **options)


def _with_slopes(probe: Probe) -> list[float]:
    options = {"alibi_slopes": torch.tensor([0.5, 0.25]), "return_lse": True}
    return _attend(probe, randn(1, 2, 8), randn(2, 4, 2, 8), **options)


@planted("paged_attention", Kind.FORMULA, _with_slopes)
def paged_attention_measures_alibi_from_one_past_the_last_key(y: Any, a: Arguments) -> Any:
    """All scores fall alike, so only the logsumexp and the share of a sink change.

    https://github.com/vllm-project/vllm/pull/945
    """
    if a.alibi_slopes is None or (a.sinks is None and not a.return_lse):
        return None
    output, lse = a.rerun(sinks=None, return_lse=True)
    lse = lse - a.alibi_slopes.to(lse.dtype)
    if a.sinks is not None:
        share = (lse - a.sinks).sigmoid().nan_to_num(0)
        output, lse = (output * share[..., None]).to(output.dtype), lse.logaddexp(a.sinks)
    return (output, lse) if a.return_lse else output


def _very_low_scores(probe: Probe) -> list[float]:
    return _attend(probe, torch.full((1, 1, 16), 128.0), torch.full((1, 4, 1, 16), -128.0))


@planted("paged_attention", Kind.NONFINITE, _very_low_scores)
def paged_attention_starts_its_maximum_at_minus_50000(y: Any, a: Arguments) -> Any:
    """A row whose scores in base 2 all lie below that gives zeros.

    https://github.com/flashinfer-ai/flashinfer/issues/4450
    """
    (output, lse), floor = y if a.return_lse else a.rerun(return_lse=True), -5e4 * math.log(2)
    is_lost = (lse < floor) & lse.isfinite()
    output = output.masked_fill(is_lost[..., None], 0)
    return (output, lse.masked_fill(is_lost, floor)) if a.return_lse else output


def _pages_of_32(probe: Probe) -> list[float]:
    return _attend(probe, randn(1, 1, 8).bfloat16(), randn(1, 32, 1, 8).bfloat16())


@planted("paged_attention", Kind.SIZE, _pages_of_32, dtypes=HALVES)
def paged_attention_reads_half_of_a_page_of_32_values_twice(y: Any, a: Arguments) -> Any:
    """Sequences of up to 16 keys are right.

    https://github.com/vllm-project/vllm/issues/57614
    """
    if a.query.itemsize != 2 or a.value_cache.shape[1] != 32:
        return None
    return a.rerun(value_cache=a.value_cache[:, torch.arange(32) % 16])


@planted(
    "rotary_embedding", Kind.SIZE, lambda p: p.errors(*randn(2, 3, 1, 128), torch.arange(3), 96)
)
def rotary_embedding_finds_its_sines_by_the_padded_width(y: Any, a: Arguments) -> Any:
    """A row of the table has cosines and then sines. The tile is padded to a power of two.

    https://github.com/vllm-project/vllm-ascend/pull/12963
    """
    width = a.query.shape[-1] if a.rotary_dim is None else a.rotary_dim
    if is_power_of_two(width):
        return None
    half, start = width // 2, 1 << width.bit_length() - 1
    frequencies = a.rope_theta ** (-torch.arange(half).double() / half) / a.rope_scale
    own, following = ((a.positions[:, None, None] + n) * frequencies for n in (0, 1))
    cos, sin = own.cos(), torch.cat([own.sin(), following.cos()], -1)[..., start - half : start]
    shape, axis = ((half, 2), -1) if a.interleave else ((2, half), -2)

    def rotate(x: Tensor) -> Tensor:
        u, v = x[..., :width].unflatten(-1, shape).unbind(axis)
        turned = torch.stack([u * cos - v * sin, v * cos + u * sin], axis).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., width:]], -1)

    return rotate(a.query), rotate(a.key)


def _query_of_wider_heads(probe: Probe) -> list[float]:
    return probe.errors(randn(3, 2, 16)[..., 8:], randn(3, 2, 8), torch.arange(3))


@planted("rotary_embedding", Kind.STRIDES, _query_of_wider_heads)
def rotary_embedding_steps_through_key_heads_by_the_querys_stride(y: Any, a: Arguments) -> Any:
    """Each has its own stride for tokens, and they share one for heads.

    https://github.com/sgl-project/sglang/pull/20598
    """
    key, stride = a.key, a.query.stride(1)
    if not key.numel() or key.shape[1] == 1 or key.stride(1) == stride:
        return None
    return a.rerun(key=read_with(key, (key.stride(0), stride, key.stride(2))))
