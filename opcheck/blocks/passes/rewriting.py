"""Builds a new graph from an old one, for the passes that insert nodes."""

from dataclasses import replace
from typing import Any

from opcheck.core.arrays import Shape
from opcheck.core.graph import Graph, Node, Purpose, Value


class Rewrite:
    """A graph under construction. A pass appends to `nodes`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self._inserted: dict[tuple[object, ...], Value] = {}

    def insert(
        self, op: str, x: Value, shape: Shape, purpose: Purpose | None, /, **options: Any
    ) -> Value:
        """Apply a helper op to `x`, and return its result. Equal requests share one node."""
        key = (op, x, bool(purpose), *options.values())
        if key not in self._inserted:
            # No name of the user's starts with an underscore.
            name = f"_{op}_{len(self.graph.nodes) + len(self._inserted)}"
            dtype = options.get("dtype", x.dtype)
            y = self._inserted[key] = Value(shape, "result", dtype, name=name)
            arguments = {"input": x, **options}
            self.nodes.append(Node(name, self.graph.helpers[op], arguments, (y,), None, purpose))
        return self._inserted[key]

    def has_copy(self, op: str, x: Value, *options: Any) -> bool:
        """True if this copy of `x` was already inserted, so that using it again is free."""
        return (op, x, True, *options) in self._inserted

    def finish(self, outputs: list[Value]) -> Graph:
        return replace(self.graph, steps=tuple(self.nodes), outputs=tuple(outputs))
