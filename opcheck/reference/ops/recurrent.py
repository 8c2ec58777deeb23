"""Recurrent layers. Their signature is opcheck's own; docs/checks.md describes it."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add

import numpy as np

from opcheck.core.arrays import Array
from opcheck.reference.definition import Maths, op
from opcheck.reference.engine import Patch, Var, arithmetic, as_var, detach, map_gradient
from opcheck.reference.ops.recurrent_cases import make_probe_space, make_recurrent_space
from opcheck.reference.primitives.allowances import add_slope_error
from opcheck.reference.primitives.choices import apply_step, clamp, relu, where
from opcheck.reference.primitives.dropout import apply_dropout
from opcheck.reference.primitives.functions import sigmoid, tanh
from opcheck.reference.primitives.shapes import concat, repeat_for_steps, split_sizes, stack

States = tuple[Var, ...]
# A cell maps the input's and the hidden state's gate values, and the states, to the new states.
Cell = Callable[[Var, Var, States], States]
_MOST_TERMS_AT_ONCE = 2**15


def _run_layers(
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
    x = input.moveaxis(0, 1) if batch_first else input
    (steps, batch, _), directions = x.shape, 1 + bidirectional
    live = np.arange(steps)[:, None, None] < np.reshape(lengths or [steps] * batch, (batch, 1))
    x, finals = where(live, x, 0.0), []
    if lengths:  # sorting by length sends gradients through atomic additions, which flush
        initial = tuple(s and map_gradient(s, _flush_subnormals) for s in initial)

    def stack_directions(tensors: list[Var], layer: int) -> list[Var]:
        """Return each kind of a layer's parameters, with the directions on a new first axis."""
        per_layer = len(tensors) // num_layers
        own, kinds = tensors[layer * per_layer :][:per_layer], per_layer // directions
        return [stack(own[kind::kinds]) for kind in range(kinds)]

    # The directions run side by side: the second reads the sequence backwards.
    live = np.stack([live, live[::-1]][:directions], 1)
    for layer in range(num_layers):
        if layer and dropout:
            time = int(batch_first)  # the mask is laid out as the caller's input is
            x = apply_dropout(x.moveaxis(0, time), dropout).moveaxis(0, time)
        given = [s and s[layer * directions : (layer + 1) * directions] for s in initial]
        both_ways = stack([x, x[::-1]][:directions], 1)
        own_weights = stack_directions(weights, layer)
        own_biases = [b[:, None] for b in stack_directions(biases, layer)] if biases else None
        y, final = _run_layer(cell, both_ways, live, own_weights, own_biases, given)
        x = concat([y[:, 0], y[::-1, 1]], -1) if bidirectional else y[:, 0]
        finals.append(final)
    states = (concat(layers, 0) for layers in zip(*finals, strict=True))
    return (x.moveaxis(0, 1) if batch_first else x, *states)


def _flush_subnormals(x: Var) -> Var:
    return x.with_samples(arithmetic().flush_subnormals(x.samples))


