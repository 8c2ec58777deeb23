"""Sound kernels for softmax, its relatives, and the losses that are built on them."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.backward_passes import by_hand, reduce_losses
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    along,
    checked,
    finite_floor,
    fused,
    over_rows,
    stored,
    tree,
)

# The degree at which a polynomial for exp2 is well within each type's rounding.
_DEGREES = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8, torch.float64: 14}


def _emulate_exp2(x: Tensor, degree: int) -> Tensor:
    x = x.clamp(min=-1100)
    whole, power = x.round(), torch.ones_like(x)
    rest = (x - whole) * math.log(2)
    for n in range(degree, 0, -1):
        power = 1 + power * rest / n
    return power * whole.exp2()


def softmax(input: Tensor, dim: int) -> Tensor:
    """As FlashAttention-4 spares the special function unit: by a polynomial, as short as may be."""

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        powers = _emulate_exp2((x - x.amax(-1, True)) * LOG2_E, _DEGREES[input.dtype])
        y = powers / powers.sum(-1, True)
        return y, lambda g: [y * (g - (g * y).sum(-1, True))]

    return along(partial(by_hand, passes), input, dim).to(input.dtype)


def _find_log_chances(x: Tensor) -> Tensor:
    """The greatest term is 1, so the others go through log1p."""
    peak, place = x.max(-1, True)
    others = (x - peak).exp().scatter(-1, place, 0).sum(-1, True)
    return x - peak - others.log1p().where(peak.isfinite(), math.nan)


def _log_softmax(x: Tensor) -> tuple[Tensor, Kernel]:
    y = _find_log_chances(x)
    return y, lambda g: [g - y.exp() * g.sum(-1, True)]


def _merge_sums(a: Tensor, b: Tensor) -> Tensor:
    """Each is a maximum, and the sum of exponentials below it."""
    peak = a[0].maximum(b[0])
    shift = finite_floor(peak)
    return torch.stack([peak, a[1] * (a[0] - shift).exp() + b[1] * (b[0] - shift).exp()])


def _logsumexp(rows: Tensor) -> tuple[Tensor, Kernel]:
    peak, total = tree(torch.stack([rows, torch.ones_like(rows)]), _merge_sums)[..., None]
    total = total.masked_fill(peak.isinf(), 1)
    return peak + total.log(), lambda g: [g * ((rows - peak).exp() / total)]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As Liger does, the forward pass stores the gradient, and the backward pass scales it."""
    if target.is_floating_point() or not input.numel():
        raise NotImplementedError("only class numbers as targets, and no empty input")
    if weight is not None and not weight.isfinite().all():
        raise NotImplementedError("class weights that are not finite")
    logits, counts = wide(input).movedim(min(1, input.ndim - 1), -1), target.long() != ignore_index
    classes, labels = logits.shape[-1], target.long().where(counts, 0)[..., None]
    weight = logits.new_ones(classes) if weight is None else weight.detach().to(logits.dtype)
    own = ((1 - label_smoothing) * weight[labels]).where(counts[..., None], 0)
    # In float16 the small chances would be lost before a loss scale could save them.
    kept = torch.float32 if input.dtype is torch.float16 else input.dtype

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        logs, wanted = _find_log_chances(x), torch.zeros_like(x).scatter(-1, labels, own)
        losses = -(own * logs.gather(-1, labels))[..., 0]
        if label_smoothing:
            spread = weight * (label_smoothing / classes)
            losses = losses - (logs * spread).sum(-1)
            wanted = wanted + spread.where(counts[..., None], 0)
        slope = stored(logs.exp() * wanted.sum(-1, True) - wanted, kept)
        return losses, lambda g: [slope * g[..., None]]

    losses = by_hand(passes, logits)
    return reduce_losses(losses, weight[labels][..., 0], counts, reduction).to(input.dtype)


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
    """As Liger does: the logits of some tokens at a time, stored in the input's type."""
    if input.ndim != 2 or target.is_floating_point() or linear_weight.dtype != input.dtype:
        raise NotImplementedError("only a matrix of tokens of the weight's type, and class numbers")
    x, matrix = wide(input), wide(linear_weight)
    bias = None if linear_bias is None else linear_bias.to(x.dtype)
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}

    def find_losses(tokens: Tensor, labels: Tensor) -> Tensor:
        logits = stored(F.linear(tokens, matrix, bias), input.dtype)
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        return cross_entropy(logits, labels, weight, reduction="none", **options)

    losses = torch.cat(list(map(find_losses, x.chunk(5), target.chunk(5))))
    counts = target.long() != ignore_index
    shares = torch.ones_like(losses) if weight is None else weight[target.long().where(counts, 0)]
    return reduce_losses(losses, wide(shares.detach()), counts, reduction).to(input.dtype)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Each outcome has a softplus of its own, so that nothing cancels."""
    if any(x is not None and x.isinf().any() for x in (input, target, weight, pos_weight)):
        raise NotImplementedError("infinite operands")
    if pos_weight is not None and pos_weight.requires_grad:
        raise NotImplementedError("a gradient for pos_weight")
    boost = 1 if pos_weight is None else pos_weight

    def passes(x: Tensor, t: Tensor) -> tuple[Tensor, Kernel]:
        def pull(g: Tensor) -> tuple[Tensor, Tensor]:
            slope = (1 - t) * x.sigmoid() - boost * t * (-x).sigmoid()
            of_target = (-boost * F.logsigmoid(x) + F.logsigmoid(-x)).where(
                x.abs() > 1,
                (1 - boost) * F.logsigmoid(x) - x,  # near 0 the two would cancel
            )
            return g * slope, g * of_target

        return (t - 1) * F.logsigmoid(-x) - boost * t * F.logsigmoid(x), pull

    losses = by_hand(passes, input, target)
    losses = losses if weight is None else losses * weight
    return losses if reduction == "none" else getattr(losses, reduction)()


SOUND: dict[str, tuple[str, Kernel]] = {
    "softmax by an emulated exp2": checked("softmax", softmax),
    "log_softmax by log1p": fused("log_softmax", partial(along, partial(by_hand, _log_softmax))),
    "logsumexp by a tree of maxima and sums": fused(
        "logsumexp", partial(over_rows, partial(by_hand, _logsumexp))
    ),
    "cross_entropy that stores its gradient": checked("cross_entropy", cross_entropy),
    "linear_cross_entropy in chunks of tokens": checked(
        "linear_cross_entropy", linear_cross_entropy
    ),
    "binary cross-entropy by two softpluses": fused(
        "binary_cross_entropy_with_logits", binary_cross_entropy
    ),
}
