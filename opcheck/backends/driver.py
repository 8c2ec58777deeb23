"""What opcheck asks of NVIDIA's driver itself."""

import ctypes
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from uuid import UUID

from opcheck.core.gpus import load_driver

# Set in a process that runs under compute-sanitizer.
SANITIZER_VARIABLE = "OPCHECK_UNDER_SANITIZER"
GIB = 2**30
# Device memory that is left to the other workers on a card.
HEADROOM = 4 * GIB
_BLOCKING_SYNC = 4
# After its time, a hold-up lasts so many of this process's time slices, with a pause after each.
_TURNS, _PAUSE = 3, 0.001
_MULTIPROCESSORS, _THREADS_PER_MULTIPROCESSOR = 16, 39
# A context holds a stack for each thread that the card can run at once, and the driver's own data.
_STACK_BYTES, CONTEXT_BYTES = 2**10, 2**28


class CardMemory(NamedTuple):
    """A card's memory in bytes. context: what a process takes before it allocates anything."""

    free: int
    context: int


def measure_cards() -> dict[str, CardMemory]:
    """Return the memory of each visible card by its UUID, in CUDA's order. Starts the driver."""
    count, cards = ctypes.c_int(), {}
    _call("cuInit", 0)
    _call("cuDeviceGetCount", ctypes.byref(count))
    for device in range(count.value):
        threads = _read_attribute(device, _MULTIPROCESSORS)
        threads *= _read_attribute(device, _THREADS_PER_MULTIPROCESSOR)
        context = CONTEXT_BYTES + threads * _STACK_BYTES
        cards[read_uuid(device)] = CardMemory(_measure_free(device), context)
    return cards


def read_uuid(device: int) -> str:
    """Return a card's UUID, as PyTorch writes it. The driver must have been started."""
    uuid = ctypes.create_string_buffer(16)
    _call("cuDeviceGetUuid", uuid, device)
    return str(UUID(bytes=uuid.raw))


def hold_up(stream: int, seconds: float) -> None:
    """Stall a stream by a sleep on the host. A spinning kernel would take the card from others.

    On a shared card, a sleep alone can end before any other stream of this process has had its
    turn. A fill needs a turn too, so the fills between the sleeps keep the stream behind those.
    """
    handle, context = ctypes.c_void_p(stream), ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    word, sleep = _get_scratch_word(context.value), ctypes.CDLL(None).usleep
    for pause in (seconds, *[_PAUSE] * _TURNS):
        _call("cuMemsetD32Async", word, 0, ctypes.c_size_t(1), handle)
        _call("cuLaunchHostFunc", handle, sleep, ctypes.c_void_p(int(pause * 1e6)))


def sleep_while_waiting(device: int) -> None:
    """Make waits block. By default they spin, on a shared card for others' whole time slices."""
    with suppress(NotImplementedError):
        _get_driver().cuDevicePrimaryCtxSetFlags_v2(device, _BLOCKING_SYNC)


def _read_attribute(device: int, attribute: int) -> int:
    value = ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.byref(value), attribute, device)
    return value.value


def _measure_free(device: int) -> int:
    """Return a card's free bytes, or 0 if this process cannot even get a context on it."""
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if _get_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return 0
    _call("cuCtxPushCurrent_v2", context)
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    _call("cuDevicePrimaryCtxRelease_v2", device)
    return free.value


@cache
def _get_scratch_word(context: int | None) -> ctypes.c_void_p:
    """Return four bytes of device memory in this context, which must be the current one."""
    address = ctypes.c_void_p()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(4))
    return address


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_get_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}")


def _get_driver() -> ctypes.CDLL:
    try:
        return load_driver()
    except OSError:
        raise NotImplementedError("holding up a stream needs NVIDIA's driver") from None
