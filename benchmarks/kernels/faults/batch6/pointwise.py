"""Faults in elementwise ops and gated activations."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    is_power_of_two,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import right
from benchmarks.kernels.witness import randn


@planted("erfinv", Kind.NONFINITE, lambda p: p.errors(torch.tensor([0.5, 1.01])))
def erfinv_is_infinite_outside_its_domain(y: Tensor, a: Arguments) -> Any:
    """The guards for 1 and -1 also take all that lies beyond them.

    https://github.com/ooples/AiDotNet.Tensors/pull/227
    """
    return joined(torch.where(a.input.abs() > 1, a.input * math.inf, y), y)


@planted("lgamma", Kind.FORMULA, lambda p: p.errors(torch.tensor([-1.5, -0.5, 2.5])))
def lgamma_reflects_without_the_absolute_value(y: Tensor, a: Arguments) -> Any:
    """The compiler drops it before the logarithm, so a negative gamma gives NaN.

    https://github.com/pytorch/pytorch/pull/145740
    """
    x = a.input.double()
    return joined(y.masked_fill((x < 0) & (x % 2 > 1), math.nan), y)


@planted("sqrt", Kind.NONFINITE, lambda p: p.errors(torch.tensor([2.0, math.inf])))
def sqrt_of_infinity_is_nan(y: Tensor, a: Arguments) -> Any:
    """It multiplies its operand by a refined reciprocal root.

    https://github.com/tenstorrent/tt-metal/pull/53757
    """
    return joined(y.masked_fill(a.input == math.inf, math.nan), y)


@planted("add", Kind.STRIDES, lambda p: p.errors(randn(2, 3, 2, 2), randn(1, 3, 1, 1)))
def add_repeats_any_smaller_operand_along_the_last_axis(y: Tensor, a: Arguments) -> Any:
    """The fast path asks only whether one length divides the other.

    https://github.com/ooples/AiDotNet.Tensors/pull/651
    """
    x, other = a.input, a.other
    if not (isinstance(x, Tensor) and isinstance(other, Tensor)):
        return None
    if x.shape != y.shape or not 1 < other.numel() < x.numel():
        return None
    repeated = other.flatten().repeat(x.numel() // other.numel()).view(x.shape)
    return joined(a.rerun(other=repeated), y)


@planted("silu_and_mul", Kind.SIZE, lambda p: p.errors(randn(2, 2 * 768)), right("silu_and_mul"))
def silu_and_mul_runs_only_a_power_of_two_of_its_lanes(y: Tensor, a: Arguments) -> Any:
    """A row has a lane for each vector, up to 1,024. Larger odd counts of them write too little.

    https://github.com/vllm-project/vllm-xpu-kernels/pull/464
    """
    width = y.shape[-1]
    vector = math.gcd(width, 16 // y.itemsize)
    lanes = min(width // vector, 1024)
    if lanes <= 32 or is_power_of_two(lanes):
        return None
    return joined(y.masked_fill(torch.arange(width) >= vector << lanes.bit_length() - 1, 0), y)
