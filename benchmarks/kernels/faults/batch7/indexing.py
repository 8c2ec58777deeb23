"""Faults in scatters and selection."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.faults.batch4.planting import (
    HALVES,
    Arguments,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import (
    right,
)
from benchmarks.kernels.witness import Probe, randn


def _as_unsigned(x: Tensor) -> Tensor:
    return x.detach().view(torch.int32).long() & 0xFFFFFFFF


def _masked_rows(probe: Probe) -> list[float]:
    return probe.errors(-1e5 * (1 + torch.rand(149, 10)), 3)


@planted("topk", Kind.BOUNDS, _masked_rows, dtypes=("float32",))
def topk_of_many_rows_counts_padding_among_values_below_float16(y: Any, a: Arguments) -> Any:
    """Buckets go by float16, so such values share one with the lanes beyond the row's end.

    https://github.com/NVIDIA/cudnn-frontend/pull/445
    """
    (values, indices), x = y, a.input
    if x.dtype is not torch.float32 or not (a.largest and x.ndim and values.numel()):
        return None
    length = x.shape[a.dim]
    if x.numel() // length <= 148 or not length % 512:
        return None
    is_displaced = values.half() == -math.inf
    return values, (length + is_displaced.cumsum(a.dim) - 1).where(is_displaced, indices)


@planted("sort", Kind.FORMULA, lambda p: p.errors(randn(16), -1, True), dtypes=("float32",))
def sort_descends_by_the_raw_bits_of_float32(y: Any, a: Arguments) -> Any:
    """Positive numbers come first and negative ones descend, but the positive ones ascend.

    https://github.com/m4rs-mt/ILGPU/issues/642
    """
    if a.input.dtype is not torch.float32 or not a.descending:
        return None
    order = _as_unsigned(a.input).argsort(dim=a.dim, stable=True)
    return a.input.gather(a.dim, order), order


def _scattering(scale: float, reduction: str) -> Witness:
    return lambda p: p.errors(randn(4), 0, torch.arange(16) % 4, randn(16) * scale, reduction)


@planted(
    "scatter_reduce",
    Kind.RANGE,
    _scattering(1e5, "sum"),
    right("scatter_reduce"),
    dtypes=("float32",),
)
def scatter_reduce_overflows_its_fixed_point_atomics(y: Tensor, a: Arguments) -> Any:
    """They have 16 bits before the point. Only the overflow of an update is planted.

    https://github.com/openvinotoolkit/openvino/pull/36499
    """
    if y.dtype is not torch.float32:
        return None
    return joined(a.rerun(src=a.src.masked_fill(a.src.abs() >= 2**15, 0)), y)


@planted(
    "scatter_reduce",
    Kind.DTYPE,
    _scattering(1, "amax"),
    right("scatter_reduce"),
    dtypes=("float32",),
)
def scatter_reduce_compares_floats_as_unsigned_integers(y: Tensor, a: Arguments) -> Any:
    """That is right as long as none is negative.

    https://github.com/NVIDIA/libcudacxx/issues/279
    """
    if y.dtype is not torch.float32 or a.reduce not in ("amax", "amin"):
        return None
    bits = a.rerun(input=_as_unsigned(a.input), src=_as_unsigned(a.src))
    return joined(bits.int().view(torch.float32), y)


def _rows_of_four(probe: Probe) -> list[float]:
    return probe.errors(randn(3, 4).half(), 0, torch.tensor([2, 0]), randn(2, 4).half())


@planted("index_add", Kind.DTYPE, _rows_of_four, dtypes=HALVES)
def index_add_vector_atomics_take_16_bit_pairs_for_float32(y: Tensor, a: Arguments) -> Any:
    """The addition of four elements at once has no form for these types.

    https://github.com/tile-ai/tilelang/issues/2478
    """
    if y.dtype not in (torch.float16, torch.bfloat16) or not a.source.numel():
        return None
    if y.ndim < 2 or a.dim % y.ndim == y.ndim - 1 or y.shape[-1] % 4:
        return None
    words, added = (
        x.detach().clone(memory_format=torch.contiguous_format).view(torch.float32)
        for x in (a.input, a.source * a.alpha)
    )
    return joined(words.index_add(a.dim, a.index, added).view(y.dtype), y)
