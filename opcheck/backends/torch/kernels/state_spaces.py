"""The causal convolution and the scans, composed. None of them reads a tensor on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.composed import widen


def require_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    """Refuse a tensor that would only broadcast."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    *,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    (batch, channels, length), width = x.shape, weight.shape[-1]
    require_shape("weight", weight, channels, width)
    require_shape("initial_states", initial_states, batch, channels, width - 1)
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', not {activation!r}")
    before = x.new_zeros(batch, channels, width - 1) if initial_states is None else initial_states
    extended = widen(torch.cat([before, x], -1))
    taps = torch.stack([extended[..., n : n + length] for n in range(width)], -1)
    if seq_idx is not None:
        owners = F.pad(seq_idx, (width - 1, 0)).unfold(-1, width, 1)
        taps = taps.where((owners == seq_idx[..., None])[:, None], 0)
    y = (taps * weight[:, None]).sum(-1)
    y = y if bias is None else y + widen(bias)[:, None]
    y = (F.silu(y) if activation else y).to(x.dtype)
    return (y, extended[..., length:].to(x.dtype, copy=True)) if return_final_states else y


class _Sequences:
    """Where the sequences lie in a batch, whose rows may each hold one or be packed into one."""

    def __init__(self, cu_seqlens: Tensor | None, batch: int, length: int, like: Tensor) -> None:
        if cu_seqlens is not None and batch != 1:
            raise ValueError(f"with cu_seqlens the batch size must be 1, not {batch}")
        rows, steps = (torch.arange(n, device=like.device) for n in (batch, length))
        bounds = torch.arange(batch + 1, device=like.device) * length
        self._bounds = bounds if cu_seqlens is None else cu_seqlens.long().contiguous()
        places = rows[:, None] * length + steps
        # By row and step: its sequence, and its position in that.
        self.number = torch.searchsorted(self._bounds, places, right=True) - 1
        self.position = places - self._bounds[self.number]
        self.count = len(self._bounds) - 1

    def select_last(self, states: Tensor, initial: Tensor) -> Tensor:
        """Return each sequence's last state, from those of each row and step."""
        is_empty = (self._bounds.diff() == 0).view(-1, *[1] * (initial.ndim - 1))
        return initial.where(is_empty, states.flatten(0, 1)[self._bounds[1:] - 1])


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
) -> Tensor | tuple[Tensor, Tensor]:
    """Scan in parallel: each round doubles how many steps every state has taken in."""
    (batch, channels, length), size = u.shape, A.shape[-1]
    require_shape("delta", delta, *u.shape)
    require_shape("A", A, channels, size)
    sequences = _Sequences(cu_seqlens, batch, length, u)

    def spread_over_channels(matrix: Tensor) -> Tensor:
        if matrix.ndim == 2:
            return widen(matrix)
        by_group = widen(matrix if matrix.ndim == 4 else matrix[:, None]).movedim(-1, 1)
        groups = by_group.shape[2]
        require_shape("B and C", by_group, batch, length, groups, size)
        return by_group[:, :, :, None].expand(-1, -1, -1, channels // groups, -1).flatten(2, 3)

    def shift(tensor: Tensor, steps: int) -> Tensor:
        return F.pad(tensor[:, :-steps], (0, 0, 0, 0, steps, 0))

    x, step = widen(u).mT, widen(delta).mT
    step = step if delta_bias is None else step + delta_bias
    step = F.softplus(step) if delta_softplus else step
    decay, states = (step[..., None] * A).exp(), (step * x)[..., None] * spread_over_channels(B)
    position = sequences.position[..., None, None]
    if initial_state is not None:
        states = states + decay * initial_state[sequences.number].where(position == 0, 0)
    for reach in (2**n for n in range((length - 1).bit_length())):
        states = states + decay * shift(states, reach).where(position >= reach, 0)
        decay = decay * shift(decay, reach).where(position >= reach, 0)
    y = (states * spread_over_channels(C)).sum(-1)
    y = (y if D is None else y + x * D).mT
    y = (y if z is None else y * F.silu(widen(z))).to(u.dtype)
    if not return_last_state:
        return y
    zeros = states.new_zeros(sequences.count, channels, size)
    return y, sequences.select_last(states, zeros if initial_state is None else initial_state)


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
) -> Tensor | tuple[Tensor, Tensor]:
    """Go step by step."""
    (batch, length, heads, key_dim), (value_heads, value_dim) = q.shape, v.shape[2:]
    require_shape("k", k, *q.shape)
    require_shape("g", g, batch, length, value_heads)
    require_shape("beta", beta, batch, length, value_heads)
    sequences, shape = _Sequences(cu_seqlens, batch, length, q), (value_heads, key_dim, value_dim)
    require_shape("initial_state", initial_state, sequences.count, *shape)

    def prepare(x: Tensor) -> Tensor:
        x = widen(x)
        x = x * (x.square().sum(-1, True) + 1e-6).rsqrt() if use_qk_l2norm_in_kernel else x
        return (
            x[:, :, :, None].expand(-1, -1, -1, value_heads // heads, -1).flatten(2, 3)[..., None]
        )

    keys = prepare(k)
    initial = keys.new_zeros(sequences.count, *shape) if initial_state is None else initial_state
    is_first = (sequences.position == 0)[..., None, None, None]
    decays, rates = widen(g).exp()[..., None, None], widen(beta)[..., None, None]
    steps = (keys, widen(v)[..., None, :], decays, rates, is_first, sequences.number)
    state, history = initial, []
    for key, value, decay, rate, starts, number in zip(*(x.unbind(1) for x in steps), strict=True):
        state = decay * (state if cu_seqlens is None else initial[number].where(starts, state[:1]))
        state = state + key * (rate * (value - (key * state).sum(-2, True)))
        history.append(state)
    states = torch.stack(history, 1)
    y = ((prepare(q) * states).sum(-2) * (key_dim**-0.5 if scale is None else scale)).to(v.dtype)
    return (y, sequences.select_last(states, initial)) if output_final_state else y


STATE_SPACES: dict[str, Kernel] = {
    "causal_conv1d": causal_conv1d,
    "selective_scan": selective_scan,
    "gated_delta_rule": gated_delta_rule,
}
