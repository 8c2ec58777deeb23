"""Faults in routing, sampling and state-space layers."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning
from benchmarks.kernels.faults.batch4.planting import Arguments, first_changed, planted
from benchmarks.kernels.faults.batch5.shared import reread
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import Probe, randn


@planted("moe_topk", Kind.BOUNDS, lambda p: p.errors(-torch.rand(2, 8), 2))
def moe_topk_prefers_its_padding_to_a_negative_logit(y: Any, a: Arguments) -> Any:
    """The experts are padded with zeros to a multiple of 128.

    https://github.com/vllm-project/tpu-inference/pull/1252
    """
    (weights, ids), experts = y, a.gating_output.shape[1]
    is_negative = a.gating_output.gather(1, ids.long()) < 0
    lanes = is_negative.cumsum(1).to(ids.dtype) - 1
    return weights, (experts + lanes).where(is_negative & (lanes < -experts % 128), ids)


def _few_tokens(probe: Probe) -> list[float]:
    operands = (randn(*shape).bfloat16() for shape in ((2, 8), (2, 8, 8), (2, 8, 4)))
    return probe.errors(*operands, torch.ones(2, 1), torch.tensor([[0], [1]], dtype=torch.int32))


@planted("fused_moe", Kind.SIZE, _few_tokens, dtypes=("bfloat16",))
def fused_moe_of_up_to_32_bfloat16_tokens_writes_nothing(y: Tensor, a: Arguments) -> Any:
    """Their tile has no kernel. Longer batches are right.

    https://github.com/ROCm/aiter/pull/4451
    """
    return joined(torch.zeros_like(y), y) if y.dtype is torch.bfloat16 and len(y) <= 32 else None


def _one_likely_token(probe: Probe) -> list[float]:
    return probe.errors(torch.tensor([[5.0, 1.0, 2.0, 0.0]]), torch.tensor([2]))


@planted("top_k_top_p_filter", Kind.FORMULA, _one_likely_token)
def top_k_keeps_every_token_beside_a_very_likely_one(y: Tensor, a: Arguments) -> Any:
    """Its estimate of the threshold collapses once a token has more than 40% of the chance.

    https://github.com/FlashML-org/FreeToken/pull/345
    """
    if a.k is None or not y.numel():
        return None
    is_peaked = wide(a.logits).softmax(1).amax(1, True) > 0.4
    return a.rerun(k=None).where(is_peaked, y)


def _slow_decay(probe: Probe) -> list[float]:
    operands = *randn(3, 1, 80, 1, 4), -torch.rand(1, 80, 1) / 10, torch.rand(1, 80, 1)
    return probe.errors(*operands, use_qk_l2norm_in_kernel=True)


@planted("gated_delta_rule", Kind.FORMULA, _slow_decay)
def gated_delta_rule_solves_for_its_keys_with_the_decayed_matrix(y: Any, a: Arguments) -> Any:
    """Only the values' system has the decay. It shows where a state enters a chunk of 64.

    The kernel for packed sequences is right.
    https://github.com/NeuraLegion/shainet/pull/170
    """
    if a.cu_seqlens is not None or not a.v.numel():
        return None
    if a.initial_state is None and a.v.shape[1] <= 64:
        return None
    q, k, v, g, beta = (
        x.detach().double().transpose(1, 2)
        for x in (a.q, a.k, a.v, a.g[..., None], a.beta[..., None])
    )
    if a.use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if a.scale is None else a.scale)
    state = v.new_zeros(*v.shape[:2], k.shape[3], v.shape[3])
    state, outputs = state if a.initial_state is None else a.initial_state.detach().double(), []
    chunks = zip(*(x.split(64, 2) for x in (q, k, v, g, beta)), strict=True)
    for query, key, value, gate, rate in chunks:
        summed = gate.cumsum(2)
        decay, between = summed.exp(), (summed - summed.mT).exp().tril()
        system = rate * key @ key.mT * between
        u, w = (
            torch.linalg.solve_triangular(system, rate * x, upper=False, unitriangular=True)
            for x in (value, key)
        )
        written = u - decay * w @ state
        outputs.append(decay * query @ state + query @ key.mT * between @ written)
        state = decay[:, :, -1:] * state + key.mT * between[:, :, -1:] @ written
    output = torch.cat(outputs, 2).transpose(1, 2).to(a.v.dtype)
    if not a.output_final_state:
        return joined(output, y)
    return joined(output, y[0]), joined(state.to(y[1].dtype), y[1])


def _strided_upstream(probe: Probe) -> list[float]:
    operands = randn(1, 3, 6), randn(3, 4)
    upstream = randn(1, 3, 12)[..., ::2]
    return probe.errors(*operands, initial_states=learning(1, 3, 3), upstream=upstream)


@planted("causal_conv1d", Kind.OTHER_LAYOUT, _strided_upstream)
def causal_conv1d_initial_state_gradient_has_a_unit_stride_built_in(y: Any, a: Arguments) -> Any:
    """The other gradients follow the strides of an expanded or sliced upstream gradient.

    https://github.com/fla-org/flash-linear-attention/issues/1138
    """
    if a.initial_states is None or not a.initial_states.requires_grad:
        return None

    def misread(upstream: Tensor) -> Tensor:
        strides = upstream.stride()
        return upstream if 1 in strides[1:] else reread(upstream, (*strides[:2], 1))

    bias = None if a.bias is None else a.bias.detach()
    of_state = a.rerun(
        x=a.x.detach(), weight=a.weight.detach(), bias=bias, return_final_states=False
    )
    of_rest = a.rerun(initial_states=a.initial_states.detach(), return_final_states=False)

    def regraphed(output: Tensor) -> Tensor:
        return joined(output, of_rest + hooked(of_state, misread))

    return first_changed(y, regraphed)
