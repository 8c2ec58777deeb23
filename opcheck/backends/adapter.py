"""What differs between array libraries. Runs, gradient modes and scenarios are written on this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opcheck.backends.arena import Arena
from opcheck.backends.base import Backend, Kernel
from opcheck.backends.binding import Function, flatten
from opcheck.backends.blocks import BlockRunner
from opcheck.backends.programs import Programs
from opcheck.backends.repeats import RepeatLayout
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Buffer, Call, Returned
from opcheck.core.case import substitute
from opcheck.core.tiling import Tiling

# A tensor of whichever library is under test.
Tensor = Any
# By the position of the output. An output that is not floating-point has none.
Upstream = Mapping[int, Tensor]
# By the input's name. An input that got no gradient is left out.
Gradients = dict[str, Tensor]
# By the input's name, and by the position of an upstream gradient.
SecondDerivatives = dict[str | int, Tensor]
# By the position of the output. An output that got no tangent is left out.
Tangents = dict[int, Tensor]


@dataclass
class Upload:
    """A buffer on the device.

    memory: the flat array that `tensor` views, or a sparse tensor's values. None if the library
        has no views.
    gradient: the sum over the micro-batches that have shared this upload so far.
    """

    buffer: Buffer
    memory: Tensor
    tensor: Tensor
    gradient: Tensor | None = None


class Tape(ABC):
    """Calls a kernel, and differentiates its latest forward pass with the library's own autograd.

    tensors: the call's buffers on the device. inputs: those of them that require a gradient.
    """

    def __init__(
        self, adapter: "Adapter", function: Function, call: Call, uploads: Mapping[str, Upload]
    ) -> None:
        self.adapter, self.function, self.call, self.uploads = adapter, function, call, uploads
        self.tensors = {name: upload.tensor for name, upload in uploads.items()}
        self.inputs = {name: u.tensor for name, u in uploads.items() if u.buffer.requires_grad}

    def call_kernel(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        returned = self.function(substitute(self.call.arguments, tensors))
        outputs = flatten(returned) if self.call.op.outputs else []
        # Libraries return None for a state that was not asked for.
        while len(outputs) > 1 and outputs[-1] is None:
            outputs.pop()
        return outputs

    @abstractmethod
    def forward(self) -> list[Tensor]:
        """Call the kernel and return its outputs. Raise MalformedResult if they are no tensors."""

    @abstractmethod
    def vjp(self, upstream: Upstream, keep_graph: bool = False) -> Gradients:
        """Return the inputs' gradients. keep_graph: another backward pass follows."""

    @abstractmethod
    def accumulate(self, upstream: Upstream, totals: Gradients, keep_graph: bool) -> Gradients:
        """Add the inputs' gradients to `totals`, as the library does in training. Return them."""

    def differentiate_twice(
        self, upstream: Upstream, directions: Gradients
    ) -> tuple[Gradients, SecondDerivatives]:
        """Return the gradients, and their own vjp with `directions` as upstream gradients."""
        raise NotImplementedError("its backward kernels have no derivatives of their own")

    def jvp(self, directions: Gradients) -> tuple[list[Tensor], Tangents]:
        """Call the kernel, in place of `forward`, on inputs that have these tangents."""
        raise NotImplementedError("the backend has no forward mode")

    def find_frozen_gradients(self) -> Gradients:
        """Return the gradients that the kernel left on tensors that require none."""
        return {}


class Streams(ABC):
    """A library's handle on CUDA streams."""

    @abstractmethod
    def side_stream(self) -> AbstractContextManager[object]:
        """Make another stream the current one, and at the end wait for both."""

    @abstractmethod
    def keep_busy(self) -> None:
        """Start other work on the side stream, to run beside the current one's next kernel."""

    @abstractmethod
    def hold_up(self, seconds: float, default_stream: bool = False) -> None:
        """Wait for the current stream, and then stall it, or the default stream, for a while."""

    @abstractmethod
    def blank(self, memory: Tensor) -> Callable[[], object]:
        """Fill floats with NaN and integers with zero. Return a function that restores them."""


