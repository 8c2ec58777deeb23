"""Faults in a served model's fused layers, cache, experts and sampling."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    spliced,
)
from benchmarks.kernels.faults.batch4.planting import (
    HALVES,
    Arguments,
    planted,
    read_with,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS


def _packed_cache(probe: Probe) -> list[float]:
    caches = torch.zeros(2, 4, 2, 16).split(8, -1)
    return probe.errors(*randn(2, 3, 2, 8), *caches, torch.tensor([5, 0, 2]))


@fault("kv_cache_write", Kind.STRIDES, _packed_cache)
def kv_cache_write_copies_all_heads_of_a_token_as_one_run(faulty: bool) -> Kernel:
    """A cache that keeps each head's key beside its value has gaps between the heads.

    https://github.com/vllm-project/vllm-xpu-kernels/pull/429
    """

    def closed_up(cache: Tensor) -> Tensor:
        if faulty and cache.stride(3) == 1 and cache.shape[3] < cache.stride(2) < cache.stride(1):
            return cache.as_strided(cache.shape, (*cache.stride()[:2], cache.shape[3], 1))
        return cache

    def kernel(
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        caches = closed_up(key_cache), closed_up(value_cache)
        KERNELS["kv_cache_write"](key, value, *caches, *args, **kwargs)

    return kernel


@planted(
    "rotary_embedding",
    Kind.STRIDES,
    lambda probe: probe.errors(randn(5, 4, 24)[..., 8:], randn(5, 1, 16), torch.arange(5)),
)
def rotary_embedding_knows_only_the_stride_of_tokens(result: Any, a: Arguments) -> Any:
    """The rotary part of a latent-attention query is a slice of each head.

    https://github.com/vllm-project/vllm/pull/17091
    """
    sliced = {
        name: read_with(x, (x.stride(0), x.shape[2], 1))
        for name, x in (("query", a.query), ("key", a.key))
        if x.numel() and x.stride(2) == 1 and x.stride(1) != x.shape[2]
    }
    return a.rerun(**sliced) if sliced else None


@planted(
    "silu_and_mul",
    Kind.SIZE,
    lambda probe: probe.errors(randn(2, 2 * 3420, dtype=torch.float16)),
    dtypes=HALVES,
)
def silu_and_mul_aligns_the_row_but_not_its_second_half(y: Tensor, a: Arguments) -> Any:
    """A width of 4 modulo 8 passes the test for vectors. Here the address is rounded down.

    https://github.com/flashinfer-ai/flashinfer/pull/5013
    """
    x, width = a.input, y.shape[-1]
    if x.itemsize != 2 or width % 8 != 4 or width < 8:
        return None
    return a.rerun(input=torch.cat([x[..., :width], x[..., width - 4 : -4]], -1))


def _repeated_experts(probe: Probe) -> float:
    logits = randn(4, 16)
    logits[3] = math.nan
    return float((probe.kernel(logits, 4)[1].sort().values.diff() == 0).sum())


@planted("moe_topk", Kind.NONFINITE, _repeated_experts)
def moe_topk_gives_a_nan_row_the_first_expert_every_time(result: Any, a: Arguments) -> Any:
    """No score of a padding token beats the first, and the repeats break the sort that follows.

    https://github.com/vllm-project/vllm/pull/39391
    """
    weights, ids = result
    return weights, ids.masked_fill(weights.isnan().all(-1, True), 0)


def _routed(tokens: int) -> list[Tensor]:
    ids = torch.rand(tokens, 3).argsort()[:, :2].int()
    return [randn(tokens, 4), randn(3, 8, 4), randn(3, 4, 4), torch.rand(tokens, 2), ids]


def _absent_after_present(probe: Probe) -> list[float]:
    given = _routed(6)
    probe.kernel(*given)
    given[-1][2, 1] = -1
    return probe.errors(*given)


@fault("fused_moe", Kind.UNINITIALISED, _absent_after_present)
def fused_moe_sums_the_unwritten_slot_of_an_absent_expert(faulty: bool) -> Kernel:
    """The workspace holds there what the call before left.

    https://github.com/vllm-project/vllm/pull/46408
    """
    workspace = np.zeros(2**16)

    def change(y: Tensor, x: Any, w1: Any, w2: Any, weights: Any, ids: Tensor, **_: Any) -> Tensor:
        left = torch.from_numpy(np.resize(workspace, y.shape)).to(y.dtype)
        written = y.detach().double().flatten()[: len(workspace)]
        workspace[: len(written)] = written.numpy()
        return y + left.where((ids < 0).any(-1, True), 0)

    return spliced(faulty, KERNELS["fused_moe"], change)


@planted("fused_moe", Kind.SIZE, lambda probe: probe.errors(*_routed(2**16 + 10)))
def fused_moe_last_chunk_has_one_activation_row_for_each_token(y: Tensor, a: Arguments) -> Any:
    """After whole chunks of 65,536 tokens, the buffer is cut without the factor of `topk`.

    https://github.com/sgl-project/sglang/pull/3679
    """
    if len(y) <= 2**16:
        return None
    rest, ids = len(y) % 2**16, a.topk_ids
    is_cut = torch.arange(ids.numel()).view(ids.shape) >= (len(y) - rest) * ids.shape[1] + rest
    return a.rerun(topk_ids=ids.masked_fill(is_cut, -1))


@planted(
    "top_k_top_p_filter",
    Kind.STRIDES,
    lambda probe: probe.errors(randn(8, 64)[:, :50], k=torch.full((8,), 5)),
)
def top_k_top_p_filter_of_a_batch_steps_by_the_vocabulary(y: Tensor, a: Arguments) -> Any:
    """The kernel for 8 rows or more misreads logits that are cut from a padded vocabulary.

    https://github.com/vllm-project/vllm/issues/42684
    """
    if len(y) < 8 or a.logits.is_contiguous():
        return None
    return a.rerun(logits=read_with(a.logits, (y.shape[1], 1)))
