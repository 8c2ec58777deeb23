"""Mixed precision: inserts casts before each node, by its op's rule. Outputs keep their dtypes."""

from dataclasses import replace

from opcheck.blocks.passes.rewriting import Rewrite
from opcheck.core.case import substitute
from opcheck.core.dtypes import promote_dtypes
from opcheck.core.graph import Graph, Node, Value


def autocast(graph: Graph, narrow: str) -> Graph:
    rewrite = Rewrite(graph)
    current = {value: value for value in graph.inputs}

    def cast(x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else rewrite.insert("cast", x, x.shape, "casts", dtype=dtype)

    for node in graph.nodes:
        operands = {name: current[value] for name, value in node.operands.items()}
        floats = {name: value for name, value in node.read.items() if value.is_float}
        outputs = node.outputs
        if floats and node.op.name != "cast":
            widest = promote_dtypes(operands[name].dtype for name in floats)
            dtype = _choose_dtype(node, widest, narrow)
            operands |= {name: cast(operands[name], dtype or x.dtype) for name, x in floats.items()}
            outputs = tuple(replace(y, dtype=dtype) if dtype and y.is_float else y for y in outputs)
        elif not node.read:  # it makes a tensor of its operand's type
            outputs = (replace(outputs[0], dtype=operands["input"].dtype),)
        arguments = substitute(node.arguments, operands)
        rewrite.nodes.append(replace(node, arguments=arguments, outputs=outputs))
        current |= zip(node.outputs, outputs, strict=True)
    return rewrite.finish([cast(current[value], value.dtype) for value in graph.outputs])


def _choose_dtype(node: Node, widest: str, narrow: str) -> str | None:
    """Return the dtype that a node runs in, or None to keep the traced ones.

    A node with state keeps them, since an update of a cast copy would be lost.
    """
    rules = node.op.rules
    if rules.amp == "traced" or widest == "float64" or node.has_any_argument(rules.state):
        return None
    return {"narrow": narrow, "float32": "float32", "widest": widest}[rules.amp]
