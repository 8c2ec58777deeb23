"""Decides which tensors' gradients are judged, and refuses where one would be left out unseen."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FlatFunction
from opcheck.api.torch.compared import TorchReference, ran_out_of_memory
from opcheck.api.torch.parameters import SharedState
from opcheck.api.torch.tensors import find_grad_leaves, is_differentiable, list_tensors
from opcheck.backends.torch.dynamo import compile_watch
from opcheck.cases.given import find_scales
from opcheck.core.dtypes import NARROW_DTYPES
from opcheck.core.errors import DoesNotFit, UsageError
from opcheck.core.wording import abbreviate
from opcheck.runner.integrity import forbid_stray_writes

_NO_BACKWARD = re.compile("no autograd formula|must implement|derivative for .* is not implemented")
_NO_GRADIENT_WARNING = (
    "the kernel gives no gradient of {}, so none is checked. Set requires_grad on the inputs that "
    "must get one, or pass gradients=False"
)


def choose_gradients(
    kernel: FlatFunction,
    reference: TorchReference,
    inputs: Mapping[str, Tensor],
    state: SharedState,
) -> dict[str, str]:
    """Mark the reference's inputs whose gradients are judged, and return what is left out.

    They are the inputs with requires_grad, or with none such, all that the kernel gives a gradient.
    """
    given = reference.tensors
    marked = [name for name, x in inputs.items() if x.requires_grad]
    if narrow := [n for n in (*marked, *state.with_gradients) if given[n].dtype in NARROW_DTYPES]:
        raise UsageError(
            f"{abbreviate(narrow)} has requires_grad, but the gradient of a float8 tensor cannot "
            "be judged. Call requires_grad_(False) on it, or cast it inside the functions"
        )
    _require_no_gradient_through_writes(reference, [*marked, *state.with_gradients])
    given |= {name: replace(given[name], requires_grad=True) for name in marked}
    floats = [name for name in inputs if given[name].is_float and not given[name].updated]
    if marked or not floats:
        return {}
    scales = [name for name in find_scales(given) if name in floats and reference.has_products]
    left_out = {f"gradients of {', '.join(scales)}": "scales need requires_grad"} if scales else {}
    if not (floats := [name for name in floats if name not in scales]):
        return left_out
    tensors = {**inputs, **state.tensors}
    offered = find_kernel_gradients(kernel, tensors, [*floats, *state.with_gradients])
    given |= {name: replace(given[name], requires_grad=True) for name in floats if name in offered}
    absent = [name for name in floats if name not in offered]
    if not absent:
        return left_out
    if offered and (dropped := _find_reference_gradients(reference, absent)):
        judged = [name for name, x in given.items() if x.requires_grad]
        raise UsageError(
            f"the kernel gives gradients of {abbreviate(judged)}, but none of "
            f"{abbreviate(dropped)}. Which are meant? Set requires_grad on the inputs that must "
            "get one. If none must, detach them in the reference, or pass gradients=False"
        )
    if not (offered or state.with_gradients):
        warnings.warn(_NO_GRADIENT_WARNING.format(", ".join(absent)), stacklevel=3)
    return left_out | {f"gradients of {', '.join(absent)}": "the kernel gives none"}


@forbid_stray_writes()
def find_kernel_gradients(
    kernel: FlatFunction, tensors: Mapping[str, Tensor], floats: Sequence[str]
) -> list[str]:
    """Return those of `floats` that the kernel gives a gradient."""
    found = _differentiate(kernel, tensors, floats)
    if found is None and len(floats) > 1:  # it may refuse only one of them
        return [name for name in floats if _differentiate(kernel, tensors, [name])]
    return found or []


def lacks_backward(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_NO_BACKWARD.search(str(error)))


def _require_no_gradient_through_writes(reference: TorchReference, marked: Sequence[str]) -> None:
    """Refuse a reference whose gradients pass through a parameter or buffer that it writes."""
    written = [name for name, x in reference.tensors.items() if x.updated and x.is_captured]
    found = list[str]()

    def trace(**arguments: Tensor) -> list[Any]:
        leaves = {name: arguments[name].detach().requires_grad_() for name in marked}
        arguments |= {name: x.clone() for name, x in leaves.items()}
        before = {name: arguments[name].grad_fn for name in written}
        outputs = reference.function(**arguments)
        reached = find_grad_leaves(outputs)
        for name in written:
            x = arguments[name]
            is_lost = x.grad_fn is not before[name] and x not in set(outputs)
            if is_lost or leaves.get(name) in reached:
                found.append(name)
        return [torch.zeros(())]

    if written and marked:
        TorchReference(trace, reference.tensors, reference.device, is_probe=True)
    if found:
        raise UsageError(
            f"the reference writes {abbreviate(found)} in place, and a gradient through that would "
            "not be judged. Have both functions work on a clone and return it, or pass "
            "gradients=False"
        )


def _find_reference_gradients(reference: TorchReference, floats: Sequence[str]) -> list[str]:
    found = list[str]()

    def trace(**arguments: Tensor) -> list[Any]:
        marked = {name: arguments[name].detach().requires_grad_() for name in floats}
        outputs = reference.function(**arguments | marked)
        leaves = find_grad_leaves(outputs)
        found.extend(name for name, x in marked.items() if x in leaves)
        return outputs

    # PyTorch refuses requires_grad on some inputs, such as a loss's weights.
    try:
        TorchReference(trace, reference.tensors, reference.device, is_probe=True)
    except DoesNotFit:
        raise
    except UsageError:
        alone = floats if len(floats) > 1 else ()
        return [name for name in alone if _find_reference_gradients(reference, [name])]
    return found


def _differentiate(
    kernel: FlatFunction, tensors: Mapping[str, Tensor], floats: Sequence[str]
) -> list[str] | None:
    """Return the `floats` that get a gradient, or None if the kernel refuses any of them."""
    with torch.inference_mode(False), torch.enable_grad(), compile_watch.watching():
        copies = {n: x.detach().clone().requires_grad_(n in floats) for n, x in tensors.items()}
        try:
            returned = list_tensors(kernel(**copies))
            outputs = [y for y in returned if y.requires_grad and is_differentiable(y)]
        except Exception as error:
            # As when it calls .numpy(). If it fails without gradients, the cases show that.
            return list(floats) if ran_out_of_memory(error) else None
        if not (outputs and floats):
            return []
        try:
            upstream, inputs = list(map(torch.ones_like, outputs)), [copies[n] for n in floats]
            found = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
        except Exception as error:
            return None if lacks_backward(error) else list(floats)
    return [name for name, g in zip(floats, found, strict=True) if g is not None]
