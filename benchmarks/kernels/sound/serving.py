"""Sound kernels for experts, sampling and low-bit products, as serving engines have them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.low_bit import read_operand
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    block_size,
    checked,
    fused,
    stored,
    tree,
)
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.low_bit import decode, expand_scales, read_scales
from opcheck.core.scaling import get_scheme


def moe_topk(
    gating_output: Tensor, topk: int, renormalize: bool = False, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    """Scores in base 2, and one search for each winner, which is then struck out."""
    logits = wide(gating_output)
    if scoring == "softmax":
        powers = ((logits - logits.detach().amax(1, True)) * LOG2_E).exp2()
        scores = powers * powers.sum(1, True).reciprocal()
    else:
        scores = logits.sigmoid()
    left, winners = scores.detach().clone(), []
    for _ in range(topk):
        winners.append(left.argmax(1, True))
        left.scatter_(1, winners[-1], -1)
    ids = torch.cat(winners, 1)
    weights = scores.gather(1, ids)
    return weights / tree(weights)[:, None] if renormalize else weights, ids.int()


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """Tokens are sorted into a padded batch. The router's weight is in the second epilogue."""
    dtype, owners = hidden_states.dtype, topk_ids.flatten().long()
    slots = (owners >= 0).nonzero()[:, 0]
    experts, order = owners[slots].sort(stable=True)
    slots = slots[order]
    ranks = torch.arange(len(slots), device=slots.device) - torch.searchsorted(experts, experts)
    capacity = int(ranks.max()) + 1 if len(slots) else 0

    def multiply(rows: Tensor, weights: Tensor) -> Tensor:
        batch = rows.new_zeros(len(weights), capacity, rows.shape[1])
        return (batch.index_put((experts, ranks), rows) @ wide(weights).mT)[experts, ranks]

    rows = wide(hidden_states)[slots // topk_ids.shape[1]]
    gate, up = stored(multiply(rows, w1), dtype).tensor_split(2, 1)
    results = multiply(stored(getattr(F, activation)(gate) * up, dtype), w2)
    results = stored(results * topk_weights.flatten()[slots, None], dtype)
    unsorted = results.new_zeros(len(owners), results.shape[1]).index_put((slots,), results)
    return unsorted.unflatten(0, topk_ids.shape).sum(1).to(dtype)


def _multiply_in_parts(a: Tensor, b: Tensor) -> Tensor:
    parts = zip(a.tensor_split(3, -1), b.tensor_split(3, -2), strict=True)
    return tree(torch.stack([left @ right for left, right in parts], -1))


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
    """One product for each group, split along its depth."""
    if offs is None:
        return _multiply_in_parts(mat_a, mat_b)
    if not len(offs):
        raise NotImplementedError("no groups")
    if mat_a.ndim == 3:
        return grouped_mm(mat_b.mT, mat_a.mT, offs=offs).mT.contiguous()
    ends = offs.tolist()
    if mat_b.ndim == 2:
        pairs = mat_a.tensor_split(ends, 1)[:-1], mat_b.tensor_split(ends)[:-1]
        return torch.stack(list(map(_multiply_in_parts, *pairs)))
    *groups, padding = mat_a.tensor_split(ends)
    return F.pad(torch.cat(list(map(_multiply_in_parts, groups, mat_b))), (0, 0, 0, len(padding)))


def _find_threshold(keys: Tensor, masses: Tensor, needed: Tensor) -> Tensor:
    """Return the greatest key at which the mass from the top reaches what is needed."""
    info = torch.iinfo(keys.dtype)
    threshold = keys.new_full((len(keys), 1), info.min)
    for bit in reversed(range(info.bits)):
        trial = torch.zeros_like(threshold) if bit == info.bits - 1 else threshold + (1 << bit)
        threshold = trial.where(masses.where(keys >= trial, 0).sum(1, True) >= needed, threshold)
    return threshold.minimum(keys.amax(1, True))


def top_k_top_p_filter(logits: Tensor, k: Tensor | None = None, p: Tensor | None = None) -> Tensor:
    """Sorts nothing: each cut is found bit by bit, and keeps all that tie there."""
    if not (logits.numel() and (logits < math.inf).all()):
        raise NotImplementedError("no logits, NaN or +inf")
    bits = (logits.detach() + 0.0).view(getattr(torch, f"int{8 * logits.itemsize}"))
    keys = bits.where(bits >= 0, bits ^ torch.iinfo(bits.dtype).max)
    y = logits.clone()
    if k is not None:
        y = y.where(keys >= _find_threshold(keys, torch.ones_like(keys), k[:, None]), -math.inf)
    if p is not None:
        masses = (wide(y) - wide(y).amax(1, True)).detach().exp()
        needed = (p[:, None] * masses.sum(1, True)).where(p[:, None] < 1, math.inf)
        y = y.where(keys >= _find_threshold(keys, masses, needed), -math.inf)
    return y


def _cut_depth(x: Tensor, run: int) -> Tensor:
    """From (rows, depth) to (runs, rows, run)."""
    padded = F.pad(x, (0, -x.shape[1] % run))
    return padded.reshape(len(x), padded.shape[1] // run, run).transpose(0, 1)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: str = "float32",
    use_fast_accum: bool = False,
) -> Tensor:
    """As DeepGEMM does, it scales each run's sum by the product of the two scales."""
    y = KERNELS["scaled_mm"](a, b, scale_a, scale_b, bias, out_dtype)  # to refuse invalid calls
    if any(x.dtype is not torch.float32 or x.isinf().any() for x in (scale_a, scale_b)):
        raise NotImplementedError("only finite float32 scales")
    (left, rows), (right, columns) = read_operand(a, scale_a), read_operand(b.t(), scale_b.t())
    is_blockwise = any(x.ndim == 2 and x.shape[1] > 1 for x in (scale_a, scale_b.t()))
    run, dtype = 128 if is_blockwise else block_size(left.shape[1], 128, 8), wide(y).dtype
    sums = _cut_depth(left.to(dtype), run) @ _cut_depth(right.to(dtype), run).mT
    factors = rows[:, ::run].T[..., None].to(dtype) * columns[:, ::run].T[:, None]
    total = (sums * factors).sum(0)
    return (total if bias is None else total + bias).to(y.dtype)


def int4_mm(
    input: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, group_size: int = 32
) -> Tensor:
    """As llama.cpp does: unsigned codes, whose offset each group's sum of inputs takes back."""
    y = KERNELS["int4_mm"](input, weight, scale, zero, group_size)  # to refuse invalid calls
    if not all(x is None or x.isfinite().all() for x in (input, scale, zero)):
        raise NotImplementedError("operands that are not finite")
    x = _cut_depth(wide(input.detach()), group_size)
    codes = _cut_depth(decode(weight, "int4").to(x.dtype) + 8, group_size)
    total, sums = torch.zeros_like(y, dtype=x.dtype), x.sum(2, True)
    for groups in torch.arange(len(x)).tensor_split(16):
        centred = x[groups] @ codes[groups].mT - 8 * sums[groups]
        total += (centred * scale.detach().T[groups, None]).sum(0)
    return (total if zero is None else total + sums[..., 0].T @ wide(zero.detach()).T).to(y.dtype)


def dequantize_scaled(
    input: Tensor,
    scale: Tensor,
    format: str = "float8_e4m3fn",
    block: Any = None,
    global_scale: Tensor | None = None,
    out_dtype: str = "float32",
) -> Tensor:
    """Looks each byte up in a table, and applies the global scale last."""
    y = KERNELS["dequantize_scaled"](input, scale, format, block, global_scale, out_dtype)
    scheme, dtype = get_scheme(format, block), wide(y).dtype
    every_byte = torch.arange(256, device=y.device).to(torch.uint8).view(input.dtype)
    table = decode(every_byte[:, None], scheme.codes).to(dtype)
    values = table[input.view(torch.uint8).long()].flatten(1)
    values = values * expand_scales(read_scales(scale).to(dtype), values.shape, scheme.block)
    return (values if global_scale is None else values * global_scale).to(y.dtype)


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Each of eight blocks sorts its share, and the last sorts their best."""
    if not input.ndim:
        return input.clone(), torch.zeros_like(input, dtype=torch.int64)
    x = input.detach().movedim(dim, -1)
    shares = torch.arange(x.shape[-1], device=x.device).tensor_split(8)
    best = [own[x[..., own].argsort(descending=largest)[..., :k]] for own in reversed(shares)]
    candidates = torch.cat(best, -1)
    winners = x.gather(-1, candidates).argsort(descending=largest)[..., :k]
    indices = candidates.gather(-1, winners).movedim(-1, dim).contiguous()
    return input.gather(dim, indices), indices


SOUND: dict[str, tuple[str, Kernel]] = {
    "moe_topk by repeated argmax": checked("moe_topk", moe_topk),
    "fused_moe as a sorted padded batch": checked("fused_moe", fused_moe),
    "split-K grouped_mm group by group": fused("grouped_mm", grouped_mm),
    "top-p by bisection": checked("top_k_top_p_filter", top_k_top_p_filter),
    "scaled_mm by the product of its scales": ("scaled_mm", scaled_mm),
    "int4_mm on unsigned codes": ("int4_mm", int4_mm),
    "dequantize_scaled by a table": ("dequantize_scaled", dequantize_scaled),
    "topk in two stages": checked("topk", topk),
}
