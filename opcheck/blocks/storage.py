"""A saved block: its graphs as JSON, and its parameters and state as safetensors."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from opcheck.blocks import tracing
from opcheck.blocks.definition import INFERENCE, MODES, TRAINING, BlockDefinition, Input
from opcheck.core.dtypes import FLOAT_DTYPES, TESTABLE_FLOATS, Array, numpy_dtype
from opcheck.core.errors import UsageError, require
from opcheck.core.files.editable import read_json
from opcheck.core.graph import Graph, Value
from opcheck.core.operand import UNBOUNDED

T = TypeVar("T")

FORMAT = 1
MAX_JSON_BYTES, MAX_TENSOR_BYTES = 2**23, 2**30
_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TENSOR_KEYS = ("name", "role", "shape", "dtype", "between", "scale", "sparse")
_KINDS = {dict: "an object", list: "a list", str: "a text", int: "a whole number"}


def save(
    path: Path, name: str, dtype: str, graphs: Mapping[str, Graph], values: Mapping[str, Array]
) -> None:
    if path.suffix != ".json":
        raise UsageError(f"{path} must end in .json, since the tensors go beside it")
    tensors = safetensors.numpy.save({k: np.array(x, order="C") for k, x in values.items()})
    document = {
        "format": FORMAT,
        "name": name,
        "dtype": dtype,
        "sha256": hashlib.sha256(tensors).hexdigest(),
        "tensors": [
            _encode_tensor(x) for x in dict.fromkeys(v for g in graphs.values() for v in g.inputs)
        ],
        TRAINING: _encoded_graph(graphs[TRAINING]),
    }
    if graphs[INFERENCE] != graphs[TRAINING]:
        document[INFERENCE] = _encoded_graph(graphs[INFERENCE])
    text = json.dumps(document, indent=1, allow_nan=False).encode()
    if len(text) > MAX_JSON_BYTES or len(tensors) > MAX_TENSOR_BYTES:
        limits = f"{MAX_JSON_BYTES:,} bytes of JSON and {MAX_TENSOR_BYTES:,} of tensors"
        raise UsageError(f"{name} is over the limits of {limits}. Split it")
    _write({path.with_suffix(".safetensors"): tensors, path: text})


def load(path: Path, trace: Callable[[BlockDefinition, str, str], Graph]) -> BlockDefinition:
    """The block is traced from the file as from a function, which checks every node."""
    document = read_json(path, "a block", MAX_JSON_BYTES)
    try:
        definition = _definition(_typed("the file", document, dict))
        graphs = [trace(definition, definition.usual_dtype, mode) for mode in MODES]
        definition.parameters.update(
            _tensors(path.with_suffix(".safetensors"), document.get("sha256"))
        )
        for value in (v for graph in graphs for v in graph.inputs if v.is_owned):
            if definition.find_parameter(value) is None:
                raise UsageError(f"its safetensors file has no {value.name} as {value.type_text}")
    except RecursionError:
        raise UsageError(f"{path}: an argument is nested too deeply") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return definition


def _write(files: Mapping[Path, bytes]) -> None:
    """Earlier files are replaced only once both new ones are whole."""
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


def _encode_tensor(value: Value) -> dict[str, Any]:
    between = None if value.domain == UNBOUNDED else value.domain
    storage = value.sparse and value.sparse.storage
    fields = (value.name, value.kind, value.shape, value.dtype, between, value.scale, storage)
    return {
        key: field for key, field in zip(_TENSOR_KEYS, fields, strict=True) if field is not None
    }


def _encoded_graph(graph: Graph) -> dict[str, Any]:
    nodes = [
        {
            "name": node.name,
            "op": node.op.name,
            "arguments": {k: _encoded(v) for k, v in node.arguments.items()},
        }
        for node in graph.nodes
    ]
    return {"nodes": nodes, "outputs": [value.name for value in graph.outputs]}


def _encoded(argument: Any) -> Any:
    if isinstance(argument, Value):
        return {"tensor": argument.name}
    if isinstance(argument, float) and not math.isfinite(argument):
        return {"float": str(argument)}
    return list(map(_encoded, argument)) if isinstance(argument, tuple | list) else argument


def _decoded(argument: Any, tensor: Any) -> Any:
    """tensor: gives what a name stands for."""
    match argument:
        case {"tensor": str(name)}:
            return tensor(name)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case list():
            return [_decoded(item, tensor) for item in argument]
    return argument


def _definition(document: dict[str, Any]) -> BlockDefinition:
    if (version := _typed("format", document.get("format"), int)) != FORMAT:
        raise UsageError(
            f"it has format {version}, and this opcheck reads {FORMAT}. Upgrade opcheck"
        )
    _keys("the file", document, ("format", "name", "dtype", "sha256", "tensors", *MODES))
    tensors = {k: _value(k, v) for k, v in _by_name("tensors", document.get("tensors")).items()}
    inputs = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Input)}
    if not inputs:
        raise UsageError("none of its tensors has the role input")
    graphs = {mode: _graph(mode, document.get(mode, document.get(TRAINING))) for mode in MODES}
    dtype = require("dtype", _typed("dtype", document.get("dtype"), str), TESTABLE_FLOATS)
    name = tracing.require_name(_typed("name", document.get("name"), str))
    return BlockDefinition(name, partial(_replayed, tensors, graphs), inputs, {}, (dtype,))


def _value(name: str, entry: Any) -> Input | Value:
    role = _typed("role", _keys(name, entry, _TENSOR_KEYS).get("role"), str)
    require(f"role of {name}", role, ("input", "parameter", "state"))
    dtype = _typed(f"the dtype of {name}", entry.get("dtype"), str)
    shape, between = tracing.require_shape(name, entry.get("shape")), entry.get("between")
    if role == "input":
        return Input(shape, dtype=dtype, between=between, sparse=entry.get("sparse"))
    if entry.get("sparse") or dtype not in FLOAT_DTYPES:
        raise UsageError(f"{name} is no input, so it must be dense and of a floating-point type")
    domain = UNBOUNDED if between is None else between
    return Value(shape, entry["role"], dtype, entry.get("scale", 1.0), domain, name=name)


def _graph(mode: str, entry: Any) -> dict[str, Any]:
    """With its nodes in an order in which they can run: that of the file, where it is one."""
    nodes = _by_name(f"nodes of {mode}", _keys(mode, entry, ("nodes", "outputs")).get("nodes"))
    needs: dict[str, list[str]] = {name: [] for name in nodes}
    for name, node in nodes.items():
        _typed(f"the op of {name}", _keys(name, node, ("name", "op", "arguments")).get("op"), str)
        arguments = _typed(f"the arguments of {name}", node.get("arguments"), dict)
        _decoded(
            list(arguments.values()), lambda x, own=needs[name]: own.append(x.partition(".")[0])
        )
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1][:12])
        raise UsageError(f"its nodes form a cycle: {cycle}. Take out one of those uses") from None
    places = {name: place for place, name in enumerate(nodes)}
    if any(places.get(need, -1) > places[name] for name in nodes for need in needs[name]):
        nodes = {name: nodes[name] for name in order if name in nodes}
    outputs = _typed(f"outputs of {mode}", entry.get("outputs"), list)
    return {"nodes": nodes, "outputs": [_typed("an output", name, str) for name in outputs]}


def _replayed(
    tensors: Mapping[str, Input | Value],
    graphs: Mapping[str, Any],
    tracer: tracing.Tracer,
    *inputs: Any,
) -> Any:
    given = iter(inputs)
    symbols = {
        name: next(given) if isinstance(value, Input) else tracing.declare(tracer, value)
        for name, value in tensors.items()
    }

    def tensor(name: str) -> Any:
        return symbols[name] if name in symbols else symbols[require("tensor", name, symbols)]

    graph = graphs[TRAINING if tracer.training else INFERENCE]
    for name, node in graph["nodes"].items():
        if name in symbols:
            raise UsageError(f"{name!r} names both a node and a tensor. Give each its own name")
        arguments = {key: _decoded(value, tensor) for key, value in node["arguments"].items()}
        made = tracing.trace_named_call(tracer, name, node["op"], arguments)
        several = isinstance(made, tuple)
        symbols |= {f"{name}.{n}": y for n, y in enumerate(made)} if several else {name: made}
    outputs = tuple(map(tensor, graph["outputs"]))
    return outputs[0] if len(outputs) == 1 else outputs


def _tensors(path: Path, digest: object) -> dict[str, Array]:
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
        name: np.frombuffer(entry["data"], numpy_dtype(_DTYPES[entry["dtype"]])).reshape(
            entry["shape"]
        )
        for name, entry in entries
        if entry["dtype"] in _DTYPES
    }


def _typed(what: str, value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        found = "missing" if value is None else json.dumps(value)[:40]
        raise UsageError(f"{what} must be {_KINDS[kind]}, and is {found}")
    return value


def _by_name(what: str, entries: Any) -> dict[str, Any]:
    """They are a list, since formatters sort an object's keys."""
    found: dict[str, Any] = {}
    for entry in _typed(what, entries, list):
        name = _typed(f"each of the {what}", entry, dict).get("name")
        name = tracing.require_name(_typed(f"the name of each of the {what}", name, str))
        if found.setdefault(name, entry) is not entry:
            raise UsageError(f"{name!r} comes twice among the {what}. Rename or remove one")
    return found


def _keys(what: str, entry: Any, valid: tuple[str, ...]) -> dict[str, Any]:
    for key in _typed(what, entry, dict):
        require(f"key of {what}", key, valid)
    return entry
