"""A fused group in three kinds of step: formulas, slices and reshapes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import starmap, zip_longest
from typing import NamedTuple

from opcheck.backends.binding import invoke
from opcheck.backends.cupy.ops.pointwise import TERMS, Term
from opcheck.backends.cupy.tensor import get_compute_dtype
from opcheck.core.dtypes import promote_dtypes
from opcheck.core.graph import Graph, Node, Value


class Formula(NamedTuple):
    """An elementwise step, whose operands broadcast to the result."""

    result: Value
    term: Term


class Slice(NamedTuple):
    result: Value
    source: Value
    picked: tuple[range, ...]


class Reshape(NamedTuple):
    result: Value
    source: Value


Step = Formula | Slice | Reshape


class Program(NamedTuple):
    """A group's steps, the type that all are computed in, and the values with several uses."""

    steps: dict[Value, Step]
    compute: str
    shared: frozenset[Value]

    def list_slopes(self, step: Step) -> list[tuple[Value, str]]:
        """List the values that a step's gradient goes to, each with its expression."""
        if not isinstance(step, Formula):
            return [(step.source, "g")] * step.source.is_float
        pairs = zip(step.term.operands.values(), step.term.expressions[1:], strict=False)
        return [(x, slope) for x, slope in pairs if isinstance(x, Value) and x.is_float]

    def find_downstream(self, values: set[Value]) -> set[Value]:
        """Return the values, and all whose gradient flows to one of them."""
        found = set(values)
        for result, step in self.steps.items():
            found |= {result} if any(x in found for x, _ in self.list_slopes(step)) else set()
        return found

    def find_upstream(self, values: set[Value]) -> set[Value]:
        """Return the values, and all that their gradient flows to."""
        found = set(values)
        for result, step in reversed(self.steps.items()):
            found |= {x for x, _ in self.list_slopes(step) if result in found}
        return found


@lru_cache(maxsize=256)
def lower_group(body: Graph) -> Program:
    steps = {step.result: step for node in body.nodes for step in _lower_node(node)}
    dtypes = [v.dtype for node in body.nodes for v in (*node.read.values(), *node.outputs)]
    uses = Counter(value for node in body.nodes for value in node.read.values())
    shared = frozenset(value for value, count in uses.items() if count > 1)
    return Program(steps, get_compute_dtype(promote_dtypes(["float32", *dtypes])), shared)


def _lower_node(node: Node) -> Iterator[Step]:
    name, arguments, [y] = node.op.name, node.arguments, node.outputs
    x = node.inputs[0]
    if name in TERMS:
        yield Formula(y, invoke(TERMS[name], node.op.signature, arguments))
    elif name in ("zeros_like", "ones_like"):
        yield Formula(y, Term([str(int(name == "ones_like"))], {}))
    elif name == "cast":
        expressions = [f"widened(convert<{y.dtype}>(x))", *["g"] * y.is_float]
        yield Formula(y, Term(expressions, {"x": x}))
    elif name in ("clone", "broadcast_like"):
        yield Formula(y, Term(["x", "g"], {"x": x}))
    elif name == "add_n":
        operands = {f"x{n}": each for n, each in enumerate(node.inputs)}
        yield Formula(y, Term([" + ".join(operands), *["g"] * len(operands)], operands))
    elif name == "prelu":
        weight, channels = arguments["weight"], node.layout.index("C") if node.layout else 1
        shape = tuple(weight.size if axis == channels else 1 for axis in range(x.ndim))
        slopes = replace(weight, name=f"{y.name}.slopes", shape=shape)
        yield Reshape(slopes, weight)
        yield Formula(y, TERMS["leaky_relu"](x, slopes))
    elif name == "slice":
        bounds = zip_longest(arguments["begin"], arguments["end"], arguments.get("step", ()))
        parts = [*starmap(slice, bounds), *[slice(None)] * x.ndim]
        yield Slice(y, x, tuple(range(n)[part] for n, part in zip(x.shape, parts, strict=False)))
    elif name == "slice_like":
        yield Slice(y, x, tuple(map(range, y.shape)))
    elif name in ("reshape", "flatten", "squeeze", "unsqueeze"):
        yield Reshape(y, x)
    else:
        raise NotImplementedError(f"it cannot fuse {name}")
