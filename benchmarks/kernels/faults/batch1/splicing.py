"""Faults spliced into the result of a right kernel, which still vets every call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, forward_by, rounded_once

HALVES = (torch.float16, torch.bfloat16)


def exact(function: Kernel) -> Kernel:
    """`rounded_once`, clear of PyTorch's channels-last kernels."""

    def dense(x: Any) -> Any:
        return x.contiguous() if isinstance(x, Tensor) and x.ndim > 1 else x

    return rounded_once(
        lambda *args, **kwargs: function(
            *map(dense, args), **{name: dense(x) for name, x in kwargs.items()}
        )
    )


def spliced(faulty: bool, right: Kernel, change: Kernel) -> Kernel:
    """change: from the right result and the arguments, the faulty result."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        y = right(*args, **kwargs)
        return change(y, *args, **kwargs) if faulty else y

    return kernel


def joined(value: Tensor, graph: Tensor) -> Tensor:
    """The values of one tensor, with the gradients of another."""
    return forward_by(lambda: value, lambda: graph.to(value.dtype))()


def hooked(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """An alias whose gradient is changed on its way to the tensor."""
    alias = x.view_as(x)
    if alias.requires_grad:
        alias.register_hook(lambda g: None if g is None else change(g))
    return alias


def misread(x: Tensor) -> Tensor:
    """A dense tensor in any order of axes, read as if it were contiguous."""
    stored = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    return stored.reshape(x.shape) if stored.is_contiguous() else x


def per_axis(option: int | Sequence[int], rank: int) -> list[int]:
    values = [option] if isinstance(option, int) else list(option)
    return values * rank if len(values) == 1 else values


def learning(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to(dtype).requires_grad_()
