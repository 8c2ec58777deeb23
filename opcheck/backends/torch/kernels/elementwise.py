"""Elementwise ops that PyTorch lacks, or for which it refuses some scalar operands."""

from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.composed import widen

TENSORS_ONLY = ("maximum", "minimum", "hypot", "logical_and", "logical_or", "logical_xor")
SCALAR_ON_RIGHT = ("remainder", "eq", "ne", "lt", "le", "gt", "ge")


def _call_with_scalars(kernel: Kernel, takes_right: bool, input: Any, other: Any) -> Tensor:
    if not isinstance(input, Tensor):
        input = other.new_full((), input)
    elif not (isinstance(other, Tensor) or takes_right):
        other = input.new_full((), other)
    return kernel(input, other)


def _call_widened(kernel: Kernel, input: Tensor, *options: Any) -> Tensor:
    """Run a composition in at least float32, so that it rounds once as a fused kernel would."""
    return kernel(widen(input), *options).to(input.dtype)


def _cbrt(x: Tensor) -> Tensor:
    """Take the cube root without `abs`, whose second derivative imports the whole compiler."""
    sign = torch.ones_like(x).copysign(x.detach())
    return (x * sign).pow(1 / 3) * sign


def _gamma(x: Tensor) -> Tensor:
    whole = x.trunc()  # `floor` would be wrong where it flushes a subnormal number to zero
    sign = torch.where((x < 0) & (whole % 2 == 0), -1.0, 1.0)
    sign = torch.where((x < 0) & (x == whole), torch.nan, sign)
    return torch.where(x == 0, x.detach().reciprocal(), x.lgamma().exp() * sign)


def _round_half_away(input: Tensor) -> Tensor:
    whole = input.trunc()
    return torch.where((input - whole).abs() >= 0.5, whole + input.sign(), whole)


def _smooth_l1(input: Tensor, beta: float = 1.0) -> Tensor:
    return F.smooth_l1_loss(input, torch.zeros_like(input), reduction="none", beta=beta)


ELEMENTWISE: dict[str, Kernel] = {
    **{name: partial(_call_with_scalars, getattr(torch, name), False) for name in TENSORS_ONLY},
    **{name: partial(_call_with_scalars, getattr(torch, name), True) for name in SCALAR_ON_RIGHT},
    "cbrt": partial(_call_widened, _cbrt),
    "rcbrt": partial(_call_widened, lambda x: _cbrt(x).reciprocal()),
    "gamma": partial(_call_widened, _gamma),
    "round_half_away": _round_half_away,
    "smooth_l1": _smooth_l1,
    "cast": lambda input, dtype: input.to(getattr(torch, dtype)),
    "add_n": lambda inputs: reduce(torch.add, inputs),
}
