"""Runs a graph on any kind of tensor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from opcheck.blocks.graph.layouts import Order, invert, order_of
from opcheck.blocks.graph.nodes import Graph, Group, Node
from opcheck.core.case import Arguments, substituted

Tensor = Any


class Interpreter(ABC):
    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = {value.name: x for value, x in zip(graph.inputs, inputs, strict=True)}
        for step in graph.steps:
            given = [tensors[value.name] for value in step.inputs]
            results = self.group(step, given) if isinstance(step, Group) else self.node(step, given)
            tensors |= zip((value.name for value in step.outputs), results, strict=True)
        return [tensors[value.name] for value in graph.outputs]

    def node(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        """A layout is honoured with views: the op sees channels first, with other strides."""
        operands = dict(zip(node.operands, inputs, strict=True))
        operands |= {n: self.held(operands[n]) for n in node.op.rules.constants if n in operands}
        if node.layout is None:
            return self.apply(node, substituted(node.arguments, operands))
        order = order_of(node.layout)
        operands |= {name: self.permuted(operands[name], invert(order)) for name in node.images}
        results = self.apply(node, substituted(node.arguments, operands))
        return [self.permuted(y, order) for y in results]

    def group(self, group: Group, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.run(group.body, inputs)

    @abstractmethod
    def apply(self, node: Node, arguments: Arguments) -> list[Tensor]: ...

    @abstractmethod
    def permuted(self, x: Tensor, order: Order) -> Tensor: ...

    @abstractmethod
    def held(self, x: Tensor) -> Tensor:
        """Without its history."""
