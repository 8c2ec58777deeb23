"""`opcheck.block`, `opcheck.load_block`, and the `Block` that they return."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from inspect import Signature
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from opcheck.backends import discovery
from opcheck.backends.base import Backend
from opcheck.blocks import storage
from opcheck.blocks.definition import (
    INFERENCE,
    MODES,
    TRAINING,
    BlockDefinition,
    Input,
    parse_dtypes,
    parse_inputs,
)
from opcheck.blocks.passes import Optimisations, optimise
from opcheck.blocks.tracing import require_name
from opcheck.cases.data import make_rng
from opcheck.cases.space import MAX_ELEMENTS, Size, require_size_name
from opcheck.cases.sparsity import find_entries
from opcheck.cases.values import Draw
from opcheck.cases.views import CONTIGUOUS, lay_out
from opcheck.core.arrays import Array
from opcheck.core.call import Buffer, Call
from opcheck.core.case import GRAPH, name_outputs
from opcheck.core.dtypes import DEFAULT_FLOATS, round_to
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import Graph, Value
from opcheck.core.spec import BLOCKS, OpSpec
from opcheck.core.toggles import FOR_BLOCKS
from opcheck.reference.frontends.blocks import trace_block


class Block(BlockDefinition):
    """A function over catalogue ops, with parameters and state. docs/blocks.md describes it.

    `run` and `save` draw whatever is not yet in `parameters`.
    """

    # The inputs and the dtype of the last run, for which `summary` and `save` trace the block.
    _last_run: tuple[Sequence[Value], str] | None = None

    def summary(self, *, training: bool = False, setting: Mapping[str, str] = {}) -> str:
        """List the nodes and shapes after a setting's passes, as in {"OPCHECK_LAYOUT": "1"}."""
        for name in setting:
            require("toggle of blocks", name, FOR_BLOCKS)
        graph = self._trace(TRAINING if training else INFERENCE, *self._current_inputs)
        chosen = Optimisations.from_variables({k: str(v) for k, v in setting.items()})
        return optimise(graph, chosen).text

    def run(
        self,
        *inputs: Any,
        backend: str = "torch-cpu",
        training: bool = False,
        read: Iterable[str] = (),
    ) -> dict[str, Array]:
        """Make one forward pass on NumPy arrays, in this process and under its toggles.

        Returns the outputs, and the nodes' results that `read` names. Training updates the state.
        """
        arrays = dict(zip(self.inputs, map(np.asarray, inputs), strict=False))
        if len(inputs) != len(self.inputs):
            raise UsageError(f"{self.name} takes {', '.join(self.inputs)}: give each")
        values, dtype = self._fit_inputs(arrays)
        graph = self._trace(TRAINING if training else INFERENCE, values, dtype)
        arrays |= self._fill_parameters([graph])
        self._last_run = values, dtype
        inner = {value.name: value for node in graph.nodes for value in node.outputs}
        wanted = [require("node", n, inner) for n in ([read] if isinstance(read, str) else read)]
        count = len(graph.outputs)
        names = name_outputs(count)
        graph = replace(graph, outputs=(*graph.outputs, *(inner[name] for name in wanted)))
        buffers = {value.name: _make_buffer(value, arrays[value.name]) for value in graph.inputs}
        spec = OpSpec(self.name, BLOCKS, Signature())
        outcome = _load_backend(backend).execute(Call(spec, dtype, {**buffers, GRAPH: graph}))
        if outcome.error:
            raise RuntimeError(f"{self.name} fails on {backend}: {outcome.error.message}")
        self.parameters.update({name: buffers[name].view(x) for name, x in outcome.state.items()})
        return dict(zip(names + wanted, outcome.outputs, strict=True))  # type: ignore[arg-type]

    def save(self, path: str | PathLike[str]) -> None:
        """Write NAME.json and NAME.safetensors, for the last run's inputs or the usual ones."""
        inputs, dtype = self._current_inputs
        graphs = {mode: self._trace(mode, inputs, dtype) for mode in MODES}
        values = self._fill_parameters(graphs.values())
        storage.save(Path(path), self.name, dtype, graphs, values)

    def __call__(self, tracer: Any, *inputs: Any) -> Any:
        """Use this block within another. Parameters of one name are shared."""
        return self.function(tracer, *inputs)

    def __repr__(self) -> str:
        return f"<block {self.name}({', '.join(self.inputs)})>"

    @property
    def _current_inputs(self) -> tuple[Sequence[Value], str]:
        dtype = self.usual_dtype
        return self._last_run or (self.bind_inputs(dtype, self.usual_sizes), dtype)

    def _trace(self, mode: str, inputs: Sequence[Value], dtype: str) -> Graph:
        """Trace the function anew, since what it does may have changed."""
        sizes = self.usual_sizes | {
            name: n
            for given, value in zip(self.inputs.values(), inputs, strict=True)
            for name, n in zip(given.shape, value.shape, strict=False)
            if isinstance(name, str)
        }
        return trace_block(self, dtype, mode, sizes, inputs)

    def _fit_inputs(self, arrays: Mapping[str, Array]) -> tuple[Sequence[Value], str]:
        """Return the inputs with the arrays' shapes and dtypes, and the dtype that they imply."""
        usual, dtype = self._current_inputs
        free = (x.dtype.name for name, x in arrays.items() if not self.inputs[name].dtype)
        dtype = require(f"dtype of {self.name}", next(free, dtype), self.dtypes)
        pairs = zip(usual, arrays.values(), strict=True)
        return [replace(value, shape=x.shape, dtype=x.dtype.name) for value, x in pairs], dtype

    def _fill_parameters(self, graphs: Iterable[Graph]) -> dict[str, Array]:
        """Return the graphs' parameters and state, after drawing those that are not set."""
        arrays = {}
        for value in (v for graph in graphs for v in graph.inputs if v.is_owned):
            if (given := self.parameters.get(value.name)) is None:
                draw = Draw(value, value.dtype, make_rng(self.name, value.name))
                given = round_to(draw.ordinary(), value.dtype)
            x = arrays[value.name] = np.asarray(given)
            if (x.shape, x.dtype.name) != (value.shape, value.dtype):
                raise UsageError(
                    f"{value.name} is {x.dtype.name}{list(x.shape)}, and these inputs need "
                    f"{value.type_text}. Give inputs like the first, or clear `parameters`"
                )
        self.parameters.update(arrays)
        return arrays


