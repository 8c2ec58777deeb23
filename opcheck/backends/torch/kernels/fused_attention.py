"""Variable-length attention through PyTorch's fused kernels for a GPU: flash and flex."""

import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.attention import (
    Packing,
    count_group,
    find_reach,
    varlen_attention,
)

# Flex attention is compiled for each head size, so heads are padded to one of these.
_FLEX_HEADS = (32, 128)
# Inductor takes another kernel for fewer queries.
_FLEX_LEAST_LENGTH = 128
# Toggles multiply the forms, and Dynamo allows only 8 by default.
_FLEX_MOST_FORMS = 256


def run_flash(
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
    """Call the kernel behind `varlen_attn`, whose own signature differs between releases."""
    count_group(q, k)
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise NotImplementedError("it takes only 16-bit types")
    if softcap or alibi_slopes is not None or sinks is not None:
        raise NotImplementedError("PyTorch builds it without caps, ALiBi and sinks")
    if q.shape[-1] % 8 or q.shape[-1] > 256 or any(x.stride(-1) != 1 for x in (q, k, v)):
        raise NotImplementedError("it takes dense heads of a multiple of 8, up to 256")
    y, lse, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        cu_seqlens_q.contiguous(),
        cu_seqlens_k.contiguous(),
        max_seqlen_q,
        max_seqlen_k,
        0.0,
        causal,
        False,
        scale=softmax_scale,
        window_size_left=window_size[0],
        window_size_right=window_size[1],
    )
    return (y, lse) if return_lse else y


def _attend_flexibly(
    q: Tensor, k: Tensor, v: Tensor, bounds: list[Tensor], factors: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Attend with one head to each sample. Options come as tensors, so that one kernel has all.

    bounds: each sample's numbers of queries and keys, and its reach to the left and the right.
    factors: each sample's scale, cap and slope.
    """
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    if not torch.compiler.is_compiling():
        raise RuntimeError("flex attention would run unfused. Unset what turns torch.compile off")
    (queries, keys, left, right), (scale, cap, slope) = bounds, factors

    def modify_score(score: Tensor, b: Tensor, head: Tensor, row: Tensor, col: Tensor) -> Tensor:
        ahead = (col - keys[b]) - (row - queries[b])
        score, limit = score * scale[b], torch.where(cap[b] > 0, cap[b], 1)
        score = torch.where(cap[b] > 0, limit * torch.tanh(score / limit), score)
        visible = (col < keys[b]) & (-left[b] <= ahead) & (ahead <= right[b])
        return torch.where(visible, score - slope[b] * ahead.abs(), -math.inf)

    results: Any = flex_attention(q, k, v, modify_score, scale=1.0, return_aux=AuxRequest(lse=True))
    return results[0], results[1].lse


@cache
def _compile_flex() -> Kernel:
    # Every core has a worker already.
    options: dict[str, Any] = {"compile_threads": 1}
    compiled = torch.compile(_attend_flexibly, fullgraph=True, dynamic=False, options=options)

    def attend(*arguments: Any) -> Any:
        # A backward pass that reuses its saved tensors' memory refuses `retain_graph`. It reads
        # the setting too, which therefore stays.
        torch._functorch.config.donated_buffer = False
        with torch._dynamo.config.patch(recompile_limit=_FLEX_MOST_FORMS):
            return compiled(*arguments)

    return attend


def run_flex(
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
    """Pad the call to a form that is compiled once for each dtype, head size and gradient mode."""
    group, (tokens, heads, dim), batch = count_group(q, k), q.shape, len(cu_seqlens_q) - 1
    if q.dtype is torch.float64 or dim > _FLEX_HEADS[-1]:
        raise NotImplementedError(f"it is not compiled for float64 or heads over {_FLEX_HEADS[-1]}")
    if q.is_cuda and find_spec("triton") is None:
        raise NotImplementedError("it needs Triton")
    width = next(size for size in _FLEX_HEADS if size >= dim)
    requires_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    queries = Packing.make(cu_seqlens_q, max(max_seqlen_q, _FLEX_LEAST_LENGTH))
    keys = Packing.make(cu_seqlens_k, max(max_seqlen_k, _FLEX_LEAST_LENGTH))

    def make_samples(x: Tensor) -> Tensor:
        """Fold the heads into the batch, and add a sample: Dynamo compiles anew for just one."""
        samples = torch.cat([x.flatten(0, 1), x.new_zeros(1, *x.shape[2:])]).contiguous()
        torch._dynamo.maybe_mark_dynamic(samples, [0, 2] if samples.ndim == 4 else 0)
        return samples

    def pad(x: Tensor, packing: Packing, repeats: int) -> Tensor:
        padded = packing.pad(F.pad(x, (0, width - dim)))[:, :, None, None]
        samples = make_samples(padded.expand(-1, -1, repeats, -1, -1, -1).flatten(1, 2))
        return samples.requires_grad_(requires_grad)

    def tabulate(dtype: torch.dtype, *columns: Tensor | float) -> list[Tensor]:
        zeros = q.new_zeros(batch, heads, dtype=dtype)
        return [make_samples((zeros + column).to(dtype)) for column in columns]

    lengths = cu_seqlens_q.diff()[:, None], cu_seqlens_k.diff()[:, None]
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    y, lse = _compile_flex()(
        pad(q, queries, 1),
        pad(k, keys, group),
        pad(v, keys, group),
        tabulate(torch.int32, *lengths, *find_reach(window_size, causal)),
        tabulate(torch.float32, scale, softcap, 0 if alibi_slopes is None else alibi_slopes),
    )
    y, lse = (queries.pack(x[:-1, 0].unflatten(0, (batch, heads)), tokens) for x in (y, lse))
    y = y[..., :dim]
    if sinks is not None:
        y, lse = (y * (lse - sinks).sigmoid()[..., None]).to(y.dtype), lse.logaddexp(sinks.float())
    return (y, lse.T) if return_lse else y


FUSED_ATTENTIONS = {
    "varlen_attention": {"flash": run_flash, "flex": run_flex, "composed": varlen_attention}
}
