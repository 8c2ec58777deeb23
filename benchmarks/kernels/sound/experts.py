"""Sound kernels for routing, mixtures of experts and the sampling filter."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import wide
from benchmarks.kernels.sound.reductions import checked


def route_by_logits(
    gating_output: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    """Rank before scoring, and prefer the last of equal experts."""
    logits = wide(gating_output)
    ids = logits.argsort(dim=-1, stable=True).flip(-1)[:, :topk]
    chosen = logits.gather(1, ids)
    if renormalize:
        weights = (F.logsigmoid(chosen) if scoring == "sigmoid" else chosen).softmax(-1)
    else:
        weights = chosen.sigmoid() if scoring == "sigmoid" else logits.softmax(-1).gather(1, ids)
    return weights, ids.int()


def run_expert_by_expert(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """As model code does: every step rounds to the storage type, and so does the running sum."""
    total = torch.zeros_like(hidden_states)
    for expert, (first, second) in enumerate(zip(w1, w2, strict=True)):
        tokens, slots = torch.where(topk_ids == expert)
        gate, up = F.linear(hidden_states[tokens], first).chunk(2, -1)
        result = F.linear(getattr(F, activation)(gate) * up, second)
        weights = topk_weights[tokens, slots, None].to(total.dtype)
        total = total.index_add(0, tokens, result * weights)
    return total


def keep_top_k_with_ties(logits: Tensor, k: Tensor | None) -> Tensor:
    if k is None:
        return logits
    least = logits.sort(descending=True).values.gather(1, k.long()[:, None] - 1)
    return logits.masked_fill(logits < least, -math.inf)


def filter_from_the_least(
    logits: Tensor, k: Tensor | None = None, p: Tensor | None = None
) -> Tensor:
    """As vLLM does: top-k keeps its ties, and top-p drops a tail of at most 1 - p."""
    logits = keep_top_k_with_ties(logits, k)
    if p is None:
        return logits
    ranked, order = logits.sort()
    is_dropped = wide(ranked).softmax(-1).cumsum(-1) <= 1 - p[:, None]
    is_dropped[:, -1] = False
    return logits.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)


def filter_from_the_greatest(
    logits: Tensor, k: Tensor | None = None, p: Tensor | None = None, *, keeps_ties: bool = False
) -> Tensor:
    """Rank the probabilities, and keep each until those before it reach p."""
    logits = keep_top_k_with_ties(logits, k)
    if p is None:
        return logits
    chances = wide(logits).softmax(-1)
    ranked, order = chances.sort(descending=True)
    before = F.pad(ranked.cumsum(-1)[:, :-1], (1, 0))
    is_kept = (before < p[:, None]) | (p[:, None] >= 1)
    if keeps_ties:  # as a search for a threshold does
        is_kept = ranked >= ranked.where(is_kept, 1).amin(-1, keepdim=True)
    return logits.where(is_kept.scatter(1, order, is_kept), -math.inf)


_FILTER = "top_k_top_p_filter"
SOUND = {
    "moe_topk by the logits": checked("moe_topk", route_by_logits),
    "fused_moe expert by expert": checked("fused_moe", run_expert_by_expert),
    "top-p from the least": checked(_FILTER, filter_from_the_least),
    "top-p from the greatest": checked(_FILTER, filter_from_the_greatest),
    "top-p by a threshold": checked(_FILTER, partial(filter_from_the_greatest, keeps_ties=True)),
}
