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

# Each capture keeps its buffers. Past this many, all are dropped before the next call.
_MOST_CAPTURES = 16

Body = Callable[[Sequence[Tensor]], list[Tensor]]


class Lease:
    """A forward pass's claim on what a capture saved for its backward pass."""

    is_redeemed = False


class Capture(ABC):
    """A forward and a backward CUDA graph on static buffers.

    Parameters are read where they lie. All other tensors are copied in, and results and state out.
    counts: the nodes, casts and so on that one replay of the forward graph runs.
    """

    counts: Counter[str]
    _lease: Callable[[], Lease | None] = staticmethod(lambda: None)

    def __init__(self, graph: Graph) -> None:
        roles = [value.role for value in graph.inputs]
        self.copied = [index for index, role in enumerate(roles) if role != "parameter"]
        self.states = [index for index, role in enumerate(roles) if role == "state"]

    @abstractmethod
    def __call__(self, inputs: Sequence[Tensor], counts: Counter[str]) -> list[Tensor]:
        """Replay the forward graph. The outputs' history replays the backward graph."""

    @property
    def is_free(self) -> bool:
        lease = self._lease()
        return lease is None or lease.is_redeemed

    def lease(self) -> Lease:
        """Claim the capture until the backward pass has run, or the outputs' history is freed."""
        self._lease = ref(lease := Lease())
        return lease

    def redeem(self, lease: Lease) -> None:
        if self._lease() is not lease:
            raise RuntimeError("a later replay has overwritten what this backward pass needs")
        lease.is_redeemed = True


class BlockRunner(Interpreter):
    """Interprets a block's graph. Each backend keeps one, since captures outlast calls."""

    def __init__(self, backend: Backend, kernels: Mapping[str, Kernel]) -> None:
        self.backend, self.kernels, self.counts = backend, kernels, Counter[str]()
        self._toggles = [toggle.name for toggle in (*backend.common_toggles(), *backend.toggles)]
        self._captures: dict[object, list[Capture]] = {}
        self._chosen, self._flags = Optimisations(), tuple[object, ...]()

    @abstractmethod
    def make_contiguous(self, x: Tensor) -> Tensor:
        """Return `x` itself if it is contiguous, and else a copy."""

    @abstractmethod
    def make_capture_key(self, x: Tensor, with_address: bool) -> object:
        """Return what a capture depends on beside shape and dtype: strides and requires_grad."""

    @abstractmethod
    def capture(self, graph: Graph, body: Body, inputs: Sequence[Tensor]) -> Capture:
        """Capture `body`, which runs the graph. Use up no random numbers, and change no state."""

    def run_fused(self, body: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError("the backend does not fuse")

    def drop_captures(self) -> None:
        self._captures.clear()
        gc.collect()

    def read_optimisations(self) -> Optimisations:
        offered = [t.name for t in self.backend.common_toggles() if t.name in FOR_BLOCKS]
        return Optimisations.from_variables(os.environ, offered)

    def optimise(self, graph: Graph) -> Graph:
        return optimise(graph, self._chosen)

    def begin_call(self, call: Call, precision: Precision) -> Function:
        """Reset the counts, and return the function that runs the call's block."""
        self._chosen = self.read_optimisations()
        if self._chosen.capture and call.poison is not None:
            raise NotImplementedError("a capture's static buffers cannot be poisoned")
        if sum(map(len, self._captures.values())) > _MOST_CAPTURES:
            self.drop_captures()
        self.counts = Counter()
        self._flags = precision, *map(os.environ.get, self._toggles)
        return self._run_block

    def read_precision(self, graph: Graph) -> Precision:
        chosen = Optimisations(amp=self.read_optimisations().amp)
        graph = optimise(graph, chosen)
        has_casts = any(node.purpose for node in graph.nodes)
        precision = merge_precisions(self.backend, graph)
        return replace(precision, autocast=chosen.amp if has_casts else None)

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
        elif node.purpose and (copy := self.make_contiguous(outputs[0])) is not outputs[0]:
            self.counts[node.purpose] += 1
            return [copy]
        return outputs

    def run_group(self, group: Group, inputs: Sequence[Tensor]) -> list[Tensor]:
        if group.kind == "captured":
            capture = self._find_or_make_capture(group, inputs)
            self.counts.update(capture.counts)
            return capture(inputs, self.counts)
        nodes = group.nodes
        outputs = self.run_fused(group, inputs)
        casts = sum(node.purpose == "casts" for node in nodes)
        self.counts.update(nodes=len(nodes), fused=len(nodes), casts=casts)
        self.counts["moved"] += sum(bool(node.layout) for node in nodes)
        return outputs

    def _run_block(self, arguments: Arguments) -> list[Tensor]:
        graph = self.optimise(arguments[GRAPH])
        return self.run(graph, [arguments[value.name] for value in graph.inputs])

    def _find_or_make_capture(self, graph: Graph, inputs: Sequence[Tensor]) -> Capture:
        """Reuse a capture, or make a new one if all that fit still await their backward pass."""
        is_parameter = [value.role == "parameter" for value in graph.inputs]
        keys = map(self.make_capture_key, inputs, is_parameter)
        own = self._captures.setdefault((graph, self._flags, *keys), [])
        if free := next((capture for capture in own if capture.is_free), None):
            return free
        before, each = self.counts, Counter[str]()

        def body(tensors: Sequence[Tensor]) -> list[Tensor]:
            each.clear()
            return self.run(graph, tensors)

        self.counts = each
        try:
            with gc_disabled():  # a collection might free an old CUDA graph, which spoils a capture
                own.append(self.capture(graph, body, inputs))
        finally:
            self.counts = before
        own[-1].counts = each
        self.counts["captures"] += 1
        return own[-1]


def merge_precisions(backend: Backend, graph: Graph) -> Precision:
    """Return a precision with everything that the backend declares for any of the nodes."""
    fields: dict[str, Any] = {}
    for op, dtype in {(node.op, node.outputs[0].dtype) for node in graph.nodes}:
        fields |= {k: v for k, v in vars(backend.precision(op, dtype)).items() if v}
    return Precision(**fields)
