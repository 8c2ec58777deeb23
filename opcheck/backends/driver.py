"""What opcheck asks of NVIDIA's driver itself. As a script, it counts the visible GPUs."""

import ctypes
from contextlib import suppress
from functools import cache

_BLOCKING_SYNC = 4


def hold_up(stream: int, seconds: float) -> None:
    """The driver sleeps on the host. A spinning kernel would take the card from other workers."""
    sleep, microseconds = ctypes.CDLL(None).usleep, ctypes.c_void_p(int(seconds * 1e6))
    if code := _driver().cuLaunchHostFunc(ctypes.c_void_p(stream), sleep, microseconds):
        raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {code}")


def sleep_while_waiting(device: int) -> None:
    """By default the driver spins, and on a shared card most waits last for others' time slices."""
    with suppress(NotImplementedError):
        _driver().cuDevicePrimaryCtxSetFlags_v2(device, _BLOCKING_SYNC)


def cuda_version() -> str | None:
    """The newest that the driver can run, or None without a driver."""
    version = ctypes.c_int()
    with suppress(NotImplementedError):
        _driver().cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NotImplementedError("holding up a stream needs NVIDIA's driver") from None


if __name__ == "__main__":
    count = ctypes.c_int()
    _driver().cuInit(0)
    _driver().cuDeviceGetCount(ctypes.byref(count))
    print(count.value)
