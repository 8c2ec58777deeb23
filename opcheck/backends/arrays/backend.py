"""The interface for a library other than PyTorch: how arrays get to its device and back."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from opcheck.backends.arrays.rig import ArrayRig
from opcheck.backends.base import HOST, Backend, Kernel, classify_exception
from opcheck.backends.binding import Function, bind_kernel
from opcheck.backends.blocks import precision_of
from opcheck.backends.programs import Programs, has_compiler
from opcheck.backends.steps import play
from opcheck.core.call import Call, ExecutionError, Outcome
from opcheck.core.dtypes import Array, Shape, get_dtype_name
from opcheck.core.precision import Precision
from opcheck.core.spec import OpSpec

Tensor = Any
# From the upstream gradient of each output, or None where that is no float, to each input's.
Pull = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class ArrayBackend(Backend):
    """Give a subclass a `name`, its `ops`, and the three abstract methods.

    backward: hand-written backward passes by op name. Other ops are differentiated by `vjp`.
    """

    backward: Mapping[str, Kernel] = {}

    @abstractmethod
    def upload(self, array: Array) -> Tensor:
        """A copy on the device of a contiguous NumPy array, bit for bit."""

    @abstractmethod
    def download(self, tensor: Tensor) -> Array:
        """A NumPy copy, once the device has finished it."""

    @abstractmethod
    def is_tensor(self, value: object) -> bool:
        """Whether it is an array of this library, on this device."""

    def view(self, memory: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor | None:
        """Of a flat array, counting in elements. None if the library has no strides."""
        return None

    def upload_state(self, array: Array) -> Tensor:
        """What an op updates in place, where the library has no views."""
        return self.upload(array)

    def vjp(
        self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], Pull] | None:
        """The outputs and their backward pass. None if the library does not differentiate."""
        return None

    def detached(self, tensor: Tensor) -> Tensor:
        """The tensor, with no gradient flowing through it."""
        return tensor

    def seed(self, number: int) -> None:
        """Seeds the generator that its random kernels draw from."""
        raise NotImplementedError("the backend has no `seed` method")

    def scope(self, op: OpSpec, dtypes: Set[str]) -> AbstractContextManager[object]:
        """Held from a case's first upload to its last download.

        dtypes: those of the tensors that the op is given, and of all within a block.
        """
        return nullcontext()

    def captures(self) -> Sequence[str]:
        return []

    def execute(self, call: Call) -> Outcome:
        try:
            _require_offered(call, self.card())
            with self.scope(call.op, list_dtypes(call)):
                precision = self._precision_of(call)
                outcome = play(self._rig(self._function_for(call)), call)
                outcome.set_precision(precision)
        except Exception as error:
            outcome = Outcome(error=classify_exception(error, in_backward=False))
        has_raised = any(run.error and run.error.kind == "exception" for run in outcome.all_runs)
        return Outcome(error=lost) if has_raised and (lost := self._loss()) else outcome

    def _loss(self) -> ExecutionError | None:
        """After an illegal access, a GPU fails every later call of the process."""
        try:
            self.download(self.upload(np.zeros(1, np.float32)))
        except Exception as error:
            return ExecutionError("crash", f"the device was lost: {error}".splitlines()[0])
        return None

    def _rig(self, function: Function) -> ArrayRig:
        return ArrayRig(self, function)

    @cached_property
    def _programs(self) -> Programs:
        return Programs(self, self.is_tensor)

    @cached_property
    def _detached(self) -> Kernel:
        """Always the same object, by which programs are told to be equal."""
        return self.detached

    def _function_for(self, call: Call) -> Function:
        if call.graph:
            general = {op: [*self.kernels(op).values()][-1] for op in self.ops}
            return self._programs.of_block(call.op.name, general, self._detached)
        kernels = self.kernels(call.op.name)
        kernel = kernels[call.kernel] if call.kernel else next(iter(kernels.values()))
        invoker = self._programs.invoke if has_compiler(self) else None
        return bind_kernel(self, call, kernel, {}, invoker)

    def _precision_of(self, call: Call) -> Precision:
        graph = call.graph
        return precision_of(self, graph) if graph else self.precision(call.op, call.dtype)


def list_dtypes(call: Call) -> set[str]:
    calls = call, *call.others.values()
    given = {get_dtype_name(b.base.dtype) for each in calls for b in each.all_buffers.values()}
    nodes = call.graph.nodes if call.graph else ()
    return given | {value.dtype for node in nodes for value in node.outputs}


def _require_offered(call: Call, card: str) -> None:
    if any(buffer.entries for buffer in call.buffers.values()) or call.arguments.get("sparse"):
        raise NotImplementedError("a backend on arrays has no sparse tensors")
    is_mixed = (
        card != HOST
        and call.op.family == "devices"
        and any(b.on_host for b in call.buffers.values())
    )
    if call.two_devices or call.is_spread or is_mixed:
        raise NotImplementedError("a backend on arrays has no second device")
    if call.tiling:
        raise NotImplementedError("a backend on arrays does not repeat a case on its device")
