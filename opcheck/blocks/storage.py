"""Saves and loads a block: its graphs as JSON, and its parameters and state as safetensors.

The JSON has `format`, `name`, `dtype`, the `sha256` of the safetensors file, `tensors`, and the
graphs `training` and, if it differs, `inference`. A graph has `nodes`, each with `name`, `op` and
`arguments`, and `outputs`. Among arguments, {"tensor": "split_1.0"} is a tensor, and {"float":
"-inf"} a number that JSON lacks. Loading traces the nodes again, and runs no code.
"""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import safetensors.numpy

from opcheck.blocks import tracing
from opcheck.blocks.definition import INFERENCE, MODES, TRAINING, BlockDefinition, Input
from opcheck.core.arrays import Array
from opcheck.core.dtypes import FLOAT_DTYPES, TESTABLE_FLOATS, numpy_dtype
from opcheck.core.errors import UsageError, require
from opcheck.core.files.editable import read_json
from opcheck.core.files.header import Stored
from opcheck.core.graph import Graph, Value
from opcheck.core.operand import UNBOUNDED
from opcheck.core.validation import convert, errors_at, require_readable

FORMAT = 1
MAX_JSON_BYTES, MAX_TENSOR_BYTES = 2**23, 2**30
_SAFETENSORS_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _Tensor(Stored):
    """An input, parameter or state. Tracing validates the fields that are `Any` here."""

    name: str
    role: Literal["input", "parameter", "state"]
    shape: Any
    dtype: str
    between: Any = None
    scale: Any = 1.0
    sparse: Any = None


class _Node(Stored):
    name: str
    op: str
    arguments: dict[str, Any]


class _Graph(Stored):
    nodes: list[_Node]
    outputs: list[str]


class _File(Stored, kw_only=True):
    """Tensors and nodes are in lists, since formatters sort the keys of an object."""

    format: Annotated[int, msgspec.Meta(ge=1, description="a whole number from 1 up")]
    name: str
    dtype: str
    sha256: str | None = None
    tensors: list[_Tensor]
    training: _Graph
    inference: _Graph | None = None


def save(
    path: Path, name: str, dtype: str, graphs: Mapping[str, Graph], arrays: Mapping[str, Array]
) -> None:
    if path.suffix != ".json":
        raise UsageError(f"{path} must end in .json, since the tensors go beside it")
    data = safetensors.numpy.save({k: np.array(x, order="C") for k, x in arrays.items()})
    training, inference = graphs[TRAINING], graphs[INFERENCE]
    file = _File(
        format=FORMAT,
        name=name,
        dtype=dtype,
        sha256=hashlib.sha256(data).hexdigest(),
        tensors=list(map(_encode_tensor, dict.fromkeys(training.inputs + inference.inputs))),
        training=_encode_graph(training),
        inference=None if inference == training else _encode_graph(inference),
    )
    text = json.dumps(file, indent=1, allow_nan=False, default=_select_set_fields).encode()
    if len(text) > MAX_JSON_BYTES or len(data) > MAX_TENSOR_BYTES:
        limits = f"{MAX_JSON_BYTES:,} bytes of JSON and {MAX_TENSOR_BYTES:,} of tensors"
        raise UsageError(f"{name} is over the limits of {limits}. Split it")
    _write({path.with_suffix(".safetensors"): data, path: text})


def load(path: Path, trace: Callable[[BlockDefinition, str, str], Graph]) -> BlockDefinition:
    """Read a saved block, and validate every node by tracing it in each mode."""
    document = read_json(path, "a block", MAX_JSON_BYTES)
    with errors_at(path):
        version = convert(document, dict[str, Any], "the file").get("format")
        require_readable(convert(version, int, "format"), FORMAT)
        file = convert(document, _File, "the file")
        try:
            block = _define_block(file)
            graphs = [trace(block, file.dtype, mode) for mode in MODES]
        except RecursionError:
            raise UsageError("an argument is nested too deeply") from None
        block.parameters.update(_read_arrays(path.with_suffix(".safetensors"), file.sha256))
        for value in (v for graph in graphs for v in graph.inputs if v.is_owned):
            if block.find_parameter(value) is None:
                raise UsageError(f"its safetensors file has no {value.name} as {value.type_text}")
    return block


