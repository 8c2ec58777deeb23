"""Keeps CuPy's streams waiting or busy."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from opcheck.backends import driver
from opcheck.backends.adapter import Streams
from opcheck.backends.cupy import device


class CupyStreams(Streams):
    @abstractmethod
    def launch_load(self) -> None:
        """Launch work that fills a large card for about a millisecond."""

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        with _branch():
            yield
            device.wait()
        device.wait()

    def keep_busy(self) -> None:
        with _branch():
            self.launch_load()

    def hold_up(self, seconds: float, default_stream: bool = False) -> None:
        device.wait()
        driver.hold_up(0 if default_stream else device.get_stream().ptr, seconds)


def get_spare_stream(purpose: str) -> Any:
    """Return this device's stream for a purpose. It does not wait for the default stream."""
    return _make_stream(device.cupy.cuda.Device().id, purpose)


def _branch() -> Any:
    """Return the side stream, which now waits for the current stream's work so far."""
    side = get_spare_stream("side")
    side.wait_event(device.record_event())
    return side


@cache
def _make_stream(device_index: int, purpose: str) -> Any:
    return device.cupy.cuda.Stream(non_blocking=True)
