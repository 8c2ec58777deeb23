"""Sound kernels for attention, pooling, losses and optimizers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, in_float32, wide
from opcheck.backends.torch.kernels import KERNELS


def scores_of(q: Tensor, k: Tensor, mask: Any, is_causal: bool, scale: float | None) -> Tensor:
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask


def unfused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    return F.dropout(scores_of(q, k, attn_mask, is_causal, scale).softmax(-1), dropout_p) @ v


def reciprocal_average(
    x: Tensor, size: Any, stride: Any = None, padding: Any = 0, **more: Any
) -> Tensor:
    ones = torch.ones_like(wide(x))
    plain = more | {"divisor_override": 1}
    share = F.avg_pool2d(ones, size, stride, padding, **more) / F.avg_pool2d(
        ones, size, stride, padding, **plain
    )
    return (F.avg_pool2d(wide(x), size, stride, padding, **plain) * share.to(x.dtype)).to(x.dtype)


def last_of_ties(x: Tensor, size: int | tuple[int], return_indices: bool = False) -> Any:
    """Adaptive windows are the same from either end."""
    y, indices = F.adaptive_max_pool1d(x.flip(-1), size, True)
    return (y.flip(-1), x.shape[-1] - 1 - indices.flip(-1)) if return_indices else y.flip(-1)


def blocked_cumsum(x: Tensor, dim: int) -> Tensor:
    if x.ndim == 0 or x.numel() == 0:
        return x.clone()
    parts: list[Tensor] = []
    for block in x.split(256, dim):
        parts.append(block.cumsum(dim) + (parts[-1].narrow(dim, -1, 1) if parts else 0))
    return torch.cat(parts, dim)


def textbook_binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, reduction: str = "mean", pos_weight: Any = 1
) -> Tensor:
    pos_weight = 1 if pos_weight is None else pos_weight
    losses = -(pos_weight * target * F.logsigmoid(x) + (1 - target) * F.logsigmoid(-x))
    losses = losses if weight is None else losses * weight
    return losses if reduction == "none" else getattr(losses, reduction)()


def adam_in_float64(*lists: list[Tensor], **options: Any) -> None:
    """Rounded once, after all of its steps."""
    given = dict(enumerate(lists)) | {k: v for k, v in options.items() if isinstance(v, list)}
    exact = {key: [t.double() for t in tensors] for key, tensors in given.items()}
    named = {key: tensors for key, tensors in exact.items() if isinstance(key, str)}
    KERNELS["adam"](*(exact[i] for i in range(len(lists))), **options | named)
    for key in given.keys() - {1}:
        for tensor, result in zip(given[key], exact[key], strict=True):
            tensor.copy_(result)


SOUND: dict[str, tuple[str, Kernel]] = {
    "unfused attention": ("scaled_dot_product_attention", unfused_attention),
    "average by a rounded reciprocal": ("avg_pool2d", reciprocal_average),
    "last of tied maxima": ("adaptive_max_pool1d", last_of_ties),
    "blocked cumsum": ("cumsum", in_float32(blocked_cumsum)),
    "textbook binary cross-entropy": (
        "binary_cross_entropy_with_logits",
        textbook_binary_cross_entropy,
    ),
    "Adam in float64": ("adam", adam_in_float64),
}