def _write(files: Mapping[Path, bytes]) -> None:
    """Write several files, and replace the earlier ones only once all new ones are whole."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in files}
    try:
        with ExitStack() as cleanup:
            for path, draft in drafts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(draft.unlink, missing_ok=True)
                draft.write_bytes(files[path])
            for path, draft in drafts.items():
                draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another place") from None


def _select_set_fields(table: Stored) -> dict[str, Any]:
    return {k: v for k, v in msgspec.structs.asdict(table).items() if v is not None}


def _encode_tensor(x: Value) -> _Tensor:
    role: Any = x.kind
    between = None if x.domain == UNBOUNDED else x.domain
    return _Tensor(x.name, role, x.shape, x.dtype, between, x.scale, x.sparse and x.sparse.storage)


def _encode_graph(graph: Graph) -> _Graph:
    nodes = [
        _Node(node.name, node.op.name, {k: _encode(v) for k, v in node.arguments.items()})
        for node in graph.nodes
    ]
    return _Graph(nodes, [value.name for value in graph.outputs])


def _encode(argument: Any) -> Any:
    if isinstance(argument, Value):
        return {"tensor": argument.name}
    if isinstance(argument, float) and not math.isfinite(argument):
        return {"float": str(argument)}
    return list(map(_encode, argument)) if isinstance(argument, tuple | list) else argument


def _decode(argument: Any, look_up: Callable[[str], Any]) -> Any:
    """Invert `_encode`. `look_up` returns the tensor that has a name."""
    match argument:
        case {"tensor": str(name)}:
            return look_up(name)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case list():
            return [_decode(item, look_up) for item in argument]
    return argument


def _define_block(file: _File) -> BlockDefinition:
    _require_distinct_names("tensors", file.tensors)
    inputs = {
        x.name: Input(
            tracing.require_shape(x.name, x.shape),
            dtype=x.dtype,
            between=x.between,
            sparse=x.sparse,
        )
        for x in file.tensors
        if x.role == "input"
    }
    if not inputs:
        raise UsageError("none of its tensors has the role input")
    for mode, graph in zip(MODES, (file.training, file.inference), strict=True):
        if graph:
            _require_distinct_names(f"nodes of {mode}", graph.nodes)
            graph.nodes = _sort_nodes(graph.nodes)
    name, dtype = tracing.require_name(file.name), require("dtype", file.dtype, TESTABLE_FLOATS)
    return BlockDefinition(name, partial(_run_saved_graph, file), inputs, {}, (dtype,))


def _require_distinct_names(what: str, entries: Sequence[_Tensor | _Node]) -> None:
    for name, count in Counter(tracing.require_name(entry.name) for entry in entries).items():
        if count > 1:
            raise UsageError(f"{name!r} comes twice among the {what}. Rename or remove one")


def _sort_nodes(nodes: list[_Node]) -> list[_Node]:
    """Return the nodes in an order in which they can run: that of the file, if it is one."""
    needs: dict[str, list[str]] = {}
    for node in nodes:
        used: list[str] = []
        _decode(list(node.arguments.values()), used.append)
        needs[node.name] = [name.partition(".")[0] for name in used]
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1][:12])
        raise UsageError(f"its nodes form a cycle: {cycle}. Take out one of those uses") from None
    places = {name: place for place, name in enumerate(needs)}
    if all(places.get(need, -1) < places[name] for name in needs for need in needs[name]):
        return nodes
    return [nodes[places[name]] for name in order if name in places]


def _run_saved_graph(file: _File, tracer: tracing.Tracer, *inputs: Any) -> Any:
    """Stand in for the function of a loaded block: call the file's nodes on the tracer."""
    given = iter(inputs)
    symbols = {
        x.name: next(given) if x.role == "input" else _declare(tracer, x) for x in file.tensors
    }

    def look_up(name: str) -> Any:
        return symbols[name] if name in symbols else symbols[require("tensor", name, symbols)]

    graph = file.training if tracer.training else file.inference or file.training
    for node in graph.nodes:
        if (name := node.name) in symbols:
            raise UsageError(f"{name!r} names both a node and a tensor. Give each its own name")
        arguments = {key: _decode(value, look_up) for key, value in node.arguments.items()}
        made = tracing.trace_call(tracer, node.op, name, **arguments)
        several = isinstance(made, tuple)
        symbols |= {f"{name}.{n}": y for n, y in enumerate(made)} if several else {name: made}
    outputs = tuple(map(look_up, graph.outputs))
    return outputs[0] if len(outputs) == 1 else outputs


def _declare(tracer: tracing.Tracer, x: _Tensor) -> tracing.Symbol:
    if x.sparse or x.dtype not in FLOAT_DTYPES:
        raise UsageError(f"{x.name} is no input, so it must be dense and of a floating-point type")
    role: Any = x.role
    return tracing.declare_owned(tracer, x.name, x.shape, role, x.dtype, x.between, x.scale)


def _read_arrays(path: Path, digest: str | None) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_TENSOR_BYTES:
                raise UsageError(f"{path.name} is over the limit of {MAX_TENSOR_BYTES:,} bytes")
            data = file.read()
        entries = safetensors.deserialize(data)
    except OSError as error:
        raise UsageError(
            f"cannot read {path.name}, which goes beside it: {error.strerror}"
        ) from None
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path.name} is damaged ({error}). Save the block again") from None
    if digest not in (None, hashlib.sha256(data).hexdigest()):
        raise UsageError(
            f"{path.name} is damaged, or is another block's. If you changed it, remove `sha256`"
        )
    return {
        name: np.frombuffer(entry["data"], numpy_dtype(dtype)).reshape(entry["shape"])
        for name, entry in entries
        if (dtype := _SAFETENSORS_DTYPES.get(entry["dtype"]))
    }
