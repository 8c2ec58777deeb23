"""Ways in which the runs of one scenario share device memory."""

from collections.abc import Callable, Sequence
from typing import Any

from opcheck.backends.adapter import Adapter, Upload
from opcheck.core.call import Buffer, Call

# Puts a call's buffer, given with its name, on the device.
Uploader = Callable[[str, Buffer], Upload]


class ReusedMemory:
    """Uploads each argument over the one before it, and keeps the very same tensor where it can.

    A run must have been read before the next one is made.
    """

    def __init__(self, adapter: Adapter, calls: Sequence[Call]) -> None:
        self._adapter, self._calls = adapter, calls
        self._slots: dict[object, Any] = {}
        self._latest: dict[object, Upload] = {}

    def upload(self, name: str, buffer: Buffer) -> Upload:
        adapter, place = self._adapter, (name, buffer.on_host, buffer.shard)
        if buffer.entries:
            return adapter.upload(buffer)
        if place not in self._slots:
            size = max(call.all_buffers.get(name, buffer).base.nbytes for call in self._calls)
            self._slots[place] = adapter.reserve(buffer, size)
        last = self._latest.get(place)
        if last and _describe(last.buffer) == _describe(buffer) and adapter.overwrite(last, buffer):
            self._latest[place] = Upload(buffer, last.memory, last.tensor)
        else:
            self._latest[place] = adapter.upload(buffer, self._slots[place])
        return self._latest[place]


class SharedBuffers:
    """Uploads each buffer once, however many calls hold it."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._uploads: dict[int, Upload] = {}

    def upload(self, name: str, buffer: Buffer) -> Upload:
        if id(buffer) not in self._uploads:
            self._uploads[id(buffer)] = self._adapter.upload(buffer)
        return self._uploads[id(buffer)]


def _describe(b: Buffer) -> tuple[object, ...]:
    """Return all of a buffer but its data."""
    return b.base.dtype, b.base.size, b.shape, b.strides, b.offset, b.requires_grad
