"""Reverse-mode differentiation, of the first order."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Any

from opcheck.backends.cupy.arrays import concat, convert, view_or_copy
from opcheck.backends.cupy.formulas import evaluate, reduce_sum
from opcheck.backends.cupy.sparse import SparseTensor, densify
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.arrays import Shape

Gradient = Tensor | SparseTensor
Vjp = Callable[[Tensor], Gradient]
# From the outputs' gradients to the inputs'. None stands for zeros.
JointVjp = Callable[..., Sequence[Gradient | None]]

_serial_numbers = count()


class _Node:
    """An op in the graph. Only its vjp refers to tensors, so unneeded ones are freed at once."""

    def __init__(
        self, inputs: Sequence[Any], vjp: JointVjp | None, outputs: int, accumulates: bool = False
    ) -> None:
        self.accumulates = accumulates
        self.inputs = [(x.origin, x.shape, x.dtype) if requires_grad(x) else None for x in inputs]
        self.vjp, self.outputs, self.serial_number = vjp, outputs, next(_serial_numbers)


def requires_grad(x: object) -> bool:
    return isinstance(x, Tensor) and x.origin is not None


def make_leaf(x: Tensor) -> Tensor:
    tracked = x.alias()
    tracked.origin = _Node([], None, 1), 0
    return tracked


def record_vjps(y: Tensor, *vjps: tuple[object, Vjp]) -> Tensor:
    """Return `y` with a history: a vjp for each input. Results are unbroadcast and cast."""
    live = [(x, vjp) for x, vjp in vjps if requires_grad(x)]
    own = [vjp for _, vjp in live]
    return record_joint_vjp([y], [x for x, _ in live], lambda g: [vjp(g) for vjp in own])[0]


def record_joint_vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Any], vjp: JointVjp, accumulates: bool = False
) -> list[Tensor]:
    """Return the outputs with a history: one vjp that gives all the inputs' gradients.

    They are new objects, so that the vjp may refer to the outputs without a reference cycle.
    accumulates: the vjp gets `onto`, each input's gradient so far, and returns the new totals.
    """
    tracked = [y.alias() for y in outputs]
    if any(map(requires_grad, inputs)):
        node = _Node(inputs, vjp, len(outputs), accumulates)
        for position, y in enumerate(tracked):
            y.origin = node, position
    return tracked


def backpropagate(
    seeds: Sequence[tuple[Tensor, Tensor]],
    leaves: Sequence[Tensor],
    onto: Sequence[tuple[Tensor, Gradient]] = (),
) -> list[Gradient | None]:
    """Return the leaves' gradients.

    seeds: outputs, each with its upstream gradient. onto: leaves, each with a gradient to add to.
    """
    earlier = {x.origin: gradient for x, gradient in onto}
    arrived: dict[_Node, list[Gradient | None]] = {}
    queue: list[tuple[int, _Node]] = []

    def send(origin: tuple[_Node, int], gradient: Gradient) -> None:
        node, position = origin
        if node not in arrived:
            arrived[node] = [None] * node.outputs
            heappush(queue, (-node.serial_number, node))
        arrived[node][position] = add_gradients(arrived[node][position], gradient)

    def take_total(origin: tuple[_Node, int]) -> Tensor | None:
        node, position = origin
        if node not in arrived or (gradient := arrived[node][position]) is None:
            return densify(earlier.pop(origin)) if origin in earlier else None
        arrived[node][position] = None
        return densify(gradient)

    for output, upstream in seeds:
        if requires_grad(output):
            send(output.origin, upstream)
    while queue:
        _, node = heappop(queue)
        if node.vjp is None:
            continue
        totals = {"onto": [x and take_total(x[0]) for x in node.inputs]} if node.accumulates else {}
        found = node.vjp(*(g and densify(g) for g in arrived.pop(node)), **totals)
        for input, gradient in zip(node.inputs, found, strict=True):
            if input and gradient:
                send(input[0], _fit_to_input(gradient, *input[1:]))
    for origin, total in earlier.items():
        send(origin, total)
    return [arrived.get(x.origin[0], [None])[0] for x in leaves]


def add_gradients(a: Gradient | None, b: Gradient) -> Gradient:
    if a is None:
        return b
    if isinstance(a, SparseTensor) and isinstance(b, SparseTensor):
        return SparseTensor(a.shape, concat([a.values, b.values]), concat([a.rows, b.rows]))
    return evaluate("a + b", a.dtype, a=densify(a), b=densify(b))


def _fit_to_input(gradient: Gradient, shape: Shape, dtype: str) -> Gradient:
    if isinstance(gradient, SparseTensor):
        return gradient
    if gradient.size != 1 and gradient.shape != shape:
        padded = (1,) * (gradient.ndim - len(shape)) + shape
        axes = [axis for axis, n in enumerate(padded) if n != gradient.shape[axis]]
        gradient = reduce_sum("g", axes, g=gradient) if axes else gradient
    return convert(view_or_copy(gradient, shape), dtype)
