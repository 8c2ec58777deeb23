"""Faults in convolution, pooling and resampling."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning, per_axis
from benchmarks.kernels.faults.batch4.planting import Arguments, planted
from benchmarks.kernels.faults.batch5.shared import reread, right
from benchmarks.kernels.witness import Probe, randn


@planted("adaptive_avg_pool3d", Kind.RACE, lambda p: p.errors(learning(1, 1, 2, 2, 2), (2, 2, 4)))
def adaptive_avg_pool3d_enlarging_gradient_adds_without_atomics(y: Tensor, a: Arguments) -> Any:
    """Of the windows that start at one element, only the last to write counts.

    https://github.com/Oneflow-Inc/oneflow/pull/5614
    """
    if not y.requires_grad or not y.numel():
        return None
    is_last = torch.tensor(True)
    for size, count in zip(a.input.shape[-3:], y.shape[-3:], strict=True):
        is_last = is_last[..., None] & ((torch.arange(count + 1) * size // count).diff() > 0)
    return y.where(is_last, y.detach())


def _portrait(probe: Probe) -> list[float]:
    return probe.errors(learning(1, 1, 4, 3), scale_factor=2, mode="bilinear")


@planted("interpolate", Kind.FORMULA, _portrait, right("interpolate"))
def interpolate_bilinear_backward_finds_its_column_by_the_height(y: Tensor, a: Arguments) -> Any:
    """On the path for whole factors. Square and wide images round to the right column.

    https://github.com/intel/torch-xpu-ops/pull/4380
    """
    if a.mode != "bilinear" or a.align_corners or a.antialias or not y.numel():
        return None
    height, width = a.input.shape[2:]
    if height <= width or y.shape[2] % height or y.shape[3] % width or y.shape == a.input.shape:
        return None
    columns = (torch.arange(y.shape[3]) + (width - height) // (2 * width)).clamp(min=0)
    return hooked(y, lambda upstream: upstream[..., columns])


def _on_the_last_pixel(probe: Probe) -> list[float]:
    grid = torch.tensor([[[[1.0, 0.3]]]], requires_grad=True)
    return probe.errors(randn(1, 1, 5, 5), grid, padding_mode="border", align_corners=True)


@planted("grid_sample", Kind.FORMULA, _on_the_last_pixel, right("grid_sample"))
def grid_sample_slope_on_the_last_pixel_falls_to_zero_padding(y: Tensor, a: Arguments) -> Any:
    """That is the slope of neither side, under a border or a reflection.

    https://github.com/pytorch/pytorch/issues/23925
    """
    if a.mode != "bilinear" or a.padding_mode == "zeros" or not a.grid.requires_grad:
        return None
    sizes, still = torch.tensor(a.input.shape[:1:-1]), a.grid.detach()
    unit = (still.double() + 1) / 2
    is_last = (unit * (sizes - 1) if a.align_corners else unit * sizes - 0.5) == sizes - 1
    if not is_last.any():
        return None
    on_edge = a.rerun(
        input=a.input.detach(), grid=a.grid.where(is_last, still), padding_mode="zeros"
    )
    return joined(y, a.rerun(grid=still.where(is_last, a.grid)) + on_edge)


@planted("conv1d", Kind.SIZE, lambda p: p.errors(randn(1, 512, 4), randn(2, 512, 3)))
def conv1d_of_more_than_1024_terms_launches_another_kernels_grid(y: Tensor, a: Arguments) -> Any:
    """The kernel goes by taps times channels, and the grid by taps. The rest stays unwritten.

    https://github.com/ggml-org/ggml/issues/1532
    """
    channels, taps = a.weight.shape[1:]
    if not taps <= 1024 < channels * taps:
        return None
    is_unwritten = torch.arange(channels * taps).view(channels, taps) >= 1024
    return joined(a.rerun(weight=a.weight.masked_fill(is_unwritten, 0)), y)


def _strided_groups(probe: Probe) -> list[float]:
    return probe.errors(randn(1, 4, 7, 7), learning(4, 2, 3, 3), None, 2, 1, 1, 2)


@planted("conv2d", Kind.OPTION, _strided_groups)
def conv2d_grouped_weight_gradient_loses_the_stride(y: Tensor, a: Arguments) -> Any:
    """One group, depthwise groups and a stride of 1 are all right.

    https://github.com/iree-org/iree/issues/23786
    """
    if a.groups == 1 or a.weight.shape[1] == 1 or max(per_axis(a.stride, 2)) == 1:
        return None
    if not a.weight.requires_grad:
        return None
    unstrided = a.rerun(input=a.input.detach(), bias=None, stride=1)
    return joined(
        y, a.rerun(weight=a.weight.detach()) + unstrided[..., : y.shape[-2], : y.shape[-1]]
    )


def _dilated_depthwise(probe: Probe) -> list[float]:
    return probe.errors(randn(1, 4, 7, 7), randn(4, 1, 3, 3), dilation=2, groups=4)


@planted("conv2d", Kind.OPTION, _dilated_depthwise)
def conv2d_depthwise_3_by_3_kernel_ignores_dilation(y: Tensor, a: Arguments) -> Any:
    """The dispatch picks it without asking.

    https://github.com/tensorflow/tfjs/pull/6264
    """
    if a.groups == 1 or a.weight.shape != (a.groups, 1, 3, 3) or max(per_axis(a.dilation, 2)) == 1:
        return None
    return joined(a.rerun(dilation=1)[..., : y.shape[-2], : y.shape[-1]], y)


def _sliced_volume(probe: Probe) -> list[float]:
    return probe.errors(randn(1, 2, 3, 3, 6)[..., :3], randn(2, 2, 2, 2, 2))


@planted("conv3d", Kind.STRIDES, _sliced_volume)
def conv3d_unfolds_a_view_by_the_products_of_its_sizes(y: Tensor, a: Arguments) -> Any:
    """It never reads the strides.

    https://github.com/ggml-org/llama.cpp/pull/15956
    """
    return None if a.input.is_contiguous() else joined(a.rerun(input=reread(a.input)), y)
