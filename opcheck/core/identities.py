"""Other ways to an op's answer. They use catalogue ops alone, so any backend can run them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A backend's ops as attributes, and one of its tensors.
Ops = Any
Tensor = Any

_RECURRENT = ("rnn_tanh", "rnn_relu", "lstm", "gru")
# The ops that a route may call.
HELPERS = """
    add batch_norm cat flatten flip linear mul pad relu reshape sigmoid slice split squeeze sub tanh
    unsqueeze zeros_like
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Identity:
    """A way to compute some ops from others.

    route: takes the backend's ops, the op's name and its arguments, and returns the op's results.
    held: the option values that the route needs.
    """

    summary: str
    ops: tuple[str, ...]
    route: Callable[..., Any]
    held: Mapping[str, Any]


def _slice(ops: Ops, x: Tensor, dim: int, start: int, stop: int) -> Tensor:
    return ops.slice(x, (*[None] * dim, start), (*[None] * dim, stop))


def _pack_and_split(ops: Ops, tensors: list[Tensor]) -> list[Tensor]:
    """Pass tensors through one flat vector, as a fused layer stores its parameters."""
    flat = ops.cat([ops.flatten(tensor) for tensor in tensors])
    parts = ops.split(flat, tuple(math.prod(tensor.shape) for tensor in tensors))
    return [ops.reshape(part, tuple(t.shape)) for part, t in zip(parts, tensors, strict=True)]


def _run_cell(ops: Ops, kind: str, x: Tensor, h: Tensor, states: list[Tensor]) -> list[Tensor]:
    """Return the next states, given the linear maps `x` of the input and `h` of the state."""
    if kind == "gru":
        (xr, xz, xn), (hr, hz, hn) = (ops.split(t, t.shape[-1] // 3, -1) for t in (x, h))
        reset, keep = ops.sigmoid(ops.add(xr, hr)), ops.sigmoid(ops.add(xz, hz))
        new = ops.tanh(ops.add(xn, ops.mul(reset, hn)))
        return [ops.add(new, ops.mul(keep, ops.sub(states[0], new)))]
    gates = ops.add(x, h)
    if kind != "lstm":
        return [ops.tanh(gates) if kind == "rnn_tanh" else ops.relu(gates)]
    write, forget, new, read = ops.split(gates, gates.shape[-1] // 4, -1)
    c = ops.add(ops.mul(ops.sigmoid(forget), states[1]), ops.mul(ops.sigmoid(write), ops.tanh(new)))
    return [ops.mul(ops.sigmoid(read), ops.tanh(c)), c]


def _unroll(
    ops: Ops,
    kind: str,
    input: Tensor,
    weights: list[Tensor],
    biases: list[Tensor] | None = None,
    num_layers: int = 1,
    bidirectional: bool = False,
    batch_first: bool = False,
    proj_size: int = 0,
    **initial: Tensor,
) -> tuple[Tensor, ...]:
    """Run a recurrent op step by step. initial: its `h0` and `c0`, if it has them."""
    parameters = _pack_and_split(ops, weights + (biases or []))
    next_weight, next_bias = iter(parameters), iter(parameters[len(weights) :])
    time = int(batch_first)
    steps = [ops.squeeze(x, time) for x in ops.split(input, 1, time)]
    finals: list[list[Tensor]] = []
    for _ in range(num_layers):
        sweeps = []
        for order in (1, -1)[: 1 + bidirectional]:
            w_input, w_hidden, *projection = (next(next_weight) for _ in range(2 + bool(proj_size)))
            b_input, b_hidden = next(next_bias, None), next(next_bias, None)
            from_input = [ops.linear(x, w_input, b_input) for x in steps[::order]]
            widths = (w_hidden.shape[1], w_hidden.shape[0] // 4)[: 1 + (kind == "lstm")]
            states = [
                ops.squeeze(_slice(ops, given, 0, len(finals), len(finals) + 1), 0)
                for given in initial.values()
            ] or [ops.zeros_like(_slice(ops, from_input[0], 1, 0, width)) for width in widths]
            outputs = []
            for x in from_input:
                states = _run_cell(ops, kind, x, ops.linear(states[0], w_hidden, b_hidden), states)
                states[0] = ops.linear(states[0], *projection) if projection else states[0]
                outputs.append(states[0])
            sweeps.append(outputs[::order])
            finals.append(states)
        steps = [ops.cat(list(both), -1) for both in zip(*sweeps, strict=True)]

    def stack(tensors: Any, dim: int = 0) -> Tensor:
        return ops.cat([ops.unsqueeze(tensor, dim) for tensor in tensors], dim)

    return stack(steps, time), *map(stack, zip(*finals, strict=True))


def _run_two_ways(ops: Ops, kind: str, input: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Run a bidirectional layer as two one-way layers, the second on the flipped input."""
    del arguments["bidirectional"]
    time = (int(arguments.get("batch_first", False)),)

    def run_side(x: Tensor, side: int) -> Any:
        halves = dict(arguments)
        for name in halves.keys() & {"weights", "biases"}:
            half = len(halves[name]) // 2
            halves[name] = halves[name][side * half :][:half]
        for name in halves.keys() & {"h0", "c0"}:
            halves[name] = _slice(ops, halves[name], 0, side, side + 1)
        return getattr(ops, kind)(x, **halves)

    ahead, *first = run_side(input, 0)
    back, *second = run_side(ops.flip(input, time), 1)
    states = (ops.cat(list(both)) for both in zip(first, second, strict=True))
    return ops.cat([ahead, ops.flip(back, time)], -1), *states


def _run_alone(
    ops: Ops, kind: str, input: Tensor, lengths: tuple[int, ...], **arguments: Any
) -> tuple[Tensor, ...]:
    time = int(arguments.get("batch_first", False))
    results = []
    for sample, length in enumerate(lengths):
        x = _slice(ops, _slice(ops, input, 1 - time, sample, sample + 1), time, 0, length)
        names = arguments.keys() & {"h0", "c0"}
        initial = {name: _slice(ops, arguments[name], 1, sample, sample + 1) for name in names}
        output, *states = getattr(ops, kind)(x, **arguments | initial)
        padding = (*[0] * (5 - 2 * time), input.shape[time] - length)
        results.append((ops.pad(output, padding), *states))
    outputs, *finals = map(list, zip(*results, strict=True))
    return ops.cat(outputs, 1 - time), *(ops.cat(states, 1) for states in finals)


def _join_shards(ops: Ops, kind: str, inputs: list[Tensor], **arguments: Any) -> Any:
    output = ops.batch_norm(ops.cat(inputs), **arguments, training=True)
    return ops.split(output, tuple(shard.shape[0] for shard in inputs))


IDENTITIES = {
    "unrolled": Identity(
        "its cell unrolled, on parameters packed into one vector and split again",
        _RECURRENT,
        _unroll,
        {"lengths": "full"},
    ),
    "two_ways": Identity(
        "a forward layer beside a forward layer on the flipped input",
        _RECURRENT,
        _run_two_ways,
        {"layers": 1, "bidirectional": True, "lengths": "full"},
    ),
    "alone": Identity(
        "each sequence of the padded batch alone",
        _RECURRENT,
        _run_alone,
        {"lengths": "ragged"},
    ),
    "whole_batch": Identity(
        "`batch_norm` over the joined shards",
        ("sync_batch_norm",),
        _join_shards,
        {"spread": False},
    ),
}
