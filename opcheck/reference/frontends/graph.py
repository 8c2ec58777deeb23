"""The reference for a block: runs each node's maths under the arithmetic of that node's dtype."""

from typing import Any

import numpy as np

from opcheck.blocks.interpreter import Interpreter
from opcheck.blocks.layouts import Order
from opcheck.blocks.passes import Optimisations, optimise
from opcheck.core.case import GRAPH, Arguments, Case, find_leaves, name_outputs, substitute
from opcheck.core.dtypes import FORMATS, any_nonzero, promote_dtypes
from opcheck.core.graph import Graph, Node, Value
from opcheck.core.result import GRADIENT
from opcheck.reference.definition import ALL_OPS
from opcheck.reference.engine import Var, align, arithmetic, detach, map_gradient, using
from opcheck.reference.inference import evaluate_node, make_node_case
from opcheck.reference.primitives.allowances import allow_overflow, store


def evaluate_graph(**arguments: Any) -> Var | list[Var]:
    """Compute any block. Mixed precision's casts add noise, and leave the exact answer alone."""
    graph = optimise(arguments[GRAPH], Optimisations(amp=arithmetic().precision.autocast))
    inputs = [arguments[value.name] for value in graph.inputs]
    outputs = ReferenceInterpreter(graph).run(graph, inputs)
    return outputs if outputs[1:] else outputs[0]


def find_sparse_gradients(case: Case) -> dict[str, str]:
    """Return the storage of each gradient that stays sparse, since no other is added to it."""
    graph: Graph = case.graph
    found: dict[str, str] = {}
    for node in graph.nodes:
        own = ALL_OPS[node.op.name].sparse_results(make_node_case(node, case.dtype, case.gradients))
        for tensor, storage in own.items():
            value = node.operands[tensor.removeprefix(GRADIENT)]
            found |= {GRADIENT + value.name: storage} if graph.uses[value] == 1 else {}
    return found


def find_packed_outputs(case: Case) -> dict[str, str]:
    """Return the 4-bit format of each of the block's outputs that holds pairs of codes."""
    graph: Graph = case.graph
    formats: dict[Value, str] = {}
    for node in graph.nodes:
        packed = ALL_OPS[node.op.name].packed_results(make_node_case(node, case.dtype))
        formats |= {
            y: packed[n] for n, y in zip(node.op.outputs, node.outputs, strict=False) if n in packed
        }
    names = name_outputs(len(graph.outputs))
    return {name: formats[y] for name, y in zip(names, graph.outputs, strict=True) if y in formats}


class ReferenceInterpreter(Interpreter):
    def __init__(self, graph: Graph) -> None:
        self._uses = graph.uses

    def apply(self, node: Node, arguments: Arguments) -> list[Var]:
        floats = [y.dtype for y in node.outputs if y.is_float]
        dtype = floats[0] if floats else promote_dtypes(x.dtype for x in node.inputs)
        operands = {
            name: self._read_operand(x, node.operands[name], dtype)
            for name, x in find_leaves(arguments, Var)
            if name not in node.op.rules.state
        }
        with using(arithmetic().for_node(dtype, node.op.rules.amp in ("narrow", "traced"))):
            if node.op.name == "cast" and floats and node.inputs[0].is_float:
                outputs = [_cast(operands["input"], node.inputs[0].dtype, dtype)]
            else:
                y = evaluate_node(node, substitute(arguments, operands))
                outputs = [y] if isinstance(y, Var) else list(y)
            if node.op.name in ("add", "sub") and floats and operands:
                outputs = [_add_residue(outputs[0], next(iter(operands.values())))]
            return list(map(allow_overflow, outputs))

    def permute(self, x: Var, order: Order) -> Var:
        return x.permute(*order)

    def detach(self, x: Var) -> Var:
        return detach(x)

    def _read_operand(self, x: Var, value: Value, dtype: str) -> Var:
        """Round the gradient of an operand if it comes from a wider dtype, or is one of 3 or more.

        Engines add those in any order, so two that cancel may first swallow the third.
        """
        if not (x.requires_grad and value.is_float and dtype in FORMATS):
            return x
        if not (_is_narrowing(dtype, value.dtype) or self._uses[value] > 2):
            return x
        with using(arithmetic().for_node(value.dtype)):
            return map_gradient(x, store)


def _add_residue(total: Var, term: Var) -> Var:
    """Allow for the rounding error that a fused kernel leaves where a value cancels itself.

    The kernel may compute one of the two again and not round it, as in fma(a, b, -(a * b)).
    """
    samples, terms = align(total, term)
    if len(terms) == 1 or not any_nonzero(cancels := ~samples.any(0) & (terms != terms[:1]).any(0)):
        return total
    residue = arithmetic().store(terms) - terms
    residue[~np.isfinite(residue)] = 0
    return Var(np.where(cancels, samples - residue, samples), (total, lambda g: g))


def _cast(x: Var, before: str, after: str) -> Var:
    """Model a cast as noise. Rounding the exact value would jump where an input is an ulp off."""
    return store(x) if _is_narrowing(before, after) else x


def _is_narrowing(before: str, after: str) -> bool:
    return before != after and promote_dtypes((before, after)) != after
