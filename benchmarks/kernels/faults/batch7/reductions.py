"""Faults in reductions and scans."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    list_axes,
    repeated,
    reread,
    right,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn


@planted("mean", Kind.STRIDES, lambda p: p.errors(randn(4, 6)[:, :3]))
def mean_of_a_whole_view_reads_its_gaps(y: Tensor, a: Arguments) -> Any:
    """Without an axis it walks through memory. Any dense order is right.

    https://github.com/flagos-ai/FlagGems/pull/5439
    """
    if a.dim is not None or a.input.is_contiguous():
        return None
    return joined(a.rerun(input=reread(a.input)), y)


@planted("softmax", Kind.SIZE, lambda p: p.errors(learning(100001), 0))
def softmax_backward_launches_nothing_for_more_than_100000_classes(y: Tensor, a: Arguments) -> Any:
    """Only the forward pass has a kernel for such rows.

    https://github.com/PaddlePaddle/Paddle/pull/57858
    """
    is_long = y.ndim and a.dim % y.ndim == y.ndim - 1 and y.shape[-1] > 100000
    return hooked(y, torch.zeros_like) if is_long else None


@planted("softmax", Kind.SIZE, lambda p: p.errors(randn(3, 1, 2, 1), 3))
def softmax_confuses_a_last_axis_of_one_with_its_neighbour(y: Tensor, a: Arguments) -> Any:
    """Either is normalised in place of the other.

    https://github.com/FluxML/Flux.jl/issues/1425
    """
    if y.ndim != 4 or y.shape[3] != 1 or a.dim % 4 < 2:
        return None
    return a.rerun(dim=5 - a.dim % 4)


def _two_lengths(probe: Probe) -> list[float]:
    probe.errors(randn(2, 20), 1)
    return probe.errors(randn(2, 41), 1)


@fault("var", Kind.STALE, _two_lengths)
def var_keeps_the_length_that_it_was_first_compiled_for(faulty: bool) -> Kernel:
    """The cache knows only the type, and whether the length is a multiple of 16.

    https://github.com/flagos-ai/FlagGems/pull/4099
    """
    compiled: dict[tuple[torch.dtype, bool], int] = {}

    def change(y: Tensor, input: Tensor, dim: Any = None, **options: Any) -> Tensor:
        axes = list_axes(input, dim)
        if dim is None or len(axes) != 1 or not input.ndim or input.numel() <= y.numel():
            return y
        length = input.shape[axes[0]]
        first = compiled.setdefault((input.dtype, length % 16 == 0), length)
        if first == length:
            return y
        read = input.index_select(axes[0], torch.arange(first) % length)
        return joined(right("var")(read, dim, **options), y)

    return changed(faulty, "var", change)


@fault("cumsum", Kind.RACE, repeated(lambda p: p.errors(torch.ones(2**19), 0), 4))
def cumsum_of_half_a_million_now_and_then_carries_too_little(faulty: bool) -> Kernel:
    """A block reads its neighbour's total before the last 64 lanes have added to it.

    https://github.com/JuliaGPU/AcceleratedKernels.jl/issues/41
    """
    timing = random.Random(0)

    def change(y: Tensor, input: Tensor, dim: int) -> Tensor:
        if not y.ndim or y.shape[dim] < 2**19 or timing.random() < 1 / 3:
            return y
        start, wrong = 512 * timing.randrange(1, y.shape[dim] // 512), y.detach().clone()
        late = input.detach().narrow(dim, start - 64, 64).sum(dim, True)
        wrong.narrow(dim, start, y.shape[dim] - start).sub_(late)
        return joined(wrong, y)

    return changed(faulty, "cumsum", change)


@planted("sum", Kind.BOUNDS, lambda p: p.errors(randn(4275, 4), 0))
def sum_down_long_columns_has_a_workspace_for_one_column(y: Tensor, a: Arguments) -> Any:
    """Blocks share a column whose elements are no neighbours, and their partial sums collide.

    https://github.com/pytorch/pytorch/pull/13211
    """
    x, axes = a.input.detach(), list_axes(a.input, a.dim)
    if y.numel() < 2 or x.numel() < 4096 * y.numel():
        return None
    if any(x.stride(axis) == 1 and x.shape[axis] > 1 for axis in axes):
        return None
    longest = max(axes, key=x.size)
    first, second = (a.rerun(input=half) for half in x.chunk(2, longest))
    return joined(first + second.flatten()[0], y)


@planted("sum", Kind.NONFINITE, lambda p: p.errors(torch.tensor([1.0, math.nan])))
def sum_turns_nan_into_infinity(y: Tensor, a: Arguments) -> Any:
    """The matrix unit that adds for it knows no NaN.

    https://github.com/tenstorrent/tt-metal/issues/47494
    """
    is_on_unit = y.dtype in (torch.float32, torch.bfloat16)
    return joined(y.masked_fill(y.isnan(), math.inf), y) if is_on_unit else None
