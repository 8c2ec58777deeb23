"""Stacks of recurrent layers. sweep.py runs each direction of each layer."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.ops import cells
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.cells import Cell
from opcheck.backends.cupy.ops.dropout import dropout as apply_dropout
from opcheck.backends.cupy.ops.pointwise import where
from opcheck.backends.cupy.ops.shape import cat, split, squeeze, swap_axes, unsqueeze
from opcheck.backends.cupy.ops.sweep import Sweep
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import Tensor


def _run_layers(
    cell: Cell,
    options: Mapping[str, float],
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    initial: Sequence[Tensor | None],
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: Sequence[int] | None = None,
    dropout: float = 0.0,
    proj_size: int = 0,
) -> tuple[Tensor, ...]:
    need(input.ndim == 3, "the input must have 3 axes")
    x = swap_axes(input, 0, 1) if batch_first else input
    (steps, batch, _), directions, kinds = x.shape, 1 + bidirectional, 2 + bool(proj_size)
    sweeps = num_layers * directions
    need(len(weights) == sweeps * kinds, f"there must be {sweeps * kinds} weights")
    need(not biases or len(biases) == 2 * sweeps, f"there must be {2 * sweeps} biases")
    given = [t for t in (*weights, *(biases or ()), *initial) if t]
    if any(t.dtype != x.dtype for t in given):
        raise NotImplementedError("a recurrent layer's tensors must have one dtype")
    gates = weights[0].shape[0]
    hidden = gates // cell.gates
    width = proj_size or hidden
    for bias in biases or ():
        need_shape(bias, (gates,), "a bias")
    starts = [
        _split_state(s, (sweeps, batch, n)) for s, n in zip(initial, (width, hidden), strict=False)
    ]
    live = _build_length_mask(lengths, steps, batch)
    x, finals = where(live, x, 0) if live else x, []

    for layer in range(num_layers):
        x, outputs = apply_dropout(x, dropout) if layer else x, []
        for n in range(layer * directions, (layer + 1) * directions):
            own = weights[n * kinds : (n + 1) * kinds]
            shapes = ((cell.gates * hidden, x.shape[2]), (gates, width), (width, hidden))
            for weight, shape in zip(own, shapes, strict=False):
                need_shape(weight, shape, "a weight")
            own_biases = biases[2 * n : 2 * n + 2] if biases else [None, None]
            sweep = Sweep(cell, options, live, backwards=n % directions == 1)
            output, *states = sweep(x, own, own_biases, [start[n] for start in starts])
            outputs.append(where(live, output, 0) if live else output)
            finals.append([unsqueeze(state, 0) for state in states])
        x = cat(outputs, 2) if bidirectional else outputs[0]
    return swap_axes(x, 0, 1) if batch_first else x, *map(cat, zip(*finals, strict=True))


def _split_state(state: Tensor | None, shape: tuple[int, int, int]) -> Sequence[Tensor | None]:
    need_shape(state, shape, "an initial state")
    return [squeeze(part, 0) for part in split(state, 1)] if state else [None] * shape[0]


def _build_length_mask(lengths: Sequence[int] | None, steps: int, batch: int) -> Tensor | None:
    if lengths is None:
        return None
    fits = len(lengths) == batch and all(0 <= length <= steps for length in lengths)
    need(fits, f"lengths must be {batch} numbers from 0 to {steps}")
    return staging.upload(np.arange(steps)[:, None, None] < np.reshape(lengths, (batch, 1)))


def _run_without_cell_state(
    cell: Cell,
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    h0: Tensor | None = None,
    **layers: Any,
) -> tuple[Tensor, ...]:
    return _run_layers(cell, {}, input, weights, biases, [h0], **layers)


def lstm(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    clip: tuple[float, float] | None = None,
    clip_nan: bool = False,
    **layers: Any,
) -> tuple[Tensor, ...]:
    bounds = dict(zip(("low", "high"), clip, strict=True)) if clip else {}
    cell = cells.build_lstm(bool(clip), clip_nan)
    return _run_layers(cell, bounds, input, weights, biases, [h0, c0], **layers)


KERNELS: dict[str, Kernel] = {
    "rnn_tanh": partial(_run_without_cell_state, cells.TANH),
    "rnn_relu": partial(_run_without_cell_state, cells.RELU),
    "gru": partial(_run_without_cell_state, cells.GRU),
    "lstm": lstm,
}
