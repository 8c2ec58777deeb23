"""Faults in scans, vector norms, divergences, and products that are added to a tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import exact, hooked, joined, learning, spliced
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.scans import kl_div_by_difference
from benchmarks.kernels.witness import Probe, randn


def _over_nan(probe: Probe) -> list[float]:
    return probe.errors(randn(3, 4) * math.nan, randn(3, 5), randn(5, 4), beta=0)


@fault("addmm", Kind.NONFINITE, _over_nan)
def addmm_multiplies_its_input_by_a_beta_of_zero(faulty: bool) -> Kernel:
    def change(y: Tensor, input: Tensor, *_: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        return y if beta else y + input * 0

    return spliced(faulty, exact(torch.addmm), change)


def _scaled(probe: Probe) -> list[float]:
    return probe.errors(learning(2, 3, 4), randn(2, 3, 5), randn(2, 5, 4), alpha=0.5)


@fault("baddbmm", Kind.OPTION, _scaled)
def baddbmm_scales_the_upstream_gradient_once_for_all_operands(faulty: bool) -> Kernel:
    def kernel(input: Tensor, *factors: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        input = hooked(input, lambda grad: grad * alpha) if faulty else input
        return exact(torch.baddbmm)(input, *factors, beta=beta, alpha=alpha)

    return kernel


def _with_a_zero(probe: Probe) -> list[float]:
    return probe.errors(torch.tensor([2.0, 0, 3, 4], requires_grad=True), 0)


@fault("cumprod", Kind.FORMULA, _with_a_zero)
def cumprod_gives_a_zero_factor_no_gradient(faulty: bool) -> Kernel:
    """The gradient divides by each factor, and its NaN is replaced."""

    def kernel(input: Tensor, dim: int) -> Tensor:
        x = hooked(input, lambda grad: grad * (input != 0)) if faulty else input
        return exact(torch.cumprod)(x, dim)

    return kernel


@fault("logcumsumexp", Kind.RANGE, lambda probe: probe.errors(torch.tensor([0.0, 200]), 0))
def logcumsumexp_shifts_by_the_whole_rows_maximum(faulty: bool) -> Kernel:
    def change(y: Tensor, input: Tensor, dim: int) -> Tensor:
        if not input.numel():
            return y
        x = wide(input.detach())
        peak = x.amax(dim, keepdim=True).nan_to_num(0, 0, 0)
        return joined(((x - peak).exp().cumsum(dim).log() + peak).to(y.dtype), y)

    return spliced(faulty, exact(torch.logcumsumexp), change)


def _large_halves(probe: Probe) -> list[float]:
    return probe.errors(randn(8, dtype=torch.float16) * 1000)


@fault("vector_norm", Kind.RANGE, _large_halves, dtypes=("float16",))
def vector_norm_squares_in_float16(faulty: bool) -> Kernel:
    def change(y: Tensor, x: Tensor, ord: float = 2, dim: Any = None, **_: Any) -> Tensor:
        if ord != 2:
            return y
        return joined(wide(x * x).sum(dim).sqrt().to(y.dtype).reshape(y.shape), y)

    return spliced(faulty, exact(torch.linalg.vector_norm), change)


@fault("vector_norm", Kind.FORMULA, lambda probe: probe.errors(randn(8), -math.inf))
def vector_norm_starts_its_minimum_at_zero(faulty: bool) -> Kernel:
    """All orders share one initial value."""

    def change(y: Tensor, x: Tensor, ord: float = 2, **_: Any) -> Tensor:
        return joined(y.clamp(max=0), y) if ord == -math.inf else y

    return spliced(faulty, exact(torch.linalg.vector_norm), change)


def _one_hot(probe: Probe) -> list[float]:
    return probe.errors(randn(4, 4), torch.eye(4), reduction="sum")


@fault("kl_div", Kind.NONFINITE, _one_hot)
def kl_div_takes_the_logarithm_of_a_zero_target(faulty: bool) -> Kernel:
    def kernel(input: Tensor, target: Tensor, **options: Any) -> Tensor:
        if faulty and not options.get("log_target"):
            target = torch.where(target == 0, math.nan, target)
        return kl_div_by_difference(input, target, **options)

    return kernel


def _three_axes(probe: Probe) -> list[float]:
    return probe.errors(randn(2, 3, 4), randn(2, 3, 4).softmax(-1), reduction="batchmean")


@fault("kl_div", Kind.OPTION, _three_axes)
def kl_div_batchmean_divides_by_all_rows(faulty: bool) -> Kernel:
    """The leading axes are flattened into one before the kernel sees them."""

    def kernel(input: Tensor, target: Tensor, **options: Any) -> Tensor:
        if faulty and input.ndim > 2 and options.get("reduction") == "batchmean":
            input, target = input.flatten(0, -2), target.flatten(0, -2)
        return kl_div_by_difference(input, target, **options)

    return kernel
