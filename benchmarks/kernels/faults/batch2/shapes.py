"""Faults in reductions, ops that move elements, quantisation and dropout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.masks import _dropout, _fair, _likeness
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.reductions import Dims, _axes, _rows
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning, spliced
from benchmarks.kernels.parts import Kernel, rounded_once, wide
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS


@fault(
    "amax",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(torch.zeros(2, 1000, dtype=torch.bfloat16, requires_grad=True), 1),
    dtypes=("float16", "bfloat16"),
)
def amax_gradient_counts_ties_in_the_storage_type(faulty: bool) -> Kernel:
    """The count stalls at 256 in bfloat16, and at 2,048 in float16."""
    right = rounded_once(KERNELS["amax"])

    def kernel(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        axes = _axes(input, dim)
        if faulty and input.requires_grad and input.itemsize == 2 and input.numel():
            ties = (input == input.amax(axes, True)).sum(axes, True).clamp(min=1)
            excess = ties / ties.clamp(max=2 / torch.finfo(input.dtype).eps)
            input = hooked(input, lambda grad: (grad * excess).to(grad.dtype))
        return right(input, () if dim is None else dim, keepdim)

    return kernel


@fault(
    "sum",
    Kind.DTYPE,
    lambda probe: probe.errors(torch.ones(5000, dtype=torch.bool)),
    dtypes=("bool",),
)
def sum_of_bools_counts_in_lanes_of_one_byte(faulty: bool) -> Kernel:
    """Each of 16 lanes wraps at 256, so short or sparse rows are right."""
    right = rounded_once(KERNELS["sum"])

    def kernel(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        y = right(input, dim, keepdim)
        if not (faulty and input.dtype is torch.bool and input.numel()):
            return y
        rows = _rows(input, dim).long()
        vectors = KERNELS["pad"](rows, (0, -rows.shape[-1] % 16)).unflatten(-1, (-1, 16))
        return (vectors.sum(-2) % 256).sum(-1).reshape(y.shape)

    return kernel


@fault(
    "softmax",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(learning(3, 5), 1, upstream=randn(5).expand(3, 5)),
)
def softmax_gradient_takes_any_expanded_upstream_for_a_constant(faulty: bool) -> Kernel:
    """The gradient is zero only if the upstream one is expanded along the softmax's own axis."""

    def shortcut(grad: Tensor) -> Tensor:
        expanded = any(
            n > 1 and not step for n, step in zip(grad.shape, grad.stride(), strict=True)
        )
        return grad * 0 if expanded else grad

    return spliced(faulty, exactly("softmax"), lambda y, *_, **__: hooked(y, shortcut))


@fault(
    "cumsum",
    Kind.CANCELLATION,
    lambda probe: probe.errors(learning(4), 0, upstream=torch.tensor([2.0**26, 8, -8.25, 0.25])),
    dtypes=("float32", "float64"),
)
def cumsum_gradient_subtracts_each_prefix_from_the_total(faulty: bool) -> Kernel:
    """It saves a reversal, but the last gradients carry the rounding error of the whole row."""
    right = rounded_once(KERNELS["cumsum"])

    def kernel(input: Tensor, dim: int) -> Tensor:
        if not (faulty and input.requires_grad and input.ndim and input.numel()):
            return right(input, dim)

        def suffixes(grad: Tensor) -> Tensor:
            prefixes = wide(grad).cumsum(dim)
            return (prefixes.narrow(dim, -1, 1) - prefixes + grad).to(grad.dtype)

        return joined(right(input, dim), hooked(input, suffixes))

    return kernel


def _after_dirty_blocks(probe: Probe) -> float:
    x = learning(4, 50)
    y = probe.kernel(x, 0, torch.tensor([0, 0, 2, 2]))
    dirty = [torch.full_like(x, 7) for _ in range(256)]
    del dirty[::2]  # with live neighbours, the freed blocks are not merged
    return float(torch.autograd.grad(y.sum(), x)[0][1::2].nan_to_num(1).abs().max())