class Adapter(ABC):
    """One backend's library, as `Run` and `execute` need it.

    A download may be filled as late as `synchronize`, so that a call waits for its device once.

    tape_type: how the library differentiates.
    device: the device, or what messages call it.
    stand_ins: kernels for the ops that an identity needs and the backend may lack.
    block_runner: runs blocks node by node, with optimisations. Without one they run as programs.
    poisons_allocations: whether `poison_allocations` reaches what kernels allocate.
    tiles_on_host: whether large tensors are built and compared in the host's memory.
    is_tensor, detach: for programs. Those are traced, so `detach` must be the library's own.
    """

    tape_type: type[Tape]
    device: Any = "its device"
    stand_ins: Mapping[str, Kernel] = {}
    block_runner: BlockRunner | None = None
    poisons_allocations = True
    tiles_on_host = False
    is_tensor: Callable[[object], bool]
    detach: Kernel

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @cached_property
    def programs(self) -> Programs:
        return Programs(self.backend, self.is_tensor, self.detach)

    # Around a call

    @abstractmethod
    def find_obstacle(self, call: Call) -> str | None:
        """Say why the library cannot make this call at all, or return None."""

    def scope(self, call: Call) -> AbstractContextManager[object]:
        """Set the library up for a call, and afterwards put the caller's state back."""
        return nullcontext()

    def select_kernel(self, kernel: Kernel, call: Call) -> AbstractContextManager[object]:
        """Hold the flags that make the library use this kernel, over the backward pass too."""
        return nullcontext()

    @abstractmethod
    def seed(self, number: int) -> None: ...

    @abstractmethod
    def synchronize(self, after_exception: bool) -> None:
        """Wait for the device and fill the downloads. Raise if the device was lost."""

    # Transfers

    @abstractmethod
    def upload(self, buffer: Buffer, slot: Any = None) -> Upload:
        """Copy a buffer to the device, bit for bit. slot: memory from `reserve` to put it in."""

    def upload_view(self, owner: Upload, buffer: Buffer) -> Upload:
        """Make a tensor in the memory of another. A library without views makes a copy."""
        return self.upload(buffer)

    @abstractmethod
    def reserve(self, buffer: Buffer, size: int) -> Any:
        """Return a slot, where this buffer belongs, for uploads of up to `size` bytes."""

    def overwrite(self, upload: Upload, buffer: Buffer) -> bool:
        """Put new data of the same layout into the very same tensor. Return False if it cannot."""
        return False

    @abstractmethod
    def download(self, tensor: Tensor) -> Returned: ...

    @abstractmethod
    def download_memory(self, upload: Upload) -> Array:
        """Return what `buffer.base` has become. For a sparse input, return its stored values."""

    # Memory and stream scenarios

    @abstractmethod
    def poison_allocations(self, arena: Arena, resizable: bool) -> AbstractContextManager[object]:
        """Fill what is allocated meanwhile with the arena's poison, between its bands if possible.

        resizable: do without bands where they would keep an allocation from growing.
        """

    def count_unequal(self, bands: Sequence[Tensor], poison: int) -> Array:
        """Count the bytes in each band that are no longer poison. Needed only with an arena."""
        raise NotImplementedError

    @property
    def streams(self) -> Streams:
        raise NotImplementedError("the backend has no streams")

    # Large cases and timing

    @abstractmethod
    def upload_tiled(self, buffer: Buffer, layout: RepeatLayout) -> Upload:
        """Make a large tensor on the device from repeats of a small one."""

    @abstractmethod
    def download_extremes(self, large: Tensor, split: Shape, axes: Shape) -> Sequence[Array]:
        """Reshape to `split`, and return the minimum and maximum over `axes`. A NaN wins both."""

    def measure_free_memory(self) -> int | None:
        """Return the bytes that a large case could get on the device, or None if unknown."""
        return self.backend.measure_free_memory()

    def limit_memory(self, limit: int, tiling: Tiling) -> AbstractContextManager[object]:
        """Let the library take at most `limit` more bytes, and give them back afterwards."""
        return nullcontext()

    def measure_seconds(self, work: Callable[[], object]) -> float | None:
        """Return how long the device takes over `work`, or None if the library cannot tell."""
        return None
