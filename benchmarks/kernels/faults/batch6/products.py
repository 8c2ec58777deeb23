"""Faults in products of matrices."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import joined
from benchmarks.kernels.faults.batch4.planting import (
    HALVES,
    Arguments,
    bounds,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import reread, right
from benchmarks.kernels.witness import Probe, randn


@planted("addmm", Kind.FORMULA, lambda p: p.errors(*randn(3, 4, 4)))
def addmm_adds_the_first_row_of_its_input_to_every_row(y: Tensor, a: Arguments) -> Any:
    """It takes the input for a bias.

    https://github.com/flagos-ai/FlagGems/pull/553
    """
    return joined(a.rerun(input=a.input[:1]), y) if a.input.ndim == 2 else None


@planted("addmm", Kind.STRIDES, lambda p: p.errors(randn(5, 4)[0].expand(4, 4), *randn(2, 4, 4)))
def addmm_misreads_a_bias_that_is_already_expanded(y: Tensor, a: Arguments) -> Any:
    """A vector is right. With the strides (0, 1) it is read as a whole matrix.

    https://github.com/pytorch/pytorch/pull/180330
    """
    return joined(a.rerun(input=reread(a.input)), y) if a.input.stride() == (0, 1) else None


def _ten_rows_of_tiles(probe: Probe) -> list[float]:
    return probe.errors(randn(1280, 8, dtype=torch.float16), randn(8, 256, dtype=torch.float16))


@planted("matmul", Kind.SIZE, _ten_rows_of_tiles, dtypes=HALVES)
def matmul_swizzles_a_last_group_of_tiles_as_if_it_had_eight_rows(y: Tensor, a: Arguments) -> Any:
    """Some of its blocks land beyond the grid, and as many tiles of 128 are never written.

    https://github.com/ROCm/FlyDSL/pull/979
    """
    if y.dtype not in (torch.float16, torch.bfloat16) or {a.input.ndim, a.other.ndim} != {2}:
        return None
    down, across = (math.ceil(n / 128) for n in y.shape)
    if down <= 8 or not down % 8:
        return None
    row, column = torch.arange(len(y))[:, None] // 128, torch.arange(y.shape[1]) // 128
    is_missed = (row >= down // 8 * 8) & (column * 8 + row % 8 >= down % 8 * across)
    return joined(y.masked_fill(is_missed, 0), y)


@planted(
    "grouped_mm",
    Kind.RAGGED,
    lambda p: p.errors(randn(80, 8), randn(2, 8, 8), offs=bounds(40, 80)[1:]),
    right("grouped_mm"),
)
def grouped_mm_computes_only_the_first_group_of_a_tile(y: Tensor, a: Arguments) -> Any:
    """Tiles of 64 run over all the rows, and each looks up one group.

    https://github.com/tile-ai/TileOPs/pull/1952
    """
    if (a.mat_a.ndim, a.mat_b.ndim) != (2, 3):
        return None
    rows = torch.arange(len(y))
    groups = (rows[:, None] >= a.offs).sum(1)
    return joined(y.masked_fill((groups != groups[rows // 64 * 64])[:, None], 0), y)
