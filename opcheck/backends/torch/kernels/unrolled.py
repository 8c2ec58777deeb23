"""Recurrent layers step by step: for Dynamo, which refuses `nn.LSTM`, and for cell clipping."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The compiler's time grows with the steps of all layers and directions.
MAX_COMPILED_STEPS = 40
_GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}


def unroll_recurrent(
    kind: str,
    input: Tensor,
    weights: list[Tensor],
    biases: list[Tensor] | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: tuple[int, ...] | None = None,
    dropout: float = 0.0,
    proj_size: int = 0,
    clip: tuple[float, float] | None = None,
    clip_nan: bool = False,
    max_steps: float = MAX_COMPILED_STEPS,
) -> tuple[Tensor, ...]:
    x = input.transpose(0, 1) if batch_first else input
    (steps, batch, _), directions, each = x.shape, 1 + bidirectional, 3 if proj_size else 2
    count, hidden = num_layers * directions, len(weights[0]) // _GATES[kind]
    if lengths and (len(lengths) != batch or max(lengths) > steps):
        raise ValueError("the lengths do not fit the input")
    h0 = _build_initial_state(h0, x, (count, batch, proj_size or hidden))
    c0 = _build_initial_state(c0, x, (count, batch, hidden))
    if steps * count > max_steps:
        raise NotImplementedError(f"unrolling over {max_steps} steps takes too long to compile")
    limits = torch.tensor(lengths or [steps] * batch, device=x.device)
    live = (torch.arange(steps, device=x.device)[:, None] < limits)[..., None]
    x = torch.where(live, x, 0) if lengths else x

    last_h, last_c = [], []
    for first in range(0, count, directions):
        x, sweeps = F.dropout(x, dropout) if first else x, []
        for index in range(first, first + directions):
            own, h, c = weights[each * index : each * (index + 1)], h0[index], c0[index]
            own_biases = biases[2 * index : 2 * index + 2] if biases else [None, None]
            inputs, outputs = F.linear(x, own[0], own_biases[0]), {}
            for t in range(steps) if index == first else reversed(range(steps)):
                from_state = F.linear(h, own[1], own_biases[1])
                y, cell = _run_cell(kind, inputs[t], from_state, h, c, clip, clip_nan)
                y = F.linear(y, own[2]) if proj_size else y
                outputs[t] = torch.where(live[t], y, 0) if lengths else y
                h = torch.where(live[t], y, h) if lengths else y
                c = torch.where(live[t], cell, c) if lengths else cell
            sweeps.append(torch.stack([outputs[t] for t in range(steps)]))
            last_h.append(h)
            last_c.append(c)
        x = torch.cat(sweeps, -1)
    finals = (last_h, last_c) if kind == "lstm" else (last_h,)
    return (x.transpose(0, 1) if batch_first else x, *[torch.stack(final) for final in finals])


def _build_initial_state(given: Tensor | None, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if given is not None and given.shape != shape:
        raise ValueError("an initial state does not fit the input and the weights")
    return x.new_zeros(shape) if given is None else given


def _run_cell(
    kind: str,
    from_input: Tensor,
    from_state: Tensor,
    h: Tensor,
    c: Tensor,
    clip: tuple[float, float] | None,
    clip_nan: bool,
) -> tuple[Tensor, Tensor]:
    if kind == "gru":
        x_gates, h_gates = from_input.chunk(3, -1), from_state.chunk(3, -1)
        reset, keep = (x_gates[0] + h_gates[0]).sigmoid(), (x_gates[1] + h_gates[1]).sigmoid()
        return (1 - keep) * (x_gates[2] + reset * h_gates[2]).tanh() + keep * h, c
    total = from_input + from_state
    if kind != "lstm":
        return total.tanh() if kind == "rnn_tanh" else total.relu(), c
    write, forget, new, read = total.chunk(4, -1)
    c = forget.sigmoid() * c + write.sigmoid() * new.tanh()
    if clip:
        c = (torch.where(c.isnan(), clip[0], c) if clip_nan else c).clamp(*clip)
    return read.sigmoid() * c.tanh(), c
