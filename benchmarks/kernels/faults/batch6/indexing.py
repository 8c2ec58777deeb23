"""Faults in lookups and selection."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import joined, learning
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import reread
from benchmarks.kernels.witness import Probe, distance, randn


def _one_row_each(probe: Probe) -> list[float]:
    return probe.errors(randn(3, 5, 8), 1, torch.tensor([4, 0, 2]).view(3, 1, 1).expand(3, 1, 8))


@planted("gather", Kind.STRIDES, _one_row_each)
def gather_of_one_row_from_each_sample_reads_the_first_sample(y: Tensor, a: Arguments) -> Any:
    """The axis of length 1 collapses, and so the call passes for a copy of aligned rows.

    https://github.com/pytorch/pytorch/pull/151917
    """
    x, index = a.input, a.index
    if x.ndim != 3 or a.dim % 3 != 1 or index.shape[1] != 1 or index.stride(2) or not y.numel():
        return None
    if not x.is_contiguous() or any(t.shape[2] * x.itemsize % 16 for t in (x, index)):
        return None
    return joined(a.rerun(input=x[:1].expand(x.shape)), y)


@planted("topk", Kind.SIZE, lambda p: p.errors(torch.rand(1, 50000), 2048)[:1])
def topk_keeps_4096_candidates_of_the_threshold_bucket(y: Any, a: Arguments) -> Any:
    """Buckets go by float16's high byte, and what overflows the shared buffer is lost.

    https://github.com/sgl-project/sglang/issues/36807
    """
    x, dim = a.input, a.dim
    if not (x.is_floating_point() and x.ndim and y[0].numel()) or x.shape[dim] <= 4096:
        return None
    last = (y[0].amin if a.largest else y[0].amax)(dim, True)
    buckets, threshold = (t.detach().half().view(torch.int16) >> 8 for t in (x, last))
    is_lost = (buckets == threshold) & ((buckets == threshold).cumsum(dim) > 4096)
    if not is_lost.any():
        return None
    indices = a.rerun(input=x.masked_fill(is_lost, -math.inf if a.largest else math.inf))[1]
    return x.gather(dim, indices), indices


def _tied_zeros(probe: Probe) -> float:
    x = torch.tensor([-1.0, 0.0, 3.0, 0.0, 0.0])
    values, indices = probe.kernel(x, 2)
    return distance(x[indices], values)


@planted("topk", Kind.UNINITIALISED, _tied_zeros)
def topk_of_the_largest_loses_zeros_tied_at_the_threshold(y: Any, a: Arguments) -> Any:
    """Inverted keys turn them into -0, which no later pass matches. Their places stay clear.

    https://github.com/NVIDIA/cccl/pull/9470
    """
    (values, indices), x = y, a.input
    if not (a.largest and x.is_floating_point() and x.ndim):
        return None
    is_cut = (x == 0).sum(a.dim, True) > (values == 0).sum(a.dim, True)
    return values, indices.masked_fill(is_cut & (values == 0), 0)


@planted(
    "embedding_bag",
    Kind.OPTION,
    lambda p: p.errors(torch.tensor([[0, 1, 2], [3, 4, 0]]), learning(5, 3), mode="max"),
)
def embedding_bag_maximum_has_the_gradient_of_the_mean(y: Tensor, a: Arguments) -> Any:
    """The backward kernel has one arm for the sum, and one for all else.

    https://github.com/flagos-ai/FlagGems/issues/5220
    """
    return joined(y, a.rerun(mode="mean", max_norm=None)) if a.mode == "max" else None


@planted(
    "embedding", Kind.STRIDES, lambda p: p.errors(torch.arange(6).view(2, 3).T, learning(6, 4))
)
def embedding_backward_takes_its_indices_for_contiguous(y: Tensor, a: Arguments) -> Any:
    """The forward pass follows their strides.

    https://github.com/pytorch/pytorch/pull/63806
    """
    if a.input.is_contiguous():
        return None
    return joined(y, a.rerun(input=reread(a.input).clamp(0, len(a.weight) - 1), max_norm=None))
