"""opcheck's recurrent signature on PyTorch's fused layers (cuDNN and oneDNN)."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

LAYERS = ("rnn_tanh", "rnn_relu", "lstm", "gru")


def run_recurrent(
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
) -> tuple[Tensor, ...]:
    steps = input.shape[int(batch_first)]
    if lengths and max(lengths) > steps:  # packing does not check this
        raise ValueError(f"a length of {max(lengths)} exceeds the input's {steps} steps")
    if lengths and min(lengths) == 0:
        raise NotImplementedError("PyTorch cannot pack a sequence of length 0")
    if input.is_cuda:  # cuDNN's wrapper refuses weights and states with other strides
        weights = [weight.contiguous() for weight in weights]
        h0, c0 = (state if state is None else state.contiguous() for state in (h0, c0))
    layer = _build_module(
        kind, weights, biases, num_layers, bidirectional, batch_first, dropout, proj_size
    )
    parameters = _name_parameters(layer, weights, biases)
    states: Any = h0 if c0 is None else (h0, c0)
    if clip:
        return _clipped_lstm(layer, parameters, input, states, lengths, clip, clip_nan)

    sequence = pack_padded_sequence(input, list(lengths), batch_first, False) if lengths else input
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        output, final = torch.func.functional_call(layer, parameters, (sequence, states))
    if lengths:
        output, _ = pad_packed_sequence(output, batch_first, total_length=steps)
    return (output, *final) if kind == "lstm" else (output, final)


def _build_module(
    kind: str,
    weights: list[Tensor],
    biases: list[Tensor] | None,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    dropout: float,
    proj_size: int,
) -> nn.RNNBase:
    """A module without storage, so that calls pass through PyTorch's own argument checks."""
    kinds: dict[str, tuple[Any, int, dict[str, Any]]] = {
        "rnn_tanh": (nn.RNN, 1, {"nonlinearity": "tanh"}),
        "rnn_relu": (nn.RNN, 1, {"nonlinearity": "relu"}),
        "gru": (nn.GRU, 3, {}),
        "lstm": (nn.LSTM, 4, {"proj_size": proj_size}),
    }
    module, gates, extra = kinds[kind]
    return module(
        weights[0].shape[1],
        weights[0].shape[0] // gates,
        num_layers,
        bias=biases is not None,
        batch_first=batch_first,
        dropout=dropout,
        bidirectional=bidirectional,
        device="meta",
        dtype=weights[0].dtype,
        **extra,
    )


def _name_parameters(
    layer: nn.RNNBase, weights: list[Tensor], biases: list[Tensor] | None
) -> dict[str, Tensor]:
    sources = {"weight": iter(weights), "bias": iter(biases or ())}
    return {name: next(sources[name.partition("_")[0]]) for name, _ in layer.named_parameters()}


def _clipped_lstm(
    layer: nn.RNNBase,
    parameters: dict[str, Tensor],
    input: Tensor,
    states: tuple[Tensor, Tensor] | None,
    lengths: tuple[int, ...] | None,
    clip: tuple[float, float],
    clip_nan: bool,
) -> tuple[Tensor, ...]:
    """PyTorch has no cell clipping, so this unrolls the layer."""
    x = input.transpose(0, 1) if layer.batch_first else input
    steps, batch, _ = x.shape
    limits = torch.tensor(lengths or [steps] * batch, device=x.device)
    live = (torch.arange(steps, device=x.device)[:, None] < limits)[..., None]
    x = torch.where(live, x, 0)
    finals: list[tuple[Tensor, Tensor]] = []
    for level in range(layer.num_layers):
        x, sweeps = F.dropout(x, layer.dropout) if level else x, []
        for suffix in ("", "_reverse")[: 1 + layer.bidirectional]:
            own = {
                name.partition("_l")[0]: tensor
                for name, tensor in parameters.items()
                if name.endswith(f"_l{level}{suffix}")
            }
            h = x.new_zeros(batch, layer.proj_size or layer.hidden_size)
            c = x.new_zeros(batch, layer.hidden_size)
            if states is not None:
                h, c = states[0][len(finals)], states[1][len(finals)]
            outputs = {}
            for t in reversed(range(steps)) if suffix else range(steps):
                gates = F.linear(x[t], own["weight_ih"], own.get("bias_ih"))
                gates = gates + F.linear(h, own["weight_hh"], own.get("bias_hh"))
                write, forget, new, read = gates.chunk(4, -1)
                cell = forget.sigmoid() * c + write.sigmoid() * new.tanh()
                cell = (torch.where(cell.isnan(), clip[0], cell) if clip_nan else cell).clamp(*clip)
                hidden = read.sigmoid() * cell.tanh()
                hidden = F.linear(hidden, own["weight_hr"]) if layer.proj_size else hidden
                h, c = torch.where(live[t], hidden, h), torch.where(live[t], cell, c)
                outputs[t] = torch.where(live[t], hidden, 0)
            sweeps.append(torch.stack([outputs[t] for t in range(steps)]))
            finals.append((h, c))
        x = torch.cat(sweeps, -1)
    output = x.transpose(0, 1) if layer.batch_first else x
    return (output, *map(torch.stack, zip(*finals, strict=True)))
