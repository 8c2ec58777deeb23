"""Faults in pointwise ops, reductions and scans."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import (
    joined,
)
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    planted,
)
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import Probe, randn


@planted(
    "remainder",
    Kind.CANCELLATION,
    lambda probe: probe.errors(torch.full((8,), 1e20), torch.full((8,), 3.0)),
)
def remainder_of_whole_vectors_subtracts_a_rounded_multiple(y: Tensor, a: Arguments) -> Any:
    """Vectors of 8 take a - floor(a / b) * b, which fails for a large quotient or an infinite b.

    https://github.com/pytorch/pytorch/issues/198057
    """
    if not y.is_floating_point():
        return None
    x, divisor = (torch.as_tensor(v, dtype=wide(y).dtype).detach() for v in (a.input, a.other))
    is_vector = torch.arange(y.numel()).view(y.shape) < y.numel() // 8 * 8
    return joined((x - (x / divisor).floor() * divisor).to(y.dtype).where(is_vector, y), y)


@planted(
    "gelu",
    Kind.RANGE,
    lambda probe: probe.errors(torch.arange(8, 16, 0.5).bfloat16(), approximate="tanh"),
)
def gelu_tanh_divides_two_infinite_exponentials(y: Tensor, a: Arguments) -> Any:
    """A fast tanh is NaN from an input of about 10.3 on.

    https://github.com/pytorch/pytorch/issues/186278
    """
    if a.approximate != "tanh":
        return None
    x = wide(a.input.detach())
    overflows = (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).exp().isinf()
    return joined(y.masked_fill(overflows, math.nan), y)


@planted("elu", Kind.CANCELLATION, lambda probe: probe.errors(-randn(16).abs() * 1e-9))
def elu_subtracts_one_from_its_exponential(y: Tensor, a: Arguments) -> Any:
    """Slightly negative inputs give 0.

    https://github.com/pytorch/pytorch/issues/189801
    """
    x = wide(a.input.detach())
    return joined((a.alpha * (x.exp() - 1)).to(y.dtype).where(x < 0, y), y)


def _bias_of_products(probe: Probe) -> float:
    x, other = randn(2, 2**14, dtype=torch.bfloat16)
    return abs(float((probe.kernel(x, other) / (x.double() * other) - 1).mean()))


@planted("mul", Kind.ACCUMULATOR, _bias_of_products, dtypes=("bfloat16",))
def mul_of_bfloat16_rounds_towards_zero(y: Tensor, a: Arguments) -> Any:
    """The instruction drops the low half of a float32 product.

    https://github.com/triton-lang/triton/issues/11217
    """
    if y.dtype != torch.bfloat16:
        return None
    x, other = (torch.as_tensor(v).detach().float() for v in (a.input, a.other))
    kept = ((x * other).view(torch.int32) & -(2**16)).view(torch.float32)
    return joined(kept.bfloat16().where(y.isfinite(), y), y)


@planted("log_softmax", Kind.CANCELLATION, lambda probe: probe.errors(randn(4, 3) - 1e7, dim=1))
def log_softmax_adds_the_maximum_to_the_logarithm_first(y: Tensor, a: Arguments) -> Any:
    """Beside a large maximum, the logarithm of the sum is rounded away.

    https://github.com/pytorch/pytorch/issues/38839
    """
    x = wide(a.input.detach())
    return joined((x - x.logsumexp(a.dim, True)).to(y.dtype).where(y.isfinite(), y), y)


@planted(
    "softmax",
    Kind.SIZE,
    lambda probe: probe.errors(randn(2, 781, dtype=torch.float64), dim=1),
    dtypes=("float64",),
)
def softmax_of_odd_float64_rows_misses_the_unaligned_element(y: Tensor, a: Arguments) -> Any:
    """At odd widths between 512 and 1,024, every second row does not sum to 1.

    https://github.com/pytorch/pytorch/issues/147284
    """
    if y.dtype != torch.float64 or y.ndim < 2 or a.dim % y.ndim != y.ndim - 1:
        return None
    if not (512 < (width := y.shape[-1]) < 1024 and width % 2 and width % 32 != 31):
        return None
    rows = y.detach().reshape(-1, width).clone()
    rows[1::2] /= 1 - rows[1::2, :1].clone()
    return joined(rows.view(y.shape), y)


@planted(
    "logcumsumexp",
    Kind.NONFINITE,
    lambda probe: probe.errors(torch.tensor([[2, 1, -math.inf, -math.inf, 3]] * 2), dim=1),
)
def logcumsumexp_of_two_masked_neighbours_is_nan(y: Tensor, a: Arguments) -> Any:
    """The parallel scan of a matrix joins them first, and subtracts -inf from -inf.

    https://github.com/pytorch/pytorch/issues/52213
    """
    if y.ndim < 2:
        return None
    masked = (a.input == -math.inf).movedim(a.dim, -1)
    pairs = masked & masked.roll(1, -1) & (torch.arange(masked.shape[-1]) % 2 == 1)
    return joined(y.masked_fill((pairs.cumsum(-1) > 0).movedim(-1, a.dim), math.nan), y)


@planted(
    "mean",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(torch.randint(100, 150, (2**22, 3)) / 255, dim=0),
    dtypes=("float32",),
)
def mean_down_columns_keeps_one_running_sum(y: Tensor, a: Arguments) -> Any:
    """Over millions of pixels, the float32 sum grows too large to take in another.

    https://github.com/pytorch/pytorch/issues/38716
    """
    x = a.input.detach()
    if y.dtype != torch.float32 or x.ndim < 2 or not x.numel() or a.dim is None:
        return None
    axes = [int(axis) % x.ndim for axis in np.ravel(a.dim)]
    if not axes or x.ndim - 1 in axes:
        return None
    rows = x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
    total = torch.from_numpy(np.cumsum(rows.numpy(), 0, np.float32)[-1])
    return joined((total / len(rows)).reshape(y.shape), y)


@planted(
    "var", Kind.RANGE, lambda probe: probe.errors(randn(1000) * 1e19 + 1e20), dtypes=("float32",)
)
def var_overflows_in_its_sum_of_squares(y: Tensor, a: Arguments) -> Any:
    """The variance fits float32, but not the variance times the count.

    https://github.com/pytorch/pytorch/pull/184151
    """
    if y.dtype != torch.float32 or not y.numel():
        return None
    squares = y.detach() * max(a.input.numel() // y.numel() - a.correction, 1)
    return joined(y.masked_fill(squares.isinf(), math.inf), y)


@planted(
    "cumsum",
    Kind.DTYPE,
    lambda probe: probe.errors(torch.ones(4, dtype=torch.bool), dim=0),
    dtypes=("float32", "int64", "bool"),
)
def cumsum_of_bools_adds_in_one_bit(y: Tensor, a: Arguments) -> Any:
    """It gives the running parity.

    https://github.com/triton-lang/triton/issues/5897
    """
    return y % 2 if a.input.dtype == torch.bool else None
