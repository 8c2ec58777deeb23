"""Sound kernels for running products, running sums of exponentials, norms and divergences."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, in_float32, wide


def _scan_by_doubling(combine: Kernel, x: Tensor, dim: int) -> Tensor:
    """Hillis and Steele's scan, as a warp runs it."""
    x.sum(dim)  # raises for an axis out of range
    y, gap = torch.atleast_1d(x).movedim(dim, -1).clone(), 1
    while gap < y.shape[-1]:
        y, gap = torch.cat([y[..., :gap], combine(y[..., gap:], y[..., :-gap])], -1), 2 * gap
    return y.movedim(-1, dim).reshape(x.shape)


def cumprod_by_doubling(x: Tensor, dim: int) -> Tensor:
    """Its gradient divides by nothing, so zeros need no path of their own."""
    if not x.is_floating_point():
        return _scan_by_doubling(torch.mul, x.long(), dim)
    return _scan_by_doubling(torch.mul, wide(x), dim).to(x.dtype)


def _add_logarithms(a: Tensor, b: Tensor) -> Tensor:
    """Two masked terms would make the gradient NaN."""
    is_masked = torch.maximum(a, b) == -math.inf
    return torch.logaddexp(a.masked_fill(is_masked, 0), b).masked_fill(is_masked, -math.inf)


def logcumsumexp_by_doubling(x: Tensor, dim: int) -> Tensor:
    return _scan_by_doubling(_add_logarithms, x, dim)


def scaled_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    """As BLAS's nrm2, it divides by the largest magnitude first."""
    y = torch.linalg.vector_norm(x, ord, dim, keepdim)
    if not (x.numel() and 1 < ord < math.inf):
        return y
    peak = torch.linalg.vector_norm(x.detach(), math.inf, dim, True)
    x = x.masked_fill(peak == 0, 0)  # the root has no slope there
    peak = torch.where(peak.isfinite() & (peak > 0), peak, 1)
    return ((x / peak).abs().pow(ord).sum(dim, True).pow(1 / ord) * peak).reshape(y.shape)


def kl_div_by_difference(
    input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    x, wanted = wide(input), wide(target)
    weights = wanted.exp() if log_target else wanted
    logs = wanted if log_target else torch.where(wanted == 0, 1, wanted).log()
    losses = weights * (logs - x)
    if reduction == "none":
        return losses.to(input.dtype)
    count = {"sum": 1, "mean": x.numel(), "batchmean": len(torch.atleast_1d(x))}[reduction]
    return (losses.sum() / count).to(input.dtype)


SOUND: dict[str, tuple[str, Kernel]] = {
    "cumprod by doubling": ("cumprod", cumprod_by_doubling),
    "logcumsumexp by doubling": ("logcumsumexp", in_float32(logcumsumexp_by_doubling)),
    "norm scaled by its peak": ("vector_norm", in_float32(scaled_norm)),
    "kl_div by a difference of logarithms": ("kl_div", kl_div_by_difference),
}
