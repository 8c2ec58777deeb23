"""Sound kernels for the causal convolution, and scans that go by steps or by chunks."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import wide
from benchmarks.kernels.sound.reductions import checked

# From a state and some steps of each operand: their outputs, and the state after them.
Advance = Callable[..., tuple[Tensor, Tensor]]


def convolve_depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    *,
    activation: str | None = None,
) -> Any:
    """Use PyTorch's grouped convolution, on each packed sequence alone."""
    history = weight.shape[1] - 1
    extended = (
        F.pad(x, (history, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    )
    filters, offsets = wide(weight)[:, None], None if bias is None else wide(bias)
    convolve = partial(F.conv1d, weight=filters, bias=offsets, groups=len(weight))
    if seq_idx is None or not len(x):
        y = convolve(wide(extended))
    else:
        lengths = (own.unique_consecutive(return_counts=True)[1].tolist() for own in seq_idx)
        rows = (row.split(own, -1) for row, own in zip(wide(x), lengths, strict=True))
        y = torch.stack(
            [torch.cat([convolve(F.pad(s, (history, 0))) for s in r], -1) for r in rows]
        )
    y = F.silu(y.to(x.dtype)) if activation else y.to(x.dtype)
    return (y, extended[..., -history:].clone()) if return_final_states else y


def run_in_chunks(
    advance: Advance, chunk: int, state: Tensor, operands: list[Tensor], cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return all outputs and the last states. The operands' first axes are batch and time."""
    if cu_seqlens is not None:
        results = [
            run_in_chunks(advance, chunk, own[None], [x[:, a:b] for x in operands], None)
            if a < b
            else (None, own[None])
            for own, (a, b) in zip(state, pairwise(cu_seqlens.tolist()), strict=True)
        ]
        outputs = [y for y, _ in results if y is not None]
        return torch.cat(outputs, 1), torch.cat([last for _, last in results])
    outputs = []
    for steps in zip(*(x.split(chunk, 1) for x in operands), strict=True):
        y, state = advance(state, *steps)
        outputs.append(y)
    return torch.cat(outputs, 1), state


def decay_between(total: Tensor) -> Tensor:
    """From running sums of log decays on the last axis: the decay to each step from each other."""
    is_future = total.new_ones(2 * total.shape[-1:], dtype=torch.bool).triu(1)
    return (total[..., None] - total[..., None, :]).masked_fill(is_future, -math.inf).exp()


def scan_one_step(state: Tensor, log_decay: Tensor, drive: Tensor) -> tuple[Tensor, Tensor]:
    state = log_decay[:, 0].exp() * state + drive[:, 0]
    return state[:, None], state


def scan_one_chunk(state: Tensor, log_decay: Tensor, drive: Tensor) -> tuple[Tensor, Tensor]:
    """As Mamba-2 does, by differences of running sums."""
    total, terms = log_decay.cumsum(1).movedim(1, -1), drive.movedim(1, -1)[..., None, :]
    states = (decay_between(total) * terms).sum(-1) + total.exp() * state[..., None]
    return states.movedim(-1, 1), states[..., -1]


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    advance: Advance = scan_one_step,
    chunk: int = 1,
) -> Any:
    def spread(matrix: Tensor) -> Tensor:
        if matrix.ndim == 2:
            return matrix
        groups = wide(matrix if matrix.ndim == 4 else matrix[:, None])
        return groups.repeat_interleave(len(A) // groups.shape[1], 1).movedim(-1, 1)

    x, step = wide(u).mT, wide(delta).mT + (0 if delta_bias is None else delta_bias)
    step = (F.softplus(step) if delta_softplus else step)[..., None]
    count = len(u) if cu_seqlens is None else len(cu_seqlens) - 1
    state = x.new_zeros(count, *A.shape) if initial_state is None else initial_state
    operands = [step * A, step * spread(B) * x[..., None]]
    states, last = run_in_chunks(advance, chunk, state, operands, cu_seqlens)
    y = ((states * spread(C)).sum(-1) + (0 if D is None else x * D)).mT
    y = (y if z is None else y * F.silu(wide(z))).to(u.dtype)
    return (y, last) if return_last_state else y


def update_one_chunk(state: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    """Solve for all of a chunk's updates at once. Products take operands in the storage type."""
    q, k, v, g, beta = (wide(x).transpose(1, 2) for x in steps)

    def stored(x: Tensor) -> Tensor:
        return wide(x.to(steps[2].dtype))

    total, beta, seen = g.cumsum(-1), beta[..., None], stored(state)
    between, from_start = decay_between(total), total.exp()[..., None]
    # As in flash-linear-attention, only one side of the gates' gradient sees beta * k rounded.
    lost = ((stored(k * beta) - k * beta) @ k.mT * between).detach().nan_to_num()
    overlaps = (beta * (k @ k.mT) * between + lost * (total.detach() - total)[..., None, :]).tril(
        -1
    )
    identity = torch.eye(total.shape[-1]).to(overlaps)
    solved = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
    written, read = (stored(stored(solved) @ stored(x * beta)) for x in (v, k * from_start))
    update = written - read @ seen
    y = q @ seen * from_start + stored((q @ k.mT * between).tril()) @ stored(update)
    added = k.mT @ stored(update * between[..., -1, :, None])
    return y.transpose(1, 2), state * from_start[..., -1:, :] + added


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    advance: Advance = update_one_chunk,
    chunk: int = 64,
) -> Any:
    def prepare(x: Tensor) -> Tensor:
        if use_qk_l2norm_in_kernel:
            x = (wide(x) / (wide(x).square().sum(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype)
        return x.repeat_interleave(v.shape[2] // x.shape[2], 2)

    count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    zeros = g.new_zeros(count, v.shape[2], k.shape[3], v.shape[3])
    state, operands = zeros if initial_state is None else initial_state, [*map(prepare, (q, k))]
    y, last = run_in_chunks(advance, chunk, state, [*operands, v, g, beta], cu_seqlens)
    y = (y * (scale or q.shape[-1] ** -0.5)).to(v.dtype)
    return (y, last) if output_final_state else y


SOUND = {
    "causal_conv1d as a grouped convolution": checked("causal_conv1d", convolve_depthwise),
    "selective_scan step by step": checked("selective_scan", selective_scan),
    "selective_scan in chunks": checked(
        "selective_scan", partial(selective_scan, advance=scan_one_chunk, chunk=64)
    ),
    "gated_delta_rule in chunks of 64": checked("gated_delta_rule", gated_delta_rule),
    "gated_delta_rule in chunks of 16": checked(
        "gated_delta_rule", partial(gated_delta_rule, chunk=16)
    ),
}
