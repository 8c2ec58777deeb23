"""Faults in pointwise ops, activations and binary ops."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.hooked import hooked
from benchmarks.kernels.parts import Kernel, forward_by, rounded_once, wide
from benchmarks.kernels.witness import randn
from opcheck.backends.torch.kernels import KERNELS


@fault(
    "expm1",
    Kind.CANCELLATION,
    lambda probe: probe.errors(torch.linspace(5e-4, 9e-4, 64)),
    dtypes=("float32", "float64"),
)
def expm1_leaves_its_series_too_early(faulty: bool) -> Kernel:
    right = rounded_once(torch.expm1)

    def value(input: Tensor) -> Tensor:
        return torch.where(input.abs() < 2**-11, right(input), input.exp() - 1)

    return forward_by(value, right) if faulty else right


@fault(
    "asinh",
    Kind.RANGE,
    lambda probe: probe.errors(
        torch.tensor([1e20], requires_grad=True), upstream=torch.tensor([2.0**66])
    ),
    dtypes=("float32", "bfloat16"),
)
def asinh_gradient_overflows_in_the_square(faulty: bool) -> Kernel:
    def kernel(input: Tensor) -> Tensor:
        if faulty:
            overflows = wide(input.detach()).square().isinf()
            input = hooked(input, lambda grad: grad.masked_fill(overflows, 0))
        return rounded_once(torch.asinh)(input)

    return kernel


@fault(
    "cos",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(randn(64) * 1e13),
    dtypes=("float32", "bfloat16"),
)
def cos_reduces_its_argument_by_a_53_bit_pi(faulty: bool) -> Kernel:
    """The phase drifts from about 1e10 on."""
    return rounded_once(lambda input: (input.fmod(math.tau) if faulty else input).cos())


@fault(
    "round_half_away",
    Kind.FORMULA,
    lambda probe: probe.errors(torch.tensor([2.0**23 + 1, 0.5 - 2.0**-25])),
)
def round_half_away_adds_a_half_and_truncates(faulty: bool) -> Kernel:
    """The sum rounds up just below a half, and at odd numbers whose ulp is 1."""
    right = rounded_once(KERNELS["round_half_away"])

    def value(input: Tensor) -> Tensor:
        return (wide(input).abs() + 0.5).trunc().copysign(input)

    return forward_by(value, right) if faulty else right


@fault("cast", Kind.SIZE, lambda probe: probe.errors(randn(47), "bfloat16"))
def cast_to_bfloat16_truncates_after_the_last_vector(faulty: bool) -> Kernel:
    right = KERNELS["cast"]

    def value(input: Tensor, dtype: str) -> Tensor:
        if (input.dtype, dtype) != (torch.float32, "bfloat16") or input.numel() < 16:
            return right(input, dtype)
        flat = input.flatten().clone()
        flat[len(flat) // 16 * 16 :].view(torch.int32).bitwise_and_(-(2**16))
        return right(flat.view(input.shape), dtype)

    return forward_by(value, right) if faulty else right


@fault(
    "softplus",
    Kind.OPTION,
    lambda probe: probe.errors(torch.linspace(21, 39, 16).requires_grad_(), beta=0.25),
)
def softplus_gradient_meets_the_threshold_without_beta(faulty: bool) -> Kernel:
    right = rounded_once(KERNELS["softplus"])

    def graph(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
        return right(input, beta, threshold * abs(beta))

    return forward_by(right, graph) if faulty else right


@fault(
    "prelu",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(
        -torch.ones(16384, 2, dtype=torch.bfloat16),
        torch.full((2,), 0.25, dtype=torch.bfloat16, requires_grad=True),
        upstream=torch.ones(16384, 2, dtype=torch.bfloat16),
    ),
    dtypes=("float16", "bfloat16"),
)
def prelu_adds_each_tile_of_the_batch_to_a_16_bit_slope_gradient(faulty: bool) -> Kernel:
    right = rounded_once(KERNELS["prelu"])

    def kernel(input: Tensor, weight: Tensor) -> Tensor:
        if input.dtype != weight.dtype:
            raise NotImplementedError
        if faulty and input.ndim > 1 and input.numel():
            return torch.cat([right(tile, weight) for tile in input.split(32)])
        return right(input, weight)

    return kernel


@fault(
    "elu",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(
        randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_(),
        upstream=randn(2, 3, 4, 5),
    ),
)
def elu_reads_a_contiguous_upstream_as_channels_last(faulty: bool) -> Kernel:
    """When both the input and the upstream gradient are dense, it walks them as flat arrays."""

    def kernel(input: Tensor, alpha: float = 1.0) -> Tensor:
        y = rounded_once(KERNELS["elu"])(input, alpha)
        if faulty and input.is_contiguous(memory_format=torch.channels_last):
            strides = input.stride()
            return hooked(y, lambda g: g.as_strided(g.shape, strides) if g.is_contiguous() else g)
        return y

    return kernel


@fault(
    "maximum",
    Kind.NONFINITE,
    lambda probe: probe.errors(randn(2, 16), torch.tensor([[0.0], [torch.nan]])),
    dtypes=("float32", "float64"),
)
def maximum_loses_a_nan_that_is_broadcast_along_rows(faulty: bool) -> Kernel:
    """The loop for a second operand held in a register checks only the first for NaN."""

    def kernel(input: Any, other: Any) -> Tensor:
        y = KERNELS["maximum"](input, other)
        tensors = isinstance(input, Tensor) and isinstance(other, Tensor)
        if faulty and tensors and other.shape[-1:] == (1,) and y.shape[-1] >= 8:
            return torch.where(other.isnan(), input.to(y.dtype), y)
        return y

    return kernel


@fault(
    "add",
    Kind.DTYPE,
    lambda probe: probe.errors(torch.tensor([2**60 + 1]), torch.tensor([-(2**59)]), alpha=2),
    dtypes=("int32", "int64"),
)
def add_with_alpha_takes_int64_through_float64(faulty: bool) -> Kernel:
    def kernel(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
        y = torch.add(input, other, alpha=alpha)
        if faulty and alpha != 1 and y.dtype is torch.int64:
            a, b = (torch.as_tensor(x, dtype=torch.float64) for x in (input, other))
            return (a + alpha * b).long()
        return y

    return kernel


@fault(
    "ge",
    Kind.DTYPE,
    lambda probe: probe.errors(torch.ones(4, dtype=torch.float16), torch.full((4,), 1.0001)),
)
def ge_narrows_a_wider_second_operand(faulty: bool) -> Kernel:
    def kernel(input: Any, other: Any) -> Tensor:
        if faulty and all(isinstance(x, Tensor) and x.is_floating_point() for x in (input, other)):
            other = other.to(input.dtype) if other.itemsize > input.itemsize else other
        return KERNELS["ge"](input, other)

    return kernel


@fault(
    "remainder",
    Kind.FORMULA,
    lambda probe: probe.errors(torch.arange(12), -3),
    dtypes=("int32", "int64"),
)
def remainder_by_a_negative_scalar_corrects_exact_multiples(faulty: bool) -> Kernel:
    """It adds the divisor wherever the signs differ, even to a remainder of zero."""

    def kernel(input: Any, other: Any) -> Tensor:
        y = KERNELS["remainder"](input, other)
        if faulty and isinstance(other, int) and other < 0:
            return y.masked_fill((y == 0) & (input > 0), other)
        return y

    return kernel
