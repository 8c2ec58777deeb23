"""Faults of recurrent layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.detours import Call, detour, in_memory_order
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn

CHUNK = 64


def _weights(gates: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Of one layer with 3 inputs and 4 units."""
    return [randn(4 * gates, size, dtype=dtype) / 2 for size in (3, 4)]


@detour(
    "gru",
    Kind.FORMULA,
    lambda probe: probe.errors(randn(3, 1, 3), _weights(3), [randn(12), randn(12)]),
)
def gru_folds_biases_for_one_sequence(run: Kernel, call: Call) -> Any:
    """The matrix-vector path adds the candidate's hidden bias outside the reset gate."""
    if not call.biases or call.input.shape[1 - call.batch_first] != 1:
        return run()
    pairs = zip(call.biases[::2], call.biases[1::2], strict=True)
    return run(biases=[b for ih, hh in pairs for b in (ih.double() + hh, torch.zeros_like(hh))])


@detour(
    "gru",
    Kind.SIZE,
    lambda probe: probe.errors(randn(CHUNK + 2, 2, 3).requires_grad_(), _weights(3)),
)
def gru_backward_stops_between_chunks(run: Kernel, call: Call) -> Any:
    """Plain sequences run 64 steps to a launch, and the state's gradient is not handed back."""
    time = int(call.batch_first)
    if call.bidirectional or call.lengths or call.input.shape[time] <= CHUNK:
        return run()
    outputs, state = [], call.h0
    for chunk in call.input.double().split(CHUNK, time):
        output, last = run(input=chunk, h0=state)
        outputs.append(output)
        state = last.detach()
    return torch.cat(outputs, time).to(call.input.dtype), last.to(call.input.dtype)


@detour(
    "lstm",
    Kind.RAGGED,
    lambda probe: probe.errors(
        randn(3, 2, 3), _weights(4), None, randn(1, 2, 4), randn(1, 2, 4), lengths=(2, 3)
    ),
)
def lstm_leaves_first_cell_unsorted(run: Kernel, call: Call) -> Any:
    """Sequences and h0 are sorted by length, and c0 is not."""
    if not call.lengths or call.c0 is None or call.c0.shape[1] != len(call.lengths):
        return run()
    order = torch.tensor(call.lengths).argsort(descending=True, stable=True)
    return run(c0=call.c0[:, order.argsort()])


@detour(
    "lstm",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(
        randn(5, 2, 3, dtype=torch.float64), _weights(4, torch.float64), clip=(-0.1, 0.1)
    ),
    dtypes=("float64",),
)
def lstm_holds_clip_bounds_in_float32(run: Kernel, call: Call) -> Any:
    return run(clip=call.clip and tuple(torch.tensor(call.clip, dtype=torch.float32).tolist()))


def _permuted_cell_gradient(probe: Probe) -> float:
    x = randn(3, 2, 3).requires_grad_()
    cell, pull = probe.kernel(x, _weights(4))[2], randn(1, 4, 2).mT
    got, wanted = (
        torch.autograd.grad(cell, x, g, retain_graph=True)[0] for g in (pull, pull.contiguous())
    )
    return distance(got, wanted)


@detour("lstm", Kind.OTHER_LAYOUT, _permuted_cell_gradient)
def lstm_ignores_strides_of_cell_gradient(run: Kernel, call: Call) -> Any:
    output, hidden, cell = run()
    if cell.requires_grad:
        cell.register_hook(lambda g: g if g is None else in_memory_order(g))
    return output, hidden, cell


def _two_backward_passes(probe: Probe) -> float:
    x, projection = randn(3, 2, 3), randn(2, 4).requires_grad_()
    seen = []
    weights = [randn(16, 3), randn(16, 2), projection]
    for _ in range(2):
        probe.kernel(x, weights, proj_size=2)[0].sum().backward()
        assert projection.grad is not None
        seen.append(projection.grad.clone())
    return distance(seen[1], 2 * seen[0])


def _clear_gradient(leaf: Tensor, _: Tensor) -> None:
    if leaf.grad is not None:
        leaf.grad.detach().zero_()


@detour("lstm", Kind.OVERWRITE, _two_backward_passes)
def lstm_overwrites_projection_gradient(run: Kernel, call: Call) -> Any:
    weights = [weight.view_as(weight) for weight in call.weights]
    for leaf, alias in zip(call.weights[2::3], weights[2::3], strict=True):
        if call.proj_size and leaf.is_leaf and alias.requires_grad:
            alias.register_hook(partial(_clear_gradient, leaf))
    return run(weights=weights)


@detour(
    "rnn_relu",
    Kind.STRIDES,
    lambda probe: probe.errors(
        randn(4, 8, 3), [*_weights(1), randn(4, 3), randn(4, 4).t()], bidirectional=True
    ),
)
def rnn_relu_ignores_strides_of_reverse_hidden_weight(run: Kernel, call: Call) -> Any:
    weights = list(call.weights)
    if call.bidirectional:
        weights[3::4] = map(in_memory_order, weights[3::4])
    return run(weights=weights)
