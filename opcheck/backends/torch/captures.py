"""CUDA graphs of a block's forward and backward pass: our own, and PyTorch's graphed callables."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opcheck.backends.base import LibraryCorrupted
from opcheck.backends.blocks import Body, Capture
from opcheck.backends.torch.tape import make_root
from opcheck.core.graph import Graph

T = TypeVar("T")


class _TensorCapture(Capture):
    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph)
        self._differentiable = [
            i for i, x in enumerate(inputs) if x.requires_grad and torch.is_grad_enabled()
        ]
        self._inputs = [
            x.detach().clone() if i in self.copied else x.detach() for i, x in enumerate(inputs)
        ]

    def _make_leaves(self) -> list[Tensor]:
        return [
            x.detach().requires_grad_(i in self._differentiable) for i, x in enumerate(self._inputs)
        ]

    def _copy_state_out(self, inputs: Sequence[Tensor]) -> None:
        for index in self.states:
            inputs[index].copy_(self._inputs[index])


class TorchCapture(_TensorCapture):
    def __init__(self, graph: Graph, body: Body, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph, inputs)
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        main, side = torch.cuda.current_stream(), _get_capture_stream(inputs[0].device)
        side.wait_stream(main)
        try:
            with (
                torch.cuda.stream(side),
                torch.set_grad_enabled(bool(self._differentiable)),
                torch.autograd.set_multithreading_enabled(False),
            ):
                self._record(body)
        finally:
            main.wait_stream(side)

    def __call__(self, inputs: Sequence[Tensor], counts: Counter[str]) -> list[Tensor]:
        if self._live:
            return list(_Replay.apply(self, counts, *inputs))  # type: ignore[no-untyped-call]
        with torch.no_grad():
            return self.forward(inputs, counts)

    def forward(self, inputs: Sequence[Tensor], counts: Counter[str]) -> list[Tensor]:
        for index in self.copied:
            self._inputs[index].copy_(inputs[index])
        self._forward.replay()
        counts["replays"] += 1
        self._copy_state_out(inputs)
        return [y.clone() for y in self._outputs]

    def backward(self, upstream: Sequence[Tensor], counts: Counter[str]) -> list[Tensor | None]:
        for static, index in zip(self._upstream, self._live, strict=True):
            static.copy_(upstream[index])
        self._backward.replay()
        counts["replays"] += 1
        found = {i: g.clone() for i, g in self._gradients.items() if g is not None}
        return [found.get(index) for index in range(len(self._inputs))]

    def _record(self, body: Body) -> None:
        def run_backward(tensors: list[Tensor], outputs: list[Tensor]) -> dict[int, Tensor | None]:
            start = make_root([outputs[index] for index in self._live], self._upstream)
            wanted = [tensors[index] for index in self._differentiable]
            # What the forward pass saved must outlive a backward pass, since another may follow.
            found = torch.autograd.grad(start, wanted, retain_graph=True, allow_unused=True)
            return dict(zip(self._differentiable, found, strict=True))

        # A first run lets the libraries make their plans and workspaces, which a capture forbids.
        outputs = body(tensors := self._make_leaves())
        self._live = [index for index, y in enumerate(outputs) if y.requires_grad]
        self._upstream = [
            torch.zeros_like(outputs[index], memory_format=torch.contiguous_format)
            for index in self._live
        ]
        if self._live:
            run_backward(tensors, outputs)
        tensors = self._make_leaves()
        outputs = _capture_into(self._forward, None, lambda: body(tensors))
        self._outputs = [y.detach() for y in outputs]
        if self._live:
            pool = self._forward.pool()
            self._gradients = _capture_into(
                self._backward, pool, lambda: run_backward(tensors, outputs)
            )


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capture: TorchCapture, counts: Counter[str], *inputs: Tensor) -> Any:
        ctx.capture, ctx.counts, ctx.lease = capture, counts, capture.lease()
        outputs = capture.forward(inputs, counts)
        ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if i not in capture._live))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        ctx.capture.redeem(ctx.lease)
        return None, None, *ctx.capture.backward(upstream, ctx.counts)


class GraphedCallable(_TensorCapture):
    """`make_graphed_callables`. Its outputs are not copied, since they are what is checked."""

    def __init__(self, graph: Graph, body: Body, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph, inputs)
        with warnings.catch_warnings(action="ignore"):  # about empty graphs and leaves' streams
            self._callable: Any = torch.cuda.make_graphed_callables(
                lambda *tensors: tuple(body(tensors)),
                tuple(self._make_leaves()),
                allow_unused_input=True,
            )

    def __call__(self, inputs: Sequence[Tensor], counts: Counter[str]) -> list[Tensor]:
        outputs = list(self._callable(*inputs))
        counts["replays"] += 1
        self._copy_state_out(inputs)
        return outputs


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture_into(graph: torch.cuda.CUDAGraph, pool: Any, work: Callable[[], T]) -> T:
    """Capture `work`. Unlike `torch.cuda.graph`, neither wait nor empty the allocator's cache."""
    graph.capture_begin(pool=pool)
    try:
        result = work()
    except Exception as error:
        try:
            graph.capture_end()
        except RuntimeError:  # the allocator and the generator now stay in capture mode
            spoilt = LibraryCorrupted(f"a kernel did what a CUDA graph cannot hold: {error}")
            spoilt.__notes__ = getattr(error, "__notes__", [])
            raise spoilt from None
        raise
    with warnings.catch_warnings(action="ignore"):  # views alone make an empty graph
        graph.capture_end()
    return result
