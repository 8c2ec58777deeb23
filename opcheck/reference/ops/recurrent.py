"""Recurrent layers. Their signature is opcheck's own; docs/ops.md describes it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opcheck.case import Arguments, Operand
from opcheck.cases.ragged import poisoned, ragged
from opcheck.cases.space import Option, Params, Size, Space
from opcheck.dtypes import Array
from opcheck.reference.choices import clamp, decided, relu, where
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, lift
from opcheck.reference.functions import sigmoid, tanh
from opcheck.reference.ops.products import weight_scale
from opcheck.reference.shapes import concat, reused, stack

States = tuple[Var, ...]
# A cell maps the input's and the hidden state's gate values, and the states, to the new states.
Cell = Callable[[Var, Var, States], States]
CLIP = (-0.25, 0.5)


def recurrent_space(gates: int, values: tuple[str, ...]) -> Space:
    is_lstm = gates == 4

    def build(p: Params) -> Arguments | None:
        projected = is_lstm and p.projection
        if (projected and p.hidden == 1) or (p.dropout != "off" and p.layers == 1):
            return None
        width, directions = (p.hidden + 1) // 2 if projected else p.hidden, 1 + p.bidirectional
        shapes = [
            shape
            for layer in range(p.layers)
            for _ in range(directions)
            for shape in (
                (gates * p.hidden, directions * width if layer else p.features),
                (gates * p.hidden, width),
                *[(width, p.hidden)] * projected,
            )
        ]
        lengths = ragged(p.batch, p.steps, 0 if p.lengths == "with_empty" else 1)
        padding = None if p.lengths == "full" else poisoned(lengths, int(p.batch_first))
        sequence = (p.batch, p.steps) if p.batch_first else (p.steps, p.batch)
        stacked = (p.layers * directions, p.batch)
        arguments: Arguments = {
            "input": Operand((*sequence, p.features), prepare=padding),
            "weights": [Operand(s, "parameter", scale=weight_scale(2 * s[1])) for s in shapes],
            "biases": [Operand((gates * p.hidden,), "parameter", scale=0.25)] * (2 * stacked[0]),
            "h0": Operand((*stacked, width), "parameter"),
            "num_layers": p.layers > 1 and p.layers,
            "bidirectional": p.bidirectional,
            "batch_first": p.batch_first,
            "lengths": padding and lengths,
            "dropout": 0.0 if p.dropout == "off" else 1.0,
        }
        if is_lstm:
            arguments |= {"c0": Operand((*stacked, p.hidden)), "proj_size": projected and width}
            arguments |= {"clip": p.clip != "off" and CLIP, "clip_nan": p.clip == "nan_too"}
        absent = ["biases"] * (not p.bias) + ["h0", "c0"] * (not p.states)
        return {name: value for name, value in arguments.items() if value and name not in absent}

    sizes = {
        "steps": Size(3, least=1, most=33),
        "batch": Size(3, least=1, most=257),
        "features": Size(5, least=1, most=257),
        "hidden": Size(4, least=1, most=129),
    }
    options = {
        "layers": Option(1, 2, 3),
        "bidirectional": Option(False, True),
        "bias": Option(True, False),
        "states": Option(True, False),
        "batch_first": Option(False, True),
        "lengths": Option("full", "ragged", apart=("with_empty",)),
        "dropout": Option("off", apart=("all",)),
    }
    if is_lstm:
        options |= {
            "projection": Option(False, True),
            "clip": Option("off", apart=("on", "nan_too")),
        }
    invalid = {
        "input_size": lambda p: {"input": Operand((p.steps, p.batch, p.features + 1))},
        "state_size": lambda p: {"h0": Operand((1, p.batch + 1, p.hidden))},
        "length_too_long": lambda p: {"lengths": (p.steps + 1,) * p.batch},
    }
    return Space(build, sizes, options, values, invalid, bulk=2**13)


def _unrolled(
    cell: Cell,
    input: Var,
    weights: list[Var],
    biases: list[Var] | None,
    initial: tuple[Var | None, ...],
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    lengths: tuple[int, ...] | None,
    dropout: float,
) -> States:
    assert dropout in (0, 1), "any other rate is random, and has no single right answer"
    x = input.moveaxis(0, 1) if batch_first else input
    (steps, batch, _), directions = x.shape, 1 + bidirectional
    live = np.arange(steps)[:, None, None] < np.reshape(lengths or [steps] * batch, (batch, 1))
    x, finals = where(live, x, 0.0), []

    def of_layer(tensors: list[Var], layer: int) -> list[Var]:
        """Each kind of parameter, with the directions on a new first axis."""
        per_layer = len(tensors) // num_layers
        own, kinds = tensors[layer * per_layer :][:per_layer], per_layer // directions
        return [stack(own[kind::kinds]) for kind in range(kinds)]

    # The directions run side by side: the second reads the sequence backwards.
    live = np.stack([live, live[::-1]][:directions], 1)
    for layer in range(num_layers):
        x = x * 0.0 if layer and dropout else x
        given = [s and s[layer * directions : (layer + 1) * directions] for s in initial]
        both_ways = stack([x, x[::-1]][:directions], 1)
        own_biases = [bias[:, None] for bias in of_layer(biases, layer)] if biases else None
        y, final = _sweep(cell, both_ways, live, of_layer(weights, layer), own_biases, given)
        x = concat([y[:, 0], y[::-1, 1]], -1) if bidirectional else y[:, 0]
        finals.append(final)
    states = (concat(layers, 0) for layers in zip(*finals, strict=True))
    return (x.moveaxis(0, 1) if batch_first else x, *states)


def _sweep(
    cell: Cell,
    x: Var,
    live: Array,
    weights: list[Var],
    biases: list[Var] | None,
    initial: list[Var | None],
) -> tuple[Var, States]:
    """One layer. `x` and `live` are indexed by step, direction and sample."""
    w_input, w_hidden, *projection = (weight.mT for weight in weights)
    steps, directions, batch, _ = x.shape
    widths = (w_hidden.shape[1], w_hidden.shape[2] // 4)
    states = tuple(
        given or lift(np.zeros((directions, batch, width)))
        for given, width in zip(initial, widths, strict=False)
    )
    from_input = x @ reused(w_input, steps)
    from_input = from_input + reused(biases[0], steps) if biases else from_input
    outputs = []
    for t in range(steps):
        from_hidden = states[0] @ w_hidden
        h, *rest = cell(from_input[t], from_hidden + biases[1] if biases else from_hidden, states)
        new = (h @ projection[0] if projection else h, *rest)
        if not live[t].all():
            new = tuple(where(live[t], *pair) for pair in zip(new, states, strict=True))
        states = new
        outputs.append(states[0])
    return where(live, stack(outputs), 0.0), states


def _gates(x: Var, count: int) -> list[Var]:
    width = x.shape[-1] // count
    return [x[..., i * width : (i + 1) * width] for i in range(count)]


def _gru_cell(from_input: Var, from_hidden: Var, states: States) -> States:
    split = 2 * states[0].shape[-1]
    reset, keep = _gates(sigmoid(from_input[..., :split] + from_hidden[..., :split]), 2)
    new = tanh(from_input[..., split:] + reset * from_hidden[..., split:])
    return (new + keep * (states[0] - new),)


def _lstm_cell(
    clip: tuple[float, float] | None,
    clip_nan: bool,
    from_input: Var,
    from_hidden: Var,
    states: States,
) -> States:
    gates, width = from_input + from_hidden, states[1].shape[-1]
    write, forget, _, read = _gates(sigmoid(gates), 4)
    c = forget * states[1] + write * tanh(gates[..., 2 * width : 3 * width])
    if clip:
        c = clamp(where(decided(np.isnan, c), clip[0], c) if clip_nan else c, *clip)
    return read * tanh(c), c


def _one_state_layer(name: str, cell: Cell, cases: Space) -> None:
    @op("recurrent", cases, name=name, outputs=("output", "h_n"))
    def layer(
        input: Var,
        weights: list[Var],
        biases: list[Var] | None = None,
        h0: Var | None = None,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        batch_first: bool = False,
        lengths: tuple[int, ...] | None = None,
        dropout: float = 0.0,
    ) -> States:
        shared = (num_layers, bidirectional, batch_first, lengths, dropout)
        return _unrolled(cell, input, weights, biases, (h0,), *shared)


BOUNDED_VALUES = ("broad", "saturated", "nan")
_one_state_layer("rnn_tanh", lambda x, h, _: (tanh(x + h),), recurrent_space(1, BOUNDED_VALUES))
_one_state_layer("rnn_relu", lambda x, h, _: (relu(x + h),), recurrent_space(1, ("broad", "nan")))
_one_state_layer("gru", _gru_cell, recurrent_space(3, BOUNDED_VALUES))


@op("recurrent", recurrent_space(4, BOUNDED_VALUES), outputs=("output", "h_n", "c_n"))
def lstm(
    input: Var,
    weights: list[Var],
    biases: list[Var] | None = None,
    h0: Var | None = None,
    c0: Var | None = None,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: tuple[int, ...] | None = None,
    dropout: float = 0.0,
    proj_size: int = 0,
    clip: tuple[float, float] | None = None,
    clip_nan: bool = False,
) -> States:
    assert weights[1].shape[1] == (proj_size or weights[1].shape[0] // 4), "proj_size must fit"
    shared = (num_layers, bidirectional, batch_first, lengths, dropout)
    return _unrolled(partial(_lstm_cell, clip, clip_nan), input, weights, biases, (h0, c0), *shared)
