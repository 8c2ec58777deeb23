"""Traces blocks over the catalogue, and makes each an op that is checked like any other."""

import runpy
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from inspect import Parameter, Signature, signature
from pathlib import Path

from opcheck.blocks import storage, tracing
from opcheck.blocks.definition import BLOCK_PREFIX, MODES, TRAINING, BlockDefinition
from opcheck.blocks.shipped import SHIPPED
from opcheck.cases.blocks import BlockCaseGenerator
from opcheck.cases.space import MAX_ELEMENTS, Option, Params, Space
from opcheck.core.case import GRAPH, Arguments
from opcheck.core.dtypes import to_float64
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import Graph, Value
from opcheck.core.spec import BLOCKS, OpSpec
from opcheck.reference.definition import USERS_OPS, Op
from opcheck.reference.frontends.graph import (
    evaluate_graph,
    find_packed_outputs,
    find_sparse_gradients,
)
from opcheck.reference.inference import infer_types
from opcheck.reference.ops import OPS

_BULK = 2**13


def trace_block(
    block: BlockDefinition,
    dtype: str,
    mode: str,
    sizes: Mapping[str, int] = {},
    inputs: Sequence[Value] = (),
) -> Graph:
    """Call the block's function on symbols. By default the inputs are those of the sizes."""
    inputs = inputs or block.bind_inputs(dtype, sizes)
    try:
        signature(block.function).bind(None, *inputs)
    except TypeError:
        wanted = f"a tracer and then {', '.join(block.inputs)}"
        raise UsageError(f"the function of the block {block.name} must take {wanted}") from None
    specs = {name: op.spec for name, op in (OPS | USERS_OPS).items()}
    tracer = tracing.Tracer(specs, infer_types, dtype, mode == TRAINING, sizes)
    try:
        symbols = [tracing.declare(tracer, value) for value in inputs]
        return tracing.finish_graph(tracer, block.function(tracer, *symbols))
    except UsageError as error:
        raise UsageError(f"the block {block.name}: {error}") from error


def make_block_op(block: BlockDefinition) -> Op:
    """Return the op whose arguments are the block's tensors and its graph."""
    training, inference = (
        trace_block(block, block.usual_dtype, m, block.usual_sizes) for m in MODES
    )
    is_random = any(node.is_random for node in (*training.nodes, *inference.nodes))
    space = Space(
        partial(_make_arguments, block),
        block.sizes,
        {} if training == inference else {"mode": Option(*MODES)},
        invalid=None,  # tracing refuses them
        bulk=_BULK,
        generator=BlockCaseGenerator,
        allows_mixed_dtypes=True,
    )
    with_dropout = replace(space, build=partial(_make_arguments, block, keeps_dropout=True))
    inputs = Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in block.inputs])
    return Op(
        OpSpec(BLOCK_PREFIX + block.name, BLOCKS, inputs, block.dtypes),
        evaluate_graph,
        space,
        lambda case: [value.dtype for value in case.graph.outputs],
        sparse_results=find_sparse_gradients,
        packed_results=find_packed_outputs,
        random_space=with_dropout if is_random else None,
        shows_masks=False,
        has_many_near_ties=True,
        is_traced_per_dtype=True,
    )


@cache
def load_shipped_blocks() -> dict[str, Op]:
    return {BLOCK_PREFIX + block.name: make_block_op(block) for block in SHIPPED}


def load_user_blocks(sources: Iterable[str | BlockDefinition]) -> dict[str, Op]:
    """Make ops of blocks, each given as an object, `file.py`, `file.py:name` or `file.json`."""
    ops: dict[str, Op] = {}
    for source in dict.fromkeys(sources):
        try:
            found = [_make_validated_op(block) for block in _read_source(source)]
        except UsageError:
            raise
        except Exception:
            if not isinstance(source, str):
                raise
            raise UsageError(f"{source} failed:\n{traceback.format_exc(-2)}") from None
        for op in found:
            if ops.setdefault(op.spec.name, op) is not op:
                raise UsageError(f"two blocks are named {op.spec.name}. Give each its own name")
    return ops


def _read_source(source: str | BlockDefinition) -> list[BlockDefinition]:
    """Return a source's blocks. A Python file is run, and gives the named one or else all."""
    if not isinstance(source, str):
        return [source]
    if source.endswith(".json"):
        return [storage.load(Path(source), trace_block)]
    file, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if not (file.endswith(".py") and Path(file).is_file()):
        raise UsageError(f"{source!r} is no block. Give file.py, file.py:name or a saved file.json")
    sys.path.insert(0, str(Path(file).resolve().parent))  # as for a script
    blocks = {k: v for k, v in runpy.run_path(file).items() if isinstance(v, BlockDefinition)}
    if not blocks:
        raise UsageError(f"{file} has no block. Put @opcheck.block(...) on a function")
    if name:
        return [blocks[require(f"block in {file}", name, blocks)]]
    return list(dict.fromkeys(blocks.values()))


def _make_validated_op(block: BlockDefinition) -> Op:
    """Trace the block in each of its dtypes, so that a mistake is refused before the run starts."""
    op = make_block_op(block)
    for dtype in block.dtypes:
        try:
            op.space.build_at(dtype, {})
        except UsageError as error:
            raise UsageError(f"{error}\nThat was in {dtype}, one of the block's `dtypes`") from None
    return op


def _make_arguments(
    block: BlockDefinition, p: Params, keeps_dropout: bool = False
) -> Arguments | None:
    sizes = {name: getattr(p, name) for name in block.sizes}
    try:
        graph = trace_block(block, p.dtype, getattr(p, "mode", TRAINING), sizes)
        _require_small(block.name, graph)
    except Exception:
        if sizes == block.usual_sizes:
            raise
        return None  # such as an image too small for its pooling, or the user's own assertion
    operands: Arguments = {value.name: _fill_if_set(block, value) for value in graph.inputs}
    return operands | {GRAPH: graph if keeps_dropout else _disable_dropout(graph)}


def _fill_if_set(block: BlockDefinition, value: Value) -> Value:
    """Make cases use the block's own values for a tensor, where it has some."""
    if (x := block.find_parameter(value)) is None:
        return value
    return replace(value, sparse=None, prepare=lambda *_: to_float64(x))


def _require_small(name: str, graph: Graph) -> None:
    """Refuse a graph that is too large for the reference, which keeps every node's result."""
    results = sum(value.size for node in graph.nodes for value in node.outputs)
    if max(results, sum(value.size for value in graph.inputs)) > MAX_ELEMENTS:
        raise UsageError(
            f"to be checked, the block {name} may have {MAX_ELEMENTS:,} elements in its tensors, "
            "and as many in its nodes' results. Give it smaller sizes"
        )


def _disable_dropout(graph: Graph) -> Graph:
    """Set each dropout rate to zero, since the reference cannot know a kernel's masks."""
    nodes = (
        replace(n, arguments=n.arguments | {str(n.op.rules.rate): 0.0}) if n.is_random else n
        for n in graph.nodes
    )
    return replace(graph, steps=tuple(nodes))
