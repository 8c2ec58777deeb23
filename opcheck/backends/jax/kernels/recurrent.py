"""Recurrent layers, each direction of each layer as one `lax.scan`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, nn

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, require_shape, widen
from opcheck.backends.jax.kernels.dropout import dropout as apply_dropout

States = tuple[Array, ...]
# Maps the input's and the hidden state's parts of the gates, and the states, to the new states.
Cell = Callable[[Array, Array, States], States]


def _gru_cell(x: Array, h: Array, states: States) -> States:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = jnp.split(x, 3, -1), jnp.split(h, 3, -1)
    new = jnp.tanh(x_new + nn.sigmoid(x_reset + h_reset) * h_new)
    return (new + nn.sigmoid(x_keep + h_keep) * (states[0] - new),)


def _lstm_cell(
    clip: tuple[float, float] | None, clip_nan: bool, x: Array, h: Array, states: States
) -> States:
    write, forget, new, read = jnp.split(x + h, 4, -1)
    c = nn.sigmoid(forget) * states[1] + nn.sigmoid(write) * jnp.tanh(new)
    if clip:
        c = jnp.clip(jnp.where(jnp.isnan(c), clip[0], c) if clip_nan else c, *clip)
    return nn.sigmoid(read) * jnp.tanh(c), c


def _run_direction(
    cell: Cell,
    x: Array,
    live: Array,
    weights: list[Array],
    biases: list[Array],
    initial: Sequence[Array | None],
    reverse: bool,
) -> tuple[States, Array]:
    w_input, w_hidden, *projection = map(widen, weights)
    b_input, b_hidden = map(widen, biases) if biases else (0.0, 0.0)
    widths = (w_hidden.shape[1], len(w_hidden) // 4)
    first = tuple(
        jnp.zeros((x.shape[1], width), x.dtype) if given is None else widen(given)
        for given, width in zip(initial, widths, strict=False)
    )

    def step(states: States, now: tuple[Array, Array]) -> tuple[States, Array]:
        from_input, is_live = now
        h, *rest = cell(from_input, states[0] @ w_hidden.T + b_hidden, states)
        new = (h @ projection[0].T if projection else h, *rest)
        kept = tuple(jnp.where(is_live, *pair) for pair in zip(new, states, strict=True))
        return kept, jnp.where(is_live, new[0], 0)

    return lax.scan(step, first, (x @ w_input.T + b_input, live), reverse=reverse)


def _run_layers(
    cell: Cell,
    input: Array,
    weights: list[Array],
    biases: list[Array] | None,
    initial: Sequence[Array | None],
    num_layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: Sequence[int] | None = None,
    dropout: float = 0.0,
) -> States:
    x = widen(input).swapaxes(0, int(batch_first))
    (steps, batch, _), directions = x.shape, 1 + bidirectional
    require(max(lengths or [0]) <= steps, f"a length exceeds the input's {steps} steps")
    sweeps = num_layers * directions
    require_shape("h0", initial[0], (sweeps, batch, weights[1].shape[1]))
    live = jnp.arange(steps)[:, None, None] < jnp.array(lengths or [steps] * batch)[:, None]
    x, each, finals = jnp.where(live, x, 0), len(weights) // sweeps, []
    for layer in range(num_layers):
        x, outputs = apply_dropout(x, dropout, training=layer > 0), []
        for direction in range(directions):
            at = layer * directions + direction
            own = weights[at * each :][:each], (biases or [])[2 * at :][:2]
            given = [state if state is None else state[at] for state in initial]
            final, y = _run_direction(cell, x, live, *own, given, reverse=direction == 1)
            finals.append(final)
            outputs.append(y)
        x = jnp.concatenate(outputs, -1)
    results = (x.swapaxes(0, int(batch_first)), *map(jnp.stack, zip(*finals, strict=True)))
    return tuple(result.astype(input.dtype) for result in results)


def _run_without_cell_state(
    cell: Cell,
    input: Array,
    weights: list[Array],
    biases: list[Array] | None = None,
    h0: Array | None = None,
    **options: Any,
) -> States:
    return _run_layers(cell, input, weights, biases, [h0], **options)


def _lstm(
    input: Array,
    weights: list[Array],
    biases: list[Array] | None = None,
    h0: Array | None = None,
    c0: Array | None = None,
    *,
    proj_size: int = 0,
    clip: tuple[float, float] | None = None,
    clip_nan: bool = False,
    **options: Any,
) -> States:
    """Run an LSTM. `proj_size` goes unused, since the weights' shapes imply it."""
    cell = partial(_lstm_cell, clip, clip_nan)
    return _run_layers(cell, input, weights, biases, [h0, c0], **options)


KERNELS: dict[str, Kernel] = {
    "rnn_tanh": partial(_run_without_cell_state, lambda x, h, _: (jnp.tanh(x + h),)),
    "rnn_relu": partial(_run_without_cell_state, lambda x, h, _: (nn.relu(x + h),)),
    "gru": partial(_run_without_cell_state, _gru_cell),
    "lstm": _lstm,
}