@fault("index_select", Kind.UNINITIALISED, _after_dirty_blocks)
def index_select_gradient_is_not_cleared_for_an_index_as_long_as_the_axis(faulty: bool) -> Kernel:
    """It expects such an index to reach every slice, which one with repeats does not."""
    right = rounded_once(KERNELS["index_select"])

    def kernel(input: Tensor, dim: int, index: Tensor) -> Tensor:
        def uncleared(grad: Tensor) -> Tensor:
            reached = index.long().unique()
            return torch.empty_like(grad).index_copy(dim, reached, grad.index_select(dim, reached))

        if faulty and input.ndim and index.numel() == input.shape[dim]:
            input = hooked(input, uncleared)
        return right(input, dim, index)

    return kernel


@fault(
    "flip",
    Kind.SIZE,
    lambda probe: probe.errors(randn(2, 64, dtype=torch.float16), (1,)),
    dtypes=("float16", "bfloat16"),
)
def flip_of_16_bit_rows_reverses_words_but_not_their_halves(faulty: bool) -> Kernel:
    """Only rows that fill whole warps of 32-bit words take the packed path."""

    def change(y: Tensor, input: Tensor, dims: Sequence[int]) -> Tensor:
        if not (input.ndim and input.numel() and input.itemsize == 2 and input.is_contiguous()):
            return y
        if input.shape[-1] % 64 or not {-1, input.ndim - 1} & set(dims):
            return y
        return joined(y.unflatten(-1, (-1, 2)).flip(-1).flatten(-2), y)

    return spliced(faulty, KERNELS["flip"], change)


def _two_orders(probe: Probe) -> list[float]:
    return probe.errors(randn(3, 3, 3), (1, 2, 0)) + probe.errors(randn(3, 3, 3), (2, 0, 1))


@fault("permute", Kind.STALE, _two_orders)
def permute_plan_key_has_both_shapes_but_not_the_order(faulty: bool) -> Kernel:
    """Two orders share a plan if they differ only among axes of one length."""
    plans: dict[Any, tuple[int, ...]] = {}

    def change(y: Tensor, input: Tensor, dims: Sequence[int]) -> Tensor:
        key = (input.shape, input.stride(), input.dtype, y.shape)
        return input.permute(plans.setdefault(key, tuple(dims)))

    return spliced(faulty, KERNELS["permute"], change)


@fault(
    "quantize",
    Kind.FORMULA,
    lambda probe: probe.errors(torch.tensor([-2.0, 0.25, 2.0]), *torch.tensor([-1.0, 1.0])),
)
def quantize_saturates_int8_at_minus_128(faulty: bool) -> Kernel:
    """It leaves the clamp to a saturating cast, which shows only below a given range."""

    def change(y: Any, input: Tensor, *_: Any, **__: Any) -> Any:
        levels, low, high = y
        if levels.dtype is not torch.int8:
            return y
        below = (high > 0) & (input.double() * 127 <= -127.5 * high.double())
        return levels.masked_fill(below, -128), low, high

    return spliced(faulty, rounded_once(KERNELS["quantize"]), change)


def _likeness_within_vectors(probe: Probe) -> float:
    return _likeness(*probe.kernel(torch.ones(4096, 2, 4, dtype=torch.float16)).unbind(1))


@fault("dropout", Kind.MASKS, _likeness_within_vectors, dtypes=("float16", "bfloat16"))
def dropout_spreads_four_draws_over_a_vector_of_eight(faulty: bool) -> Kernel:
    """Philox gives four numbers a call, and a 16-byte vector holds eight 16-bit elements."""

    def draw(count: int, p: float, dtype: torch.dtype) -> Tensor:
        keep = _fair(count, p, dtype)
        packed = dtype.itemsize == 2 and count % 8 == 0
        return keep[torch.arange(count) & ~4] if faulty and packed else keep

    return _dropout(draw)
