"""Faults in normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import exact, joined, learning, spliced
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import randn
from opcheck.backends.torch.kernels import KERNELS


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor:
    eps = torch.finfo(wide(input).dtype).eps if eps is None else eps
    return exact(F.rms_norm)(input, normalized_shape, weight, eps)


def _reweigh(running_var: Tensor, before: Tensor, momentum: float, ratio: float) -> None:
    """Scale what the last batch added to the running variance."""
    kept = before.double() * (1 - momentum)
    running_var.data.copy_(kept + (running_var.double() - kept) * ratio)


def _bessel(count: int) -> float:
    return count / max(count - 1, 1)


@fault("layer_norm", Kind.CANCELLATION, lambda probe: probe.errors(randn(2, 5000) + 1000, (5000,)))
def layer_norm_long_rows_take_variance_in_one_pass(faulty: bool) -> Kernel:
    """A row of over 4,096 does not fit the registers, so it is read once for both moments."""

    def change(
        y: Tensor,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if math.prod(normalized_shape) <= 4096:
            return y
        x, axes = wide(input), tuple(range(-len(normalized_shape), 0))
        mean = x.mean(axes, keepdim=True)
        variance = (x.square().mean(axes, keepdim=True) - mean.square()).clamp(min=0)
        return joined(_affine((x - mean) * (variance + eps).rsqrt(), weight, bias).to(y.dtype), y)

    return spliced(faulty, exact(F.layer_norm), change)


@fault("rms_norm", Kind.DTYPE, lambda probe: probe.errors(randn(3, 8, dtype=torch.float64), (8,)))
def rms_norm_float64_defaults_to_float32_eps(faulty: bool) -> Kernel:
    def kernel(
        input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
    ) -> Tensor:
        if faulty and eps is None:
            eps = torch.finfo(torch.float32).eps
        return _rms_norm(input, normalized_shape, weight, eps)

    return kernel


@fault(
    "rms_norm",
    Kind.RANGE,
    lambda probe: probe.errors(
        (randn(3, 8) * 1e14).requires_grad_(), (8,), None, 1e-5, upstream=randn(3, 8) * 1e14
    ),
)
def rms_norm_gradient_cubes_the_scale(faulty: bool) -> Kernel:
    """The cube of 1 / rms flushes to zero for large rows whose squares still fit."""

    def change(
        y: Tensor,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Any = None,
        eps: float | None = None,
    ) -> Tensor:
        x, axes = input.double(), tuple(range(-len(normalized_shape), 0))
        limits = torch.finfo(wide(input).dtype)
        scale = (x.square().mean(axes, keepdim=True) + (limits.eps if eps is None else eps)).rsqrt()
        flushed = (scale > 0) & (scale**3 < limits.tiny)
        if not flushed.any():
            return y
        return joined(y, _affine(x * torch.where(flushed, scale.detach(), scale), weight))

    return spliced(faulty, _rms_norm, change)


@fault("group_norm", Kind.OPTION, lambda probe: probe.errors(learning(2, 4, 5), 2, eps=0.1))
def group_norm_gradient_without_weight_has_default_eps(faulty: bool) -> Kernel:
    """The path without a weight saves no statistics, and its backward pass is not given eps."""

    def kernel(
        input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        if not input.numel():
            raise NotImplementedError
        gain = input.new_ones(input.shape[1]) if weight is None else weight
        y = exact(F.group_norm)(input, num_groups, gain, bias, eps)
        if faulty and weight is None:
            return joined(y, exact(F.group_norm)(input, num_groups, gain, bias))
        return y

    return kernel


@fault(
    "batch_norm",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(randn(4, 3), torch.zeros(3), torch.ones(6)[::2], training=True),
)
def batch_norm_updates_a_copy_of_strided_running_variance(faulty: bool) -> Kernel:
    def kernel(
        input: Tensor, running_mean: Any, running_var: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        if faulty and running_var is not None:
            running_var = running_var.contiguous()
        return exact(F.batch_norm)(input, running_mean, running_var, *args, **kwargs)

    return kernel


@fault(
    "instance_norm",
    Kind.FORMULA,
    lambda probe: probe.errors(randn(4, 3, 5), torch.zeros(3), torch.ones(3)),
)
def instance_norm_unbiases_running_variance_by_whole_batch(faulty: bool) -> Kernel:
    def kernel(
        input: Tensor,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not input.numel():
            raise NotImplementedError
        before = None if running_var is None else running_var.clone()
        y = exact(F.instance_norm)(
            input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        )
        if faulty and use_input_stats and before is not None and len(input) > 1:
            count = math.prod(input.shape[2:])
            _reweigh(running_var, before, momentum, _bessel(count * len(input)) / _bessel(count))
        return y

    return kernel


@fault(
    "sync_batch_norm",
    Kind.RAGGED,
    lambda probe: probe.errors([randn(2, 3), randn(7, 3)], torch.zeros(3), torch.ones(3)),
)
def sync_batch_norm_unbiases_as_if_shards_were_equal(faulty: bool) -> Kernel:
    """The running variance takes its count from the first shard, times the number of shards."""
    right = exact(lambda *args: tuple(KERNELS["sync_batch_norm"](*args)))

    def kernel(
        inputs: list[Tensor],
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> list[Tensor]:
        if not any(x.numel() for x in inputs):
            raise NotImplementedError
        before = None if running_var is None else running_var.clone()
        outputs = right(list(inputs), running_mean, running_var, weight, bias, momentum, eps)
        counts = [x.numel() // x.shape[1] for x in inputs if x.numel()]
        if faulty and before is not None and len(set(counts)) > 1:
            ratio = _bessel(counts[0] * len(counts)) / _bessel(sum(counts))
            _reweigh(running_var, before, momentum, ratio)
        return list(outputs)

    return kernel
