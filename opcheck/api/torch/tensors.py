"""Takes copies of the user's tensors, with their strides."""

import torch
from torch import Tensor

from opcheck.cases.given import Given
from opcheck.dtypes import FLOATS, numpy_dtype
from opcheck.errors import UsageError
from opcheck.reference.dispatch.operation import dtype_name

TAKEN = (*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")
# An offset matters only for its alignment.
_ALIGNMENT_BYTES = 256
_MOST_SPAN = 2**26


def given_of(name: str, x: Tensor, device: torch.device) -> Given:
    dtype = dtype_name(x.dtype)
    if dtype not in TAKEN or x.layout is not torch.strided or x.is_nested or x.is_meta:
        raise UsageError(f"{name} must be a dense tensor with data, of one of {', '.join(TAKEN)}")
    if x.device not in (device, torch.device("cpu")):
        raise UsageError(f"{name} is on {x.device}, and others on {device}. Use one device")
    host = x.detach().resolve_neg().to("cpu", copy=True).contiguous()
    values = (host.view(torch.int16) if dtype == "bfloat16" else host).numpy()
    if dtype == "int64" and values.size and max(-int(values.min()), int(values.max())) > 2**53:
        raise UsageError(f"{name} holds whole numbers past 2**53, which the reference would round")
    offset = int(x.storage_offset()) % (_ALIGNMENT_BYTES // x.itemsize)
    is_plain = not x.numel() or (x.is_contiguous() and not offset)
    span = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    if not is_plain and span > _MOST_SPAN:
        raise UsageError(f"{name} is a view that spans over {_MOST_SPAN:,} elements. Pass a clone")
    return Given(
        values.view(numpy_dtype(dtype)),
        None if is_plain else (tuple(x.stride()), offset),
        learns=x.requires_grad,
        on_host=x.device != device,
    )


def device_of(tensors: list[Tensor]) -> torch.device:
    return next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))
