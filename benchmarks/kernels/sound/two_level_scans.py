"""Sound kernels for state-space layers, whose work is cut up as it is among a GPU's threads."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    checked,
)
from benchmarks.kernels.sound.state_spaces import gated_delta_rule, selective_scan

_STEPS_IN_A_THREAD = 16


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    *,
    activation: str | None = None,
) -> Any:
    """The sum starts from the bias, and takes one tap after another from the newest."""
    length, history, z = x.shape[2], weight.shape[1] - 1, wide(x)
    before = z.new_zeros(*x.shape[:2], history) if initial_states is None else wide(initial_states)
    extended = torch.cat([before, z], 2)
    y = z.new_zeros(()) if bias is None else wide(bias)[:, None]
    for tap in reversed(range(history + 1)):
        seen = extended[..., tap : tap + length]
        if seq_idx is not None:
            owners = F.pad(seq_idx, (history, 0))[:, tap : tap + length]
            seen = seen.where((owners == seq_idx)[:, None], 0)
        y = y.addcmul(seen, wide(weight)[:, tap, None])
    y = (y * y.sigmoid() if activation else y).to(x.dtype)
    return (y, extended[..., length:].to(x.dtype, copy=True)) if return_final_states else y


def _scan_by_threads(state: Tensor, log_decay: Tensor, drive: Tensor) -> tuple[Tensor, Tensor]:
    """As Mamba's kernel: each thread scans its steps in base 2, and the block scans the threads."""
    length = drive.shape[1]
    steps = (
        F.pad(x, (0, 0, 0, 0, 0, -length % _STEPS_IN_A_THREAD))
        .unflatten(1, (-1, _STEPS_IN_A_THREAD))
        .unbind(2)
        for x in (log_decay * LOG2_E, drive)
    )
    decays, sums = [], []
    for exponent, term in zip(*steps, strict=True):
        decay = exponent.exp2()
        sums.append(decay * sums[-1] + term if sums else term)
        decays.append(decay * decays[-1] if decays else decay)
    # What each thread starts from. The block's own start has nothing before it to decay.
    starts, across = torch.cat([state[:, None], sums[-1][:, :-1]], 1), decays[-1][:, :-1]
    for reach in (2**n for n in range((starts.shape[1] - 1).bit_length())):
        starts = torch.cat([starts[:, :reach], starts[:, reach:] + across * starts[:, :-reach]], 1)
        across = across[:, reach:] * across[:, :-reach]
    states = torch.stack(decays, 2) * starts[:, :, None] + torch.stack(sums, 2)
    states = states.flatten(1, 2)[:, :length]
    return states, states[:, -1]


def _invert_by_blocks(below: Tensor) -> Tensor:
    """Invert the identity plus a strictly lower triangle, in blocks that double."""
    places = torch.arange(below.shape[-1], device=below.device)
    inverse = torch.eye(len(places)).to(below)
    for level in range(max(len(places) - 1, 1).bit_length()):
        joins = (places[:, None] ^ places) >> level == 1
        inverse = inverse - inverse @ below.where(joins, 0) @ inverse
    return inverse


def _update_by_segment_sums(state: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    """The gates between two steps are summed on their own, so that no running sums cancel."""
    q, k, v, g, beta = (wide(x).transpose(1, 2) for x in steps)
    between = g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2).exp().tril()
    from_start, beta = g.cumsum(-1).exp()[..., None], beta[..., None]
    inverse = _invert_by_blocks((beta * (k @ k.mT) * between).tril(-1))
    update = inverse @ (beta * (v - from_start * (k @ state)))
    y = from_start * (q @ state) + (q @ k.mT * between).tril() @ update
    added = k.mT @ (update * between[..., -1, :, None])
    return y.transpose(1, 2), state * from_start[..., -1:, :] + added


def _gated_delta_rule(*args: Any, **options: Any) -> Any:
    if options.get("scale") == 0:
        raise NotImplementedError("a scale of zero")
    return gated_delta_rule(*args, **options, advance=_update_by_segment_sums, chunk=32)


SOUND: dict[str, tuple[str, Kernel]] = {
    "causal_conv1d tap by tap": checked("causal_conv1d", causal_conv1d),
    "selective_scan by threads in base 2": checked(
        "selective_scan", partial(selective_scan, advance=_scan_by_threads, chunk=2048)
    ),
    "gated_delta_rule by segment sums": checked("gated_delta_rule", _gated_delta_rule),
}
