"""Recurrent layers. Their signature is opcheck's own; docs/ops.md describes it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opcheck.case import Arguments, Operand
from opcheck.cases.space import Option, Params, Size, Space
from opcheck.cases.ragged import poisoned, ragged
from opcheck.reference.choices import clamp, decided, relu, where
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, lift
from opcheck.reference.functions import sigmoid, tanh
from opcheck.reference.ops.products import linear, weight_scale
from opcheck.reference.shapes import concat, stack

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
            "num_layers": p.layers,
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
        "steps": Size(3, least=1, most=65),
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
        options |= {"projection": Option(False, True), "clip": Option("off", apart=("on", "nan_too"))}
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
    x, per_cell, finals = where(live, x, 0.0), len(weights) // (num_layers * directions), []

    def sweep(x: Var, index: int, order: range) -> Iterator[tuple[int, Var]]:
        w_input, w_hidden, *projection = weights[index * per_cell : (index + 1) * per_cell]
        b_input, b_hidden = biases[2 * index : 2 * index + 2] if biases else (None, None)
        widths = (w_hidden.shape[1], w_hidden.shape[0] // 4)
        states = tuple(
            lift(np.zeros((batch, width))) if given is None else given[index]
            for given, width in zip(initial, widths, strict=False)
        )
        # Step by step, since kernels may add up the weight's gradient that way.
        for t in order:
            h, *rest = cell(
                linear(x[t], w_input, b_input), linear(states[0], w_hidden, b_hidden), states
            )
            new = (linear(h, *projection) if projection else h, *rest)
            if live[t].all():
                states = new
                yield t, new[0]
            else:
                states = tuple(where(live[t], *pair) for pair in zip(new, states, strict=True))
                yield t, where(live[t], new[0], 0.0)
        finals.append(states)

    for layer in range(num_layers):
        x = x * 0.0 if layer and dropout else x
        orders = (range(steps), range(steps)[::-1])[:directions]
        sweeps = [dict(sweep(x, layer * directions + d, order)) for d, order in enumerate(orders)]
        x = concat([stack([outputs[t] for t in range(steps)]) for outputs in sweeps], -1)
    return (x.moveaxis(0, 1) if batch_first else x, *map(stack, zip(*finals, strict=True)))


def _gates(x: Var, count: int) -> list[Var]:
    width = x.shape[-1] // count
    return [x[:, i * width : (i + 1) * width] for i in range(count)]


def _gru_cell(from_input: Var, from_hidden: Var, states: States) -> States:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _gates(from_input, 3), _gates(from_hidden, 3)
    keep, new = sigmoid(x_keep + h_keep), tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return (new + keep * (states[0] - new),)


def _lstm_cell(
    clip: tuple[float, float] | None, clip_nan: bool, from_input: Var, from_hidden: Var, states: States
) -> States:
    write, forget, new, read = _gates(from_input + from_hidden, 4)
    c = sigmoid(forget) * states[1] + sigmoid(write) * tanh(new)
    if clip:
        c = clamp(where(decided(np.isnan, c), clip[0], c) if clip_nan else c, *clip)
    return sigmoid(read) * tanh(c), c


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
    shared = (num_layers, bidirectional, batch_first, lengths, dropout)
    return _unrolled(partial(_lstm_cell, clip, clip_nan), input, weights, biases, (h0, c0), *shared)
