"""Faults in routing, sampling and state-space layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    first_changed,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import reread
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import Probe, randn


@planted("moe_topk", Kind.SIZE, lambda p: p.errors(randn(3, 128), 8, False, "sigmoid"))
def moe_topk_weighs_8_of_128_experts_by_softmax_whatever_the_scoring(y: Any, a: Arguments) -> Any:
    """That shape has a kernel of its own. The experts that it picks are right.

    https://github.com/MetaX-MACA/vLLM-metax/issues/270
    """
    is_special = (a.gating_output.shape[1], a.topk, a.scoring) == (128, 8, "sigmoid")
    return a.rerun(scoring="softmax") if is_special else None


def _tie_at_the_boundary(probe: Probe) -> list[float]:
    return probe.errors(torch.tensor([[2.0, 1.0, 1.0, 1.0, 0.0]]), None, torch.tensor([0.7]))


@planted("top_k_top_p_filter", Kind.FORMULA, _tie_at_the_boundary)
def top_p_drops_every_token_that_ties_across_its_boundary(y: Tensor, a: Arguments) -> Any:
    """It keeps what is strictly above its pivot, and always the greatest.

    https://github.com/vllm-project/vllm-ascend/pull/13847
    """
    if a.p is None or not y.numel():
        return None
    pivot = a.logits.masked_fill(y != -math.inf, -math.inf).amax(1, True)
    return y.masked_fill((y == pivot) & (y < y.amax(1, True)), -math.inf)


def _last_state(probe: Probe) -> list[float]:
    operands = (learning(1, 2, 5), randn(1, 2, 5), -torch.rand(2, 4), *randn(2, 1, 4, 5))
    return probe.errors(*operands, delta_softplus=True, return_last_state=True)


@planted("selective_scan", Kind.RAGGED, _last_state)
def selective_scan_backward_decays_through_the_padding_of_a_chunk(y: Any, a: Arguments) -> Any:
    """Masked steps load a delta of zero, which the bias and the softplus then change.

    The only gradient that comes in from beyond them is the last state's.
    https://github.com/state-spaces/mamba/issues/368
    """
    if not a.return_last_state or (a.delta_bias is None and not a.delta_softplus):
        return None
    step = torch.zeros(len(a.A)) if a.delta_bias is None else wide(a.delta_bias)
    step = F.softplus(step) if a.delta_softplus else step
    decay = (-a.u.shape[2] % 128 * step[:, None] * a.A).exp().detach()
    return y[0], joined(y[1], y[1] * decay)


def _split_upstream(probe: Probe) -> list[float]:
    return probe.errors(learning(2, 3, 6), randn(3, 4), upstream=randn(2, 6, 9)[..., :3].mT)


@planted("causal_conv1d", Kind.OTHER_LAYOUT, _split_upstream)
def causal_conv1d_backward_takes_a_split_upstream_for_dense(y: Any, a: Arguments) -> Any:
    """Either dense layout is right. The gradient of a concatenation has gaps.

    https://github.com/fla-org/flash-linear-attention/pull/871
    """

    def misread(upstream: Tensor) -> Tensor:
        is_dense = upstream.is_contiguous() or upstream.mT.is_contiguous()
        return upstream if is_dense else reread(upstream.mT).mT

    return first_changed(y, lambda output: hooked(output, misread))


def _partial_chunk(probe: Probe) -> list[float]:
    gates = torch.rand(2, 1, 5, 2)
    return probe.errors(*randn(3, 1, 5, 2, 4), -gates[0], gates[1], output_final_state=True)


@planted("gated_delta_rule", Kind.BOUNDS, _partial_chunk)
def gated_delta_rule_reads_the_last_gate_beyond_a_partial_chunk(y: Any, a: Arguments) -> Any:
    """The kernel for fixed lengths takes slot 63, and so its last state lacks that chunk's decay.

    https://github.com/tile-ai/tilelang-ascend/pull/855
    """
    rest = a.g.shape[1] % 64
    if not (a.output_final_state and rest) or a.cu_seqlens is not None:
        return None
    growth = (-wide(a.g[:, -rest:]).sum(1)).exp()[..., None, None]
    return y[0], joined((y[1] * growth).to(y[1].dtype), y[1])
