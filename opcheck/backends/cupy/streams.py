"""The stream beside the current one, on which the ordeals put a call or other work."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from opcheck.backends.cupy import device


def spare(purpose: str) -> Any:
    """One for each device and purpose. It does not wait for the default stream."""
    return _spare(device.cupy.cuda.Device().id, purpose)


def branched() -> Any:
    """The side stream, which now waits for what the current one has been given."""
    side = spare("side")
    side.wait_event(device.record_event())
    return side


@contextmanager
def on_the_side() -> Iterator[None]:
    with branched():
        yield
        device.wait()
    device.wait()


@cache
def _spare(*_: object) -> Any:
    return device.cupy.cuda.Stream(non_blocking=True)
