"""Faults in attention, its caches and its rotary embedding."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    joined,
    spliced,
)
from benchmarks.kernels.faults.batch5.shared import (
    as_stored,
    changed,
    reread,
    right,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS

ATTENTION = "scaled_dot_product_attention"


def _long_decoding(probe: Probe) -> list[float]:
    return probe.errors(randn(2, 8, 1, 64), *randn(2, 2, 1, 8192, 64), enable_gqa=True)


@fault(ATTENTION, Kind.SIZE, _long_decoding)
def scaled_dot_product_attention_long_grouped_decoding_reads_the_first_sample(
    faulty: bool,
) -> Kernel:
    """The kernel for one query, groups of 8 heads and 8,192 unmasked keys has no batch offset.

    https://github.com/ml-explore/mlx/pull/4431
    """

    def change(
        y: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if attn_mask is not None or {query.ndim, key.ndim} != {4} or query.shape[2] != 1:
            return y
        if key.shape[2] < 8192 or query.shape[1] < 8 * key.shape[1]:
            return y
        first = (x[:1].expand(x.shape) for x in (key, value))
        return joined(right(ATTENTION)(query, *first, None, *args, **kwargs), y)

    return changed(faulty, ATTENTION, change)


@fault(
    ATTENTION,
    Kind.OPTION,
    lambda p: p.errors(randn(1, 2, 1, 64), *randn(2, 1, 2, 9, 64), randn(1, 9)),
)
def scaled_dot_product_attention_of_one_query_ignores_an_additive_mask(faulty: bool) -> Kernel:
    """It is routed to a kernel that knows only bool masks.

    https://github.com/ml-explore/mlx/pull/2068
    """

    def change(
        y: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if attn_mask is None or not attn_mask.is_floating_point() or query.shape[-2] != 1:
            return y
        return joined(right(ATTENTION)(query, key, value, None, *args, **kwargs), y)

    return changed(faulty, ATTENTION, change)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """From (tokens, its own heads, head) to (heads, tokens, head)."""
    return x.double().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)


def _weigh(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of (heads, queries, keys), which is zero where no key is seen."""
    total = scores.logsumexp(-1, True)
    total = total if sinks is None else total.logaddexp(sinks.double()[:, None, None])
    return (scores - total.masked_fill(total == -math.inf, 0)).exp()


def _with_output(y: Any, value: Tensor) -> Any:
    output = y[0] if isinstance(y, tuple) else y
    output = joined(value.to(output.dtype), output)
    return (output, *y[1:]) if isinstance(y, tuple) else output


def _capped_and_sloped(probe: Probe) -> list[float]:
    bounds, slopes = torch.tensor([0, 40], dtype=torch.int32), torch.tensor([0.5, 0.25])
    given = (*randn(3, 40, 2, 16), bounds, bounds, 40, 40)
    return as_stored(probe, *given, softcap=5.0, alibi_slopes=slopes)


@fault("varlen_attention", Kind.OPTION, _capped_and_sloped)
def varlen_attention_caps_its_scores_after_alibi(faulty: bool) -> Kernel:
    """Each option is right alone. Together, the bias passes through the tanh too.

    https://github.com/NVIDIA/TransformerEngine/pull/3391
    """

    def change(
        y: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *args: Any,
        **options: Any,
    ) -> Any:
        cap, slopes, heads = options.get("softcap"), options.get("alibi_slopes"), q.shape[1]
        if not cap or slopes is None or not q.numel():
            return y
        scale = options.get("softmax_scale")
        scale = q.shape[2] ** -0.5 if scale is None else scale
        before, after = (math.inf if n < 0 else n for n in options.get("window_size", (-1, -1)))
        after = 0 if options.get("causal") else after
        queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        parts = (q.split(queries), k.split(keys), v.split(keys), slopes.expand(len(keys), heads))
        outputs = []
        for query, key, value, own in zip(*parts, strict=True):
            ahead = torch.arange(-len(key), 0) - torch.arange(-len(query), 0)[:, None]
            scores = _by_head(query, heads) @ _by_head(key, heads).mT * scale
            scores = cap * ((scores - own[:, None, None] * ahead.abs()) / cap).tanh()
            scores = scores.masked_fill((ahead < -before) | (ahead > after), -math.inf)
            outputs.append(_weigh(scores, options.get("sinks")) @ _by_head(value, heads))
        return _with_output(y, torch.cat(outputs, 1).transpose(0, 1))

    return spliced(faulty, KERNELS["varlen_attention"], change)


def _decode(probe: Probe, query: Tensor, caches: Any, length: int) -> list[float]:
    pages = torch.arange(len(caches[0]), dtype=torch.int32)[None]
    return as_stored(probe, query, *caches, pages, torch.tensor([length], dtype=torch.int32))


