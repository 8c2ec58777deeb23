"""The members through which a backend describes a library other than PyTorch."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext

from opcheck.backends.adapter import Tensor
from opcheck.backends.base import Backend, Kernel
from opcheck.core.arrays import Array, Shape
from opcheck.core.spec import OpSpec

# From each output's upstream gradient, or None where that is no float, to each input's gradient.
Vjp = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class ArrayLibrary(Backend):
    """What the author of an `ArrayBackend` writes or overrides.

    backward: hand-written backward passes by op name. Other ops are differentiated by `vjp`.
    """

    backward: Mapping[str, Kernel] = {}

    @abstractmethod
    def upload(self, array: Array) -> Tensor:
        """Copy a contiguous NumPy array to the device, bit for bit."""

    @abstractmethod
    def download(self, tensor: Tensor) -> Array:
        """Return a NumPy copy, once the device has finished the tensor."""

    @abstractmethod
    def is_tensor(self, value: object) -> bool:
        """True for an array of this library, on this device."""

    def view(self, memory: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor | None:
        """Return a view of a flat array, counting in elements, or None if there are no strides."""
        return None

    def upload_state(self, array: Array) -> Tensor:
        """Upload a tensor that an op updates in place. Used only if the library has no views."""
        return self.upload(array)

    def vjp(
        self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], Vjp] | None:
        """Return the outputs and their backward pass, or None if the library has no autograd."""
        return None

    def jvp(
        self,
        function: Callable[..., list[Tensor]],
        inputs: Sequence[Tensor],
        tangents: Sequence[Tensor],
    ) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """Return the outputs and their tangents, with None for an output that is no float."""
        raise NotImplementedError("the backend has no `jvp` method")

    def detached(self, tensor: Tensor) -> Tensor:
        """Return the tensor, with no gradient flowing through it."""
        return tensor

    def seed(self, number: int) -> None:
        """Seed the generator that the random kernels draw from."""
        raise NotImplementedError("the backend has no `seed` method")

    def scope(self, op: OpSpec, dtypes: Set[str]) -> AbstractContextManager[object]:
        """Return a context that is held from a case's first upload to its last download.

        dtypes: those of the tensors that the op is given, and of all tensors within a block.
        """
        return nullcontext()
