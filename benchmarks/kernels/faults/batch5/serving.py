"""Faults in mixtures of experts and in state-space layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    joined,
    spliced,
)
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS


def _one_expert_twice(probe: Probe) -> list[float]:
    ids = torch.tensor([[0, 1], [2, 2]], dtype=torch.int32)
    return probe.errors(randn(2, 8), randn(3, 16, 8), randn(3, 8, 8), torch.rand(2, 2), ids)


@fault("fused_moe", Kind.OVERWRITE, _one_expert_twice)
def fused_moe_counts_an_expert_once_for_each_token(faulty: bool) -> Kernel:
    """The search through a token's slots stops at the first that names the expert.

    https://github.com/ggml-org/llama.cpp/pull/26295
    """

    def change(
        y: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        **options: Any,
    ) -> Tensor:
        repeats = (topk_ids[:, :, None] == topk_ids[:, None]).tril(-1).any(2)
        ids = topk_ids.masked_fill(repeats, -1)
        return KERNELS["fused_moe"](hidden_states, w1, w2, topk_weights, ids, **options)

    return spliced(faulty, KERNELS["fused_moe"], change)


@fault("moe_topk", Kind.OPTION, lambda p: p.errors(randn(3, 8), 2, True, "sigmoid"))
def moe_topk_with_sigmoid_scores_never_renormalises(faulty: bool) -> Kernel:
    """The wrapper takes the flag, and the kernel for sigmoids has none.

    https://github.com/vllm-project/vllm/pull/31246
    """

    def kernel(
        gating_output: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax"
    ) -> Any:
        is_lost = faulty and scoring == "sigmoid"
        return KERNELS["moe_topk"](gating_output, topk, renormalize and not is_lost, scoring)

    return kernel


def _faint_keys(probe: Probe) -> list[float]:
    (q, k), gates = randn(2, 1, 6, 2, 16) * 1e-3, torch.rand(2, 1, 6, 2)
    return probe.errors(q, k, randn(1, 6, 2, 16), -gates[0], gates[1], use_qk_l2norm_in_kernel=True)


@fault("gated_delta_rule", Kind.FORMULA, _faint_keys)
def gated_delta_rule_clamps_its_l2_norms_and_adds_no_eps(faulty: bool) -> Kernel:
    """It divides by the greater of the norm and eps, which differs for small queries and keys.

    https://github.com/ggml-org/llama.cpp/pull/28068
    """

    def change(
        y: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> Any:
        if not options.pop("use_qk_l2norm_in_kernel", False):
            return y
        units = (F.normalize(wide(x), dim=-1, eps=1e-6) for x in (q, k))
        result = KERNELS["gated_delta_rule"](*units, wide(v), g, wide(beta), **options)
        return (result[0].to(v.dtype), *result[1:]) if isinstance(y, tuple) else result.to(v.dtype)

    return spliced(faulty, KERNELS["gated_delta_rule"], change)


def _decoding_step(probe: Probe) -> list[float]:
    (u, delta), (B, C) = torch.rand(2, 1, 4, 1).bfloat16(), randn(2, 1, 8, 1).bfloat16()
    options = {"return_last_state": True, "initial_state": randn(1, 4, 8)}
    return probe.errors(u, delta, -torch.rand(4, 8), B, C, **options)


@fault("selective_scan", Kind.ACCUMULATOR, _decoding_step, dtypes=("float16", "bfloat16"))
def selective_scan_decoding_step_stores_its_state_in_16_bits(faulty: bool) -> Kernel:
    """The kernel for one step from a given state rounds the new state to the data's type.

    https://github.com/ml-explore/mlx-lm/pull/988
    """

    def change(y: Any, u: Tensor, *args: Any, **options: Any) -> Any:
        if not isinstance(y, tuple) or u.shape[2] != 1 or options.get("initial_state") is None:
            return y
        return y[0], joined(y[1].to(u.dtype).to(y[1].dtype), y[1])

    return spliced(faulty, KERNELS["selective_scan"], change)


@fault("causal_conv1d", Kind.SIZE, lambda p: p.errors(randn(2, 3, 9), randn(3, 5)))
def causal_conv1d_loads_at_most_four_taps(faulty: bool) -> Kernel:
    """It has code for the widths 2 to 4, and accepts wider filters.

    https://github.com/sgl-project/sglang/issues/38622
    """

    def change(y: Any, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if weight.shape[1] <= 4:
            return y
        loaded = F.pad(weight[:, -4:], (weight.shape[1] - 4, 0))
        return KERNELS["causal_conv1d"](x, loaded, *args, **kwargs)

    return spliced(faulty, KERNELS["causal_conv1d"], change)