def block(
    inputs: Mapping[str, Sequence[int | str] | Input],
    *,
    sizes: Mapping[str, int] = {},
    dtypes: Sequence[str] = DEFAULT_FLOATS,
) -> Callable[[Callable[..., Any]], Block]:
    """Make a block of a function that takes a tracer and then these inputs.

    inputs: by name, a shape or an `opcheck.Input`.
    sizes: the usual value of each name in those shapes. Cases vary them.
    """
    if not (isinstance(inputs, Mapping) and inputs and isinstance(sizes, Mapping)):
        raise UsageError('name its inputs, as in @opcheck.block({"x": ("n", 8)}, sizes={"n": 2})')
    for name, n in sizes.items():
        require_size_name(require_name(name), also_taken=["mode"])
        if type(n) is not int or not 0 < n <= MAX_ELEMENTS:
            raise UsageError(f"the size {name} must be a whole number from 1 to {MAX_ELEMENTS:,}")
    given = parse_inputs(inputs)
    ranges = {name: Size(n, least=1, most=max(4 * n + 1, 33)) for name, n in sizes.items()}
    chosen = parse_dtypes(dtypes)

    def decorate(function: Callable[..., Any]) -> Block:
        name = require_name(getattr(function, "__name__", "").strip("<>"))
        return Block(name, function, given, ranges, chosen)

    return decorate


def load_block(path: str | PathLike[str]) -> Block:
    """Load the JSON file that `Block.save` wrote, and the safetensors file beside it."""
    return Block(**vars(storage.load(Path(path), trace_block)))


def _make_buffer(value: Value, x: Array) -> Buffer:
    entries = find_entries(value.sparse.storage, x) if value.sparse else None
    return lay_out(x, CONTIGUOUS, is_state=value.is_state, entries=entries)


@cache
def _load_backend(source: str) -> Backend:
    backend = discovery.load(source)
    if reason := backend.missing() or (backend.captures() is None and "it runs no blocks"):
        raise UsageError(f"the backend {source} cannot run here: {reason}")
    return backend
