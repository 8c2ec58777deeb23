"""Faults in sorting, selection and scatters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import joined, learning
from benchmarks.kernels.parts import Kernel, rounded_once, wide
from benchmarks.kernels.sound import selection as sound
from benchmarks.kernels.sound.selection import PREFERENCES, Ranked, order_rows, rank_along
from benchmarks.kernels.witness import Probe, distance, randn

_FIRST, _LAST = PREFERENCES["first"], PREFERENCES["last"]
_INTEGERS = ("int32", "int64")
_BLOCK = 1024


def _topk(faulty: bool, choose: Callable[[Tensor, int, bool], Tensor]) -> Kernel:
    """choose: from the rows, k and whether the largest are wanted, the faulty indices."""

    def kernel(
        input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
    ) -> Ranked:
        right = sound.topk(_FIRST, input, k, dim, largest, sorted)
        if not (faulty and right[0].numel()):
            return right
        return rank_along(lambda rows: choose(rows, k, largest), input, dim)

    return kernel


def _keep_best(rows: Tensor, candidates: Tensor, k: int, largest: bool) -> Tensor:
    return candidates.gather(1, order_rows(rows.gather(1, candidates), largest)[:, :k])


@fault("topk", Kind.FORMULA, lambda probe: probe.errors(torch.tensor([1.0, 1, 1, 5]), 2))
def topk_takes_the_first_k_that_reach_the_threshold(faulty: bool) -> Kernel:
    """Values that equal the k-th crowd out a greater one behind them."""

    def choose(rows: Tensor, k: int, largest: bool) -> Tensor:
        kth = rows.gather(1, order_rows(rows, largest)[:, k - 1 : k])
        misses = (rows < kth) | (kth.isnan() > rows.isnan()) if largest else ~(rows <= kth)
        misses &= largest | ~kth.isnan()
        return _keep_best(rows, order_rows(misses, False)[:, :k], k, largest)

    return _topk(faulty, choose)


@fault("topk", Kind.FORMULA, lambda probe: _count_repeats(probe.kernel(torch.ones(4), 2)[1]))
def topk_looks_its_indices_up_by_value(faulty: bool) -> Kernel:
    """Equal values all get the index of the first."""

    def choose(rows: Tensor, k: int, largest: bool) -> Tensor:
        best = order_rows(rows, largest)[:, :k]
        is_new = F.pad(rows.gather(1, best).diff() != 0, (1, 0), value=True)
        return best.gather(1, (is_new * torch.arange(k)).cummax(1).values)

    return _topk(faulty, choose)


def _count_repeats(indices: Tensor) -> float:
    return indices.numel() - indices.unique().numel()


@fault("topk", Kind.SIZE, lambda probe: probe.errors(torch.arange(65536.0), 40))
def topk_keeps_32_candidates_of_each_block(faulty: bool) -> Kernel:
    """It takes the winners of a long row for evenly spread, as random data has them."""

    def choose(rows: Tensor, k: int, largest: bool) -> Tensor:
        if rows.shape[1] < _BLOCK * k / 4:
            return order_rows(rows, largest)[:, :k]
        blocks = enumerate(rows.split(_BLOCK, 1))
        kept = [order_rows(block, largest)[:, :32] + n * _BLOCK for n, block in blocks]
        return _keep_best(rows, torch.cat(kept, 1), k, largest)

    return _topk(faulty, choose)


@fault(
    "topk",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(torch.tensor([1, 1 + 2.0**-20]), 1),
    dtypes=("float32",),
)
def topk_packs_the_index_into_the_low_bits_of_the_key(faulty: bool) -> Kernel:
    """Values that differ only in their last 8 bits are ordered by index."""

    def choose(rows: Tensor, k: int, largest: bool) -> Tensor:
        keys = (rows.float().contiguous().view(torch.int32) & -256).view(torch.float32)
        return order_rows(keys, largest)[:, :k]

    return _topk(faulty, choose)


@fault(
    "topk",
    Kind.NONFINITE,
    lambda probe: _count_repeats(probe.kernel(torch.tensor([1, -math.inf, -math.inf]), 2)[1]),
)
def topk_masks_each_winner_with_minus_infinity(faulty: bool) -> Kernel:
    """Once a masked row has run out of finite values, an earlier winner wins again."""

    def choose(rows: Tensor, k: int, largest: bool) -> Tensor:
        best = order_rows(rows, largest)[:, :k]
        return best.masked_fill(largest & (rows.gather(1, best) == -math.inf), 0)

    return _topk(faulty, choose)


@fault(
    "topk",
    Kind.FORMULA,
    lambda probe: _measure_stray_gradient(probe, torch.ones(4, requires_grad=True)),
)
def topk_selects_again_in_its_backward_pass(faulty: bool) -> Kernel:
    """It saves no indices, and the second selection breaks ties the other way."""

    def kernel(input: Tensor, k: int, dim: int = -1, largest: bool = True, **_: Any) -> Ranked:
        values, indices = sound.topk(_FIRST, input, k, dim, largest)
        again = sound.topk(_LAST if faulty else _FIRST, input, k, dim, largest)[0]
        return joined(values, again), indices

    return kernel


def _measure_stray_gradient(probe: Probe, x: Tensor) -> float:
    values, indices = probe.kernel(x, 2)
    return distance(
        *(torch.autograd.grad(y.sum(), x)[0] for y in (values, x.gather(0, indices))),
    )


def _sort(faulty: bool, choose: Callable[[Tensor, bool], Tensor]) -> Kernel:
    def kernel(
        input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
    ) -> Ranked:
        order = choose if faulty else order_rows
        return rank_along(lambda rows: order(rows, descending), input, dim)

    return kernel


@fault("sort", Kind.OPTION, lambda probe: probe.errors(torch.ones(3), descending=True, stable=True))
def sort_descends_by_flipping_an_ascending_sort(faulty: bool) -> Kernel:
    """That reverses equal values, which a stable sort may not."""
    return _sort(faulty, lambda rows, down: order_rows(rows, False).flip((1,) * down))


@fault("sort", Kind.NONFINITE, lambda probe: probe.errors(torch.tensor([1, -math.nan])))
def sort_by_radix_puts_a_negative_nan_first(faulty: bool) -> Kernel:
    """On x86, 0/0 and inf - inf have their sign bit set."""

    def choose(rows: Tensor, descending: bool) -> Tensor:
        return order_rows(rows.masked_fill(rows.isnan() & rows.signbit(), -math.inf), descending)

    return _sort(faulty, choose)


@fault("sort", Kind.FORMULA, lambda probe: probe.errors(torch.tensor([0.0, -0.0]), stable=True))
def sort_by_radix_puts_minus_zero_before_zero(faulty: bool) -> Kernel:
    """They are equal, so a stable sort must keep their order."""

    def choose(rows: Tensor, descending: bool) -> Tensor:
        by_sign = order_rows(~rows.signbit(), descending)
        return _keep_best(rows, by_sign, rows.shape[1], descending)

    return _sort(faulty, choose)


@fault(
    "sort",
    Kind.DTYPE,
    lambda probe: probe.errors(torch.tensor([2**25 + 1, 2**25])),
    dtypes=_INTEGERS,
)
def sort_compares_integers_as_float32(faulty: bool) -> Kernel:
    return _sort(faulty, lambda rows, descending: order_rows(rows.float(), descending))


def _argmax(faulty: bool, choose: Callable[[Tensor], Tensor]) -> Kernel:
    def kernel(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        right = input.argmax(dim, keepdim)
        if not (faulty and input.numel()):
            return right
        rows = input.reshape(1, -1) if dim is None or not input.ndim else input.movedim(dim, -1)
        return choose(rows.reshape(-1, rows.shape[-1])).view(right.shape)

    return kernel


@fault(
    "argmax",
    Kind.FORMULA,
    lambda probe: probe.errors(torch.arange(33.0).remainder(31).eq(1).float()),
)
def argmax_prefers_the_lower_lane_at_a_tie(faulty: bool) -> Kernel:
    """Each of 32 lanes keeps its first maximum, but their merge does not compare indices."""

    def choose(rows: Tensor) -> Tensor:
        by_lane = (torch.arange(rows.shape[1]) % 32).argsort(stable=True)
        return by_lane[rows[:, by_lane].argmax(1)]

    return _argmax(faulty, choose)


@fault("argmax", Kind.SIZE, lambda probe: probe.errors(torch.arange(70000.0)))
def argmax_keeps_its_index_in_16_bits(faulty: bool) -> Kernel:
    return _argmax(faulty, lambda rows: rows.argmax(1) % 2**16)


@fault("argmax", Kind.NONFINITE, lambda probe: probe.errors(torch.full((3,), -math.inf)))
def argmax_of_a_fully_masked_row_keeps_its_initial_index(faulty: bool) -> Kernel:
    """Nothing is greater than the initial -inf, so the index stays -1."""
    return _argmax(faulty, lambda rows: rows.argmax(1).masked_fill(rows.amax(1) == -math.inf, -1))


_TWICE = torch.tensor([0, 0])


@fault("gather", Kind.OVERWRITE, lambda probe: probe.errors(learning(2), 0, _TWICE))
def gather_gradient_stores_where_it_must_add(faulty: bool) -> Kernel:
    def kernel(input: Tensor, dim: int, index: Tensor) -> Tensor:
        y = input.gather(dim, index.contiguous())
        places = torch.arange(input.numel()).view(input.shape).gather(dim, index).flatten()
        is_stored = torch.isin(torch.arange(len(places)), sound.find_winners(places, _LAST))
        return torch.where(is_stored.view(y.shape), y, y.detach()) if faulty else y

    return rounded_once(kernel)


def _measure_gradient_of_loser(probe: Probe) -> float:
    src = torch.tensor([1.0, 2.0], requires_grad=True)
    y = probe.kernel(torch.zeros(1), 0, _TWICE, src)
    return distance(torch.autograd.grad(y.sum(), src)[0], 1.0 * (src == y))


@fault("scatter", Kind.FORMULA, _measure_gradient_of_loser)
def scatter_gradient_goes_to_another_writer_than_the_winner(faulty: bool) -> Kernel:
    def kernel(input: Tensor, dim: int, index: Tensor, src: Any) -> Tensor:
        graph = sound.scatter(_FIRST if faulty else _LAST, input, dim, index, src)
        return joined(sound.scatter(_LAST, input, dim, index, src), graph)

    return kernel


@fault(
    "scatter_add",
    Kind.STRIDES,
    lambda probe: probe.errors(torch.zeros(2, 2), 1, _TWICE.view(2, 1), randn(2, 2)),
)
def scatter_add_reads_a_larger_source_with_the_strides_of_the_index(faulty: bool) -> Kernel:
    def kernel(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
        index = index.contiguous()  # PyTorch misreads `src` by some expanded ones
        y = input.scatter_add(dim, index, src)
        misread = src.flatten()[: index.numel()].view(index.shape)
        return input.scatter_add(dim, index, misread) if faulty else y

    return rounded_once(kernel)


def _scatter_reduce(faulty: bool, change: Kernel) -> Kernel:
    """change: from the right kernel and the arguments, the faulty result."""
    right = partial(sound.scatter_reduce, _FIRST)

    def kernel(
        input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
    ) -> Tensor:
        arguments = input, dim, index, src, reduce, include_self
        return change(right, *arguments) if faulty else right(*arguments)

    return kernel


@fault(
    "scatter_reduce",
    Kind.OPTION,
    lambda probe: probe.errors(randn(1), 0, _TWICE, -torch.ones(2), "amax", include_self=False),
)
def scatter_reduce_starts_a_maximum_at_zero(faulty: bool) -> Kernel:
    """Without `include_self` it clears the written places, as for a sum."""

    def change(right: Kernel, input: Tensor, dim: int, index: Tensor, *rest: Any) -> Tensor:
        if rest[1:] != ("amax", False):
            return right(input, dim, index, *rest)
        return right(input.scatter(dim, index, 0), dim, index, rest[0], "amax")

    return _scatter_reduce(faulty, change)


@fault(
    "scatter_reduce",
    Kind.FORMULA,
    lambda probe: probe.errors(torch.tensor([-1]), 0, _TWICE, torch.tensor([0, 0]), "mean"),
    dtypes=_INTEGERS,
)
def scatter_reduce_truncates_a_mean_of_integers(faulty: bool) -> Kernel:
    """C's division rounds a negative mean up."""

    def change(right: Kernel, input: Tensor, dim: int, index: Tensor, *rest: Any) -> Tensor:
        if rest[1] != "mean":
            return right(input, dim, index, *rest)
        return right(input.double(), dim, index, rest[0].double(), *rest[1:]).to(input.dtype)

    return _scatter_reduce(faulty, change)


