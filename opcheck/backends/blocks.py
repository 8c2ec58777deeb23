"""Runs blocks on a backend's kernels, under the optimisations in force, and counts what it does."""

import gc
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import ref

from opcheck.backends.base import Backend, Kernel
from opcheck.backends.binding import Function, flatten, invoke
from opcheck.blocks.interpreter import Interpreter, Tensor
from opcheck.blocks.passes import Optimisations, optimise
from opcheck.core.call import Call
from opcheck.core.case import GRAPH, Arguments
from opcheck.core.collector import gc_disabled
from opcheck.core.graph import Graph, Group, Node
from opcheck.core.precision import Precision
from opcheck.core.toggles import FOR_BLOCKS

# Each keeps its buffers. Past this many, all are dropped before the next call.
_MOST_CAPTURES = 16

Body = Callable[[Sequence[Tensor]], list[Tensor]]


class Lease:
    """A forward pass's claim on what a capture saved for its backward pass."""

    is_redeemed = False


class Capture(ABC):
    """A forward and a backward graph on static buffers.

    Parameters are read where they lie. All other tensors are copied in, and results and state out.
    counts: what one forward replay stands for.
    """

    counts: Counter[str]
    _lease: Callable[[], Lease | None] = staticmethod(lambda: None)

    def __init__(self, graph: Graph) -> None:
        roles = [value.role for value in graph.inputs]
        self.copied = [index for index, role in enumerate(roles) if role != "parameter"]
        self.states = [index for index, role in enumerate(roles) if role == "state"]

    @abstractmethod
    def __call__(self, inputs: Sequence[Tensor], counts: Counter[str]) -> list[Tensor]:
        """Replays it, with a history that replays the backward pass. Counts each replay."""

    @property
    def is_free(self) -> bool:
        lease = self._lease()
        return lease is None or lease.is_redeemed

    def leased(self) -> Lease:
        """It lasts as long as the history of the outputs that keeps it."""
        self._lease = ref(lease := Lease())
        return lease

    def redeem(self, lease: Lease) -> None:
        if self._lease() is not lease:
            raise RuntimeError("a later replay has overwritten what this backward pass needs")
        lease.is_redeemed = True


class BlockRunner(Interpreter):
    """One for each backend, since captures outlast calls."""

    def __init__(self, backend: Backend, kernels: Mapping[str, Kernel]) -> None:
        self.backend, self.kernels, self.counts = backend, kernels, Counter[str]()
        self._toggles = [toggle.name for toggle in (*backend.common_toggles(), *backend.toggles)]
        self._captures: dict[object, list[Capture]] = {}
        self._chosen, self._flags = Optimisations(), tuple[object, ...]()

    @abstractmethod
    def dense(self, x: Tensor) -> Tensor:
        """`x` itself if it is contiguous, and else a copy."""

    @abstractmethod
    def form(self, x: Tensor, with_address: bool) -> object:
        """What a capture depends on beside shape and dtype: strides, and whether it learns."""

    @abstractmethod
    def capture(self, graph: Graph, body: Body, inputs: Sequence[Tensor]) -> Capture:
        """body: runs the graph. Capturing uses up no random numbers and leaves the state alone."""

    def fused(self, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError("the backend does not fuse")

    def drop_captures(self) -> None:
        self._captures.clear()
        gc.collect()

    @property
    def chosen(self) -> Optimisations:
        offered = [t.name for t in self.backend.common_toggles() if t.name in FOR_BLOCKS]
        return Optimisations.from_variables(os.environ, offered)

    def optimised(self, graph: Graph) -> Graph:
        return optimise(graph, self._chosen)

    def begin_call(self, call: Call, precision: Precision) -> Function:
        """It starts the counts anew."""
        self._chosen = self.chosen
        if self._chosen.capture and call.poison is not None:
            raise NotImplementedError("a capture's static buffers cannot be poisoned")
        if sum(map(len, self._captures.values())) > _MOST_CAPTURES:
            self.drop_captures()
        self.counts = Counter()
        self._flags = precision, *map(os.environ.get, self._toggles)
        return self._called

    def read_precision(self, graph: Graph) -> Precision:
        chosen = Optimisations(amp=self.chosen.amp)
        graph = optimise(graph, chosen)
        has_casts = any(node.purpose for node in graph.nodes)
        return replace(
            merge_precisions(self.backend, graph), autocast=chosen.amp if has_casts else None
        )

    def apply(self, node: Node, arguments: Arguments) -> list[Tensor]:
        try:
            outputs = flatten(invoke(self.kernels[node.op.name], node.op.signature, arguments))
        except Exception as error:
            error.add_note(f"in the node {node.name}")
            raise
        self.counts["nodes"] += 1
        self.counts["moved"] += bool(node.layout)
        if node.purpose == "casts":
            self.counts["casts"] += 1
        elif node.purpose and (copy := self.dense(outputs[0])) is not outputs[0]:
            self.counts[node.purpose] += 1
            return [copy]
        return outputs

    def run_group(self, group: Group, inputs: Sequence[Tensor]) -> list[Tensor]:
        if group.kind == "captured":
            capture = self._free_capture(group.body, inputs)
            self.counts.update(capture.counts)
            return capture(inputs, self.counts)
        nodes = group.body.nodes
        outputs = self.fused(group.body, inputs)
        casts = sum(node.purpose == "casts" for node in nodes)
        self.counts.update(nodes=len(nodes), fused=len(nodes), casts=casts)
        self.counts["moved"] += sum(bool(node.layout) for node in nodes)
        return outputs

    def _called(self, arguments: Arguments) -> list[Tensor]:
        graph = self.optimised(arguments[GRAPH])
        return self.run(graph, [arguments[value.name] for value in graph.inputs])

    def _free_capture(self, graph: Graph, inputs: Sequence[Tensor]) -> Capture:
        """While one awaits its backward pass, another call gets another."""
        forms = map(self.form, inputs, [value.role == "parameter" for value in graph.inputs])
        own = self._captures.setdefault((graph, self._flags, *forms), [])
        if free := next((capture for capture in own if capture.is_free), None):
            return free
        before, each = self.counts, Counter[str]()

        def body(tensors: Sequence[Tensor]) -> list[Tensor]:
            each.clear()
            return self.run(graph, tensors)

        self.counts = each
        try:
            with gc_disabled():  # one might free an old CUDA graph, which spoils a capture
                own.append(self.capture(graph, body, inputs))
        finally:
            self.counts = before
        own[-1].counts = each
        self.counts["captures"] += 1
        return own[-1]


def merge_precisions(backend: Backend, graph: Graph) -> Precision:
    """Whatever any of its nodes declares."""
    fields: dict[str, Any] = {}
    for op, dtype in {(node.op, node.outputs[0].dtype) for node in graph.nodes}:
        fields |= {k: v for k, v in vars(backend.precision(op, dtype)).items() if v}
    return Precision(**fields)
