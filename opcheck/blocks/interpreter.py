"""Runs a graph on any kind of tensor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from opcheck.blocks.layouts import Order, channels_last, invert
from opcheck.core.case import Arguments, substitute
from opcheck.core.graph import Graph, Group, Node

Tensor = Any


class Interpreter(ABC):
    """Walks a graph. A subclass supplies the three operations on its own kind of tensor."""

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = {value.name: x for value, x in zip(graph.inputs, inputs, strict=True)}
        for step in graph.steps:
            given = [tensors[value.name] for value in step.inputs]
            if isinstance(step, Group):
                results = self.run_group(step, given)
            else:
                results = self.run_node(step, given)
            tensors |= zip((value.name for value in step.outputs), results, strict=True)
        return [tensors[value.name] for value in graph.outputs]

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run one node. A layout is honoured with views: the op sees channels first, strided."""
        operands = dict(zip(node.operands, inputs, strict=True))
        operands |= {n: self.detach(operands[n]) for n in node.op.rules.constants if n in operands}
        if node.layout is None:
            return self.apply(node, substitute(node.arguments, operands))
        order = channels_last(len(node.layout))
        operands |= {name: self.permute(operands[name], invert(order)) for name in node.images}
        results = self.apply(node, substitute(node.arguments, operands))
        return [self.permute(y, order) for y in results]

    def run_group(self, group: Group, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.run(group, inputs)

    @abstractmethod
    def apply(self, node: Node, arguments: Arguments) -> list[Tensor]: ...

    @abstractmethod
    def permute(self, x: Tensor, order: Order) -> Tensor: ...

    @abstractmethod
    def detach(self, x: Tensor) -> Tensor:
        """Return the tensor without its autograd history."""
