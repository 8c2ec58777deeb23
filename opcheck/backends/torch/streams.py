"""Keeps CUDA streams waiting or busy."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

# A product of this size takes a large card a few hundred microseconds.
_LOAD_SIZE, _LOAD_PRODUCTS = 2048, 3
_BLOCKING_SYNC = 4


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def hold_up(stream: torch.cuda.Stream, seconds: float) -> None:
    """The driver sleeps on the host. A spinning kernel would take the card from other workers."""
    sleep, microseconds = ctypes.CDLL(None).usleep, ctypes.c_void_p(int(seconds * 1e6))
    with torch.cuda.device(stream.device):
        code = _driver().cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), sleep, microseconds)
    if code:
        raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {code}")


def produce_slowly(tensors: Sequence[Tensor], stream: torch.cuda.Stream, seconds: float) -> None:
    """Until the stream gets that far, the tensors hold NaN, or zero if they are integers."""
    tensors = [tensor for tensor in tensors if tensor.device == stream.device]
    real = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    wait_for(stream)
    hold_up(stream, seconds)
    for tensor, values in zip(tensors, real, strict=True):
        tensor.copy_(values)


def keep_busy(device: torch.device) -> None:
    """From the moment at which the current stream's next kernel can start."""
    side = side_stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        x = torch.ones(_LOAD_SIZE, _LOAD_SIZE, dtype=torch.float64, device=device)
        for _ in range(_LOAD_PRODUCTS):
            torch.mm(x, x)


def wait_for(stream: torch.cuda.Stream) -> None:
    """Unlike synchronize, this leaves the core to other workers."""
    done = torch.cuda.Event(blocking=True)
    done.record(stream)
    done.synchronize()


def sleep_while_waiting(device: torch.device) -> None:
    """By default the driver spins, and on a shared card most waits last for others' time slices."""
    with suppress(NotImplementedError):
        _driver().cuDevicePrimaryCtxSetFlags_v2(device.index, _BLOCKING_SYNC)


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NotImplementedError("holding up a stream needs NVIDIA's driver") from None
