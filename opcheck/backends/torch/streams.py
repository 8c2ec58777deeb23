"""Keeps CUDA streams waiting or busy, and times them."""

from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter

import torch
from torch import Tensor

from opcheck.backends import driver
from opcheck.backends.timing import measure_median_seconds

# A product of this size takes a large card a few hundred microseconds.
_LOAD_SIZE, _LOAD_PRODUCTS = 2048, 3


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    if device.type != "cuda":
        raise NotImplementedError(f"opcheck drives only CUDA's streams, and not {device.type}'s")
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


def seconds_on(device: torch.device, run: Callable[[], object]) -> float:
    if device.type == "cpu":
        return measure_median_seconds(run, perf_counter, lambda start, end: end - start)

    def now() -> torch.Event:
        event = torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
        return event

    def between(start: torch.Event, end: torch.Event) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return measure_median_seconds(run, now, between)
