"""Random masks from a counter-based generator, whose state lives on the device."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from opcheck.backends.cupy import device
from opcheck.backends.cupy.arrays import copy, fill
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.formulas import assign
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.core.arrays import Shape

_ELEMENTS_PER_THREAD = 4


def seed(number: int) -> None:
    _reset(_get_state(), number)


def draw_mask(shape: Shape, rate: float) -> Tensor:
    """Draw a mask in which each element is false with the probability `rate`."""
    mask, state = empty(shape, "bool"), _get_state()
    threads = -(-mask.size // _ELEMENTS_PER_THREAD)
    source = Source("random.cu", "draw_mask")
    device.launch_each(source, threads, mask, state, mask.size, round(rate * 2**32))
    assign("draws = before + 1", {"draws": state[1]}, before=state[1])
    return mask


@contextmanager
def fork_state() -> Iterator[None]:
    """Restore the generator's state on exit, so that the same masks are drawn again."""
    before = copy(empty((2,), "int64"), _get_state())
    try:
        yield
    finally:
        copy(_get_state(), before)


@cache
def _get_state() -> Tensor:
    """Return the two numbers on the device: the seed, and how many masks have been drawn."""
    with device.use_allocator(device.allocate_from_pool):
        return _reset(empty((2,), "int64"), secrets.randbits(63))


def _reset(state: Tensor, number: int) -> Tensor:
    fill(state[0], number)
    fill(state[1], 0)
    return state
