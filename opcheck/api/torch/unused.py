"""Finds the elements of a call's inputs that the reference's answer does not depend on."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opcheck.api.torch.arguments import FlatFunction
from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.dry_runs import DryRunner
from opcheck.core.case import Arguments


def guess_unused(
    reference: TorchReference, arguments: Arguments, dtype: str, names: Sequence[str]
) -> dict[str, Tensor]:
    """Mark, in each of these inputs, the elements that a NaN upstream gradient does not reach.

    It is a guess, since a ReLU stops that gradient too. Raises if there is no backward pass.
    """
    trace = partial(_trace, reference.function, names, reference.first_run.written)
    run = DryRunner(trace, reference.device).run(arguments, dtype, keeps_values=True)
    return {name: run.values[index] == 0 for index, name in enumerate(names)}


def _trace(
    function: FlatFunction, names: Sequence[str], written: Sequence[str], /, **arguments: Any
) -> list[Tensor]:
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    copies = {name: x.clone() for name, x in leaves.items()}
    with _KeepGradients():
        outputs = function(**arguments | copies)
    seeds = {y: torch.full_like(y, torch.nan) for y in outputs if y.requires_grad}
    for name in copies.keys() & written:  # what the call leaves as it was is no part of the answer
        seeds[copies[name]] = torch.where(copies[name] == leaves[name], 0, copies[name] * torch.nan)
    with torch.autograd.set_multithreading_enabled(False):
        ends, upstream = list(seeds), [seed.detach() for seed in seeds.values()]
        return list(torch.autograd.grad(ends, [*leaves.values()], upstream, materialize_grads=True))


class _KeepGradients(TorchFunctionMode):
    """Ignores what stops gradients in the references of inference kernels, and changes no value.

    That is `torch.no_grad`, `detach`, and a view as the tensor's own dtype.
    """

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_own_view = func is Tensor.view and len(args) == 2 and args[1] is args[0].dtype
        if is_own_view or func in (Tensor.detach, torch.detach):
            return args[0].view_as(args[0])
        return None if func is torch._C._set_grad_enabled else func(*args, **kwargs or {})
