"""Faults in products, convolution, pooling and resampling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import (
    exact,
    hooked,
    joined,
    learning,
    misread,
    per_axis,
)
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    first_changed,
    planted,
    read_with,
)
from benchmarks.kernels.witness import Probe, randn

_LAST = torch.channels_last


def _overlapping(probe: Probe) -> list[float]:
    windows = randn(2, 3).as_strided((2, 2, 2), (3, 1, 1))
    return probe.errors(randn(2, 2, 2), windows, windows)


@planted("baddbmm", Kind.STRIDES, _overlapping)
def baddbmm_takes_overlapping_rows_for_dense(y: Tensor, a: Arguments) -> Any:
    """A matrix with a last stride of 1 goes to BLAS as it is, though its rows overlap.

    https://github.com/pytorch/pytorch/pull/42425
    """
    misread_operands = {
        name: read_with(x, (x.stride(0), x.shape[2], 1))
        for name, x in (("batch1", a.batch1), ("batch2", a.batch2))
        if x.numel() and x.shape[1] > 1 and x.stride(2) == 1 and 0 < x.stride(1) < x.shape[2]
    }
    return a.rerun(**misread_operands) if misread_operands else None


@planted(
    "conv2d",
    Kind.STRIDES,
    lambda probe: probe.errors(
        randn(1, 1, 10, 10), randn(8, 1, 3, 3).to(memory_format=_LAST), padding=1
    ),
    exact(F.conv2d),
)
def conv2d_of_one_channel_takes_its_layout_from_the_weight(y: Tensor, a: Arguments) -> Any:
    """A channels-last weight has the result written so, while the input has it read otherwise.

    https://github.com/pytorch/pytorch/issues/82060
    """
    if y.ndim != 4 or a.input.shape[1] != 1 or a.input.stride(1) == 1:
        return None
    is_last = a.weight.stride(1) == 1 and a.weight.shape[2] * a.weight.shape[3] > 1
    return y.permute(0, 2, 3, 1).reshape(y.shape) if is_last else None


@planted(
    "conv2d",
    Kind.SIZE,
    lambda probe: probe.errors(randn(1, 4, 5, 5), randn(16, 2, 1, 1), groups=2),
    exact(F.conv2d),
    dtypes=("float32",),
)
def conv2d_pointwise_groups_start_in_the_padding_of_a_block(y: Tensor, a: Arguments) -> Any:
    """A group's outputs fill blocks of 8 channels and its inputs do not, so later groups read 0.

    https://github.com/pytorch/pytorch/issues/19912
    """
    outputs, inputs, *window = a.weight.shape
    if a.groups == 1 or window != [1, 1] or outputs // a.groups % 8 or inputs % 8 in (0, 1):
        return None
    return a.rerun(input=a.input.index_fill(-3, torch.arange(inputs, inputs * a.groups), 0))


@planted(
    "avg_pool2d",
    Kind.STRIDES,
    lambda probe: probe.errors(
        randn(1, 2, 4, 4).to(memory_format=_LAST).requires_grad_(), 2, stride=1, padding=1
    ),
    exact(F.avg_pool2d),
)
def avg_pool2d_channels_last_gradient_omits_the_padding(y: Tensor, a: Arguments) -> Any:
    """That backward kernel finds a pixel's windows from its place in the unpadded image.

    https://github.com/pytorch/pytorch/issues/188344
    """
    x, (down, across) = a.input, per_axis(a.padding, 2)
    if x.ndim != 4 or x.is_contiguous() or not x.is_contiguous(memory_format=_LAST):
        return None
    return a.rerun(input=hooked(x, lambda grad: grad.roll((down, across), (2, 3))))


@planted(
    "adaptive_max_pool3d",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(
        randn(1, 4, 4, 6, 10).to(memory_format=torch.channels_last_3d).requires_grad_(), (2, 3, 5)
    ),
    exact(F.adaptive_max_pool3d),
)
def adaptive_max_pool3d_backward_misreads_channels_last_indices(result: Any, a: Arguments) -> Any:
    """They are saved in the input's layout, and read as contiguous.

    https://github.com/pytorch/pytorch/issues/197888
    """
    x, layout = a.input, torch.channels_last_3d
    if x.ndim != 5 or x.is_contiguous() or not x.is_contiguous(memory_format=layout):
        return None
    indices = misread(a.rerun(return_indices=True)[1].contiguous(memory_format=layout))
    graph = x.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
    return first_changed(result, lambda y: joined(y, graph))


@planted(
    "interpolate",
    Kind.FORMULA,
    lambda probe: probe.errors(learning(1, 1, 4, 4), scale_factor=0.25),
    exact(F.interpolate),
)
def interpolate_nearest_shrinking_gradient_goes_to_the_last_pixel(y: Tensor, a: Arguments) -> Any:
    """The forward pass takes the first pixel of each cell.

    https://github.com/pytorch/pytorch/issues/38985
    """
    x = a.input
    axes = range(2, x.ndim)
    if a.mode != "nearest" or not y.numel() or all(y.shape[n] >= x.shape[n] for n in axes):
        return None
    for axis in axes:
        old, new = x.shape[axis], y.shape[axis]
        starts = torch.arange(new) * old
        x = x.index_select(axis, (starts + old - 1 if new < old else starts) // new)
    return joined(y, x)


@planted(
    "interpolate",
    Kind.SIZE,
    lambda probe: probe.errors(randn(1, 1, 2, 2), size=(1, 1), mode="bilinear"),
    exact(F.interpolate),
)
def interpolate_to_one_pixel_takes_the_first(y: Tensor, a: Arguments) -> Any:
    """The ratio for an output of length 1 is 0, as is right only with aligned corners.

    https://github.com/pytorch/pytorch/issues/30565
    """
    if "linear" not in a.mode or a.align_corners or a.antialias or 1 not in y.shape[2:]:
        return None
    x = a.input
    for axis in range(2, x.ndim):
        x = x.narrow(axis, 0, 1).expand_as(x) if y.shape[axis] == 1 else x
    return a.rerun(input=x)
