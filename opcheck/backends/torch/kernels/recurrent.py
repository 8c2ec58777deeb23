"""opcheck's recurrent signature on PyTorch's fused layers (cuDNN and oneDNN)."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from opcheck.backends.torch.kernels.unrolled import unroll_recurrent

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
    options: dict[str, Any] = {"num_layers": num_layers, "bidirectional": bidirectional}
    options |= {"batch_first": batch_first, "dropout": dropout}
    options |= {"proj_size": proj_size} if kind == "lstm" else {}
    layer = _build_module(kind, weights, biases is not None, options)
    if clip:  # PyTorch has no cell clipping
        options |= {"lengths": lengths, "clip": clip, "clip_nan": clip_nan, "max_steps": math.inf}
        return unroll_recurrent(kind, input, weights, biases, h0, c0, **options)

    parameters = _name_parameters(layer, weights, biases)
    states: Any = h0 if c0 is None else (h0, c0)
    sequence = pack_padded_sequence(input, list(lengths), batch_first, False) if lengths else input
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        output, final = torch.func.functional_call(layer, parameters, (sequence, states))
    if lengths:
        output, _ = pad_packed_sequence(output, batch_first, total_length=steps)
    return (output, *final) if kind == "lstm" else (output, final)


def _build_module(
    kind: str, weights: list[Tensor], has_bias: bool, options: dict[str, Any]
) -> nn.RNNBase:
    """Build a module without storage, so that calls pass PyTorch's own argument checks."""
    rows, features = weights[0].shape[0], weights[0].shape[1]
    options = options | {"bias": has_bias, "device": "meta", "dtype": weights[0].dtype}
    if kind.startswith("rnn_"):
        return nn.RNN(features, rows, nonlinearity=kind.removeprefix("rnn_"), **options)
    if kind == "gru":
        return nn.GRU(features, rows // 3, **options)
    return nn.LSTM(features, rows // 4, **options)


def _name_parameters(
    layer: nn.RNNBase, weights: list[Tensor], biases: list[Tensor] | None
) -> dict[str, Tensor]:
    sources = {"weight": iter(weights), "bias": iter(biases or ())}
    return {name: next(sources[name.partition("_")[0]]) for name, _ in layer.named_parameters()}
