"""Faults written as a detour round one sound call, which the twin makes directly."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import signature
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from benchmarks.kernels.fault import Fault, Kind, Witness
from benchmarks.kernels.parts import Kernel, rounded_once
from opcheck.backends.torch.kernels import KERNELS

Call = SimpleNamespace
# From the sound call, whose arguments may be replaced by name, and from those arguments.
Detour = Callable[[Kernel, Call], Any]

WIDE = ("float64", "float32")
NARROW = ("float16", "bfloat16")
# KERNELS takes these options by name only.
_SPELLED_OUT: dict[str, Kernel] = {
    "clip_grad_norm": lambda grads, max_norm, norm_type=2.0, error_if_nonfinite=False: None
}


def detour(
    op: str,
    kind: Kind,
    witness: Witness,
    twin: Callable[[Kernel], Kernel] = rounded_once,
    **details: Any,
) -> Callable[[Detour], Fault]:
    """twin: makes the sound kernel from PyTorch's."""
    sound, parameters = twin(KERNELS[op]), signature(_SPELLED_OUT.get(op, KERNELS[op]))

    def plant(mistake: Detour) -> Fault:
        def kernel(faulty: bool, *args: Any, **kwargs: Any) -> Any:
            bound = parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            named = dict(bound.arguments)
            named |= named.pop("given", {})  # the optimizers' hyperparameters
            run = partial(sound, **named)
            return mistake(run, Call(**named)) if faulty else run()

        return Fault(
            op, kind, wraps(mistake)(lambda faulty: partial(kernel, faulty)), witness, **details
        )

    return plant


def as_it_is(kernel: Kernel) -> Kernel:
    """The twin for sparse tensors, which `rounded_once` does not take."""
    return kernel


def in_memory_order(x: Tensor) -> Tensor:
    """A permuted tensor, misread as contiguous. One with gaps or overlaps is read rightly."""
    stored = x.permute(sorted(range(x.ndim), key=lambda axis: -x.stride(axis)))
    return stored.view(x.shape) if stored.is_contiguous() and not x.is_contiguous() else x


def scaled_gradient(x: Tensor, factor: Tensor | float) -> Tensor:
    """The same values, through which the gradient passes scaled."""
    alias = x.view_as(x)
    if alias.requires_grad:
        alias.register_hook(lambda g: g if g is None else (g.double() * factor).to(g.dtype))
    return alias
