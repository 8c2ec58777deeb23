"""Faults in routing, grouped products, mixtures of experts and the sampling filter."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.splicing import HALVES, hooked, learning
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.experts import filter_from_the_greatest, keep_top_k_with_ties
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels.experts import fused_moe, grouped_mm, moe_topk

_HALVES = tuple(str(dtype).removeprefix("torch.") for dtype in HALVES)


def _integers(*values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _score(logits: Tensor, scoring: str) -> Tensor:
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def _route_with(choose: Callable[[Tensor, int, torch.dtype], Tensor]) -> Kernel:
    """choose: the ids, from the scores, their number and the logits' dtype."""

    def kernel(x: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax") -> Any:
        scores = _score(wide(x), scoring)
        ids = choose(scores.detach(), topk, x.dtype)
        weights = scores.gather(1, ids)
        return weights / weights.sum(-1, True) if renormalize else weights, ids.int()

    return kernel


@fault(
    "moe_topk",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(torch.tensor([[1, 2, 3], [3, 2, 1]]).bfloat16() / 4096, 1),
    dtypes=_HALVES,
)
def moe_topk_ranks_scores_in_storage_type(faulty: bool) -> Kernel:
    """The weights are right for the experts that it picks."""
    return _route_with(lambda x, k, dtype: (x.to(dtype) if faulty else x).topk(k).indices)


@fault("moe_topk", Kind.NONFINITE, lambda probe: probe.errors(torch.tensor([[1, -math.inf]]), 2))
def moe_topk_clears_a_winner_with_zero(faulty: bool) -> Kernel:
    """Once only masked experts are left, a winner ties with them and is picked again."""

    def choose(scores: Tensor, topk: int, dtype: torch.dtype) -> Tensor:
        ids = scores.argsort(dim=-1, descending=True, stable=True)[:, :topk]
        return ids.where(scores.gather(1, ids) > 0, 0) if faulty else ids

    return _route_with(choose)


@fault("moe_topk", Kind.FORMULA, lambda probe: probe.errors(learning(3, 8), 2, True))
def moe_topk_renormalises_by_a_constant(faulty: bool) -> Kernel:
    """No gradient flows through the sum of the weights."""

    def kernel(x: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax") -> Any:
        weights, ids = moe_topk(x, topk, False, scoring)
        total = (weights.detach() if faulty else weights).sum(-1, True)
        return weights / total if renormalize else weights, ids

    return kernel


@fault("moe_topk", Kind.SIZE, lambda probe: probe.errors(torch.arange(64.0)[None] % 32 / 8, 4))
def moe_topk_takes_one_candidate_from_each_lane(faulty: bool) -> Kernel:
    """Of the experts that lie 32 apart, only the best can win."""

    def choose(scores: Tensor, topk: int, dtype: torch.dtype) -> Tensor:
        if not faulty or topk > 32 or not len(scores):
            return scores.topk(topk).indices
        lanes = F.pad(scores, (0, -scores.shape[1] % 32), value=-1).view(len(scores), -1, 32)
        best, rounds = lanes.max(1)
        winners = best.topk(topk).indices
        return rounds.gather(1, winners) * 32 + winners

    return _route_with(choose)


@fault(
    "grouped_mm",
    Kind.RAGGED,
    lambda probe: probe.errors(randn(4, 8), learning(3, 8, 8), offs=_integers(2, 2, 4)),
)
def grouped_mm_leaves_an_empty_groups_gradient_unwritten(faulty: bool) -> Kernel:
    """It holds what the buffer held, which is the gradient of the group before."""

    def kernel(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
        if faulty and offs is not None and mat_b.ndim == 3:
            is_empty = (offs.diff(prepend=offs.new_zeros(1)) == 0)[:, None, None]
            mat_b = hooked(mat_b, lambda grad: grad.roll(1, 0).where(is_empty, grad))
        return grouped_mm(mat_a, mat_b, offs=offs)

    return kernel


@fault(
    "grouped_mm",
    Kind.SIZE,
    lambda probe: probe.errors(randn(4, 24), randn(24, 4), offs=_integers(11, 24)),
)
def grouped_mm_rounds_a_groups_depth_up_to_a_tile(faulty: bool) -> Kernel:
    """The loop over the depth is masked by the end of the tensor, and not by that of the group."""

    def kernel(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
        if offs is None or mat_a.ndim + mat_b.ndim > 4:
            return grouped_mm(mat_a, mat_b, offs=offs)
        tile, ends = 8 if faulty else 1, offs.tolist()
        parts = (slice(a, b + (a - b) % tile) for a, b in zip([0, *ends], ends, strict=False))
        return torch.stack([mat_a[:, depth] @ mat_b[depth] for depth in parts])

    return kernel


@fault(
    "grouped_mm",
    Kind.BOUNDS,
    lambda probe: probe.errors(randn(4, 24), randn(24, 4), offs=_integers(8, 16)),
)
def grouped_mm_takes_the_padding_into_the_last_group(faulty: bool) -> Kernel:
    def kernel(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
        if faulty and offs is not None and mat_a.ndim == mat_b.ndim:
            offs = F.pad(offs[:-1], (0, 1), value=len(mat_b))
        return grouped_mm(mat_a, mat_b, offs=offs)

    return kernel


def _mix(experts: int, *ids: list[int]) -> Witness:
    def witness(probe: Probe) -> list[float]:
        x, weights = randn(len(ids), 8), torch.rand(len(ids), len(ids[0]))
        return probe.errors(x, randn(experts, 8, 8), randn(experts, 8, 4), weights, _integers(*ids))

    return witness


def _rerouted(faulty: bool, change: Callable[[Tensor, int], Tensor]) -> Kernel:
    """change: the ids that are used, from those given and the number of experts."""

    def kernel(x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, **rest: Any) -> Any:
        return fused_moe(x, w1, w2, weights, change(ids, len(w1)) if faulty else ids, **rest)

    return kernel


@fault("fused_moe", Kind.SIZE, _mix(40, [3, 35]))
def fused_moe_drops_experts_beyond_a_warp(faulty: bool) -> Kernel:
    """One thread counts the tokens of each expert, and only 32 are started."""
    return _rerouted(faulty, lambda ids, _: ids.where(ids < 32, -1))


@fault("fused_moe", Kind.DTYPE, _mix(300, [3, 290]))
def fused_moe_sorts_expert_ids_as_bytes(faulty: bool) -> Kernel:
    return _rerouted(faulty, lambda ids, _: ids.where(ids < 0, ids % 256))


@fault("fused_moe", Kind.RAGGED, _mix(4, [0, 2], [2, 3]))
def fused_moe_drops_the_expert_after_an_empty_one(faulty: bool) -> Kernel:
    """The walk over the sorted tokens moves on by one expert at a time."""

    def change(ids: Tensor, experts: int) -> Tensor:
        return ids.where((ids == 0) | torch.isin(ids - 1, ids), -1)

    return _rerouted(faulty, change)


@fault("fused_moe", Kind.SIZE, _mix(8, *[[0]] * 200))
def fused_moe_drops_tokens_of_an_overloaded_expert(faulty: bool) -> Kernel:
    """Each expert has room for twice an even load, in blocks of 128."""

    def change(ids: Tensor, experts: int) -> Tensor:
        places = F.one_hot(ids.flatten().long() + 1, experts + 1).cumsum(0)
        place = places.gather(1, ids.reshape(-1, 1).long() + 1).view(ids.shape)
        return ids.where(place <= 128 * math.ceil(2 * ids.numel() / experts / 128), -1)

    return _rerouted(faulty, change)


@fault("fused_moe", Kind.BOUNDS, _mix(4, [0, -1]))
def fused_moe_takes_an_absent_expert_for_the_last(faulty: bool) -> Kernel:
    return _rerouted(faulty, lambda ids, experts: ids % experts)


def _filter(logits: Callable[[], Tensor], k: int | None, p: float) -> Witness:
    counts = None if k is None else _integers(k)
    return lambda probe: probe.errors(logits()[None], counts, torch.tensor([p]))


def _filter_with(is_kept: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Kernel:
    """is_kept: from the sorted logits before and after top-k, and from p as a column."""

    def kernel(logits: Tensor, k: Tensor | None = None, p: Tensor | None = None) -> Tensor:
        if p is None:
            return filter_from_the_greatest(logits, k)
        ranked, order = logits.sort(descending=True)
        left = keep_top_k_with_ties(ranked, k)
        kept = left.where(is_kept(ranked, left, p[:, None]) | (p[:, None] >= 1), -math.inf)
        return kept.scatter(1, order, kept)

    return kernel


def _sum_before(chances: Tensor) -> Tensor:
    return F.pad(chances.cumsum(-1)[:, :-1], (1, 0))


@fault("top_k_top_p_filter", Kind.FORMULA, _filter(lambda: torch.arange(20) / 16, 4, 0.5))
def top_p_ignores_what_top_k_dropped(faulty: bool) -> Kernel:
    """The probabilities are not renormalised between the two cuts."""
    return _filter_with(lambda x, left, p: _sum_before(wide(x if faulty else left).softmax(-1)) < p)


@fault("top_k_top_p_filter", Kind.FORMULA, _filter(lambda: torch.arange(20) / 16, None, 0.5))
def top_p_drops_the_token_that_reaches_p(faulty: bool) -> Kernel:
    def is_kept(ranked: Tensor, left: Tensor, p: Tensor) -> Tensor:
        chances = wide(left).softmax(-1)
        sums = chances.cumsum(-1) if faulty else _sum_before(chances)
        return (sums < p) | (torch.arange(left.shape[1]) == 0)

    return _filter_with(is_kept)


@fault(
    "top_k_top_p_filter",
    Kind.ACCUMULATOR,
    _filter(lambda: (torch.arange(-256, 256) / 256).bfloat16(), None, 0.999),
    dtypes=_HALVES,
)
def top_p_rounds_its_running_sum_to_storage_type(faulty: bool) -> Kernel:
    def is_kept(ranked: Tensor, left: Tensor, p: Tensor) -> Tensor:
        sums = _sum_before(wide(left).softmax(-1))
        return (sums.to(left.dtype) if faulty else sums) < p

    return _filter_with(is_kept)


@fault("top_k_top_p_filter", Kind.SIZE, _filter(lambda: torch.arange(4096) / 4096, None, 0.9))
def top_p_keeps_at_most_1024_tokens(faulty: bool) -> Kernel:
    """Only so many candidates are sorted."""

    def is_kept(ranked: Tensor, left: Tensor, p: Tensor) -> Tensor:
        is_sorted = torch.arange(left.shape[1]) < (1024 if faulty else math.inf)
        return (_sum_before(wide(left).softmax(-1)) < p) & is_sorted

    return _filter_with(is_kept)
