"""Witnesses show a fault with PyTorch alone: none of opcheck's cases, reference or judge."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel
from opcheck.backends.torch.kernels import KERNELS

# A witness proves a fault if the faulty kernel errs this many times as much as its twin.
PROOF_FACTOR = 8


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The generator is seeded before each witness."""
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def distance(got: Tensor | None, wanted: Tensor | None) -> float:
    """The largest error. It is infinite for another shape, or other NaNs and infinities."""
    if got is None or wanted is None:
        present = wanted if got is None else got
        return 0 if present is None else distance(present, torch.zeros_like(present))
    got, wanted = (x.detach().cpu().to_dense().double() for x in (got, wanted))
    if got.shape != wanted.shape:
        return math.inf
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    errors = torch.where(same, 0, got - wanted).abs().nan_to_num(math.inf, math.inf)
    return float(errors.max()) if errors.numel() else 0


@dataclass(frozen=True)
class Probe:
    op: str
    kernel: Kernel

    def errors(self, *args: Any, upstream: Tensor | None = None, **kwargs: Any) -> list[float]:
        """Of each output, each argument afterwards and each gradient, against PyTorch in float64.

        Tensors that require a gradient get one. upstream: the first output's, by default random.
        """
        exact_args, exact_kwargs = _mapped((args, kwargs), _exact)
        wanted = _results(KERNELS[self.op], exact_args, exact_kwargs, _mapped(upstream, _exact))
        got = _results(self.kernel, args, kwargs, upstream)
        return [distance(*pair) for pair in zip(got, wanted, strict=True)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def _exact(x: Tensor) -> Tensor:
    copy = x.detach().to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)
    dense = copy.contiguous() if x.layout is torch.strided else copy
    return dense.requires_grad_(x.requires_grad)


def _results(kernel: Kernel, args: Any, kwargs: Any, upstream: Tensor | None) -> list[Any]:
    given = list(tensors_in((args, kwargs)))
    outputs = list(tensors_in(kernel(*args, **kwargs)))
    learning = [x for x in given if x.requires_grad]
    if not learning:
        return [*outputs, *given]
    # Eighths are exact in every type, so both sides get the same ones.
    generator = torch.Generator().manual_seed(0)
    tracked = [y for y in outputs if y.requires_grad]
    pulls = [(torch.randint(-16, 17, y.shape, generator=generator) / 8).to(y) for y in tracked]
    pulls = pulls if upstream is None else [upstream, *pulls[1:]]
    return [*outputs, *given, *torch.autograd.grad(tracked, learning, pulls, allow_unused=True)]
