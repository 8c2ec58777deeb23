"""Witnesses of faults of memory, state, streams and repeatability, on either device."""

from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.kernels.parts import (
    Kernel,
)
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels import KERNELS

_BAND = 64
# About a fifth of a second, far longer than the host needs to launch a kernel.
_CYCLES = 4 * 10**8


class _Poisoned(TorchFunctionMode):
    """New tensors are full of NaN, and lie between two bands of it."""

    def __init__(self) -> None:
        super().__init__()
        self.bands: list[Tensor] = []

    def __torch_function__(
        self, func: Kernel, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        y = func(*args, **(kwargs or {}))
        if func not in (torch.empty, torch.empty_like):
            return y
        memory = y.new_full((y.numel() + 2 * _BAND,), nan)
        self.bands += [memory[:_BAND], memory[-_BAND:]]
        return memory[_BAND:-_BAND].view(y.shape)


def in_poison(probe: Probe, device: str = "cpu") -> list[float]:
    """The output's error, and how many elements beside it were written."""
    x = torch.tensor([1.0, -2, 3, -4, 5], device=device)
    with _Poisoned() as poisoned:
        y = probe.kernel(x)
    written = sum(int((~band.isnan()).sum()) for band in poisoned.bands)
    return [distance(y, KERNELS[probe.op](x)), written]


def _gradient(kernel: Kernel, upstream: Tensor) -> Tensor:
    x = torch.ones_like(upstream, requires_grad=True)
    return torch.autograd.grad(kernel(x), x, upstream)[0]


def upstream_afterwards(probe: Probe, device: str = "cpu") -> float:
    upstream = randn(8).to(device)
    before = upstream.clone()
    _gradient(probe.kernel, upstream)
    return distance(upstream, before)


def held(probe: Probe, device: str = "cpu", backward: bool = False) -> float:
    """How far a later call moves an output, or a gradient."""
    run = partial(_gradient, probe.kernel) if backward else probe.kernel
    result = run(randn(8).to(device))
    before = result.clone()
    run(randn(8).to(device))
    return distance(result, before)


def interleaved(probe: Probe, device: str = "cpu") -> list[float]:
    """Another call comes between the forward and the backward pass."""

    def twice(x: Tensor) -> Tensor:
        y = probe.kernel(x)
        probe.kernel(x + 1)
        return y

    return Probe(probe.op, twice).errors(randn(8).to(device).requires_grad_())


def repeated(probe: Probe, device: str = "cpu") -> float:
    """How far the sums of many long rows vary from run to run."""
    x = randn(1024, 4096).to(device)
    first = probe.kernel(x, 1)
    return max(distance(probe.kernel(x, 1), first) for _ in range(5))


def reseeded(probe: Probe, device: str = "cpu") -> float:
    x = torch.ones(256, device=device)
    torch.manual_seed(1)
    first = probe.kernel(x)
    torch.manual_seed(1)
    return distance(probe.kernel(x), first)


def same_mask_twice(probe: Probe, device: str = "cpu") -> float:
    x = torch.ones(256, device=device)
    return float(torch.equal(probe.kernel(x), probe.kernel(x)))


def hold_up(stream: torch.cuda.Stream) -> None:
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_CYCLES)


def _negates_on_side_stream(run: Kernel, is_input_late: bool) -> list[float]:
    side, errors = torch.cuda.Stream(), []
    # The first round loads code and allocates, which may make the streams wait for each other.
    for _ in range(3):
        x = randn(256).cuda()
        given = torch.zeros_like(x)
        torch.cuda.synchronize()
        hold_up(side if is_input_late else torch.cuda.default_stream())
        with torch.cuda.stream(side):
            y = run(given.copy_(x)).clone()
        torch.cuda.synchronize()
        errors.append(distance(y, -x))
    return errors


def late_input(probe: Probe) -> list[float]:
    return _negates_on_side_stream(probe.kernel, is_input_late=True)


def late_upstream(probe: Probe) -> list[float]:
    return _negates_on_side_stream(partial(_gradient, probe.kernel), is_input_late=True)


def late_default_stream(probe: Probe) -> list[float]:
    return _negates_on_side_stream(probe.kernel, is_input_late=False)
