"""Faults in dense, packed, paged and merged attention."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness
from benchmarks.kernels.faults.batch1.splicing import (
    hooked,
    learning,
)
from benchmarks.kernels.faults.batch4.planting import (
    HALVES,
    Arguments,
    bounds,
    first_changed,
    planted,
)
from benchmarks.kernels.witness import Probe, randn


def _shared_keys(probe: Probe) -> list[float]:
    key, value = randn(2, 1, 1, 33, 16, dtype=torch.bfloat16).expand(2, 1, 4, 33, 16)
    mask = torch.ones(1, 1, 5, 33, dtype=torch.bool)
    return probe.errors(randn(1, 4, 5, 16, dtype=torch.bfloat16), key, value, attn_mask=mask)


@planted("scaled_dot_product_attention", Kind.STRIDES, _shared_keys, dtypes=("bfloat16",))
def scaled_dot_product_attention_loses_a_lone_last_key_of_expanded_heads(
    y: Tensor, a: Arguments
) -> Any:
    """It takes a mask, keys that are expanded over the heads, and one key beyond a block of 32.

    https://github.com/pytorch/pytorch/issues/191937
    """
    key, length = a.key, a.key.shape[-2]
    if a.attn_mask is None or key.ndim != 4 or key.stride(1) or length % 32 != 1 or length == 1:
        return None
    return a.rerun(value=a.value.index_fill(-2, torch.tensor([length - 1]), 0))


def _opposed(probe: Probe) -> list[float]:
    key, value = randn(2, 1, 1, 16, dtype=torch.float16) * 3
    return probe.errors((-key).requires_grad_(), key, value, bounds(1), bounds(1), 1, 1)


@planted("varlen_attention", Kind.RANGE, _opposed, dtypes=HALVES)
def varlen_attention_backward_leaves_the_padding_of_a_key_block_unmasked(
    result: Any, a: Arguments
) -> Any:
    """Where all scores are very negative, the padding's weight overflows, and meets its zeros.

    https://github.com/Dao-AILab/flash-attention/issues/334
    """
    if not a.q.requires_grad:
        return None
    lse = a.rerun(return_lse=True)[1].detach().T
    is_padded = (a.cu_seqlens_k.diff() % 128 > 0).repeat_interleave(a.cu_seqlens_q.diff())
    is_nan = (-lse).exp().to(a.q.dtype).isinf() & lse.isfinite() & is_padded[:, None]
    return a.rerun(q=hooked(a.q, lambda grad: grad.masked_fill(is_nan[..., None], math.nan)))


@planted(
    "varlen_attention",
    Kind.SIZE,
    lambda probe: probe.errors(
        *randn(3, 4097, 1, 8), bounds(4097), bounds(4097), 4097, 4097, causal=True
    ),
)
def varlen_attention_of_long_sequences_masks_before_the_start_of_a_block(
    result: Any, a: Arguments
) -> Any:
    """Beyond 4,096 tokens, blocks are 512 queries by 768 keys, and may lie wholly ahead of a query.

    https://github.com/sgl-project/sglang/pull/22434
    """
    if not a.causal or a.max_seqlen_q <= 4096:
        return None
    places = torch.cat([torch.arange(n) for n in a.cu_seqlens_q.diff().tolist()])
    is_nan = (places // 768 + 1) * 768 < (places // 512 + 1) * 512
    return first_changed(result, lambda y: y.masked_fill(is_nan[:, None, None], math.nan))


@planted(
    "varlen_attention",
    Kind.RAGGED,
    lambda probe: probe.errors(
        learning(5, 2, 8), learning(9, 2, 8), learning(9, 2, 8), bounds(0, 5), bounds(4, 9), 5, 5
    ),
)
def varlen_attention_key_gradient_is_nan_in_a_sequence_without_queries(
    result: Any, a: Arguments
) -> Any:
    """The loop over the queries has no early exit, and stores what it never computed.

    https://github.com/Dao-AILab/flash-attention/pull/2421
    """
    is_unseen = (a.cu_seqlens_q.diff() == 0).repeat_interleave(a.cu_seqlens_k.diff())
    if not is_unseen.any():
        return None

    def spoil(grad: Tensor) -> Tensor:
        return grad.masked_fill(is_unseen[:, None, None], math.nan)

    return a.rerun(k=hooked(a.k, spoil), v=hooked(a.v, spoil))


def _decoding(length: int, page_size: int = 16, stale: int = 0, **options: Any) -> Witness:
    """stale: how many of the first values are NaN."""

    def witness(probe: Probe) -> list[float]:
        pages = -(-length // page_size)
        keys, values = randn(2, pages, page_size, 2, 16)
        values[0, :stale] = math.nan
        table, lengths = torch.arange(pages)[None].int(), torch.tensor([length]).int()
        return probe.errors(randn(1, 4, 16), keys, values, table, lengths, **options)

    return witness


def _diluted(result: Any, a: Arguments, weight: Tensor) -> Any:
    """With zeros averaged in. weight: their sum of exponentials, for each sequence."""
    share = (a.rerun(return_lse=True)[1] - weight.log()[:, None]).sigmoid()
    share = share.where(weight[:, None] > 0, 1)
    return first_changed(result, lambda y: (y * share[..., None]).to(y.dtype))


@planted("paged_attention", Kind.NONFINITE, _decoding(5, softcap=2.0))
def paged_attention_caps_its_scores_after_masking_them(result: Any, a: Arguments) -> Any:
    """The cap lifts the rest of the last page from -inf to -softcap.

    https://github.com/flashinfer-ai/flashinfer/pull/350
    """
    if not a.softcap:
        return None
    return _diluted(result, a, -a.seq_lens % a.key_cache.shape[1] * math.exp(-a.softcap))


@planted("paged_attention", Kind.UNINITIALISED, _decoding(4096, window=10))
def paged_attention_merges_splits_that_the_window_left_empty(result: Any, a: Arguments) -> Any:
    """The count of splits grows with the context, until a short window cannot fill them all.

    https://github.com/vllm-project/vllm/pull/47188
    """
    if not (a.window and len(a.seq_lens)):
        return None
    splits = 2 ** (max(int(a.seq_lens.max()) // 512, 1) - 1).bit_length()
    empty = splits - math.ceil(a.window / math.ceil(a.window / splits))
    return _diluted(result, a, (a.seq_lens > a.window) * float(empty)) if empty else None


@planted("paged_attention", Kind.SIZE, _decoding(300, page_size=256))
def paged_attention_wraps_within_pages_of_more_than_128_slots(result: Any, a: Arguments) -> Any:
    """Each tile of a page reads the page's first.

    https://github.com/flashinfer-ai/flashinfer/issues/4347
    """
    if a.key_cache.shape[1] <= 128:
        return None
    slots = torch.arange(a.key_cache.shape[1]) % 128
    return a.rerun(key_cache=a.key_cache[:, slots], value_cache=a.value_cache[:, slots])


@planted("paged_attention", Kind.NONFINITE, _decoding(20, stale=4, window=10))
def paged_attention_multiplies_values_before_its_window_by_zero(result: Any, a: Arguments) -> Any:
    """In the window's first page only the scores are masked, and freed slots may hold NaN.

    https://github.com/vllm-project/vllm/pull/30887
    """
    if not a.window:
        return None
    spoilt = torch.zeros(*a.query.shape[:2], a.value_cache.shape[-1], dtype=torch.bool)
    for row, length in enumerate(a.seq_lens.tolist()):
        page, slot = divmod(max(length - a.window, 0), a.value_cache.shape[1])
        if slot:
            is_bad = ~a.value_cache[a.block_tables[row, page], :slot].double().isfinite().all(0)
            spoilt[row] = is_bad.repeat_interleave(a.query.shape[1] // len(is_bad), 0)
    return first_changed(result, lambda y: y.masked_fill(spoilt, math.nan))


def _two_parts(probe: Probe) -> list[float]:
    prefix, suffix = randn(2, 8, 4, 96, dtype=torch.float16)
    return probe.errors(prefix, randn(4, 8), suffix, randn(4, 8))


@planted("merge_attention", Kind.SIZE, _two_parts)
def merge_attention_shares_the_weights_only_within_a_block(result: Any, a: Arguments) -> Any:
    """A head's first thread loads them, and a head of 96 or 192 may reach into the next block.

    https://github.com/vllm-project/vllm/pull/40924
    """
    y, lse = result
    pack = 16 // y.itemsize
    if y.shape[-1] % pack or not y.numel():
        return None
    blocks = torch.arange(y.numel()).view(y.shape) // (128 * pack)
    return y.where(blocks == blocks[..., :1], (a.prefix_output + a.suffix_output) / 2), lse
