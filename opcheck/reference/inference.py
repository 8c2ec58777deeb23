"""The shapes and dtypes of a node's results, and the calls that cannot be nodes."""

from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import numpy as np

from opcheck.cases.space import MAX_ELEMENTS
from opcheck.core.case import Arguments, Case, substitute
from opcheck.core.dtypes import (
    TESTABLE_DTYPES,
    TESTABLE_FLOATS,
    Shape,
    ignore_float_errors,
    promote_dtypes,
)
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import Node
from opcheck.reference.definition import ALL_OPS, CallContext, call_context
from opcheck.reference.engine import Var
from opcheck.reference.primitives.sparse import SparseVar

Type = tuple[Shape, str]
_MOST_REMEMBERED = 2**14
_shapes: dict[str, list[Shape] | Shape] = {}


def make_node_case(node: Node, dtype: str, gradients: str = Case.gradients) -> Case:
    """As much of one as an op's rules look at."""
    return Case(node.op.name, dtype, {}, (), node.arguments, gradients=gradients)


def evaluate_node(node: Node, arguments: Arguments) -> Any:
    context = copy_context()
    context.run(call_context.set, CallContext({n: v.dtype for n, v in node.operands.items()}))
    return context.run(ALL_OPS[node.op.name].maths, **arguments)


def list_outputs(returned: Any) -> list[Var]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def infer_types(node: Node, earlier: Sequence[Node]) -> Type | list[Type]:
    _require_fit(node, earlier)
    declared = ALL_OPS[node.op.name].result_dtype(make_node_case(node, _operand_type(node)))
    shapes = _shapes_of(node)
    if isinstance(shapes, list):
        dtypes = [declared] * len(shapes) if isinstance(declared, str) else declared
        return list(zip(shapes, dtypes, strict=False))
    return shapes, declared if isinstance(declared, str) else declared[0]


def _require_fit(node: Node, earlier: Sequence[Node]) -> None:
    op, operands = node.op, node.operands
    if not operands:
        raise UsageError("none of its arguments is a tensor")
    if barred := next((name for name in op.rules.barred if node.is_given([name])), None):
        raise UsageError(f"with {barred} it updates its input or gives a sparse result")
    for name, value in operands.items():
        if (value.role == "state") != (name in op.rules.state):
            raise UsageError(f"state goes to running statistics, and only there, not so {name}")
        if value.sparse and op.family != "sparse":
            raise UsageError(f"{name} is sparse, which only sparse_dot and sparse_linear take")
    if op.name == "add_n" and len({value.shape for value in node.inputs}) > 1:
        raise UsageError("its inputs must have one shape")
    if op.name == "cast":
        require("dtype", node.arguments["dtype"], TESTABLE_DTYPES)
    for name in ALL_OPS[op.name].gradient_projections:
        if not any(n.op.name == "log_softmax" and operands.get(name) in n.outputs for n in earlier):
            raise UsageError(f"kernels agree on its gradient only if {name} is from log_softmax")


def _operand_type(node: Node) -> str:
    """That of its data, as the dtype of a case is."""
    values = list(node.read.values()) or list(node.inputs)
    floats = [value for value in values if value.is_float]
    if node.op.rules.promotes:
        dtype = promote_dtypes(value.dtype for value in floats or values)
        # PyTorch would keep the narrower type here, and other libraries would not.
        if (larger := [v.dtype for v in floats if v.ndim]) and promote_dtypes(larger) != dtype:
            raise UsageError("a 0-d tensor has a wider type than the others. Cast one side")
        if not floats and any(isinstance(number, float) for number in node.arguments.values()):
            dtype = "float32" if node.op.name in ("add", "sub", "mul", "where") else dtype
    else:
        dtype = (floats or values)[0].dtype
        allowed = {dtype, "float32"} if node.op.family == "normalisation" else {dtype}
        if others := {value.dtype for value in floats} - allowed:
            raise UsageError(f"it cannot mix {dtype} and {min(others)}. Cast one side")
    if dtype not in node.op.dtypes:
        raise UsageError(f"it takes no {dtype}. Cast to one of {', '.join(TESTABLE_FLOATS)}")
    return dtype


def _shapes_of(node: Node) -> list[Shape] | Shape:
    """Beyond broadcasting there are no rules for shapes: the maths is tried on zeros."""
    rules, shapes = node.op.rules, {name: value.shape for name, value in node.operands.items()}
    try:
        if rules.layout == "any":
            _tried(replace(node, arguments=substitute(node.arguments, _numbers(node))))
            return np.broadcast_shapes(*shapes.values())
        key = f"{node.op.name} {substitute(node.arguments, shapes)}"
        if key not in _shapes:
            if len(_shapes) == _MOST_REMEMBERED:
                _shapes.clear()
            _shapes[key] = _tried(node)
        return _shapes[key]
    except UsageError:
        raise
    except Exception as error:
        given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise UsageError(f"it does not take {given} with these options ({error})") from None


def _numbers(node: Node) -> dict[str, object]:
    return {name: replace(value, shape=()) for name, value in node.operands.items()}


@ignore_float_errors
def _tried(node: Node) -> list[Shape] | Shape:
    if any(value.size > MAX_ELEMENTS for value in node.inputs):
        raise UsageError(f"a tensor may hold {MAX_ELEMENTS:,} elements. Use smaller sizes")
    zeros = {name: Var(np.zeros((1, *value.shape))) for name, value in node.operands.items()}
    zeros |= {
        name: SparseVar(zeros[name], np.zeros(value.shape, bool))
        for name, value in node.operands.items()
        if value.sparse
    }
    returned = evaluate_node(node, substitute(node.arguments, zeros))
    return (
        returned.shape if isinstance(returned, Var) else [y.shape for y in list_outputs(returned)]
    )
