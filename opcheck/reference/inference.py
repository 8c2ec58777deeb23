"""Infers the shapes and dtypes of a node's results, and refuses calls that cannot be nodes."""

from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any

import numpy as np

from opcheck.cases.space import MAX_ELEMENTS
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments, Case, substitute
from opcheck.core.dtypes import (
    TESTABLE_DTYPES,
    TESTABLE_FLOATS,
    ignore_float_errors,
    promote_dtypes,
)
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import Node
from opcheck.core.spec import OpSpec
from opcheck.reference.definition import ALL_OPS, CallContext, call_context
from opcheck.reference.engine import Var
from opcheck.reference.primitives.sparse import SparseVar

Type = tuple[Shape, str]
_MAX_CACHED = 2**14
_cached_shapes: dict[tuple[OpSpec, str], list[Shape] | Shape] = {}


def make_node_case(node: Node, dtype: str, gradients: str = Case.gradients) -> Case:
    """Return a stand-in case for a node, with just what an op's functions of a case look at."""
    return Case(node.op.name, dtype, {}, (), node.arguments, gradients=gradients)


def evaluate_node(node: Node, arguments: Arguments) -> Any:
    """Run the maths of a node's op, in a context that holds its operands' dtypes."""
    context = copy_context()
    context.run(call_context.set, CallContext({n: v.dtype for n, v in node.operands.items()}))
    return context.run(ALL_OPS[node.op.name].maths, **arguments)


def infer_types(node: Node, earlier: Sequence[Node]) -> Type | list[Type]:
    """Return the shape and dtype of the node's result, or a list of them if it has several."""
    _require_valid_node(node, earlier)
    declared = ALL_OPS[node.op.name].result_dtype(make_node_case(node, _infer_case_dtype(node)))
    shapes = _infer_shapes(node)
    if isinstance(shapes, list):
        dtypes = [declared] * len(shapes) if isinstance(declared, str) else declared
        return list(zip(shapes, dtypes, strict=False))
    return shapes, declared if isinstance(declared, str) else declared[0]


def _require_valid_node(node: Node, earlier: Sequence[Node]) -> None:
    op, operands = node.op, node.operands
    if not operands:
        raise UsageError("none of its arguments is a tensor")
    for name in op.rules.barred:
        if node.arguments.get(name):
            raise UsageError(f"with {name} it updates its input or gives a sparse result")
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


def _infer_case_dtype(node: Node) -> str:
    """Return the dtype of the node's data, which plays the part of a case's dtype."""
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
        if "out_dtype" in node.op.signature.parameters:  # its data are codes
            dtype = node.arguments.get("out_dtype", "float32")
        allowed = {dtype, "float32"} if node.op.family == "normalisation" else {dtype}
        wide = [x for n, x in node.read.items() if n in node.op.rules.wide and x.dtype == "float32"]
        if others := {value.dtype for value in floats if value not in wide} - allowed:
            raise UsageError(f"it cannot mix {dtype} and {min(others)}. Cast one side")
    if dtype not in node.op.dtypes:
        raise UsageError(f"it takes no {dtype}. Cast to one of {', '.join(TESTABLE_FLOATS)}")
    return dtype


def _infer_shapes(node: Node) -> list[Shape] | Shape:
    """Find the result shapes by broadcasting, or else by running the maths on zeros."""
    rules, shapes = node.op.rules, {name: value.shape for name, value in node.operands.items()}
    try:
        if rules.layout == "any":
            scalars = {name: replace(value, shape=()) for name, value in node.operands.items()}
            _run_on_zeros(replace(node, arguments=substitute(node.arguments, scalars)))
            return np.broadcast_shapes(*shapes.values())
        # By spec and not by name, since a user may define an op again.
        key = node.op, str(substitute(node.arguments, shapes))
        if key not in _cached_shapes:
            if len(_cached_shapes) == _MAX_CACHED:
                _cached_shapes.clear()
            _cached_shapes[key] = _run_on_zeros(node)
        return _cached_shapes[key]
    except UsageError:
        raise
    except Exception as error:
        given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise UsageError(f"it does not take {given} with these options ({error})") from None


@ignore_float_errors
def _run_on_zeros(node: Node) -> list[Shape] | Shape:
    if any(value.size > MAX_ELEMENTS for value in node.inputs):
        raise UsageError(f"a tensor may hold {MAX_ELEMENTS:,} elements. Use smaller sizes")
    zeros = {name: Var(np.zeros((1, *value.shape))) for name, value in node.operands.items()}
    zeros |= {
        name: SparseVar(zeros[name], np.zeros(value.shape, bool))
        for name, value in node.operands.items()
        if value.sparse
    }
    y = evaluate_node(node, substitute(node.arguments, zeros))
    return y.shape if isinstance(y, Var) else [each.shape for each in y]
