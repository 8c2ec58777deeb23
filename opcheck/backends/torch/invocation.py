"""One run of a call on PyTorch tensors: forward, backward, and the results on their way back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opcheck.backends.base import MalformedResult, classify_exception
from opcheck.backends.binding import Function, flatten
from opcheck.backends.torch.passes import Backward, Found
from opcheck.backends.torch.streams import seconds_on
from opcheck.backends.torch.tensors import Shared, Slots, download, download_dense, upload
from opcheck.backends.torch.tiles import extremes, tiled
from opcheck.core.call import BOTH, FORWARD, Call, ExecutionError, Outcome
from opcheck.core.case import UPSTREAM, substitute
from opcheck.core.tiling import Tile


class Run:
    """It is made in steps, between which an ordeal may do other things. An error ends it early.

    All uploads come first and all downloads last: a copy between two kernels would end the
    process's time slice on a shared card.
    """

    def __init__(
        self,
        function: Function,
        call: Call,
        device: torch.device,
        slots: Slots | Shared | None = None,
    ) -> None:
        self._function, self._call, self._device = function, call, device
        self._buffers = call.buffers
        self._uploaded = {
            name: slots.upload(name, buffer) if slots else upload(buffer, device)
            for name, buffer in call.all_buffers.items()
        }
        self._tensors = {name: self._uploaded[name][1] for name in self._buffers}
        self._initial_gradients = {
            name: upload(b, device)[1] for name, b in call.initial_gradients.items()
        }
        self._outputs: list[Tensor] | None = None
        self._gradients: dict[str, Tensor | None] = {}
        self._second: Found = {}
        self._error: ExecutionError | None = None

    def memory(self, of_upstream: bool) -> list[Tensor]:
        uploads = self._uploaded.items()
        return [base for name, (base, _) in uploads if (name not in self._buffers) == of_upstream]

    def forward(self) -> "Run":
        with self._ending_on_error():
            self._outputs = self._called()
        return self

    def backward(self) -> "Run":
        if self._outputs is None:
            return self
        outputs, tensors, call = self._outputs, self._tensors, self._call
        given = {i: self._uploaded[f"{UPSTREAM}.{i}"][1] for i, b in enumerate(call.upstream) if b}
        upstream = _fitted(given, outputs, call)
        learning = {name: tensors[name] for name, b in self._buffers.items() if b.needs_gradient}
        backward = Backward(self._called, outputs, learning, upstream, self._initial_gradients)
        with self._ending_on_error():
            # With a wrong shape, which parity reports, the upstream gradients would not fit.
            fits = all(g.shape == outputs[i].shape for i, g in upstream.items())
            found = backward.run(call.mode) if upstream and fits else {}
            frozen = {name: x.grad for name, x in tensors.items() if name not in learning}
            self._gradients, self._second = found | frozen, backward.second
        self._outputs = backward.outputs
        return self

    def read(self) -> Outcome:
        """An error in the backward pass still leaves the outputs in the outcome."""
        outcome = Outcome(error=self._error)
        if self._outputs is None:
            return outcome
        for name, (base, view) in self._uploaded.items():
            buffer = self._buffers.get(name)
            if buffer and buffer.is_state:
                memory = view.to_dense().flatten() if buffer.entries else base
                outcome.state[name] = download_dense(memory)
            elif self._call.poison is not None:
                outcome.memory[name] = download_dense(base)
        outcome.outputs = [download(output) for output in self._outputs]
        outcome.gradients = {k: download(g) for k, g in self._gradients.items() if g is not None}
        outcome.second = {k: download(g) for k, g in self._second.items() if g is not None}
        return outcome

    def _called(self) -> list[Tensor]:
        returned = self._function(substitute(self._call.arguments, self._tensors))
        return _outputs(returned, self._call, self._device)

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = classify_exception(error, in_backward=self._outputs is not None)


def run_tiled(function: Function, call: Call, count: int, device: torch.device) -> list[Outcome]:
    """Each element's least value among the repeats, and its greatest."""
    assert call.tiling is not None
    tiling, ends = call.tiling, [Outcome(), Outcome()]

    def both_ends(large: Tensor, tile: Tile) -> Iterator[tuple[Outcome, Tensor]]:
        return zip(ends, extremes(large, tile, count), strict=True)

    tensors = {name: upload(buffer, device)[1] for name, buffer in call.buffers.items()}
    tiles = {name: tile for name in tensors if (tile := tiling.find_tile(name))}
    tensors |= {name: tiled(tensors[name], tile, count) for name, tile in tiles.items()}
    arguments = substitute(call.arguments, tensors)
    arguments |= {name: arguments[name] * count for name in tiling.scaled}
    outputs = _outputs(function(arguments), call, device)
    for output in outputs:
        for end, extreme in both_ends(output, tiling.output):
            end.outputs.append(download(extreme))
    given = {index: upload(b, device)[1] for index, b in enumerate(call.upstream) if b}
    small = _fitted(given, outputs, call)
    upstream = {index: tiled(g, tiling.output, count) for index, g in small.items()}
    learning = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    try:
        gradients = Backward(list, outputs, learning, upstream, {}).run(call.mode)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return [replace(end, error=classify_exception(error, in_backward=True)) for end in ends]
    for name, gradient in gradients.items():
        if gradient is not None and name in tiles:
            for end, extreme in both_ends(gradient, tiles[name]):
                end.gradients[name] = download(extreme)

    def forward() -> list[Tensor]:
        return _outputs(function(arguments), call, device)

    def both() -> object:
        return Backward(list, forward(), learning, upstream, {}).run(call.mode)

    if call.timed:
        passes = {FORWARD: forward, BOTH: both} if upstream else {FORWARD: forward}
        ends[0].timings = {name: seconds_on(device, run) for name, run in passes.items()}
    return ends


def _outputs(returned: Any, call: Call, device: torch.device) -> list[Tensor]:
    outputs = flatten(returned) if call.op.outputs else []
    for output in outputs:
        if not isinstance(output, Tensor):
            raise MalformedResult(f"returned {type(output).__name__}, wanted a tensor")
        if output.device.type != device.type:
            raise MalformedResult(f"returned a tensor on {output.device}, not {device}")
    return outputs


def _fitted(upstream: dict[int, Tensor], outputs: list[Tensor], call: Call) -> dict[int, Tensor]:
    if len(outputs) != len(call.upstream):
        return {}
    return {i: g.to(outputs[i].device, outputs[i].dtype) for i, g in upstream.items()}
