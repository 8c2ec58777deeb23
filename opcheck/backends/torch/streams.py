"""Keeps CUDA streams waiting or busy."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from opcheck.backends import driver

# A product of this size takes a large card a few hundred microseconds.
_LOAD_SIZE, _LOAD_PRODUCTS = 2048, 3


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def hold_up(stream: torch.cuda.Stream, seconds: float) -> None:
    with torch.cuda.device(stream.device):
        driver.hold_up(stream.cuda_stream, seconds)


def produce_slowly(tensors: Sequence[Tensor], stream: torch.cuda.Stream, seconds: float) -> None:
    tensors = [tensor for tensor in tensors if tensor.device == stream.device]
    real = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    wait_for(stream)
    hold_up(stream, seconds)
    for tensor, values in zip(tensors, real, strict=True):
        tensor.copy_(values)


def keep_busy(device: torch.device) -> None:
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
