"""How much memory judging a large case needs, and how much its device has free."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from opcheck.backends.host_memory import measure_host_memory
from opcheck.core.dtypes import DTYPE_TABLE, HALF_DTYPES
from opcheck.core.errors import DoesNotFit
from opcheck.core.operand import Operand
from opcheck.core.torch.array import TorchDevice
from opcheck.reference.frontends.aten.shadow_storage import ShadowStorage

# Beside the tensors that are alive, a step has about this many of its own size.
_TEMPORARIES = 2
# For each tensor that it judges, a case holds this many answers of the kernel.
_ANSWERS = 3
# By type of device, the bytes that a pass may take in order to draw several noise samples at once.
_BATCH_BYTES = {"cpu": 2**31, "cuda": 2**33}


def measure_free_memory(device: torch.device) -> int | None:
    """Return the bytes that this process could still allocate, or None if that is unknown."""
    if device.type != "cuda":
        return measure_host_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)


class MemoryEstimate:
    """The least memory that a case needs, as far as a dry run has shown it.

    Raises DoesNotFit as soon as that is more than was free at the start. With no device, the case
    is small and only `largest` is kept up: the number of elements in its largest tensor.
    """

    def __init__(
        self, device: TorchDevice | None, operands: Mapping[str, Operand], dtype: str
    ) -> None:
        self.device, self._itemsize = device, DTYPE_TABLE[dtype].bits // 8
        self._free = measure_free_memory(device.device) if device else None
        self._sample_bytes = 4 if dtype in HALF_DTYPES else 8
        sizes = [x.size for x in operands.values()]
        self._inputs, self.largest = sum(sizes), max(sizes, default=0)
        self._judged = sum(x.size for x in operands.values() if x.requires_grad or x.is_state)
        self._computed, self._row_bytes = self.largest, 0
        self._require_room()

    @property
    def needed(self) -> int:
        # Inputs have an exact row. Computed tensors have a noisy one too, and judged ones a sigma.
        rows = self._inputs + 2 * self._computed + 2 * self._judged
        return rows * self._sample_bytes + (self._inputs + _ANSWERS * self._judged) * self._itemsize

    def add_tensor(self, size: int, shadows: ShadowStorage) -> None:
        self.largest = max(self.largest, size)
        self._row_bytes = (shadows.created + size) * shadows.dtype.itemsize
        if self.device and 4 * size > self.largest:
            self._sample_bytes = shadows.dtype.itemsize
            alive = max(shadows.count_elements() - self._inputs, 0)
            self._computed = max(self._computed, alive + _TEMPORARIES * size)
            self._require_room()

    def add_outputs(self, size: int) -> None:
        self._judged += size
        self._require_room()

    def count_samples_per_pass(self) -> int:
        """Return how many noise samples fit side by side, if a pass kept all of its tensors."""
        room = _BATCH_BYTES[self.device.device.type] if self.device else 0
        room = room if self._free is None else min(room, self._free // 2)
        return next((n for n in (8, 4, 2) if (1 + n) * self._row_bytes <= room), 1)

    @contextmanager
    def explaining_shortage(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise DoesNotFit(self.device, max(self.needed, self._free or 0), self._free) from None

    def _require_room(self) -> None:
        if self._free is not None and self.needed > self._free:
            raise DoesNotFit(self.device, self.needed, self._free)
