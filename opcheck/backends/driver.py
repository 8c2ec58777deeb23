"""What opcheck asks of NVIDIA's driver itself."""

import ctypes
from contextlib import suppress
from functools import cache

from opcheck.gpus import cuda_version as cuda_version
from opcheck.gpus import load_driver

_BLOCKING_SYNC = 4
# After its time, a hold-up lasts so many of this process's time slices, with a pause after each.
_TURNS, _PAUSE = 3, 0.001


def hold_up(stream: int, seconds: float) -> None:
    """The driver sleeps on the host. A spinning kernel would take the card from other workers.

    On a shared card, a sleep alone can end before any other stream of this process has had its
    turn. A fill needs a turn too, so the fills between the sleeps keep the stream behind those.
    """
    handle, context = ctypes.c_void_p(stream), ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    word, sleep = _scratch_word(context.value), ctypes.CDLL(None).usleep
    for pause in (seconds, *[_PAUSE] * _TURNS):
        _call("cuMemsetD32Async", word, 0, ctypes.c_size_t(1), handle)
        _call("cuLaunchHostFunc", handle, sleep, ctypes.c_void_p(int(pause * 1e6)))


def sleep_while_waiting(device: int) -> None:
    """By default the driver spins, and on a shared card most waits last for others' time slices."""
    with suppress(NotImplementedError):
        _driver().cuDevicePrimaryCtxSetFlags_v2(device, _BLOCKING_SYNC)


@cache
def _scratch_word(context: int | None) -> ctypes.c_void_p:
    """One for each context, which must be the current one."""
    address = ctypes.c_void_p()
    _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(4))
    return address


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}")


def _driver() -> ctypes.CDLL:
    try:
        return load_driver()
    except OSError:
        raise NotImplementedError("holding up a stream needs NVIDIA's driver") from None
