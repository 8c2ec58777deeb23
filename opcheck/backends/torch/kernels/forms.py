"""PyTorch's own `out=` and in-place kernels, found by the name of the op."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel

# In place, these change the shape and write nothing.
_RESHAPES = ("squeeze", "unsqueeze")
_OWNERS = {
    "torch": torch,
    "torch.linalg": torch.linalg,
    "torch._C._nn": torch._C._nn,
    "torch.Tensor": Tensor,
}


@dataclass(frozen=True)
class Native:
    """A function of PyTorch, which declines the arguments for which it has no overload."""

    path: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = attrgetter(self.path.removeprefix("torch."))(torch)
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            reason = f"PyTorch has no such form: {error}"
            raise NotImplementedError(reason.splitlines()[0]) from None


def _find_native(name: str) -> Native | None:
    return next((Native(f"{path}.{name}") for path, o in _OWNERS.items() if hasattr(o, name)), None)


def _dot(input: Tensor, other: Tensor, *, out: Tensor) -> Tensor:
    if not input.ndim == other.ndim == 1:
        raise NotImplementedError("PyTorch's dot takes only vectors")
    return torch.dot(input, other, out=out)


def _mse_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Any = None, out: Tensor
) -> Any:
    if weight is not None:
        raise NotImplementedError("PyTorch's mse_loss takes no weight beside out=")
    code = ("none", "mean", "sum").index(reduction)
    return torch.ops.aten.mse_loss.out(input, target, code, out=out)


def _adaptive_max_pool(
    name: str, input: Tensor, output_size: Any, return_indices: bool = False, *, out: Any
) -> Any:
    if isinstance(output_size, tuple | list) and None in output_size:
        raise NotImplementedError("PyTorch's adaptive pooling takes no size of None beside out=")
    if not return_indices:
        out = out, torch.empty(out.shape, dtype=torch.int64, device=out.device)
    return getattr(torch._C._nn, name)(input, output_size, out=tuple(out))


# The ops whose `out=` kernel takes other arguments than they do.
_ADAPTED: dict[str, Kernel] = {
    "dot": _dot,
    "mse_loss": _mse_loss,
    **{n: partial(_adaptive_max_pool, n) for n in ("adaptive_max_pool2d", "adaptive_max_pool3d")},
}


def _has_out_kernel(name: str) -> bool:
    """False also for a generated overload, which only copies the result of the usual kernel."""
    packet = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"linalg_{name}", None)
    overloads = [getattr(packet, key) for key in packet.overloads()] if packet else []
    return any(
        torch.Tag.generated not in each.tags and any(a.is_out for a in each._schema.arguments)
        for each in overloads
    )


def list_out_kernels(ops: Iterable[str]) -> dict[str, Kernel]:
    found = {op: _find_native(op) for op in ops}
    return {op: _ADAPTED.get(op, own) for op, own in found.items() if own and _has_out_kernel(op)}


def list_inplace_kernels(ops: Iterable[str]) -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {}
    for op in ops:
        function = getattr(F, op, None)
        if inspect.isfunction(function) and "inplace" in inspect.signature(function).parameters:
            kernels[op] = partial(function, inplace=True)
        elif (native := _find_native(f"{op}_")) and op not in _RESHAPES:
            kernels[op] = native
    return kernels
