"""Faults in the causal convolution and the scans of state-space models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import hooked, learning
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    bounds,
    first_changed,
    planted,
)
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import Probe, randn


@planted(
    "causal_conv1d",
    Kind.RAGGED,
    lambda probe: probe.errors(
        learning(2, 3, 2), randn(3, 4), initial_states=learning(2, 3, 3), return_final_states=True
    ),
)
def causal_conv1d_short_input_takes_the_gradient_of_the_first_slots(
    result: Any, a: Arguments
) -> Any:
    """An input that is shorter than the state lies in the final state's last slots.

    https://github.com/fla-org/flash-linear-attention/issues/1140
    """
    length, slots = a.x.shape[-1], a.weight.shape[-1] - 1
    if not a.return_final_states or length >= slots:
        return None
    return result[0], hooked(result[1], lambda grad: F.pad(grad[..., :length], (slots - length, 0)))


def _scanned(length: int) -> tuple[Tensor, ...]:
    return randn(1, 3, length), torch.rand(1, 3, length) / 100, -torch.rand(3, 4)


@planted(
    "selective_scan",
    Kind.OPTION,
    lambda probe: probe.errors(*_scanned(8), randn(3, 4), randn(1, 4, 8), return_last_state=True),
)
def selective_scan_last_state_lacks_a_constant_b(result: Any, a: Arguments) -> Any:
    """A B without an axis of time is folded into C, which only the output sees.

    https://github.com/state-spaces/mamba/pull/371
    """
    if not a.return_last_state or a.B.ndim != 2:
        return None
    return result[0], a.rerun(B=torch.ones_like(a.B))[1]


@planted(
    "selective_scan",
    Kind.RAGGED,
    lambda probe: probe.errors(
        *_scanned(300),
        *randn(2, 1, 4, 300),
        initial_state=randn(2, 3, 4),
        cu_seqlens=bounds(200, 300),
    ),
)
def selective_scan_decays_an_initial_state_from_the_start_of_the_chunk(
    result: Any, a: Arguments
) -> Any:
    """It shows where a packed sequence starts within a chunk of 256, and reaches the next.

    https://github.com/vllm-project/vllm/pull/23279
    """
    if a.cu_seqlens is None or a.initial_state is None or a.u.shape[-1] <= 256:
        return None
    step = wide(a.delta[0]) + (0 if a.delta_bias is None else a.delta_bias[:, None])
    step = (F.softplus(step) if a.delta_softplus else step).detach()
    starts = a.cu_seqlens[:-1]
    before = torch.stack([step[:, n // 256 * 256 : n].sum(1) for n in starts.tolist()])
    decayed = a.initial_state * (before[..., None] * a.A.detach()).exp()
    wrong = a.rerun(initial_state=decayed, return_last_state=True)[0]
    first_chunks = (starts // 256).repeat_interleave(a.cu_seqlens.diff())
    is_passed_on = torch.arange(len(first_chunks)) // 256 > first_chunks
    return first_changed(result, lambda y: wrong.where(is_passed_on, y))


def _never_forgetting(probe: Probe) -> list[float]:
    q, k, v = F.normalize(randn(3, 1, 12, 2, 8), dim=-1)
    return probe.errors(q, k, v, torch.zeros(1, 12, 2), torch.rand(1, 12, 2))


@planted("gated_delta_rule", Kind.NONFINITE, _never_forgetting)
def gated_delta_rule_masks_a_gate_of_zero_with_the_future(result: Any, a: Arguments) -> Any:
    """To keep its exponentials finite, it masks every exponent that is not negative.

    https://github.com/fla-org/flash-linear-attention/issues/104
    """
    return a.rerun(g=a.g.masked_fill(a.g == 0, -100)) if (a.g == 0).any() else None
