"""Faults in convolutions, pooling and resizing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning, per_axis
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    first_changed,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import right
from benchmarks.kernels.witness import Probe, randn


@planted(
    "max_pool3d", Kind.SIZE, lambda p: p.errors(learning(1, 1, 2, 20, 4), 2), right("max_pool3d")
)
def max_pool3d_backward_swaps_the_sides_of_its_grid(y: Any, a: Arguments) -> Any:
    """Blocks of 32 by 8 then cover too little of the longer side of the output.

    https://github.com/pytorch/pytorch/pull/36820
    """

    def covered(upstream: Tensor) -> Tensor:
        height, width = upstream.shape[-2:]
        rows, columns = torch.arange(height)[:, None], torch.arange(width)
        return upstream.where((rows < width + -width % 8) & (columns < height + -height % 32), 0)

    return first_changed(y, lambda output: hooked(output, covered))


_resize = right("interpolate")


@planted(
    "interpolate",
    Kind.FORMULA,
    lambda p: p.errors(randn(1, 1, 4), 6, mode="nearest-exact"),
    _resize,
)
def interpolate_nearest_exact_lacks_its_half_pixel(y: Tensor, a: Arguments) -> Any:
    """Whole ratios hide it, and the kernel for volumes is right.

    https://github.com/flagos-ai/FlagGems/issues/5228
    """
    return a.rerun(mode="nearest") if a.mode == "nearest-exact" and y.ndim < 5 else None


@planted(
    "interpolate",
    Kind.FORMULA,
    lambda p: p.errors(learning(1, 1, 4, 7), None, 1.024, "bilinear"),
    _resize,
)
def interpolate_to_the_same_size_copies_only_in_the_forward_pass(y: Tensor, a: Arguments) -> Any:
    """A factor just above 1 keeps the size, and the backward pass still samples by it.

    https://github.com/pytorch/pytorch/issues/65200
    """
    if a.mode != "bilinear" or a.scale_factor is None or y.shape != a.input.shape:
        return None
    if a.align_corners or a.recompute_scale_factor or a.antialias:
        return None
    graph = a.input.double()
    for axis, factor in enumerate(torch.tensor(a.scale_factor).double().expand(2), 2):
        length = y.shape[axis]
        places = ((torch.arange(length).double() + 0.5) / factor - 0.5).clamp(0, length - 1)
        moved = graph.movedim(axis, -1)
        low, high = moved[..., places.long()], moved[..., places.ceil().long()]
        graph = low.lerp(high, places.frac()).movedim(-1, axis)
    return joined(y, graph)


@planted(
    "interpolate",
    Kind.SIZE,
    lambda p: p.errors(learning(2, 1, 3, 3), (5, 5), mode="bicubic"),
    _resize,
)
def interpolate_bicubic_backward_stops_after_the_first_sample(y: Tensor, a: Arguments) -> Any:
    """Its loop runs over the channels, and not over those of all the samples.

    https://github.com/Oneflow-Inc/oneflow/pull/7916
    """
    if a.mode != "bicubic" or a.antialias:
        return None
    return y.where(torch.arange(len(y)).view(-1, 1, 1, 1) == 0, y.detach())


@planted(
    "interpolate", Kind.STRIDES, lambda p: p.errors(randn(1, 3, 3, 2).movedim(3, 1), 6), _resize
)
def interpolate_nearest_fills_a_channels_last_output_in_the_plain_order(
    y: Tensor, a: Arguments
) -> Any:
    """The output inherits the input's layout, which the kernel does not know.

    https://github.com/pytorch/pytorch/pull/54744
    """
    x = a.input
    if a.mode != "nearest" or x.ndim < 4 or x.is_contiguous():
        return None
    if not x.movedim(1, -1).is_contiguous():
        return None
    return joined(y.reshape(y.movedim(1, -1).shape).movedim(-1, 1), y)


@planted(
    "conv2d",
    Kind.SIZE,
    lambda p: p.errors(randn(1, 4, 1, 130), randn(4, 2, 1, 128), groups=2),
    right("conv2d"),
)
def conv2d_groups_of_128_taps_share_the_first_groups_filters(y: Tensor, a: Arguments) -> Any:
    """Small filters are right, and so are large ones without groups.

    https://github.com/modular/modular/issues/6129
    """
    if a.groups == 1 or math.prod(a.weight.shape[2:]) < 128:
        return None
    first = a.weight[: len(a.weight) // a.groups]
    return joined(a.rerun(weight=first.repeat(a.groups, 1, 1, 1)), y)


def _two_groups(probe: Probe) -> list[float]:
    return probe.errors(randn(1, 4, 5, 5).half(), randn(4, 2, 3, 3).half(), groups=2)


@planted("conv2d", Kind.SIZE, _two_groups, right("conv2d"), dtypes=("float16",))
def conv2d_winograd_in_float16_launches_only_the_first_group(y: Tensor, a: Arguments) -> Any:
    """Neither its grid nor its flags know of groups. Depthwise filters have another kernel.

    https://github.com/ROCm/rocm-libraries/issues/4998
    """
    if y.dtype is not torch.float16 or a.weight.shape[2:] != (3, 3) or a.weight.shape[1] == 1:
        return None
    if a.groups == 1 or {*per_axis(a.stride, 2), *per_axis(a.dilation, 2)} != {1}:
        return None
    is_missed = torch.arange(len(a.weight)) >= len(a.weight) // a.groups
    return joined(y.masked_fill(is_missed[:, None, None], 0), y)


@planted(
    "conv_transpose2d",
    Kind.BOUNDS,
    lambda p: p.errors(randn(1, 2, 4, 4), randn(2, 3, 3, 3), None, 2, 1, 1),
    right("conv_transpose2d"),
)
def conv_transpose2d_output_padding_reads_beyond_the_input(y: Tensor, a: Arguments) -> Any:
    """The bound on the input grows with it, so the next row and the next channel come in.

    https://github.com/apache/tvm/pull/6236
    """
    more_rows, more_columns = (int(n > 0) for n in per_axis(a.output_padding, 2))
    if not (more_rows or more_columns) or not a.input.numel():
        return None
    x = a.input.detach().contiguous()
    height, width = x.shape[-2:]
    shape = (*x.shape[:-2], height + more_rows, width + more_columns)
    beyond = F.pad(x.flatten(), (0, width + 1)).as_strided(shape, torch.empty(x.shape).stride())
    return joined(a.rerun(input=beyond)[..., : y.shape[-2], : y.shape[-1]], y)
