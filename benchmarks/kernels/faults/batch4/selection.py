"""Faults in sorting, selection, lookup and copies."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import (
    joined,
    learning,
    misread,
)
from benchmarks.kernels.faults.batch4.planting import (
    HALVES,
    Arguments,
    is_power_of_two,
    planted,
)
from benchmarks.kernels.witness import randn


@planted(
    "sort",
    Kind.BOUNDS,
    lambda probe: probe.errors(torch.tensor([1, math.nan, 2, 4, 3])),
    dtypes=("float32", *HALVES, "int32", "int64"),
)
def sort_returns_the_index_of_its_padding(result: Any, a: Arguments) -> Any:
    """Rows are padded to a power of two with the extreme value, which ties with a real one.

    https://github.com/pytorch/pytorch/pull/184620
    """
    values, indices = result
    if not values.ndim or is_power_of_two(length := values.shape[a.dim]):
        return None
    last = values.select(a.dim, -1)
    if values.is_floating_point():
        ties = last == -math.inf if a.descending else last.isnan()
    else:
        limits = torch.iinfo(values.dtype)
        ties = last == (limits.min if a.descending else limits.max)
    indices = indices.clone()
    indices.select(a.dim, -1).masked_fill_(ties, length)
    return values, indices


@planted("sort", Kind.SIZE, lambda probe: probe.errors(randn(2, 2**22 + 64), dim=0))
def sort_down_columns_stops_after_four_million(result: Any, a: Arguments) -> Any:
    """Columns beyond the first 2**22 keep their order.

    https://github.com/pytorch/pytorch/issues/183885
    """
    values, indices = result
    if values.ndim < 2 or a.dim % values.ndim or math.prod(values.shape[1:]) <= 2**22:
        return None
    indices = indices.flatten(1).clone()
    indices[:, 2**22 :] = torch.arange(len(indices))[:, None]
    return a.input.gather(0, indices.view(values.shape)), indices.view(values.shape)


@planted("topk", Kind.SIZE, lambda probe: probe.errors(randn(4, 1200), k=20))
def topk_fills_only_fifteen_places(result: Any, a: Arguments) -> Any:
    """The further values are 0.

    https://github.com/pytorch/pytorch/issues/83656
    """
    if a.k <= 15:
        return None
    return result[0].index_fill(a.dim, torch.arange(15, a.k), 0), result[1]


@planted("argmax", Kind.NONFINITE, lambda probe: probe.errors(torch.tensor([1, math.nan, 3])))
def argmax_passes_over_nan(y: Tensor, a: Arguments) -> Any:
    """No comparison with NaN holds, so it never wins.

    https://github.com/pytorch/pytorch/issues/130295
    """
    is_nan = a.input.isnan()
    return a.rerun(input=a.input.masked_fill(is_nan, -math.inf)) if is_nan.any() else None


@planted(
    "embedding",
    Kind.SIZE,
    lambda probe: probe.errors(torch.randint(10, (1, 769)), learning(10, 8), padding_idx=0),
)
def embedding_of_many_indices_trains_the_padding_row(y: Tensor, a: Arguments) -> Any:
    """The backward kernel for more than 768 indices ignores `padding_idx`.

    https://github.com/pytorch/pytorch/issues/28716
    """
    return a.rerun(padding_idx=None) if a.input.numel() > 768 else None


@planted("cat", Kind.STRIDES, lambda probe: probe.errors([randn(4, 6).T]))
def cat_of_one_tensor_copies_its_memory(y: Tensor, a: Arguments) -> Any:
    """Along the first axis, a lone transposed tensor is taken for contiguous.

    https://github.com/pytorch/pytorch/issues/627
    """
    if len(a.tensors) > 1 or a.dim or a.tensors[0].is_contiguous():
        return None
    return joined(misread(a.tensors[0].detach()), y)
