"""Sound kernels for other parts of a training step: a loss, a convolution and the updates."""

import math
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.backward_passes import by_hand, merge_parts, reduce_losses
from benchmarks.kernels.sound.products import convolution
from benchmarks.kernels.sound.reductions import (
    fused,
    power_of_two,
    tree,
)
from benchmarks.kernels.sound.sequences import in_registers

Tensors = list[Tensor]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """As Cut Cross-Entropy: the vocabulary in blocks, and the target's logit by its own product."""
    if input.ndim != 2 or target.is_floating_point() or not len(linear_weight):
        raise NotImplementedError("only a matrix of tokens, with class numbers as targets")

    def capped(logits: Tensor) -> Tensor:
        return softcap * (logits / softcap).tanh() if softcap else logits

    classes, counts = len(linear_weight), target.long() != ignore_index
    labels = target.long().where(counts, 0)
    bias = input.new_zeros(classes) if linear_bias is None else linear_bias
    weight = input.new_ones(classes) if weight is None else weight
    layers = zip(linear_weight.chunk(6), bias.chunk(6), strict=True)
    blocks = [capped(F.linear(input, *layer)) for layer in layers]
    peak, total = merge_parts(blocks)
    own = capped((input * linear_weight[labels]).sum(1) + bias[labels])
    losses = (total[:, 0].log() + (peak[:, 0] - own)) * weight[labels]
    if label_smoothing:
        parts = zip(blocks, weight.chunk(6), strict=True)
        spread = sum((total.log() + (peak - block)) @ part for block, part in parts)
        losses = (1 - label_smoothing) * losses + label_smoothing / classes * spread
    return reduce_losses(losses, weight[labels], counts, reduction)


def _by_phases(x: Tensor, weight: Tensor, stride: Any, dilation: Any, groups: int) -> Tensor:
    """A strided convolution is a sum of unstrided ones, each of a phase of the input and filter."""
    axes = list(zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True))
    counts = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in axes]
    total = x.new_zeros(())
    for row, column in product(*(range(min(k, s)) for _, k, s, _ in axes)):
        taps = weight[..., row :: stride[0], column :: stride[1]]
        phase = x[..., row * dilation[0] :: stride[0], column * dilation[1] :: stride[1]]
        sides = zip(counts, taps.shape[2:], dilation, strict=True)
        height, width = (n + (k - 1) * d for n, k, d in sides)
        windows = F.unfold(phase[..., :height, :width], taps.shape[2:], dilation)
        filters = taps.flatten(1).unflatten(0, (groups, -1))
        total = total + filters @ windows.unflatten(1, (groups, -1))
    return total.reshape(len(x), len(weight), *counts)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    """Deterministic: equal indices are sorted together, and their sum is added once."""
    if not (input.ndim and source.ndim and source.numel()):
        raise NotImplementedError("scalars, or an empty source")
    indices, order = index.flatten().long().sort(stable=True)
    rows, lengths = indices.unique_consecutive(return_counts=True)

    def passes(x: Tensor, terms: Tensor) -> tuple[Tensor, Kernel]:
        sums = torch.segment_reduce(terms.movedim(dim, 0)[order] * alpha, "sum", lengths=lengths)
        y = x.index_copy(dim, rows, x.index_select(dim, rows) + sums.movedim(0, dim))
        return y, lambda g: (g, g.index_select(dim, index.flatten()) * alpha)

    return by_hand(passes, input, source)


def adamw(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors | None = None,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    maximize: bool = False,
    step: int = 0,
    masters: Tensors | None = None,
    lazy: bool = False,
) -> None:
    """As apex does: each moment is corrected on its own, and the decay is part of the update."""
    if any(x.isinf().any() for x in masters or params):
        raise NotImplementedError("infinite weights")
    state = exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    for done, g, weight, mean, square, *peak in in_registers(params, grads, masters, lazy, *state):
        mean.mul_(betas[0]).add_(-g if maximize else g, alpha=1 - betas[0])
        square.mul_(betas[1]).addcmul_(g, g, value=1 - betas[1])
        second = peak[0].copy_(peak[0].maximum(square)) if peak else square
        first_bias, second_bias = (1 - beta ** (step + done + 1) for beta in betas)
        update = mean / first_bias / (second.sqrt() / math.sqrt(second_bias) + eps)
        weight.sub_(update.add_(weight, alpha=weight_decay), alpha=lr)


@torch.no_grad()
def clip_grad_norm(
    grads: Tensors, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """One launch for all tensors: chunks of powers are summed, and only one root is taken."""
    order = float(norm_type)
    if len({g.dtype for g in grads}) != 1 or any(g.is_sparse or not g.numel() for g in grads):
        raise NotImplementedError("mixed dtypes, or sparse or empty gradients")
    if order <= 0:
        raise NotImplementedError("only positive orders")
    sizes = torch.cat([wide(g).flatten() for g in grads]).abs()
    norm = sizes.max()
    if order != math.inf:
        unit = power_of_two(norm) if norm.isfinite() else 1
        powers = F.pad((sizes / unit) ** order, (0, -len(sizes) % 512))
        norm = tree(powers.view(-1, 512).sum(1)) ** (1 / order) * unit
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError("the total norm of the gradients is non-finite")
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for g in grads:
        g.copy_(wide(g) * factor)
    return norm.to(grads[0].dtype)


SOUND: dict[str, tuple[str, Kernel]] = {
    "linear_cross_entropy in blocks of classes": fused(
        "linear_cross_entropy", linear_cross_entropy
    ),
    "polyphase conv2d": fused("conv2d", partial(convolution, _by_phases)),
    "index_add by sorted segments": fused("index_add", index_add),
    "AdamW with the decay in its update": ("adamw", adamw),
    "clip_grad_norm by chunks of all tensors": ("clip_grad_norm", clip_grad_norm),
}
