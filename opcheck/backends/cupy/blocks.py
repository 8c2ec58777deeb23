"""Blocks on this backend's tensors, and their CUDA graphs."""

from collections import Counter
from collections.abc import Sequence

from opcheck.backends.blocks import BlockRunner, Body, Capture
from opcheck.backends.cupy import device, generator
from opcheck.backends.cupy.arrays import copy, fill, make_dense
from opcheck.backends.cupy.autograd import (
    backpropagate,
    make_leaf,
    record_joint_vjp,
    record_vjps,
    requires_grad,
)
from opcheck.backends.cupy.fusion.kernels import run_fused
from opcheck.backends.cupy.ops.shape import permute
from opcheck.backends.cupy.sparse import densify
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.blocks.layouts import Order
from opcheck.core.graph import Graph


class CupyBlocks(BlockRunner):
    def permute(self, x: Tensor, order: Order) -> Tensor:
        return permute(x, order)

    def detach(self, x: Tensor) -> Tensor:
        return x.alias()

    def make_contiguous(self, x: Tensor) -> Tensor:
        return x if x.is_dense() else record_vjps(make_dense(x), (x, lambda g: g))

    def make_capture_key(self, x: Tensor, with_address: bool) -> object:
        return x.strides, requires_grad(x), with_address and x.address

    def run_fused(self, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        return run_fused(body, inputs)

    def capture(self, graph: Graph, body: Body, inputs: Sequence[Tensor]) -> Capture:
        with device.pause_launch_count(), generator.fork_state():
            return CupyCapture(graph, body, inputs)


class CupyCapture(Capture):
    def __init__(self, graph: Graph, body: Body, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph)
        static = (
            _clone(x) if index in self.copied else x.alias() for index, x in enumerate(inputs)
        )
        self._inputs = [
            make_leaf(y) if requires_grad(x) else y for x, y in zip(inputs, static, strict=True)
        ]
        self._memory: list[object] = []
        differentiable = {index: x for index, x in enumerate(self._inputs) if requires_grad(x)}

        def run_backward(outputs: Sequence[Tensor]) -> dict[int, Tensor]:
            seeds = [(outputs[index], g) for index, g in self._upstream.items()]
            found = zip(
                differentiable, backpropagate(seeds, list(differentiable.values())), strict=True
            )
            return {index: densify(gradient) for index, gradient in found if gradient}

        # A first run loads the kernels, which a capture should not have to.
        outputs = body(self._inputs)
        self._upstream = {
            index: fill(empty(y.shape, y.dtype), 0)
            for index, y in enumerate(outputs)
            if requires_grad(y)
        }
        run_backward(outputs)
        self._forward, self._outputs = device.capture_graph(
            lambda: body(self._inputs), self._memory
        )
        if self._upstream:
            backward = device.capture_graph(lambda: run_backward(self._outputs), self._memory)
            self._backward, self._gradients = backward

    def __call__(self, inputs: Sequence[Tensor], counts: Counter[str]) -> list[Tensor]:
        for index in self.copied:
            copy(self._inputs[index], inputs[index])
        self._forward.launch()
        counts["replays"] += 1
        for index in self.states:
            copy(inputs[index], self._inputs[index])
        outputs, lease = list(map(_clone, self._outputs)), self.lease()

        def vjp(*upstream: Tensor | None) -> list[Tensor | None]:
            self.redeem(lease)
            for static, g in zip(self._upstream.values(), upstream, strict=True):
                copy(static, g) if g else fill(static, 0)
            self._backward.launch()
            counts["replays"] += 1
            return [(g := self._gradients.get(i)) and _clone(g) for i in range(len(self._inputs))]

        tracked = record_joint_vjp([outputs[index] for index in self._upstream], inputs, vjp)
        by_index = dict(zip(self._upstream, tracked, strict=True))
        return [by_index.get(index, y) for index, y in enumerate(outputs)]


def _clone(x: Tensor) -> Tensor:
    return copy(empty(x.shape, x.dtype, x.order), x)
