"""Ops whose signature is wider than PyTorch's: dot, dropout and quantisation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel


def _dot(input: Tensor, other: Tensor) -> Tensor:
    if 0 in (input.ndim, other.ndim):
        return input * other
    if input.ndim == other.ndim == 1:
        return torch.dot(input, other)
    dim = max(other.ndim - 2, 0)
    if input.shape[-1] != other.shape[dim]:  # tensordot would broadcast a size of 1
        raise ValueError(f"the shapes {input.shape} and {other.shape} do not fit")
    return torch.tensordot(input, other, ([input.ndim - 1], [dim]))


def _dropout(
    input: Tensor, p: float = 0.5, training: bool = True, axes: Sequence[int] = ()
) -> Tensor:
    if not axes:
        return F.dropout(input, p, training)
    shape = list(input.shape)
    for axis in axes:
        shape[axis] = 1
    return input * F.dropout(input.new_ones(shape), p, training)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _quantize(
    input: Tensor, low: Tensor | None = None, high: Tensor | None = None, dtype: str = "int8"
) -> tuple[Tensor, Tensor, Tensor]:
    if low is None or high is None:
        low, high = input.amin(), input.amax()
    if dtype == "int8":
        high = torch.maximum(low.abs(), high.abs())
        low, shifted, levels, span = -high, widen(input), 127, widen(high)
    elif dtype == "uint8":
        shifted, levels, span = widen(input) - widen(low), 255, widen(high) - widen(low)
    else:
        raise ValueError(f"dtype must be int8 or uint8, not {dtype!r}")
    scale = torch.where(span > 0, span.new_full((), levels) / span, 0)
    steps = (shifted * scale).clamp(-levels * (dtype == "int8"), levels)
    whole = steps.trunc()
    rounded = whole + steps.sign() * ((steps - whole).abs() >= 0.5)
    return rounded.to(getattr(torch, dtype)), low, high


def _dequantize(input: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if input.dtype is torch.int8:
        y = input * (torch.maximum(widen(low).abs(), widen(high).abs()) / 127)
    else:
        y = input * ((widen(high) - widen(low)) / 255) + widen(low)
    return y.to(low.dtype)


COMPOSED: dict[str, Kernel] = {
    "dot": _dot,
    "dropout": _dropout,
    "quantize": _quantize,
    "dequantize": _dequantize,
}
