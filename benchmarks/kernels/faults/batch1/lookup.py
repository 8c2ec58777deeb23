"""Faults of embeddings and of ops on sparse tensors."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.detours import (
    WIDE,
    Call,
    as_it_is,
    detour,
    in_memory_order,
    scaled_gradient,
)
from benchmarks.kernels.parts import Kernel, forward_by, rounded_once
from benchmarks.kernels.witness import Probe, distance, randn

WARP = 32
BLOCK = 128


def _dense(function: Kernel) -> Kernel:
    def kernel(**named: Any) -> Tensor:
        if named["sparse"]:
            raise NotImplementedError("a cast makes a sparse gradient dense")
        if "mode" in named and named["scale_grad_by_freq"]:
            raise NotImplementedError("bags are not scaled by frequency")
        return rounded_once(function)(**named)

    return kernel


@detour(
    "embedding",
    Kind.OPTION,
    lambda probe: probe.errors(torch.tensor([0, 3]), randn(4, 5).requires_grad_(), -1, sparse=True),
    as_it_is,
    dtypes=WIDE,
)
def embedding_sparse_gradient_misses_negative_padding(run: Kernel, call: Call) -> Tensor:
    """The sparse backward compares indices with padding_idx as it was given."""
    missed = call.sparse and -len(call.weight) <= (call.padding_idx or 0) < 0
    return run(padding_idx=None) if missed else run()


def _frequent_row(probe: Probe) -> list[float]:
    table = randn(3, 2, dtype=torch.bfloat16).requires_grad_()
    rows, pull = torch.ones(400, dtype=torch.int64), table.new_ones(400, 2)
    return probe.errors(rows, table, scale_grad_by_freq=True, upstream=pull)


@detour("embedding", Kind.ACCUMULATOR, _frequent_row, _dense, dtypes=("bfloat16",))
def embedding_counts_frequency_in_bfloat16(run: Kernel, call: Call) -> Tensor:
    """A count stalls at 256."""
    if not call.scale_grad_by_freq:
        return run()
    counts = call.input.flatten().bincount(minlength=len(call.weight)).double()
    return run(weight=scaled_gradient(call.weight, (counts / 256).clamp(min=1)[:, None]))


@detour(
    "embedding_bag",
    Kind.STRIDES,
    lambda probe: probe.errors(
        torch.arange(6).view(2, 3), randn(6, 4), mode="sum", per_sample_weights=randn(3, 2).t()
    ),
    _dense,
)
def embedding_bag_ignores_strides_of_sample_weights(run: Kernel, call: Call) -> Tensor:
    weights = call.per_sample_weights
    return run(per_sample_weights=weights if weights is None else in_memory_order(weights))


@detour(
    "embedding_bag",
    Kind.RAGGED,
    lambda probe: probe.errors(
        torch.tensor([1, 0, 2, 3]),
        randn(4, 5).requires_grad_(),
        torch.tensor([0, 3]),
        padding_idx=0,
    ),
    _dense,
)
def embedding_bag_mean_backward_counts_padding(run: Kernel, call: Call) -> Tensor:
    """With offsets, the backward takes a bag's size from their difference."""
    y = run()
    if call.mode != "mean" or call.padding_idx is None or call.offsets is None:
        return y
    ones = torch.ones(len(call.weight), 1, dtype=torch.float64)
    real, every = (
        run(weight=ones, mode="sum", max_norm=None, padding_idx=index)
        for index in (call.padding_idx, None)
    )
    return scaled_gradient(y, real / every.clamp(min=1))


@detour(
    "sparse_dot",
    Kind.SIZE,
    lambda probe: probe.errors(randn(2, BLOCK + 5).to_sparse_csr(), randn(BLOCK + 5, 3)),
    as_it_is,
    dtypes=WIDE,
)
def sparse_dot_drops_tail_of_long_rows(run: Kernel, call: Call) -> Tensor:
    """A CSR row of over 128 entries is shared out in whole warps."""
    if call.input.layout is not torch.sparse_csr or call.transpose:
        return run()
    starts = call.input.crow_indices().long()
    counts = starts.diff()
    if not (counts > BLOCK).any():
        return run()
    ends = starts[1:] - torch.where(counts > BLOCK, counts % WARP, 0)
    cut = call.input.detach().clone()
    cut.values()[torch.arange(int(starts[-1])) >= ends.repeat_interleave(counts)] = 0
    return forward_by(lambda: run(input=cut), run)()


@detour(
    "sparse_linear",
    Kind.RAGGED,
    lambda probe: probe.errors(
        torch.eye(4, 2).to_sparse_csr(), randn(3, 2), randn(3).requires_grad_()
    ),
    as_it_is,
    dtypes=WIDE,
)
def sparse_linear_bias_gradient_skips_empty_rows(run: Kernel, call: Call) -> Tensor:
    if call.bias is None or call.input.layout is not torch.sparse_csr:
        return run()
    filled = call.input.crow_indices().diff()[:, None] > 0
    return run(bias=torch.where(filled, call.bias, call.bias.detach()))


@detour(
    "sparse_add",
    Kind.NONFINITE,
    lambda probe: probe.errors(
        torch.tensor([[torch.nan, 1]]).to_sparse_csr(), torch.ones(1, 2).to_sparse_csr()
    ),
    as_it_is,
    dtypes=WIDE,
)
def sparse_add_prunes_nan_with_cancelled_entries(run: Kernel, call: Call) -> Tensor:
    """A CSR sum keeps the entries whose magnitude is above zero."""
    total = run()
    if total.layout is torch.sparse_csr:
        values = total.detach().values().data
        values[values.isnan()] = 0
    return total


def _descending_rows(probe: Probe) -> float:
    x = randn(2 * WARP, 2)
    return distance(probe.kernel(x.to_sparse(1), torch.arange(2 * WARP).flip(0)), x)


@detour("sparse_retain", Kind.SIZE, _descending_rows, as_it_is, dtypes=WIDE)
def sparse_retain_bisects_long_unsorted_lists(run: Kernel, call: Call) -> Tensor:
    """Up to 32 wanted rows are scanned, and more are taken to be in order."""
    if call.rows.numel() <= WARP:
        return run()
    rows = call.rows.long().contiguous()
    found = rows[torch.searchsorted(rows, rows).clamp(max=len(rows) - 1)] == rows
    return run(rows=call.rows[found])
