"""Faults in reductions and scans."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    is_power_of_two,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import list_axes
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import randn
from opcheck.backends.torch.kernels import KERNELS


@planted("softmax", Kind.SIZE, lambda p: p.errors(randn(4, 4), 1))
def softmax_of_one_square_tile_broadcasts_its_statistics_by_column(y: Tensor, a: Arguments) -> Any:
    """The maxima and sums lose their axis, which fits only a square. A tile has up to 128 rows.

    https://github.com/triton-lang/triton/issues/11406
    """
    if y.ndim != 2 or a.dim % 2 != 1 or not 1 < len(y) == y.shape[1] <= 128:
        return None
    if not is_power_of_two(len(y)):
        return None
    x = a.input.double()
    powers = (x - x.amax(1)).exp()
    return joined((powers / powers.sum(1)).to(y.dtype), y)


@planted("log_softmax", Kind.RANGE, lambda p: p.errors(randn(2, 1024) + 30, 1))
def log_softmax_threads_add_up_what_they_should_compare(y: Tensor, a: Arguments) -> Any:
    """Beyond 128 elements the maximum is wrong. Only the overflow and underflow are planted.

    https://github.com/baidu-research/warp-ctc/pull/30
    """
    if not (y.ndim and y.numel()) or y.shape[a.dim] <= 128:
        return None
    x = wide(a.input.detach()).movedim(a.dim, -1)
    peak = F.pad(x, (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128)).sum(-2).amax(-1, True)
    total = (x - peak).exp().sum(-1, True)
    is_spoilt = ~(total.isfinite() & (total >= torch.finfo(x.dtype).tiny))
    wrong = (x - peak - total.log()).to(y.dtype)
    return joined(wrong.where(is_spoilt, y.movedim(a.dim, -1)).movedim(-1, a.dim), y)


@planted("cumsum", Kind.SIZE, lambda p: p.errors(torch.ones(2, 2**20 + 1), 1))
def cumsum_gives_the_third_level_of_carries_to_the_first_row(y: Tensor, a: Arguments) -> Any:
    """Axes of over 2**20 elements need that level, and its update has no offset for the row.

    https://github.com/IntelPython/dpnp/pull/3063
    """
    if not y.ndim or not 2**20 < y.shape[a.dim] < y.numel():
        return None
    moved = y.detach().movedim(a.dim, -1)
    rows, starts = moved.flatten(0, -2), torch.arange(moved.shape[-1]) // 2**20 * 2**20
    carries = rows[:, starts - 1].where(starts > 0, 0)
    value = rows - carries
    value[0] += carries.sum(0)
    return joined(value.reshape(moved.shape).movedim(-1, a.dim), y)


def _count_reduced(x: Tensor, dim: Any) -> int:
    return math.prod(x.shape[axis] for axis in list_axes(x, dim)) if x.ndim else 1


@planted("vector_norm", Kind.NONFINITE, lambda p: p.errors(torch.rand(4, 200) + 1, -2, 1))
def vector_norm_raises_its_padding_to_a_negative_power(y: Tensor, a: Arguments) -> Any:
    """The masked lanes of a block of 1,024 load zeros, and so the norm is zero.

    https://github.com/flagos-ai/FlagGems/issues/4599
    """
    if not -math.inf < a.ord < 0 or not _count_reduced(a.x, a.dim) % 1024:
        return None
    return joined(y * 0, y)


@planted("vector_norm", Kind.SIZE, lambda p: p.errors(randn(8, 1), 2, 1))
def vector_norm_of_single_elements_copies_them(y: Tensor, a: Arguments) -> Any:
    """The kernel for that length calls neither the reduction nor its last step, so signs stay.

    https://github.com/apache/mxnet/pull/12026
    """
    if a.ord != 2 or _count_reduced(a.x, a.dim) != 1:
        return None
    return joined(a.x.reshape(y.shape), y)


@planted(
    "argmax",
    Kind.SIZE,
    lambda p: p.errors(torch.arange(512.0).double()),
    KERNELS["argmax"],
    dtypes=("float64",),
)
def argmax_of_float64_merges_only_the_first_256_lanes(y: Tensor, a: Arguments) -> Any:
    """From 512 elements on, a block has more lanes than its shared buffer has room for doubles.

    https://github.com/uxlfoundation/oneDAL/pull/1270
    """
    if a.input.dtype is not torch.float64 or _count_reduced(a.input, a.dim) < 512:
        return None
    x = a.input.flatten() if a.dim is None else a.input.movedim(a.dim, -1)
    is_lost = torch.arange(x.shape[-1]) % 512 >= 256
    return x.masked_fill(is_lost, -math.inf).argmax(-1).reshape(y.shape)


@planted("sum", Kind.SIZE, lambda p: p.errors(randn(3, 193), 1))
def sum_loses_a_last_chunk_of_one_element(y: Tensor, a: Arguments) -> Any:
    """Long rows go in chunks of 64, and a remainder of one is taken for a broadcast scalar.

    https://github.com/getkeops/keops/issues/262
    """
    x = a.input
    if not x.ndim or list_axes(x, a.dim) != [x.ndim - 1]:
        return None
    if x.shape[-1] <= 146 or x.shape[-1] % 64 != 1:
        return None
    return joined(a.rerun(input=x[..., :-1]), y)
