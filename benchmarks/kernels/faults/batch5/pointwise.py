"""Faults in pointwise ops and activations."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    hooked,
    joined,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    right,
)
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import Probe


@fault("asinh", Kind.CANCELLATION, lambda p: p.errors(torch.tensor([-1e3, -300.0])))
def asinh_cancels_for_large_negative_inputs(faulty: bool) -> Kernel:
    """It adds x to the root of x² + 1 without taking out the sign first.

    https://github.com/tinygrad/tinygrad/pull/17749
    """

    def change(y: Tensor, input: Tensor) -> Tensor:
        x = wide(input.detach())
        return joined(torch.where(x < -1, (x + (x * x + 1).sqrt()).log(), y).to(y.dtype), y)

    return changed(faulty, "asinh", change)


def _zero_base(probe: Probe) -> list[float]:
    return probe.errors(torch.tensor([0.0, 2.0]), torch.tensor([1.0, 3.0]).requires_grad_())


@fault("pow", Kind.NONFINITE, _zero_base)
def pow_exponent_gradient_takes_the_logarithm_of_a_zero_base(faulty: bool) -> Kernel:
    """The power 0 times the logarithm -inf gives NaN, where the gradient is 0.

    https://github.com/ml-explore/mlx/issues/628
    """

    def change(y: Tensor, input: Any, exponent: Any) -> Tensor:
        if not (torch.is_tensor(exponent) and exponent.requires_grad):
            return y
        is_zero = (torch.as_tensor(input) == 0).expand(y.shape).sum_to_size(exponent.shape) > 0
        return right("pow")(input, hooked(exponent, lambda g: g.masked_fill(is_zero, math.nan)))

    return changed(faulty, "pow", change)


@fault("gelu", Kind.RANGE, lambda p: p.errors(torch.tensor([1.0, 11.0]), approximate="tanh"))
def gelu_fast_tanh_divides_two_infinite_exponentials(faulty: bool) -> Kernel:
    """Its tanh is a quotient of exponentials, which overflow float32 for inputs above 10.

    https://github.com/pytorch/pytorch/pull/186286
    """

    def change(y: Tensor, input: Tensor, approximate: str = "none") -> Tensor:
        if approximate != "tanh":
            return y
        x = wide(input.detach())
        power = (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).exp()
        return joined(y.masked_fill(power.isinf(), math.nan), y)

    return changed(faulty, "gelu", change)


@fault("sigmoid", Kind.RANGE, lambda p: p.errors(torch.tensor([-100.0, 1.0]).requires_grad_()))
def sigmoid_gradient_multiplies_zero_by_an_infinite_exponential(faulty: bool) -> Kernel:
    """The gradient follows 1 / (1 + exp(-x)) step by step, and is NaN once that overflows.

    https://github.com/tinygrad/tinygrad/pull/1113
    """

    def change(y: Tensor, input: Tensor) -> Tensor:
        overflows = (-wide(input.detach())).exp().isinf()
        return right("sigmoid")(hooked(input, lambda g: g.masked_fill(overflows, math.nan)))

    return changed(faulty, "sigmoid", change)


@fault("softplus", Kind.FORMULA, lambda p: p.errors(torch.zeros(3).requires_grad_()))
def softplus_has_no_slope_at_zero(faulty: bool) -> Kernel:
    """It differentiates the maximum and the magnitude of its stable form, which gives 0 at 0.

    https://github.com/jax-ml/jax/issues/2107
    """

    def change(y: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.where(input == 0, y.detach(), y)

    return changed(faulty, "softplus", change)
