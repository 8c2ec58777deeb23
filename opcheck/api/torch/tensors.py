"""Inspects and copies the user's tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from opcheck.cases.given import Given
from opcheck.core.arrays import LARGE_ELEMENTS, split_into_pieces, to_host
from opcheck.core.dtypes import ALL_DTYPES
from opcheck.core.errors import UsageError
from opcheck.core.torch.array import TorchDevice, wrap
from opcheck.reference.frontends.aten.operation import dtype_name
from opcheck.reference.frontends.aten.shadow_storage import PAIRS

# An offset matters only for its alignment.
_ALIGNMENT_BYTES = 256
# A case holds a view's gaps too. The narrowest slices of fused projections stay within the ratio.
_MAX_SPAN, _MAX_SPAN_RATIO = 2**26, 256
_CPU = torch.device("cpu")


def make_given(name: str, x: Tensor, device: torch.device) -> Given:
    """Make an operand with a tensor's values, strides and alignment.

    A small tensor is copied to the host. A large one is not copied, and must stay as it is.
    """
    dtype = dtype_name(x.dtype)
    if type(x) not in (Tensor, nn.Parameter) and not _is_plain_parameter(x):
        raise UsageError(
            f"{name} is a {type(x).__name__}, a subclass of Tensor, but cases are made of plain "
            "tensors. Pass the plain tensors that it holds, and build it inside the functions"
        )
    if x.is_complex() and is_dense(x):  # a complex input has been viewed as pairs by now
        raise UsageError(
            f"{name} is a complex parameter. Pass it as an input, or keep it as real pairs and "
            "call torch.view_as_complex in forward"
        )
    if dtype not in ALL_DTYPES or not is_dense(x) or x.is_meta:
        raise UsageError(
            f"{name} must be a dense tensor with data, of one of {', '.join(ALL_DTYPES)}"
        )
    if x.device not in (device, _CPU):
        raise UsageError(f"{name} is on {x.device}, and others on {device}. Use one device")
    if _exceeds_float64(x):
        raise UsageError(f"{name} holds whole numbers past 2**53, which the reference would round")
    offset = int(x.storage_offset()) % (_ALIGNMENT_BYTES // x.itemsize)
    is_contiguous = not x.numel() or (x.is_contiguous() and not offset)
    limit = max(_MAX_SPAN, _MAX_SPAN_RATIO * x.numel())
    if not is_contiguous and _find_last_offset(x) > limit:
        raise UsageError(f"{name} is a view that spans over {limit:,} elements. Pass a clone")
    origin = TorchDevice(x.device if x.is_cuda else _CPU)
    values = wrap(x.detach().as_subclass(Tensor).resolve_neg())
    return Given.from_array(
        origin.put(values) if x.numel() > LARGE_ELEMENTS else to_host(values).copy(),
        origin=origin,
        geometry=None if is_contiguous else (tuple(x.stride()), offset),
        requires_grad=x.requires_grad and is_differentiable(x),
        on_host=x.device != device,
    )


def _is_plain_parameter(x: Tensor) -> bool:
    """True for a subclass of `Parameter` that changes no operation."""
    hooks = ("__torch_function__", "__torch_dispatch__")
    is_plain = all(getattr(type(x), name) is getattr(nn.Parameter, name) for name in hooks)
    return issubclass(type(x), nn.Parameter) and is_plain


def is_differentiable(x: Tensor) -> bool:
    """True for a real float of 16 bits or more. A narrower one holds codes."""
    return x.is_floating_point() and x.itemsize > 1


def list_tensors(nested: object) -> list[Tensor]:
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor)]


def find_device(tensors: Iterable[Tensor]) -> torch.device:
    return next((x.device for x in tensors if x.device.type != "cpu"), _CPU)


def can_be_operand(x: Tensor) -> bool:
    """True if a case can hold a tensor of this kind."""
    return is_plain(x) and dtype_name(x.dtype) in ALL_DTYPES and not _exceeds_float64(x)


def _exceeds_float64(x: Tensor) -> bool:
    """True if the tensor holds whole numbers that float64 would round."""
    if x.dtype is not torch.int64 or not x.numel():
        return False
    return max(-int(x.min()), int(x.max())) > 2**53


def _choose_work_device(x: Tensor) -> torch.device:
    """Return the CUDA device of a large tensor. Any other is worked on by the CPU."""
    return x.device if x.numel() > LARGE_ELEMENTS and x.is_cuda else _CPU


def is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


def imitate(copy: Tensor, original: Tensor) -> Tensor:
    """Give a copy the attributes that libraries keep on a weight, and make it a Parameter."""
    vars(copy).update(vars(original))
    if isinstance(original, nn.Parameter):
        vars(copy)["_is_param"] = True
    return copy


def is_plain(x: Tensor) -> bool:
    """True for a dense tensor with data, of no subclass but `Parameter`."""
    return type(x) in (Tensor, nn.Parameter) and is_dense(x) and not (x.is_meta or x.is_quantized)


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """True if both are the very same elements."""
    if a.untyped_storage() is not b.untyped_storage():
        return False
    return (a.storage_offset(), a.shape, a.stride()) == (b.storage_offset(), b.shape, b.stride())


def is_uniform(x: Tensor) -> bool:
    """True for weights such as a norm's ones and zeros, on which a wrong index does no harm."""
    if not (is_plain(x) and is_differentiable(x) and x.numel()):
        return False
    least, most = x.detach().min().item(), x.detach().max().item()
    return least == most and abs(most) < torch.inf and (x.numel() > 1 or most in (0, 1))


