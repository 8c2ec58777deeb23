"""Takes copies of the user's tensors, with their strides."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from opcheck.api.torch.state import is_plain
from opcheck.cases.given import Given
from opcheck.core.dtypes import ALL_DTYPES, ML_DTYPES, numpy_dtype
from opcheck.core.errors import UsageError
from opcheck.reference.frontends.aten.operation import dtype_name

# An offset matters only for its alignment.
_ALIGNMENT_BYTES = 256
_MAX_SPAN = 2**26


def given_of(name: str, x: Tensor, device: torch.device) -> Given:
    dtype = dtype_name(x.dtype)
    if dtype not in ALL_DTYPES or x.layout is not torch.strided or x.is_nested or x.is_meta:
        raise UsageError(
            f"{name} must be a dense tensor with data, of one of {', '.join(ALL_DTYPES)}"
        )
    if x.device not in (device, torch.device("cpu")):
        raise UsageError(f"{name} is on {x.device}, and others on {device}. Use one device")
    host = x.detach().resolve_neg().to("cpu", copy=True).contiguous()
    values = (
        host.view(getattr(torch, f"int{8 * x.itemsize}")) if dtype in ML_DTYPES else host
    ).numpy()
    if dtype == "int64" and values.size and max(-int(values.min()), int(values.max())) > 2**53:
        raise UsageError(f"{name} holds whole numbers past 2**53, which the reference would round")
    offset = int(x.storage_offset()) % (_ALIGNMENT_BYTES // x.itemsize)
    is_contiguous = not x.numel() or (x.is_contiguous() and not offset)
    if not is_contiguous and _find_last_offset(x) > _MAX_SPAN:
        raise UsageError(f"{name} is a view that spans over {_MAX_SPAN:,} elements. Pass a clone")
    return Given.from_array(
        values.view(numpy_dtype(dtype)),
        geometry=None if is_contiguous else (tuple(x.stride()), offset),
        requires_grad=x.requires_grad,
        on_host=x.device != device,
    )


def find_device(tensors: list[Tensor]) -> torch.device:
    return next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))


def can_be_operand(x: Tensor) -> bool:
    """True if a case can hold a tensor of this kind."""
    is_exact = x.dtype is not torch.int64 or not is_plain(x) or not (x.abs() > 2**53).any()
    return is_plain(x) and dtype_name(x.dtype) in ALL_DTYPES and is_exact


def is_dense(x: Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested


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


def _list_nodes_behind(outputs: Iterable[Tensor], stops: Container[Any] = ()) -> list[Any]:
    """Return the nodes of the autograd graph, but for those that lie only behind `stops`."""
    seen: dict[Any, None] = {}
    waiting = [y.grad_fn for y in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [] if node in stops else [earlier for earlier, _ in node.next_functions]
    return list(seen)


def find_leaves(outputs: Iterable[object], known: Iterable[Tensor] = ()) -> set[Tensor]:
    """Return the tensors that would get a gradient, without looking behind the known ones."""
    ends = [y for y in outputs if isinstance(y, Tensor) and y.requires_grad]
    stops = {x.grad_fn: x for x in known if x.grad_fn}
    nodes = _list_nodes_behind(ends, stops)
    found = {stops[node] if node in stops else getattr(node, "variable", None) for node in nodes}
    return {x for x in found if x is not None} | {y for y in ends if y.is_leaf}
