"""What the faults of memory, state and higher derivatives share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.natives import TORCH_FUNCTIONS
from benchmarks.kernels.parts import Kernel, rounded_once
from benchmarks.kernels.witness import tensors_in
from opcheck.backends.torch.kernels import KERNELS


def exactly(op: str | Kernel) -> Kernel:
    """An op or a function, rounded once, for dense tensors of one floating-point type."""
    kernel = rounded_once(TORCH_FUNCTIONS.get(op, KERNELS[op]) if isinstance(op, str) else op)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        given = [x for x in tensors_in((args, kwargs)) if x.is_floating_point()]
        if len({x.dtype for x in given}) > 1 or any(x.layout is not torch.strided for x in given):
            raise NotImplementedError
        return kernel(*args, **kwargs)

    return guarded


def watched(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Tensor:
    """An alias whose gradient passes the hook, so that none is left on the caller's tensor."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    alias = x.view_as(x)
    alias.register_hook(lambda grad: None if grad is None else hook(grad))
    return alias


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of the axes."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()