def vary_uniform(x: Tensor, seed: int) -> Tensor:
    """Return values near those of a uniform tensor. Every fourth element keeps its own."""
    device = _choose_work_device(x)
    generator = torch.Generator(device).manual_seed(seed)
    steps = torch.empty(x.shape, dtype=torch.float32, device=device)
    steps.uniform_(0.125, 0.5, generator=generator)
    value = x.detach().max().item()
    if value or isinstance(x, nn.Parameter):  # a buffer of zeros may be a variance
        steps *= (
            torch.randint(2, x.shape, generator=generator, dtype=torch.int8, device=device) * 2 - 1
        )
    steps.view(-1)[3::4] = 0
    return torch.empty_like(x).copy_(steps.mul_(value or 1).add_(value))


def have_equal_values(a: Tensor, b: Tensor) -> bool:
    if a is b or not (is_plain(a) and is_plain(b) and a.shape == b.shape):
        return a is b
    if PAIRS in (a.dtype, b.dtype):
        return a.dtype == b.dtype and have_equal_values(a.view(torch.uint8), b.view(torch.uint8))
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    device = _choose_work_device(a)
    for piece in split_into_pieces(a.shape, TorchDevice(device).piece_size):
        first, second = (x.detach()[piece].to(device).to(wide) for x in (a, b))
        if not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True):
            return False
    return True


def copy_with_layout(x: Tensor) -> Tensor:
    """Return a copy with the same strides and alignment, and no history."""
    copy = x.detach()
    if not is_dense(x):
        return copy
    span = 1 + _find_last_offset(x)
    offset = int(x.storage_offset()) % _ALIGNMENT_BYTES
    memory = copy.as_strided([offset + span if x.numel() else 0], [1], x.storage_offset() - offset)
    return memory.clone().as_strided(x.shape, x.stride(), offset if x.numel() else 0).detach()


def _find_last_offset(x: Tensor) -> int:
    return sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))


def find_grad_leaves(outputs: Iterable[object], known: Iterable[Tensor] = ()) -> set[Tensor]:
    """Return the tensors that would get a gradient, without looking behind the known ones."""
    ends = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad]
    stops = {x.grad_fn: x for x in known if x.grad_fn}
    leaves = {y for y in ends if y.is_leaf}
    waiting: list[Any] = [y.grad_fn for y in ends]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if node in stops:
            leaves.add(stops[node])
        elif type(node).__name__ == "AccumulateGrad":
            leaves.add(node.variable)
        else:
            waiting += [earlier for earlier, _ in node.next_functions]
    return leaves