@fault(
    "paged_attention",
    Kind.RANGE,
    lambda p: _decode(p, randn(1, 2, 32), randn(2, 32, 16, 2, 32).to(torch.float8_e4m3fn), 512),
)
def paged_attention_float8_probabilities_turn_subnormal(faulty: bool) -> Kernel:
    """Beside a float8 cache they are cast to e4m3 unscaled, and 256 of them add up to 1.

    Only the rounding of those below e4m3's least normal number is planted.
    https://github.com/ROCm/aiter/pull/5642
    """

    def change(
        y: Any,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        scale: Any = None,
        window: Any = None,
        softcap: float = 0.0,
        alibi_slopes: Any = None,
        sinks: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        return_lse: bool = False,
    ) -> Any:
        if key_cache.dtype is not torch.float8_e4m3fn or not query.numel():
            return y
        output, heads = (y[0] if return_lse else y).detach().double().clone(), query.shape[1]
        scale = query.shape[2] ** -0.5 if scale is None else scale
        for row, length in enumerate(seq_lens.tolist()):
            if not length:
                continue
            seen = torch.arange(0 if window is None else max(length - window, 0), length)
            slots = block_tables[row, seen // key_cache.shape[1]].long(), seen % key_cache.shape[1]
            keys = _by_head(key_cache[slots], heads) * (1 if k_scale is None else k_scale)
            values = _by_head(value_cache[slots], heads) * (1 if v_scale is None else v_scale)
            scores = query[row, :, None].double() @ keys.mT * scale
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            if alibi_slopes is not None:
                slopes = alibi_slopes.expand(query.shape[:2])[row, :, None, None]
                scores = scores - slopes * (length - 1 - seen)
            for part, own in zip(
                _weigh(scores, sinks).split(256, 2), values.split(256, 1), strict=True
            ):
                share = part.sum(2, True).clamp(min=1e-300)
                local = part / share
                errors = torch.where(local < 2**-6, (local * 2**9).round() / 2**9 - local, 0)
                output[row] += (errors * share @ own)[:, 0]
        return _with_output(y, output)

    return spliced(faulty, KERNELS["paged_attention"], change)


@fault(
    "paged_attention",
    Kind.STRIDES,
    lambda p: _decode(p, randn(1, 2, 8), randn(3, 2, 4, 2, 8).unbind(1), 11),
)
def paged_attention_derives_the_page_stride_from_the_slot_stride(faulty: bool) -> Kernel:
    """Where each page of keys lies beside its page of values, it reads the wrong pages.

    https://github.com/ROCm/aiter/pull/3498
    """

    def misread(cache: Tensor) -> Tensor:
        derived = cache.shape[1] * cache.stride(1)
        return (
            cache if derived == cache.stride(0) else reread(cache, (derived, *cache.stride()[1:]))
        )

    def change(
        y: Any, query: Tensor, key_cache: Tensor, value_cache: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        caches = map(misread, (key_cache, value_cache))
        return KERNELS["paged_attention"](query, *caches, *args, **kwargs)

    return spliced(faulty, KERNELS["paged_attention"], change)


def _heads_outermost(probe: Probe) -> list[float]:
    caches = torch.zeros(3, 2, 4, 16).transpose(1, 2).split(8, -1)
    return probe.errors(*randn(2, 3, 2, 8), *caches, torch.tensor([1, 6, 11]))


@fault("kv_cache_write", Kind.STRIDES, _heads_outermost)
def kv_cache_write_takes_the_inside_of_a_page_for_packed(faulty: bool) -> Kernel:
    """It is given the stride between pages, and not those between slots and between heads.

    https://github.com/ROCm/aiter/pull/4531
    """

    def packed(cache: Tensor) -> Tensor:
        _, slots, heads, width = cache.shape
        if not faulty or cache.stride(0) < slots * heads * width:
            return cache
        return cache.as_strided(cache.shape, (cache.stride(0), heads * width, width, 1))

    def kernel(
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        caches = map(packed, (key_cache, value_cache))
        return KERNELS["kv_cache_write"](key, value, *caches, *args, **kwargs)

    return kernel


def _fused_projection(probe: Probe) -> list[float]:
    query, key, _ = randn(5, 6, 8).split([4, 1, 1], 1)
    return probe.errors(query, key, torch.arange(5))


@fault("rotary_embedding", Kind.STRIDES, _fused_projection)
def rotary_embedding_takes_views_of_a_fused_projection_for_contiguous(faulty: bool) -> Kernel:
    """Tokens after the first are read from the other heads of earlier ones.

    https://github.com/ggml-org/llama.cpp/pull/2830
    """

    def change(y: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        if query.is_contiguous() and key.is_contiguous():
            return y
        values = right("rotary_embedding")(reread(query), reread(key), *args, **kwargs)
        return tuple(map(joined, values, y))

    return changed(faulty, "rotary_embedding", change)
