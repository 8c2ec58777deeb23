"""A kernel's forward pass, and the operations that every gradient mode is built from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from opcheck.backends.binding import Function, flatten
from opcheck.core.call import Buffer, Call
from opcheck.core.case import substitute

# A tensor of whichever library is under test.
Tensor = Any
# By the position of the output. An output that is not floating-point has none.
Upstream = Mapping[int, Tensor]
# By the input's name. An input that got no gradient is left out.
Gradients = dict[str, Tensor]
# By the input's name, and by the position of an upstream gradient.
SecondDerivatives = dict[str | int, Tensor]


class Tape(ABC):
    """Calls a kernel, and differentiates its latest forward pass with the library's own autograd.

    tensors: the call's buffers on the device. inputs: those of them that require a gradient.
    """

    def __init__(
        self,
        function: Function,
        call: Call,
        buffers: Mapping[str, Buffer],
        tensors: dict[str, Tensor],
    ) -> None:
        self.function, self.call, self.buffers, self.tensors = function, call, buffers, tensors
        self.inputs = {name: tensors[name] for name, b in buffers.items() if b.requires_grad}

    def call_kernel(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        returned = self.function(substitute(self.call.arguments, tensors))
        return flatten(returned) if self.call.op.outputs else []

    @abstractmethod
    def forward(self) -> list[Tensor]:
        """Call the kernel and return its outputs. Raise MalformedResult if they are no tensors."""

    @abstractmethod
    def vjp(self, upstream: Upstream, keep_graph: bool = False) -> Gradients:
        """Return the inputs' gradients. keep_graph: another backward pass follows."""

    @abstractmethod
    def accumulate(
        self, upstream: Upstream, totals: Gradients, keep_graph: bool = False
    ) -> Gradients:
        """Add the inputs' gradients to `totals`, as the library does in training. Return them."""

    def differentiate_twice(
        self, upstream: Upstream, directions: Gradients
    ) -> tuple[Gradients, SecondDerivatives]:
        """Return the gradients, and their own vjp with `directions` as upstream gradients."""
        raise NotImplementedError("its backward kernels have no derivatives of their own")

    def find_frozen_gradients(self) -> Gradients:
        """Return the gradients that the kernel left on tensors that require none."""
        return {}
