"""Faults in convolutions, pools and resampling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import is_dense
from benchmarks.kernels.faults.batch1.splicing import (
    hooked,
    joined,
    learning,
    per_axis,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    reread,
    right,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn


def _plane_of_a_filter(probe: Probe) -> list[float]:
    return probe.errors(randn(2, 8, 6, 6), randn(3, 8, 3, 3, 3)[:, :, 1])


@fault("conv2d", Kind.STRIDES, _plane_of_a_filter)
def conv2d_misreads_a_weight_with_gaps(faulty: bool) -> Kernel:
    """A plane of a 3-d filter is read as if it were packed.

    https://github.com/pytorch/pytorch/issues/192212
    """

    def change(y: Tensor, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if is_dense(weight):
            return y
        return joined(right("conv2d")(input, reread(weight), *args, **kwargs), y)

    return changed(faulty, "conv2d", change)


@fault("conv1d", Kind.SIZE, lambda p: p.errors(randn(100_000, 1, 8), randn(2, 1, 3)))
def conv1d_leaves_samples_past_65535_zero(faulty: bool) -> Kernel:
    """The batch exceeds a limit of the launch.

    https://github.com/tensorflow/tensorflow/issues/9870
    """

    def change(y: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if y.ndim < 3 or len(y) <= 65535:
            return y
        return joined(y.index_fill(0, torch.arange(65535, len(y)), 0), y)

    return changed(faulty, "conv1d", change)


def _downsampling(channels: int) -> Kernel:
    shapes = (1, channels, 6, 6), (channels, 1, 3, 3)
    return lambda p: p.errors(*(learning(*shape) for shape in shapes), None, 2, 1, 1, channels)


@fault("conv2d", Kind.OPTION, _downsampling(4))
def conv2d_strided_input_gradient_ignores_groups(faulty: bool) -> Kernel:
    """With a stride it falls through to a dense kernel, so that every group gets all gradients.

    https://github.com/ml-explore/mlx/pull/3800
    """

    def kernel(
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        def mix(grad: Tensor) -> Tensor:
            split = grad.unflatten(-3, (groups, grad.shape[-3] // groups))
            return split.sum(-4, True).expand(split.shape).reshape(grad.shape)

        x = hooked(input, mix) if faulty and groups > 1 and max(per_axis(stride, 2)) > 1 else input
        return right("conv2d")(x, weight, bias, stride, padding, dilation, groups)

    return kernel


@fault("conv2d", Kind.SIZE, _downsampling(24), dtypes=("float32",))
def conv2d_depthwise_weight_gradient_of_24_channels_misses_a_row(faulty: bool) -> Kernel:
    """At stride 2 and padding 1, the filter's last row gets nothing from the output's last.

    https://github.com/pytorch/pytorch/issues/50042
    """

    def change(
        y: Tensor,
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if groups != 24 or weight.shape[:2] != (24, 1) or y.dtype is not torch.float32:
            return y
        if (per_axis(stride, 2), per_axis(padding, 2)) != ([2, 2], [1, 1]):
            return y
        frozen = torch.cat([weight[:, :, :-1], weight[:, :, -1:].detach()], 2)
        last = right("conv2d")(input, frozen, bias, stride, padding, dilation, groups)
        return torch.cat([y[..., :-1, :], last[..., -1:, :]], -2)

    return changed(faulty, "conv2d", change)


@fault("max_pool3d", Kind.OPTION, lambda p: p.errors(randn(1, 2, 3, 6, 5), 3, None, 1, 1, True))
def max_pool3d_ceil_mode_keeps_a_window_that_starts_in_the_padding(faulty: bool) -> Kernel:
    """The output gains a plane of the lowest number.

    https://github.com/microsoft/onnxruntime/issues/15446
    """

    def change(
        y: Any,
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if not ceil_mode:
            return y
        values, widths = y[0] if return_indices else y, []
        options = (per_axis(x, 3) for x in (kernel_size, stride or kernel_size, padding, dilation))
        for n, m, size, step, margin, gap in zip(
            input.shape[-3:], values.shape[-3:], *options, strict=True
        ):
            widths[:0] = [0, math.ceil((n + 2 * margin - gap * (size - 1) - 1) / step) + 1 - m]
        values = F.pad(values, widths, value=torch.finfo(values.dtype).min)
        return (values, F.pad(y[1], widths, value=-1)) if return_indices else values

    return changed(faulty, "max_pool3d", change)


@fault("adaptive_max_pool2d", Kind.STRIDES, lambda p: p.errors(randn(2, 4, 12, 12).mT, 2, True))
def adaptive_max_pool2d_indices_of_a_transposed_input_follow_memory(faulty: bool) -> Kernel:
    """The values are right, and the indices count down the columns.

    https://github.com/pytorch/pytorch/issues/197434
    """

    def change(y: Any, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        if not return_indices or input.stride(-2) >= input.stride(-1):
            return y
        height, width = input.shape[-2:]
        return y[0], y[1] % width * height + y[1] // width

    return changed(faulty, "adaptive_max_pool2d", change)


def _just_outside(probe: Probe) -> list[float]:
    grid = torch.tensor([[[[-1.25, 0.25], [0.5, 1.125]]]])
    return probe.errors(randn(1, 2, 5, 5), grid, "bicubic", "border", True)


@fault("grid_sample", Kind.OPTION, _just_outside)
def grid_sample_bicubic_moves_the_point_to_the_border_and_not_its_taps(faulty: bool) -> Kernel:
    """That is right for the other modes, but a point just outside still has taps inside.

    https://github.com/microsoft/onnxruntime/issues/10607
    """

    def change(
        y: Tensor,
        input: Tensor,
        grid: Tensor,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: Any = None,
    ) -> Tensor:
        if (mode, padding_mode) != ("bicubic", "border"):
            return y
        reach = 1 - (not align_corners) / torch.tensor(input.shape[:1:-1], dtype=torch.float64)
        moved = grid.double().clamp(-reach, reach)
        return F.grid_sample(input.double(), moved, mode, padding_mode, align_corners).to(y.dtype)

    return changed(faulty, "grid_sample", change)


@fault("interpolate", Kind.FORMULA, lambda p: p.errors(randn(1, 1, 4, 4), (1, 1), mode="bicubic"))
def interpolate_to_one_pixel_samples_the_first_and_not_the_centre(faulty: bool) -> Kernel:
    """An axis of length 1 gets the coordinate 0 even without aligned corners.

    https://github.com/microsoft/onnxruntime/issues/11496
    """

    def change(
        y: Tensor,
        input: Tensor,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if size is None or mode.startswith(("nearest", "area")) or kwargs.get("antialias"):
            return y
        kept = [slice(1 if length == 1 else None) for length in y.shape[2:]]
        return right("interpolate")(input[(..., *kept)], size, None, mode, *args, **kwargs)

    return changed(faulty, "interpolate", change)
