"""One run of a call on PyTorch tensors: forward, backward, and the results on their way back."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opcheck.backends.torch.passes import Backward
from opcheck.backends.torch.tensors import download, download_dense, upload
from opcheck.backends.torch.tiles import extremes, tiled
from opcheck.call import Call, Outcome
from opcheck.case import Arguments, substituted
from opcheck.tiling import Tile, Tiling

Function = Callable[[Arguments], Any]


class Malformed(Exception):
    """The kernel returned something other than tensors on its device."""


def run(function: Function, call: Call, device: torch.device, outcome: Outcome) -> None:
    """An error in the backward pass still leaves the outputs in the outcome.

    All uploads come first and all downloads last: a copy between two kernels would end the
    process's time slice on a shared card.
    """
    buffers = call.buffers
    uploaded = {name: upload(buffer, device) for name, buffer in buffers.items()}
    tensors = {name: view for name, (_, view) in uploaded.items()}
    learning = {name: tensor for name, tensor in tensors.items() if buffers[name].needs_gradient}
    companions = {name: upload(buffer, device)[1] for name, buffer in call.companions.items()}
    upstream = _upstream(call, device)

    def forward() -> list[Tensor]:
        return _outputs(function(substituted(call.arguments, tensors)), call, device)

    outputs = forward()
    upstream = _fitted(upstream, outputs, call)
    backward = Backward(forward, outputs, learning, upstream, companions)
    try:
        # With a wrong shape, which parity reports, the upstream gradients would not fit.
        fits = all(g.shape == outputs[i].shape for i, g in upstream.items())
        found = backward.run(call.mode) if upstream and fits else {}
    finally:
        for name, (base, view) in uploaded.items():
            if buffers[name].is_state:
                memory = view.to_dense().flatten() if buffers[name].entries else base
                outcome.state[name] = download_dense(memory)
        outcome.outputs = [download(output) for output in backward.outputs]
    found |= {name: tensor.grad for name, tensor in tensors.items() if name not in learning}
    outcome.gradients = {name: download(g) for name, g in found.items() if g is not None}
    outcome.second = {key: download(g) for key, g in backward.second.items() if g is not None}


def run_tiled(
    function: Function, call: Call, tiling: Tiling, device: torch.device, outcome: Outcome
) -> None:
    for count in tiling.counts:
        ends = Outcome(outcome.precision), Outcome(outcome.precision)
        _run_once_tiled(function, call, tiling, count, device, ends)
        outcome.further += ends
    least = outcome.further.pop(0)
    outcome.outputs, outcome.gradients = least.outputs, least.gradients


def _run_once_tiled(
    function: Function,
    call: Call,
    tiling: Tiling,
    count: int,
    device: torch.device,
    ends: tuple[Outcome, Outcome],
) -> None:
    def both_ends(large: Tensor, tile: Tile) -> Iterator[tuple[Outcome, Tensor]]:
        return zip(ends, extremes(large, tile, count), strict=True)

    tensors = {name: upload(buffer, device)[1] for name, buffer in call.buffers.items()}
    tiles = {name: tile for name in tensors if (tile := tiling.of(name))}
    tensors |= {name: tiled(tensors[name], tile, count) for name, tile in tiles.items()}
    arguments = substituted(call.arguments, tensors)
    arguments |= {name: arguments[name] * count for name in tiling.scaled}
    outputs = _outputs(function(arguments), call, device)
    for output in outputs:
        for end, extreme in both_ends(output, tiling.output):
            end.outputs.append(download(extreme))
    small = _fitted(_upstream(call, device), outputs, call)
    upstream = {index: tiled(g, tiling.output, count) for index, g in small.items()}
    learning = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    for name, gradient in Backward(list, outputs, learning, upstream, {}).run(call.mode).items():
        for end, extreme in () if gradient is None else both_ends(gradient, tiles[name]):
            end.gradients[name] = download(extreme)


def _outputs(returned: Any, call: Call, device: torch.device) -> list[Tensor]:
    outputs = _flattened(returned) if call.op.outputs else []
    for output in outputs:
        if not isinstance(output, Tensor):
            raise Malformed(f"returned {type(output).__name__}, wanted a tensor")
        if output.device.type != device.type:
            raise Malformed(f"returned a tensor on {output.device}, not {device}")
    return outputs


def _upstream(call: Call, device: torch.device) -> dict[int, Tensor]:
    return {
        index: upload(buffer, device)[1] for index, buffer in enumerate(call.upstream) if buffer
    }


def _fitted(upstream: dict[int, Tensor], outputs: list[Tensor], call: Call) -> dict[int, Tensor]:
    if len(outputs) != len(call.upstream):
        return {}
    return {i: g.to(outputs[i].device, outputs[i].dtype) for i, g in upstream.items()}


def _flattened(returned: Any) -> list[Any]:
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in _flattened(item)]
    return [returned]
