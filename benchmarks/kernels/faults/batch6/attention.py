"""Faults in attention, its caches and its rotary embedding."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.splicing import joined, learning
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    bounds,
    planted,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS

ATTENTION = "scaled_dot_product_attention"


@planted(ATTENTION, Kind.STRIDES, lambda p: p.errors(*randn(3, 1, 5, 2, 16).transpose(2, 3)))
def scaled_dot_product_attention_finds_its_head_by_dividing_strides(y: Tensor, a: Arguments) -> Any:
    """Where the heads lie inside the tokens, the quotient is 0 and every head is the first.

    https://github.com/BobMcDear/attorch/issues/14
    """
    query = a.query
    if query.ndim != 4 or min(query.shape[1:3]) < 2 or not 0 < query.stride(1) < query.stride(2):
        return None
    return joined(y[:, :1].expand(y.shape), y)


@planted(ATTENTION, Kind.UNINITIALISED, lambda p: p.errors(*randn(3, 1, 1, 6, 8), learning(6, 6)))
def scaled_dot_product_attention_saves_no_logsumexp_for_its_mask_alone(
    y: Tensor, a: Arguments
) -> Any:
    """Only the query, key and value are asked whether they learn. The backward pass reads zeros.

    https://github.com/pytorch/pytorch/pull/188302
    """
    if not y.requires_grad or any(x.requires_grad for x in (a.query, a.key, a.value)):
        return None
    query, key = a.query.double(), a.key.double()
    if a.enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = max(query.shape[-1], 1) ** -0.5 if a.scale is None else a.scale
    return joined(y, y * (query @ key.mT * scale + a.attn_mask.detach()).exp().sum(-1, True))


def _windowed(probe: Probe) -> list[float]:
    operands = (learning(9, 2, 8) for _ in "qkv")
    return probe.errors(*operands, bounds(9), bounds(9), 9, 9, causal=True, window_size=(3, 0))


@planted("varlen_attention", Kind.OPTION, _windowed)
def varlen_attention_backward_ignores_the_window(y: Any, a: Arguments) -> Any:
    """Only the forward kernel has one, and nothing says so.

    https://github.com/ROCm/aiter/pull/3158
    """
    if max(a.window_size) < 0:
        return None
    graph = a.rerun(window_size=(-1, -1))
    return tuple(map(joined, y, graph)) if a.return_lse else joined(y, graph)


def _decoding(heads: int, **options: Any) -> Witness:
    pages, lengths = torch.arange(2, dtype=torch.int32)[None], torch.tensor([7], dtype=torch.int32)
    return lambda p: p.errors(randn(1, heads, 8), *randn(2, 2, 4, 2, 8), pages, lengths, **options)


@planted("paged_attention", Kind.SIZE, _decoding(48))
def paged_attention_tiles_of_16_heads_run_into_the_next_group(y: Any, a: Arguments) -> Any:
    """A tile has one key head, which is wrong if a larger group is no multiple of 16.

    https://github.com/vllm-project/vllm/pull/40792
    """
    heads, kv_heads = a.query.shape[1], a.key_cache.shape[2]
    group = heads // kv_heads
    if kv_heads == 1 or group <= 16 or not group % 16:
        return None
    owners = torch.arange(heads) // 16 // math.ceil(group / 16)
    return a.rerun(key_cache=a.key_cache[:, :, owners], value_cache=a.value_cache[:, :, owners])


@planted("paged_attention", Kind.OPTION, _decoding(2, softcap=30.0, sinks=torch.ones(2)))
def paged_attention_scales_its_sinks_under_a_cap(y: Any, a: Arguments) -> Any:
    """Capped scores are already scaled, but the sink starts the sum as if they were not.

    https://github.com/ROCm/rocm-libraries/pull/12229
    """
    if not a.softcap or a.sinks is None:
        return None
    return a.rerun(sinks=a.sinks * (a.query.shape[2] ** -0.5 if a.scale is None else a.scale))


@planted(
    "rotary_embedding", Kind.OPTION, lambda p: p.errors(*randn(2, 3, 2, 16), torch.arange(3), 8)
)
def rotary_embedding_finds_a_partial_pair_half_a_head_away(y: Any, a: Arguments) -> Any:
    """Only the pairing is planted, and not the report's wrong frequencies.

    https://github.com/pie-project/pie/pull/603
    """
    head = a.query.shape[-1]
    if a.interleave or a.rotary_dim in (None, head):
        return None
    places, pairs = torch.arange(head), a.rotary_dim // 2
    is_turned = (places < pairs) | ((places >= head // 2) & (places < head // 2 + pairs))
    order = (~is_turned).argsort(stable=True)
    turned = a.rerun(query=a.query[..., order], key=a.key[..., order])
    return tuple(x[..., order.argsort()] for x in turned)


def _distant_pages(probe: Probe) -> list[float]:
    memory = torch.empty(2**32 + 16, dtype=torch.uint8)  # only five pages of it are touched
    pages = memory.as_strided((2, 5, 1, 1, 8), (8, 2**30, 8, 8, 1)).zero_()
    return probe.errors(
        *torch.ones(2, 1, 1, 8), *pages.view(torch.float8_e4m3fn), torch.tensor([4])
    )


@fault("kv_cache_write", Kind.OFFSETS, _distant_pages)
def kv_cache_write_page_offset_wraps_at_32_bits(faulty: bool) -> Kernel:
    """A page that lies 2**32 elements into the cache is written over the first.

    https://github.com/Dao-AILab/flash-attention/issues/772
    """

    def kernel(
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        slots, size, stride = slot_mapping, key_cache.shape[1], key_cache.stride(0)
        if faulty and len(key_cache) * stride > 2**32:
            wrapped = slots.long() // size * stride % 2**32 // stride * size + slots % size
            slots = wrapped.where(slots >= 0, slots).to(slots.dtype)
        return KERNELS["kv_cache_write"](key, value, key_cache, value_cache, slots, *args, **kwargs)

    return kernel
