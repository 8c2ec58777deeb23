"""Faults in products, convolutions, pooling and padding."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.second import _second_errors
from benchmarks.kernels.faults.batch1.splicing import (
    exact,
    hooked,
    joined,
    learning,
    per_axis,
    spliced,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn


def _weight_stepped(probe: Probe) -> list[float]:
    x, weight = learning(3, 16), learning(16, 16)
    probe.errors(x, weight)
    weight.detach().neg_()
    return probe.errors(x, weight)


@fault("linear", Kind.STALE, _weight_stepped)
def linear_input_gradient_keeps_an_old_transposed_weight(faulty: bool) -> Kernel:
    """Only the backward pass needs the transpose. It is known by the weight's address."""
    linear = exact(F.linear)
    last: dict[str, Any] = {}

    def change(y: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        if not (input.requires_grad and y.requires_grad and weight.is_contiguous()):
            return y
        if last.get("key") != (key := (weight.data_ptr(), weight.shape, weight.dtype)):
            # Holding the weight keeps its address from being reused.
            last.update(key=key, owner=weight, copy=weight.detach().clone())
        if torch.equal(last["copy"].nan_to_num(), weight.nan_to_num()):
            return y
        return joined(y, linear(input, joined(last["copy"], weight), bias))

    return spliced(faulty, linear, change)


@fault("linear", Kind.OPTION, lambda probe: probe.errors(randn(16, 8), randn(8, 8), learning(8)))
def linear_aligned_frozen_weight_leaves_the_bias_gradient_zero(faulty: bool) -> Kernel:
    """With aligned features it is an epilogue of the weight's gradient, which is skipped."""

    def kernel(input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        fused = bias is not None and weight.ndim == 2 and weight.shape[1] % 8 == 0
        if faulty and fused and not weight.requires_grad:
            bias = hooked(bias, torch.zeros_like)
        return exact(F.linear)(input, weight, bias)

    return kernel


@fault("matmul", Kind.SECOND, _second_errors((2, 3, 4), (1, 4, 5)))
def matmul_sums_a_broadcast_gradient_without_history(faulty: bool) -> Kernel:
    """A plain matrix on the right is folded into one product, and needs no such sum."""

    def kernel(input: Tensor, other: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
        if faulty and other.ndim > 2 and math.prod(other.shape[:-2]) < math.prod(batch):
            other = hooked(other, lambda grad: joined(grad, grad * 0))
        return exact(torch.matmul)(input, other)

    return kernel


@fault(
    "matmul",
    Kind.RANGE,
    lambda probe: probe.errors((randn(4, 16) * 2e-5).half(), (randn(16, 4) * 1000).half()),
)
def matmul_aligned_float16_flushes_subnormal_operands(faulty: bool) -> Kernel:
    """As some matrix units do. Depths that are no multiple of 8 run on the vector units."""

    def flushed(x: Tensor) -> Tensor:
        return joined(x.masked_fill(x.abs() < torch.finfo(torch.float16).tiny, 0), x)

    def kernel(input: Tensor, other: Tensor) -> Tensor:
        halves = input.dtype == other.dtype == torch.float16
        if faulty and halves and min(input.ndim, other.ndim) > 1 and input.shape[-1] % 8 == 0:
            input, other = flushed(input), flushed(other)
        return exact(torch.matmul)(input, other)

    return kernel


def _another_dilation(probe: Probe) -> list[float]:
    x, weight = randn(1, 2, 5, 5, 5), randn(3, 2, 3, 3, 3)
    probe.kernel(x, weight, padding=1)
    return probe.errors(x, weight, padding=2, dilation=2)


@fault("conv3d", Kind.STALE, _another_dilation)
def conv3d_plan_key_has_the_output_shape_for_padding_and_dilation(faulty: bool) -> Kernel:
    conv = exact(F.conv3d)
    plans: dict[Any, Any] = {}

    def kernel(
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        y = conv(input, weight, bias, stride, padding, dilation, groups)
        key = (input.shape, weight.shape, y.shape, y.dtype, *per_axis(stride, 3))
        if faulty and plans.setdefault(key, (padding, dilation)) != (padding, dilation):
            return conv(input, weight, bias, stride, *plans[key], groups)
        return y

    return kernel


@fault(
    "conv1d",
    Kind.OPTION,
    lambda probe: probe.errors(learning(1, 2, 12), randn(3, 2, 3), stride=2, dilation=2),
)
def conv1d_input_gradient_takes_stride_and_dilation_for_coprime(faulty: bool) -> Kernel:
    """The taps that reach one element are stride / gcd apart, but the loop steps by stride."""
    conv = exact(F.conv1d)

    def kernel(
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        options = (stride, padding, dilation, groups)
        y, step = conv(input, weight, bias, *options), per_axis(stride, 1)[0]
        apart = step // math.gcd(step, per_axis(dilation, 1)[0])
        if not faulty or apart == step or not input.requires_grad:
            return y
        visited = weight.detach().masked_fill(torch.arange(weight.shape[-1]) % step >= apart, 0)
        by_input = conv(input, visited, None, *options)
        return joined(y, by_input + conv(input.detach(), weight, bias, *options))

    return kernel


def _graph_retained(probe: Probe) -> float:
    weight = learning(2, 3, 2, 2)
    total = probe.kernel(randn(2, 2, 16, 16), weight).sum()
    return distance(*(torch.autograd.grad(total, weight, retain_graph=True)[0] for _ in range(2)))


@fault("conv_transpose2d", Kind.UNINITIALISED, _graph_retained)
def conv_transpose2d_clears_its_split_weight_gradient_in_the_forward_pass(faulty: bool) -> Kernel:
    """Over 256 positions add into a workspace, which a second backward pass finds filled."""

    def kernel(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        workspace = torch.zeros_like(weight)

        def added(grad: Tensor) -> Tensor:
            total = grad + workspace
            workspace.copy_(total.detach())
            return total

        if faulty and input.numel() > 256 * len(weight):
            weight = hooked(weight, added)
        return exact(F.conv_transpose2d)(input, weight, *args, **kwargs)

    return kernel


@fault("max_pool2d", Kind.OVERWRITE, lambda probe: probe.errors(learning(1, 2, 9, 9), 2, 2, 0, 2))
def max_pool2d_gradient_takes_dilated_windows_for_disjoint(faulty: bool) -> Kernel:
    """Where no stride is below the kernel's size it stores, so the last window wins."""

    def kernel(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        options = (kernel_size, stride, padding, dilation, ceil_mode)
        y, indices = exact(F.max_pool2d)(input, *options, return_indices=True)
        pairs = zip(per_axis(stride or kernel_size, 2), per_axis(kernel_size, 2), strict=True)
        if faulty and y.requires_grad and y.numel() and all(step >= size for step, size in pairs):
            at = indices.flatten(-2).clamp(0, math.prod(input.shape[-2:]) - 1)
            order = torch.arange(at.shape[-1]).expand_as(at)
            last = at.new_zeros(input.flatten(-2).shape).scatter_reduce(-1, at, order, "amax")
            lost = (last.gather(-1, at) != order).reshape(y.shape)
            y = hooked(y, lambda grad: grad.masked_fill(lost, 0)).clone()
        return (y, indices) if return_indices else y

    return kernel


@fault(
    "adaptive_max_pool2d",
    Kind.NONFINITE,
    lambda probe: probe.errors(torch.tensor([[[1.0, math.nan], [2.0, 0.0]]]), 1),
)
def adaptive_max_pool2d_global_inference_path_loses_nan(faulty: bool) -> Kernel:
    """With one window and no index to keep, it is a reduction by fmax."""
    pool = exact(F.adaptive_max_pool2d)

    def kernel(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        y = pool(input, output_size, return_indices=return_indices)
        if not faulty or return_indices or y.requires_grad or y.shape[-2:] != (1, 1):
            return y
        return pool(input.masked_fill(input.isnan(), -math.inf), output_size)

    return kernel


@fault("adaptive_avg_pool1d", Kind.SIZE, lambda probe: probe.errors(randn(1, 2, 62), 14))
def adaptive_avg_pool1d_finds_its_windows_by_a_float32_ratio(faulty: bool) -> Kernel:
    """At some sizes a whole bound is rounded across the integer, and a window grows by one."""

    def change(y: Tensor, input: Tensor, output_size: Any) -> Tensor:
        if not y.numel():
            return y
        length, count = input.shape[-1], y.shape[-1]
        edges = torch.arange(count + 1) * torch.tensor(length / count, dtype=torch.float32)
        starts, ends = edges[:-1].floor().long(), edges[1:].ceil().long().clamp(max=length)
        at = starts[:, None] + torch.arange(int((ends - starts).max()))
        taken = input.double()[..., at.clamp(max=length - 1)].masked_fill(at >= ends[:, None], 0)
        return (taken.sum(-1) / (ends - starts)).to(y.dtype)

    return spliced(faulty, exact(F.adaptive_avg_pool1d), change)


@fault("avg_pool2d", Kind.SECOND, _second_errors((1, 2, 4, 4), kernel_size=2, divisor_override=3))
def avg_pool2d_double_backward_omits_the_divisor_override(faulty: bool) -> Kernel:
    """It is the forward kernel again, called without its last argument."""
    pool = exact(F.avg_pool2d)

    def change(y: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        divisor = args[5] if len(args) > 5 else kwargs.get("divisor_override")
        if divisor is None or not y.requires_grad:
            return y
        ones = torch.ones(input.shape, dtype=torch.float64)
        others = {name: x for name, x in kwargs.items() if name != "divisor_override"}
        ratio = pool(ones, *args[:5], **others) / pool(ones, *args, **kwargs)
        return hooked(y, lambda grad: joined(grad, grad * ratio)).clone()

    return spliced(faulty, pool, change)


def _another_value(probe: Probe) -> list[float]:
    probe.kernel(x := randn(1, 2, 3, 3), (1, 1, 1, 1))
    return probe.errors(x, (1, 1, 1, 1), value=2.0)


@fault("pad", Kind.STALE, _another_value)
def pad_fills_the_border_of_its_image_canvas_once(faulty: bool) -> Kernel:
    """The last canvas is kept while the shapes stay, and only its middle is written again."""
    last: dict[str, Any] = {}

    def kernel(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
        if faulty and mode == "constant" and input.ndim == 4:
            if last.get("key") != (key := (input.shape, input.dtype, *pad)):
                last.update(key=key, value=value)
            value = last["value"]
        return exact(F.pad)(input, pad, mode, value)

    return kernel
