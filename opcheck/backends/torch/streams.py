"""Keeps PyTorch's CUDA streams waiting or busy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from opcheck.backends import driver
from opcheck.backends.adapter import Streams

# A product of this size takes a large card a few hundred microseconds.
_LOAD_SIZE, _LOAD_PRODUCTS = 2048, 3


class TorchStreams(Streams):
    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, get_side_stream(device)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        with self._branch():
            yield
        # Work that comes too late must still find its tensors alive.
        wait_for(self._side)
        wait_for(torch.cuda.default_stream(self._device))

    def keep_busy(self) -> None:
        with self._branch():
            x = torch.ones(_LOAD_SIZE, _LOAD_SIZE, dtype=torch.float64, device=self._device)
            for _ in range(_LOAD_PRODUCTS):
                torch.mm(x, x)

    def hold_up(self, seconds: float, default_stream: bool = False) -> None:
        current = torch.cuda.current_stream(self._device)
        wait_for(current)
        stalled = torch.cuda.default_stream(self._device) if default_stream else current
        with torch.cuda.device(self._device):
            driver.hold_up(stalled.cuda_stream, seconds)

    def blank(self, memory: Tensor) -> Callable[[], object]:
        values = memory.clone()
        memory.fill_(torch.nan if memory.is_floating_point() else 0)
        return partial(memory.copy_, values)

    def _branch(self) -> torch.cuda.StreamContext:
        """Switch to the side stream, which first waits for the current stream's work so far."""
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(self._side)


@cache
def get_side_stream(device: torch.device) -> torch.cuda.Stream:
    if device.type != "cuda":
        raise NotImplementedError(f"opcheck drives only CUDA's streams, and not {device.type}'s")
    return torch.cuda.Stream(device)


def wait_for(stream: torch.cuda.Stream) -> None:
    """Wait for a stream. Unlike `synchronize`, this leaves the core to other workers."""
    done = torch.cuda.Event(blocking=True)
    done.record(stream)
    done.synchronize()