@fault(
    "scatter_reduce",
    Kind.NONFINITE,
    lambda probe: probe.errors(
        torch.ones(1), 0, _TWICE, torch.tensor([0.0, 2.0], requires_grad=True), "prod"
    ),
)
def scatter_reduce_gives_a_zero_factor_no_gradient(faulty: bool) -> Kernel:
    """It divides the product by the factor, and replaces 0/0 with 0."""

    def change(
        right: Kernel, input: Tensor, dim: int, index: Tensor, src: Tensor, *rest: Any
    ) -> Any:
        src = torch.where(src == 0, src.detach(), src) if rest[0] == "prod" else src
        return right(input, dim, index, src, *rest)

    return _scatter_reduce(faulty, change)


@fault(
    "index_put",
    Kind.OVERWRITE,
    lambda probe: probe.errors(torch.zeros(2), [torch.tensor([1, -1])], torch.ones(2), True),
)
def index_put_merges_repeats_before_it_wraps_negative_indices(faulty: bool) -> Kernel:
    """Rows -1 and n - 1 are summed apart, and then one sum overwrites the other."""

    def kernel(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
        y = sound.index_put(_LAST, input, indices, values, accumulate)
        if not (faulty and accumulate and len(indices) == 1 and indices[0].dtype != torch.bool):
            return y
        rows = indices[0]
        is_lost = (rows < 0) & torch.isin(rows + len(input), rows)
        terms = wide(values).expand(input[rows].shape)[~is_lost]
        return wide(input).index_put((rows[~is_lost],), terms, True).to(input.dtype)

    return kernel


@fault(
    "masked_fill",
    Kind.NONFINITE,
    lambda probe: probe.errors(torch.tensor([math.inf]), torch.tensor([True]), -math.inf),
)
def masked_fill_adds_minus_infinity(faulty: bool) -> Kernel:
    """An additive mask turns a masked inf into NaN, and keeps a masked NaN."""

    def kernel(input: Tensor, mask: Tensor, value: Any) -> Tensor:
        y = input.masked_fill(mask, value)
        if not faulty or torch.is_tensor(value) or value != -math.inf:
            return y
        return joined(input + torch.zeros_like(y).masked_fill(mask, value), y)

    return kernel
