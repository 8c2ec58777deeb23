"""What sound and faulty kernels are built from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]


def rounded_once(function: Kernel) -> Kernel:
    """The function computed in float64, with its results and its state rounded once."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        pairs: list[tuple[Tensor, Tensor]] = []

        def widen(value: Any) -> Any:
            if isinstance(value, list):
                return [widen(item) for item in value]
            if isinstance(value, Tensor) and value.is_floating_point():
                pairs.append((value, value.double()))
                return pairs[-1][1]
            return value

        wide_args = [widen(value) for value in args]
        result = function(*wide_args, **{name: widen(value) for name, value in kwargs.items()})
        for narrow, wide in pairs:
            if not torch.equal(narrow.double().nan_to_num(), wide.nan_to_num()):
                narrow.data.copy_(wide.data)

        def rounded(y: Tensor) -> Tensor:
            return y.to(pairs[0][0].dtype) if pairs and y.is_floating_point() else y

        return tuple(map(rounded, result)) if isinstance(result, tuple) else rounded(result)

    return kernel


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def in_float32(function: Kernel) -> Kernel:
    """As a fused kernel computes: 16-bit data in float32, rounded at the end."""
    return lambda x, *args, **kwargs: function(wide(x), *args, **kwargs).to(x.dtype)


def with_gradient(kernel: Kernel, change: Callable[[Tensor], Tensor]) -> Kernel:
    """The kernel, with the gradient of its first floating-point tensor changed."""

    def changed(*args: Any, **kwargs: Any) -> Any:
        given = (a for value in args for a in (value if isinstance(value, list) else [value]))
        learning = (a for a in given if isinstance(a, Tensor) and a.requires_grad)
        if (first := next(learning, None)) is not None:
            first.register_hook(change)
        return kernel(*args, **kwargs)

    return changed


def one_percent_off(kernel: Kernel) -> Kernel:
    return with_gradient(kernel, lambda gradient: gradient * 1.01)


def forward_by(value: Callable[..., Tensor], graph: Kernel) -> Kernel:
    """A kernel with the values of one function and the gradients of another."""

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        y = graph(*args, **kwargs).clone()
        with torch.no_grad():
            y.data.copy_(value(*args, **kwargs))
        return y

    return kernel
