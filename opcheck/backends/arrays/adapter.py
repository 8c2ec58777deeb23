"""The adapter for any library, on the documented members of `ArrayBackend` alone."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace

import numpy as np

from opcheck.backends.adapter import Adapter, Tensor, Upload
from opcheck.backends.arena import Arena
from opcheck.backends.arrays.library import ArrayLibrary
from opcheck.backends.arrays.tape import ArrayTape
from opcheck.backends.base import HOST
from opcheck.backends.repeats import RepeatLayout
from opcheck.core.arrays import Array, Shape
from opcheck.core.call import Buffer, Call
from opcheck.core.dtypes import get_dtype_name, ignore_float_errors

# An array cannot change its dtype or size, so a slot holds one for each pair of those.
Slot = dict[tuple[object, int], Tensor]


class ArrayAdapter(Adapter):
    """Large tensors are built and compared on the host, since the members offer no arithmetic."""

    backend: ArrayLibrary
    tape_type = ArrayTape
    poisons_allocations = False
    tiles_on_host = True

    def __init__(self, backend: ArrayLibrary) -> None:
        super().__init__(backend)
        self.is_tensor, self.detach = backend.is_tensor, backend.detached

    def find_obstacle(self, call: Call) -> str | None:
        buffers = call.buffers.values()
        if any(buffer.entries for buffer in buffers) or call.arguments.get("sparse"):
            return "a backend on arrays has no sparse tensors"
        has_host_tensor = call.op.family == "devices" and any(b.on_host for b in buffers)
        if (
            call.two_devices
            or call.is_multi_device
            or (has_host_tensor and self.backend.card() != HOST)
        ):
            return "a backend on arrays has no second device"
        return None

    def scope(self, call: Call) -> AbstractContextManager[object]:
        return self.backend.scope(call.op, list_dtypes(call))

    def seed(self, number: int) -> None:
        self.backend.seed(number)

    def synchronize(self, after_exception: bool) -> None:
        """Downloads have waited already. A lost GPU shows by failing every later call."""
        if after_exception:
            with suppress(NotImplementedError):  # the library has no float32
                self.backend.download(self.backend.upload(np.zeros(1, np.float32)))

    def upload(self, buffer: Buffer, slot: Slot | None = None) -> Upload:
        backend, kind = self.backend, (buffer.base.dtype, buffer.base.size)
        memory = backend.upload(buffer.base)
        if slot and kind in slot:
            slot[kind][...] = memory
            memory = slot[kind]
        view = backend.view(memory, buffer.shape, buffer.strides, buffer.offset)
        if view is None:
            del memory  # it may be large
            upload = backend.upload_state if buffer.is_state else backend.upload
            return Upload(buffer, None, upload(buffer.view().copy()))
        if slot is not None:
            slot[kind] = memory
        return Upload(buffer, memory, view)

    def upload_view(self, owner: Upload, buffer: Buffer) -> Upload:
        if owner.memory is None:
            return self.upload(buffer)
        view = self.backend.view(owner.memory, buffer.shape, buffer.strides, buffer.offset)
        return self.upload(buffer) if view is None else Upload(buffer, owner.memory, view)

    def reserve(self, buffer: Buffer, size: int) -> Slot:
        return {}

    def overwrite(self, upload: Upload, buffer: Buffer) -> bool:
        if upload.memory is None:
            return False
        upload.memory[...] = self.backend.upload(buffer.base)
        return True

    def download(self, tensor: Tensor) -> Array:
        return self.backend.download(tensor)

    def download_memory(self, upload: Upload) -> Array:
        if upload.memory is not None:
            return self.download(upload.memory)
        base = upload.buffer.base.copy()
        upload.buffer.view(base)[...] = self.download(upload.tensor)
        return base

    def poison_allocations(self, arena: Arena, resizable: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def upload_tiled(self, buffer: Buffer, layout: RepeatLayout) -> Upload:
        base = np.zeros(layout.size, buffer.base.dtype)
        Buffer(base, *layout.places).view()[...] = buffer.view().reshape(layout.single)
        shape, strides = layout.large
        large = self.upload(replace(buffer, base=base, shape=shape, strides=strides, offset=0))
        return replace(large, buffer=buffer)  # so that the host's copy is freed

    @ignore_float_errors
    def download_extremes(self, large: Tensor, split: Shape, axes: Shape) -> Sequence[Array]:
        """Reduce the bits as integers, which NumPy does many times faster than 16-bit floats.

        Floats are stored as sign and magnitude. So the signed and unsigned integers' extremes are
        the largest and smallest magnitude of each sign, and include a NaN if there is one.
        """
        values = self.download(large).reshape(split)
        views = [values.view(f"{kind}{values.itemsize}") for kind in "iu"]
        ends = [reduce(bits, axes) for bits in views for reduce in (np.min, np.max)]
        candidates = np.stack([end.view(values.dtype) for end in ends])
        return candidates.min(0), candidates.max(0)


def list_dtypes(call: Call) -> set[str]:
    """Return the dtypes of all tensors that a call is given, and of those inside its block."""
    calls = call, *call.others.values()
    given = {get_dtype_name(b.base.dtype) for each in calls for b in each.all_buffers.values()}
    nodes = call.graph.nodes if call.graph else ()
    return given | {value.dtype for node in nodes for value in node.outputs}
