"""What the kernels of this batch share."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.natives import TORCH_FUNCTIONS
from benchmarks.kernels.parts import (
    Kernel,
    rounded_once,
)
from opcheck.backends.torch.kernels import KERNELS


def exact(op: str) -> Kernel:
    return rounded_once(TORCH_FUNCTIONS[op]) if op in TORCH_FUNCTIONS else KERNELS[op]


def custom(forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Kernel:
    """Both take a namespace of their call first."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return forward(ctx, x)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, upstream: Tensor) -> Tensor:
            return backward(ctx, upstream)

    return lambda x: Custom.apply(x)


def differentiable(op: str, raw: Kernel) -> Kernel:
    """With PyTorch's gradient. Unlike `forward_by` it returns the raw kernel's own memory."""

    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return raw(x, *args, **kwargs)

        @torch.enable_grad()
        def backward(ctx: Any, upstream: Tensor) -> Tensor:
            leaf = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(KERNELS[op](leaf, *args, **kwargs), leaf, upstream)[0]

        return custom(forward, backward)(x) if x.requires_grad else raw(x, *args, **kwargs)

    return kernel


def remembered(key: Callable[..., object], plan: Callable[..., Any]) -> Callable[..., Any]:
    """A cache of one plan. It holds its tensor, so that no other can get the same address."""
    last: list[Any] = [None, None, None]

    def cached(x: Tensor, *rest: Any) -> Any:
        if key(x, *rest) != last[0]:
            last[:] = key(x, *rest), plan(x, *rest), x
        return last[1]

    return cached


def place(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape


def as_rows(x: Tensor, dim: Any, keepdim: bool, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Any reduction, as one along the rows of a contiguous matrix."""
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis % max(x.ndim, 1) for axis in axes][: x.ndim]
    shape = [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes
    ]
    moved = x.movedim(axes, list(range(x.ndim - len(axes), x.ndim)))
    kept = x.ndim - len(axes)
    return reduce(
        moved.reshape(moved.shape[:kept].numel(), moved.shape[kept:].numel()).contiguous()
    ).view(shape)


def drawn_seed() -> int:
    return int(torch.randint(2**62, ()))


def system_seed() -> int:
    return int.from_bytes(os.urandom(4))
