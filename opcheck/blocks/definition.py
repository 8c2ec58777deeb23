"""A block's function and inputs, and the op that they make."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Any, cast

from opcheck.blocks import tracing
from opcheck.cases.blocks import BlockCaseGenerator
from opcheck.cases.space import MAX_ELEMENTS, Option, Params, Size, Space
from opcheck.core.case import CSR, GRAPH, ROWS, Arguments, Operand, Sparsity
from opcheck.core.dtypes import INTEGER_DTYPES, Array, to_float64
from opcheck.core.errors import UsageError, require
from opcheck.core.graph import Graph, Value
from opcheck.core.spec import BLOCKS, OpSpec
from opcheck.reference.definition import USERS_OPS, Op
from opcheck.reference.frontends.graph import block_maths, result_dtypes, sparse_gradients
from opcheck.reference.inference import infer_types
from opcheck.reference.ops import OPS

PREFIX = "block_"
TRAINING, INFERENCE = MODES = ("training", "inference")
_SPECS = {name: op.spec for name, op in OPS.items()}
_BULK, _DENSITY = 2**13, 0.5


@dataclass(frozen=True)
class Input:
    """shape: numbers, and names of the block's sizes. dtype: by default the one under test.

    between: the least and the greatest value, or for indices 0 and the name of a size. By default
        floats are normal.
    sparse: "csr" or "rows".
    """

    shape: Sequence[int | str]
    _: KW_ONLY
    dtype: str | None = None
    between: tuple[float, float | str] | None = None
    sparse: str | None = None


def inputs_of(described: Mapping[str, Sequence[int | str] | Input]) -> dict[str, Input]:
    inputs = {k: v if isinstance(v, Input) else Input(v) for k, v in described.items()}
    for name, each in inputs.items():
        if not isinstance(each.shape, tuple | list):
            raise UsageError(
                f"the shape of {tracing.require_name(name)} must be a tuple, such as (2, 8)"
            )
    return {tracing.require_name(name): each for name, each in inputs.items()}


def value_of(name: str, given: Input, dtype: str, sizes: Mapping[str, int]) -> Value:
    def number(n: Any, less: int = 0) -> Any:
        return sizes[require("size", n, sizes)] - less if isinstance(n, str) else n

    shape, between = tracing.require_shape(name, list(map(number, given.shape))), given.between
    if isinstance(between, tuple | list) and len(between) == 2:
        between = between[0], number(between[1], less=1)
    sparse = given.sparse and require(f"storage of {name}", given.sparse, (CSR, ROWS))
    return Value(name, shape, given.dtype or dtype, "input", cast(Any, between), sparse=sparse)


def operand_of(value: Value) -> Operand:
    role: Any = value.role if value.role != "input" else "data" if value.is_float else "constant"
    operand = Operand(value.shape, role, value.dtype, value.scale)
    if value.between and value.dtype in INTEGER_DTYPES:
        low, high = map(int, value.between)
        return replace(operand, prepare=lambda x, rng: rng.integers(low, high + 1, x.shape))
    sparsity = Sparsity(value.sparse, _DENSITY) if value.sparse else None
    return replace(operand, domain=value.between or operand.domain, sparse=sparsity)


@dataclass(frozen=True)
class Definition:
    """values: parameters and state by name, which cases use wherever shape and dtype fit."""

    name: str
    function: Callable[..., Any]
    inputs: Mapping[str, Input]
    sizes: Mapping[str, Size]
    dtypes: tuple[str, ...]
    values: dict[str, Array] = field(default_factory=dict)

    @property
    def usual_sizes(self) -> dict[str, int]:
        return {name: size.usual for name, size in self.sizes.items()}

    @property
    def usual_dtype(self) -> str:
        return "float32" if "float32" in self.dtypes else self.dtypes[0]

    def input_values(self, dtype: str, sizes: Mapping[str, int]) -> list[Value]:
        return [value_of(name, given, dtype, sizes) for name, given in self.inputs.items()]

    def traced(
        self, inputs: Sequence[Value], dtype: str, mode: str, sizes: Mapping[str, int]
    ) -> Graph:
        try:
            signature(self.function).bind(None, *inputs)
        except TypeError:
            wanted = f"a tracer and then {', '.join(self.inputs)}"
            raise UsageError(f"the function of the block {self.name} must take {wanted}") from None
        tracer = tracing.Tracer(
            _SPECS | {name: op.spec for name, op in USERS_OPS.items()},
            infer_types,
            dtype,
            mode == TRAINING,
            sizes,
        )
        try:
            symbols = [tracing.declare(tracer, value) for value in inputs]
            return tracing.finish_graph(tracer, self.function(tracer, *symbols))
        except UsageError as error:
            raise UsageError(f"the block {self.name}: {error}") from error

    def graph(self, dtype: str, mode: str, sizes: Mapping[str, int]) -> Graph:
        return self.traced(self.input_values(dtype, sizes), dtype, mode, sizes)

    def op(self) -> Op:
        """It is traced now, and anew for each point of its space."""
        training, inference = (
            self.graph(self.usual_dtype, mode, self.usual_sizes) for mode in MODES
        )
        options = {} if training == inference else {"mode": Option(*MODES)}
        space, probes = (
            Space(
                partial(self._arguments, is_random),
                self.sizes,
                options,
                bulk=_BULK,
                generator=BlockCaseGenerator,
            )
            for is_random in (False, True)
        )
        taken = Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in self.inputs])
        return Op(
            OpSpec(PREFIX + self.name, BLOCKS, taken, self.dtypes),
            block_maths,
            space,
            result_dtypes,
            sparse_results=sparse_gradients,
            probes=probes
            if any(n.is_random for n in (*training.nodes, *inference.nodes))
            else None,
        )

    def operand(self, value: Value) -> Operand:
        stored = self.values.get(value.name)
        if stored is None or (stored.shape, stored.dtype.name) != (value.shape, value.dtype):
            return operand_of(value)
        return replace(
            operand_of(replace(value, sparse=None)), prepare=lambda *_: to_float64(stored)
        )

    def _arguments(self, is_random: bool, p: Params) -> Arguments | None:
        sizes = {name: getattr(p, name) for name in self.sizes}
        try:
            graph = self.graph(p.dtype, getattr(p, "mode", TRAINING), sizes)
            _require_small(self.name, graph)
        except Exception:
            if sizes == self.usual_sizes:
                raise
            return None  # such as an image too small for its pooling, or the user's own assertion
        operands = {value.name: self.operand(value) for value in graph.inputs}
        return operands | {GRAPH: graph if is_random else _without_dropout(graph)}


def _require_small(name: str, graph: Graph) -> None:
    """The reference keeps every node's result, in all of its replays."""
    results = sum(value.size for node in graph.nodes for value in node.outputs)
    if max(results, sum(value.size for value in graph.inputs)) > MAX_ELEMENTS:
        raise UsageError(
            f"to be checked, the block {name} may have {MAX_ELEMENTS:,} elements in its tensors, "
            "and as many in its nodes' results. Give it smaller sizes"
        )


def _without_dropout(graph: Graph) -> Graph:
    """The reference cannot know a kernel's masks."""
    nodes = (
        replace(n, arguments=n.arguments | {str(n.op.rules.rate): 0.0}) if n.is_random else n
        for n in graph.nodes
    )
    return replace(graph, steps=tuple(nodes))
