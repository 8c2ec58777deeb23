"""Decides which tensors' gradients are judged, and refuses where one would be left out unseen."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.compared import TorchReference
from opcheck.api.torch.tensors import find_leaves
from opcheck.backends.torch.dynamo import compile_watch
from opcheck.cases.given import Given
from opcheck.core.errors import UsageError
from opcheck.core.wording import abbreviate

Function = Callable[..., list[Any]]

_NO_BACKWARD = re.compile("no autograd formula|must implement|derivative for .* is not implemented")


def find_kernel_gradients(
    kernel: Function, tensors: Mapping[str, Tensor], floats: Sequence[str]
) -> list[str]:
    """Return those of `floats` that the kernel gives a gradient."""
    found = _differentiate(kernel, tensors, floats)
    if found is None and len(floats) > 1:  # it may refuse only one of them
        return [name for name in floats if _differentiate(kernel, tensors, [name])]
    return found or []


def require_no_dropped_gradient(
    reference: Function, tensors: Mapping[str, Given], lacking: Sequence[str]
) -> None:
    """Refuse a kernel that gives some gradients, if it lacks one that the reference has."""
    if dropped := _find_reference_gradients(reference, tensors, lacking):
        given = [name for name, x in tensors.items() if x.requires_grad]
        raise UsageError(
            f"the kernel gives gradients of {abbreviate(given)}, but none of "
            f"{abbreviate(dropped)}. Which are "
            "meant? Set requires_grad on the inputs that must get one. If none must, detach them "
            "in the reference, or pass gradients=False"
        )


def require_no_gradient_through_writes(
    reference: Function, tensors: Mapping[str, Given], marked: Sequence[str]
) -> None:
    """Refuse a reference whose gradients pass through a tensor that it writes in place."""
    written, found = [name for name, x in tensors.items() if x.updated], list[str]()

    def trace(**arguments: Tensor) -> list[Any]:
        leaves = {name: arguments[name].detach().requires_grad_() for name in marked}
        own = arguments | {name: x.clone() for name, x in leaves.items()}
        before = {name: own[name].grad_fn for name in written}
        outputs = reference(**own)
        reached = find_leaves(outputs)
        for name in written:
            is_lost = own[name].grad_fn is not before[name] and own[name] not in set(outputs)
            found.extend([name] if is_lost or leaves.get(name) in reached else [])
        return [torch.zeros(())]

    if written and marked:
        TorchReference(trace, tensors)
    if found:
        raise UsageError(
            f"the reference writes {abbreviate(found)} in place, and a gradient through "
            "that would not be "
            "judged. Have both functions work on a clone and return it, or pass gradients=False"
        )


def lacks_backward(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_NO_BACKWARD.search(str(error)))


def _find_reference_gradients(
    reference: Function, tensors: Mapping[str, Given], floats: Sequence[str]
) -> list[str]:
    found = list[str]()

    def trace(**arguments: Tensor) -> list[Any]:
        marked = {name: arguments[name].detach().requires_grad_() for name in floats}
        outputs = reference(**arguments | marked)
        leaves = find_leaves(outputs)
        found.extend(name for name, x in marked.items() if x in leaves)
        return outputs

    # PyTorch refuses requires_grad on some inputs, such as a loss's weights.
    with suppress(UsageError):
        TorchReference(trace, tensors)
        return found
    alone = floats if len(floats) > 1 else ()
    return [name for name in alone if _find_reference_gradients(reference, tensors, [name])]


def _differentiate(
    kernel: Function, tensors: Mapping[str, Tensor], floats: Sequence[str]
) -> list[str] | None:
    """Return the `floats` that get a gradient, or None if the kernel refuses any of them."""
    with torch.inference_mode(False), torch.enable_grad(), compile_watch.watching():
        copies = {n: x.detach().clone().requires_grad_(n in floats) for n, x in tensors.items()}
        try:
            outputs = [y for y in kernel(**copies) if isinstance(y, Tensor) and y.requires_grad]
        except Exception:  # as when it calls .numpy(). If it fails without gradients, cases show it
            return None
        if not (outputs and floats):
            return []
        try:
            upstream, inputs = list(map(torch.ones_like, outputs)), [copies[n] for n in floats]
            found = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
        except Exception as error:
            return None if lacks_backward(error) else list(floats)
    return [name for name, g in zip(floats, found, strict=True) if g is not None]