def _run_layer(
    cell: Cell,
    x: Var,
    live: Array,
    weights: list[Var],
    biases: list[Var] | None,
    initial: list[Var | None],
) -> tuple[Var, States]:
    """Run one layer over time. `x` and `live` are indexed by step, direction and batch entry."""
    w_input, w_hidden, *projection = (weight.mT for weight in weights)
    steps, directions, batch, _ = x.shape
    widths = (w_hidden.shape[1], w_hidden.shape[2] // 4)
    states = tuple(
        given or as_var(np.zeros((directions, batch, width)))
        for given, width in zip(initial, widths, strict=False)
    )
    from_input = x @ repeat_for_steps(w_input, steps)
    from_input = from_input + repeat_for_steps(biases[0], steps) if biases else from_input
    bias = biases and _LoopBias(biases[1].samples, (biases[1], lambda g: g))
    recur, *project = (_multiply_in_loop(weight, steps) for weight in (w_hidden, *projection))
    outputs, is_full = [], np.all(live, (1, 2, 3))
    for t in arithmetic().repeat_dither(range(steps)):
        from_hidden = recur(states[0])
        h, *rest = cell(from_input[t], bias.add_to(from_hidden) if bias else from_hidden, states)
        new = (project[0](h) if project else h, *rest)
        if not is_full[t]:
            new = tuple(where(live[t], *pair) for pair in zip(new, states, strict=True))
        states = new
        outputs.append(states[0])
    return where(live, stack(outputs), 0.0), states


class _LoopWeight(Var):
    """Stands for a weight in a loop. Its gradient's terms are made for all steps at once."""

    def collect(self, parts: list[Var | Patch]) -> Var:
        patches = [part for part in parts if isinstance(part, Patch)]
        return _add_in_turn(stack([x for (x,), _ in patches]).mT @ stack([g for _, g in patches]))


class _LoopBias(Var):
    """Stands for a bias in a loop. Its gradient is summed over the batch for all steps at once."""

    def add_to(self, x: Var) -> Var:
        samples = arithmetic().store(x.samples + self.samples, overwrite=True)
        return Var(samples, (x, lambda g: g), (self, lambda g: Patch((), g)))

    def collect(self, parts: list[Var | Patch]) -> Var:
        gradients = [part.gradient for part in parts if isinstance(part, Patch)]
        return _add_in_turn(stack(gradients).sum(-2, keepdim=True))


def _add_in_turn(terms: Var) -> Var:
    """Add up the steps' gradients one by one in the storage type, as autograd engines do."""
    return reduce(add, (terms[step] for step in range(terms.shape[0])))


def _multiply_in_loop(weight: Var, steps: int) -> Callable[[Var], Var]:
    """Return x -> x @ weight. A small weight's gradient costs mostly calls, so those are saved."""
    if steps * weight.size > _MOST_TERMS_AT_ONCE:
        return lambda x: x @ weight
    shared = _LoopWeight(weight.samples, (weight, lambda g: g))
    fixed, transposed = detach(weight), weight.mT

    def multiply(x: Var) -> Var:
        samples = (detach(x) @ fixed).samples
        return Var(samples, (x, lambda g: g @ transposed), (shared, lambda g: Patch((x,), g)))

    return multiply


def _split_gates(x: Var, count: int) -> list[Var]:
    return split_sizes(x, [x.shape[-1] // count] * count, -1)


def _step_gru(from_input: Var, from_hidden: Var, states: States) -> States:
    split = 2 * states[0].shape[-1]
    gates = from_input[..., :split] + from_hidden[..., :split]
    opened = sigmoid(gates)
    # 1 - keep may be a sigmoid of its own, whose slope is lost where it rounds to 1.
    reset, keep = _split_gates(add_slope_error(opened, gates, 1 - detach(opened)), 2)
    new = tanh(from_input[..., split:] + reset * from_hidden[..., split:])
    return (new + keep * (states[0] - new),)


def _step_lstm(
    clip: tuple[float, float] | None,
    clip_nan: bool,
    from_input: Var,
    from_hidden: Var,
    states: States,
) -> States:
    gates, width = from_input + from_hidden, states[1].shape[-1]
    write, forget, _, read = _split_gates(sigmoid(gates), 4)
    c = forget * states[1] + write * tanh(gates[..., 2 * width : 3 * width])
    if clip:
        c = clamp(where(apply_step(np.isnan, c), clip[0], c) if clip_nan else c, *clip)
    return read * tanh(c), c


def _register_layer(
    name: str, gates: int, values: tuple[str, ...], *states: str
) -> Callable[[Maths], Maths]:
    cases = make_recurrent_space(gates, values)
    return op(
        "recurrent",
        cases,
        name=name,
        outputs=("output", *states),
        probes=make_probe_space(cases, gates),
        parts=2,
        not_covered=("unbatched input",),
    )


def _define_layer(name: str, cell: Cell, gates: int, values: tuple[str, ...]) -> None:
    @_register_layer(name, gates, values, "h_n")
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
        return _run_layers(cell, input, weights, biases, (h0,), *shared)


BOUNDED_VALUES = ("broad", "saturated", "nan")
_define_layer("rnn_tanh", lambda x, h, _: (tanh(x + h),), 1, BOUNDED_VALUES)
_define_layer("rnn_relu", lambda x, h, _: (relu(x + h),), 1, ("broad", "nan"))
_define_layer("gru", _step_gru, 3, BOUNDED_VALUES)


@_register_layer("lstm", 4, BOUNDED_VALUES, "h_n", "c_n")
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
    cell = partial(_step_lstm, clip, clip_nan)
    return _run_layers(cell, input, weights, biases, (h0, c0), *shared)
