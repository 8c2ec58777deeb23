"""Faults in elementwise functions and gates."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import (
    right,
)
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import Probe


def _by_infinity(probe: Probe) -> list[float]:
    return probe.errors(torch.tensor([4.0]), torch.tensor([-math.inf]), rounding_mode="floor")


@planted("div", Kind.NONFINITE, _by_infinity)
def div_floors_a_quotient_by_the_opposite_infinity_to_zero(y: Tensor, a: Arguments) -> Any:
    """It divides and then floors, with no correction from the remainder.

    https://github.com/tensorflow/tensorflow/pull/123862
    """
    if a.rounding_mode != "floor" or not y.is_floating_point():
        return None
    return y.masked_fill(torch.as_tensor(a.other, dtype=torch.float64).isinf() & (y == -1), -0.0)


@planted("tanh", Kind.RANGE, lambda p: p.errors(torch.tensor([1000.0])))
def tanh_divides_two_infinite_exponentials(y: Tensor, a: Arguments) -> Any:
    """Only the overflow is planted.

    https://github.com/microsoft/onnxruntime/pull/19201
    """
    return y.masked_fill(wide(a.input).abs().exp().isinf(), math.nan)


@planted("hypot", Kind.RANGE, lambda p: p.errors(torch.tensor([1e38]), torch.tensor([2e38])))
def hypot_flushes_the_reciprocal_of_its_larger_operand(y: Tensor, a: Arguments) -> Any:
    """The ratio of the two is 0 in the top two binades. The report has the same ratio in atan2.

    https://github.com/tenstorrent/tt-metal/pull/55676
    """
    if y.dtype not in (torch.float32, torch.bfloat16):
        return None
    larger = torch.maximum(*(torch.as_tensor(x).to(y.dtype).abs() for x in (a.input, a.other)))
    return joined(larger.where(larger >= 2.0**126, y), y)


@planted("pow", Kind.FORMULA, lambda p: p.errors(torch.tensor([-2.0]), torch.tensor([3.0])))
def pow_by_a_tensor_takes_the_logarithm_of_a_negative_base(y: Tensor, a: Arguments) -> Any:
    """Whole exponents have no path of their own.

    https://github.com/m4rs-mt/ILGPU.Algorithms/pull/19
    """
    if not (y.is_floating_point() and isinstance(a.exponent, Tensor)):
        return None
    return y.masked_fill(torch.as_tensor(a.input) < 0, math.nan)


@planted(
    "silu_and_mul", Kind.UNINITIALISED, lambda p: p.errors(learning(3, 8)), right("silu_and_mul")
)
def silu_and_mul_backward_stores_every_row_in_the_first(y: Tensor, a: Arguments) -> Any:
    """Only the pointers that it reads from move on with the row.

    https://github.com/ByteDance-Seed/Triton-distributed/pull/185
    """

    def misplace(gradient: Tensor) -> Tensor:
        rows = gradient.reshape(-1, gradient.shape[-1])
        return F.pad(rows[-1:], (0, 0, 0, len(rows) - 1)).view(gradient.shape)

    return a.rerun(input=hooked(a.input, misplace)) if y.requires_grad and y.numel() else None
