"""Moves convolutions to channels last, and puts off moving back for as long as the ops allow."""

from dataclasses import replace
from typing import NamedTuple

from opcheck.blocks.layouts import (
    CHANNELS_LAST,
    Order,
    channels_first,
    channels_last,
    invert,
    permute,
)
from opcheck.blocks.passes.rewriting import Rewrite
from opcheck.core.case import substitute
from opcheck.core.graph import Graph, Node, Purpose, Value


class _Place(NamedTuple):
    """Where a value of the old graph now is: `value` holds it, permuted by `order`.

    is_moved: this pass changed its order in memory, and only a copy can bring it back.
    """

    value: Value
    order: Order
    is_moved: bool = False


def to_channels_last(graph: Graph) -> Graph:
    return _Relayout(graph).run() if any(map(_is_convertible, graph.nodes)) else graph


def _is_convertible(node: Node) -> bool:
    """True for a convolution with a batch axis. Without one it has no channels-last layout."""
    is_convolution = node.op.rules.layout == "leads"
    return is_convolution and node.operands["input"].ndim == node.operands["weight"].ndim


def _has_long_axes(x: Value) -> bool:
    """True if several axes are longer than 1. Otherwise all orders lie alike in memory."""
    return sum(n > 1 for n in x.shape) > 1


class _Relayout(Rewrite):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._places = {x: _Place(x, channels_first(x.ndim)) for x in graph.inputs}

    def run(self) -> Graph:
        for node in self.graph.nodes:
            rule = node.op.rules.layout
            if rule == "permutes":
                self._absorb_permute(node)
            elif rule == "any":
                self._carry_order(node)
            elif _is_convertible(node) or (rule == "follows" and self._has_channels_last(node)):
                self._convert(node)
            else:
                self._emit(node, {})
        return self.finish([self._restore(value) for value in self.graph.outputs])

    def _absorb_permute(self, node: Node) -> None:
        """Fold a `permute` node into the recorded order, and emit nothing."""
        [y], place = node.outputs, self._places[node.operands["input"]]
        dims = tuple(axis % y.ndim for axis in node.arguments["dims"])
        self._places[y] = place._replace(order=permute(invert(dims), place.order))

    def _convert(self, node: Node) -> None:
        """Emit a node in channels last."""
        rank = node.operands["input"].ndim
        order, purposes = channels_last(rank), ("transposes", "weight_transposes")
        images = {
            name: self._reorder(node.operands[name], order, purpose)  # type: ignore[arg-type]
            for name, purpose in zip(node.images, purposes, strict=False)
        }
        self._emit(replace(node, layout=CHANNELS_LAST[rank]), images, order, is_moved=True)

    def _carry_order(self, node: Node) -> None:
        """Emit an elementwise node in the order to which the fewest operands must be moved."""

        def cost(place: _Place) -> tuple[int, bool]:
            return sum(self._must_move(x, place.order) for x in node.inputs), not place.is_moved

        rank = node.outputs[0].ndim
        _, order, is_moved = min((self._places[x] for x in node.inputs if x.ndim == rank), key=cost)
        operands = {name: self._align(x, order, is_moved) for name, x in node.operands.items()}
        self._emit(node, operands, order, is_moved)

    def _emit(
        self, node: Node, placed: dict[str, Value], order: Order = (), is_moved: bool = False
    ) -> None:
        """Append a node. Operands that are not in `placed` go back to their own order first."""
        operands = {n: placed.get(n) or self._restore(x) for n, x in node.operands.items()}
        for y in node.outputs:
            own = order or channels_first(y.ndim)
            self._places[y] = _Place(replace(y, shape=permute(y.shape, own)), own, is_moved)
        outputs = tuple(self._places[y].value for y in node.outputs)
        arguments = substitute(node.arguments, operands)
        self.nodes.append(replace(node, arguments=arguments, outputs=outputs))

    def _align(self, x: Value, order: Order, is_moved: bool) -> Value:
        """Bring an operand into an order. One that broadcasts gets its missing axes first."""
        if x.ndim == 0 or (x.ndim < len(order) and order == channels_first(len(order))):
            return self._restore(x)
        if x.ndim < len(order):
            shape = (1,) * (len(order) - x.ndim) + x.shape
            x = self.insert("reshape", self._restore(x), shape, None, shape=shape)
            self._places[x] = _Place(x, channels_first(x.ndim))
        return self._reorder(x, order, "transposes" if is_moved and _has_long_axes(x) else None)

    def _restore(self, x: Value) -> Value:
        return self._reorder(x, channels_first(x.ndim), None)

    def _reorder(self, x: Value, order: Order, purpose: Purpose | None) -> Value:
        """Return the value in an order, by an inserted `permute` if it is in another."""
        value, now, is_moved = self._places[x]
        dims = permute(invert(now), order)
        if dims == channels_first(x.ndim):
            return value
        purpose = purpose or ("transposes" if is_moved else None)
        return self.insert("permute", value, permute(x.shape, order), purpose, dims=dims)

    def _must_move(self, x: Value, order: Order) -> bool:
        """True if bringing the value into this order would take a new copy."""
        value, now, _ = self._places[x]
        if x.ndim < len(order) or now == order or not _has_long_axes(x):
            return False
        return not self.has_copy("permute", value, permute(invert(now), order))

    def _has_channels_last(self, node: Node) -> bool:
        x = node.operands["input"]
        return x.ndim in CHANNELS_LAST and self._places[x].order == channels_last(x.ndim)
