"""A call or a whole block as a function of its tensors alone, for backends that compile."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from opcheck.backends.base import Backend, Kernel
from opcheck.backends.binding import Function, bind_arguments, flatten
from opcheck.core.case import GRAPH, Arguments, substitute
from opcheck.core.graph import Graph
from opcheck.core.spec import OpSpec

_MOST_COMPILED = 64


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor, by its place among the inputs and the results so far."""

    index: int


class _Step(NamedTuple):
    kernel: Kernel
    args: list[Any]
    kwargs: Arguments


class Program:
    """A list of kernel calls, as a function from tensors to tensors that any tracer can follow."""

    def __init__(self, name: str, steps: list[_Step], outputs: list[int] | None = None) -> None:
        self.name, self._steps, self._outputs = name, steps, outputs
        # The key is text, since 1, 1.0 and True are equal, and NaN is not even equal to itself.
        self._key = repr([(id(kernel), *rest) for kernel, *rest in steps]), repr(outputs)

    def __call__(self, *tensors: Any) -> list[Any]:
        values = list(tensors)
        for kernel, args, kwargs in self._steps:
            by_name = {name: _fill_slots(value, values) for name, value in kwargs.items()}
            returned = kernel(*_fill_slots(args, values), **by_name)
            values += [] if returned is None else flatten(returned)
        if self._outputs is None:
            return values[len(tensors) :]
        return [values[index] for index in self._outputs]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Programs:
    """Runs a backend's kernels through its `compile`, which sees a recent program only once."""

    def __init__(
        self, backend: Backend, is_tensor: Callable[[object], bool], detach: Kernel
    ) -> None:
        self._is_tensor, self._detach = is_tensor, detach
        self._compiled = lru_cache(_MOST_COMPILED)(backend.compile)

    def invoke(self, kernel: Kernel, op: OpSpec, arguments: Arguments) -> Any:
        """Call one kernel as a compiled program."""
        tensors = {name: x for name, x in _list_arguments(arguments) if self._is_tensor(x)}
        slots = {name: _Slot(index) for index, name in enumerate(tensors)}
        step = _Step(kernel, *bind_arguments(kernel, op.signature, substitute(arguments, slots)))
        outputs = self._compiled(Program(op.name, [step]))(*tensors.values())
        # Identities expect a list from `split`, even if it has one item.
        return outputs[0] if len(outputs) == 1 and op.name != "split" else outputs

    def bind_block(self, name: str, kernels: Mapping[str, Kernel]) -> Function:
        """Return a function that runs a block's whole graph as one program."""

        def run(arguments: Arguments) -> list[Any]:
            graph: Graph = arguments[GRAPH]
            program = _build_program(name, graph, kernels, self._detach)
            return self._compiled(program)(*(arguments[value.name] for value in graph.inputs))

        return run


def has_compiler(backend: Backend) -> bool:
    return type(backend).compile is not Backend.compile


def _build_program(
    name: str, graph: Graph, kernels: Mapping[str, Kernel], detach: Kernel
) -> Program:
    places = {value.name: index for index, value in enumerate(graph.inputs)}
    steps, count = [], len(places)
    for node in graph.nodes:
        slots = {key: _Slot(places[value.name]) for key, value in node.operands.items()}
        for key in (key for key in node.op.rules.constants if key in slots):
            steps.append(_Step(detach, [slots[key]], {}))
            slots[key], count = _Slot(count), count + 1
        kernel, arguments = kernels[node.op.name], substitute(node.arguments, slots)
        steps.append(_Step(kernel, *bind_arguments(kernel, node.op.signature, arguments)))
        places |= {value.name: index for index, value in enumerate(node.outputs, count)}
        count += len(node.outputs)
    return Program(name, steps, [places[value.name] for value in graph.outputs])


def _list_arguments(arguments: Arguments) -> Iterable[tuple[str, object]]:
    lists = {name: value for name, value in arguments.items() if isinstance(value, list)}
    spread = {f"{name}.{i}": item for name, own in lists.items() for i, item in enumerate(own)}
    return (arguments | spread).items()


def _fill_slots(value: Any, tensors: list[Any]) -> Any:
    if isinstance(value, list):
        return [_fill_slots(item, tensors) for item in value]
    return tensors[value.index] if isinstance(value, _Slot) else value
