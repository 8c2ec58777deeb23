"""Sound kernels whose backward passes are written by hand, as in Triton's libraries."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    along,
    checked,
    finite_floor,
    fused,
    stored,
    tree,
)


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Kernel, *operands: Tensor | None) -> Any:
        ctx.save_for_backward(*operands)
        results, ctx.pull = passes(*(None if x is None else wide(x) for x in operands))
        # The backward pass may hold the results.
        return tuple(y.clone() for y in results) if isinstance(results, tuple) else results.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("no second derivative")
        pairs = zip(ctx.saved_tensors, ctx.pull(*map(wide, upstream)), strict=True)
        return None, *(None if x is None else g.sum_to_size(x.shape).to(x.dtype) for x, g in pairs)


def by_hand(passes: Kernel, *operands: Tensor | None) -> Any:
    """passes: from widened operands, the results and the function for all their gradients."""
    return _ByHand.apply(passes, *operands)


def _sum_in_stripes(rows: Tensor) -> Tensor:
    """Each of 32 blocks has a partial sum of every 32nd row, and a second kernel adds them."""
    padded = F.pad(rows, (0, 0, 0, -len(rows) % 32))
    return tree(padded.view(len(padded) // 32, 32, rows.shape[1]).sum(0).T)


def _as_rows(x: Tensor, axes: int) -> Tensor:
    return x.reshape(x.shape[: x.ndim - axes].numel(), x.shape[x.ndim - axes :].numel())


def _normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, axes: int, eps: float, centres: bool
) -> tuple[Tensor, Kernel]:
    """Saves each row's mean and scale, and projects the gradient with two sums for each row."""
    rows, inner = _as_rows(x, axes), x.shape[x.ndim - axes :]
    mean = rows.mean(1, True) if centres else 0
    scale = 1 / ((rows - mean).square().mean(1, True) + eps).sqrt()
    gain = 1 if weight is None else weight.flatten()

    def pull(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        g, unit = _as_rows(upstream, axes), (rows - mean) * scale
        weighted = g * gain
        along_unit = unit * (unit * weighted).mean(1, True)
        projected = weighted - (along_unit + weighted.mean(1, True) if centres else along_unit)
        sums = (_sum_in_stripes(terms).reshape(inner) for terms in (g * unit, g))
        return (projected * scale).reshape(x.shape), *sums

    y = (rows - mean) * scale * gain
    return (y if bias is None else y + bias.flatten()).reshape(x.shape), pull


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    passes = partial(_normalise, axes=len(normalized_shape), eps=eps, centres=True)
    return by_hand(passes, input, weight, bias).to(input.dtype)


def rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    eps = torch.finfo(wide(input).dtype).eps if eps is None else eps
    passes = partial(_normalise, axes=len(normalized_shape), eps=eps, centres=False)
    return by_hand(passes, input, weight, None).to(input.dtype)


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The norm is of the unrounded sum, and both gradients meet before they are rounded."""
    total, dtype = wide(input) + wide(residual), torch.result_type(input, residual)
    return rms_norm(total, total.shape[-1:], weight, eps).to(dtype), total.to(dtype)


def _gate(activation: Callable[[Tensor], tuple[Tensor, Tensor]], input: Tensor) -> Tensor:
    """activation: its value and slope. The backward pass finds both again."""

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        gate, up = x.tensor_split(2, -1)

        def pull(g: Tensor) -> list[Tensor]:
            value, slope = activation(gate)
            return [torch.cat([g * slope * up, g * value], -1)]

        return stored(activation(gate)[0], input.dtype) * up, pull

    return by_hand(passes, input).to(input.dtype)


def _silu(x: Tensor) -> tuple[Tensor, Tensor]:
    share = x.sigmoid()
    return x * share, share + x * share * (-x).sigmoid()


def _gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    share = (x * -math.sqrt(0.5)).erfc() / 2
    return x * share, share + x * (x * x * (-LOG2_E / 2)).exp2() / math.sqrt(2 * math.pi)


def _tanh_gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    near, factor = x.clamp(-30, 30), math.sqrt(8 / math.pi)  # it is saturated beyond
    cubic = 0.044715 * near * near
    inner = factor * near * (1 + cubic)
    share = inner.sigmoid()
    return x * share, share + near * share * (-inner).sigmoid() * factor * (1 + 3 * cubic)


def silu_and_mul(input: Tensor) -> Tensor:
    return _gate(_silu, input)


def gelu_and_mul(input: Tensor, approximate: str = "none") -> Tensor:
    return _gate(_tanh_gelu if approximate == "tanh" else _gelu, input)


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """A table in the storage type, and each element's partner by its index. Gradients turn back."""
    width = query.shape[-1] if rotary_dim is None else rotary_dim
    places, half = torch.arange(width, device=query.device), max(width // 2, 1)
    pairs, partners = (
        (places // 2, places ^ 1) if interleave else (places % half, places.roll(half))
    )
    angles = positions[:, None, None].double() / rope_scale * rope_theta ** (-pairs.double() / half)
    cos, sin = (wide(x.to(query.dtype)) for x in (angles.cos(), angles.sin()))
    sin = sin.where(partners < places, -sin)

    def turn(x: Tensor, sin: Tensor) -> Tensor:
        return torch.cat([x[..., :width] * cos + x[..., partners] * sin, x[..., width:]], -1)

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        return turn(x, sin), lambda g: [turn(g, -sin)]

    return by_hand(passes, query).to(query.dtype), by_hand(passes, key).to(key.dtype)


def merge_parts(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the maximum and the sum of exponentials below it, from those of each part of a row."""
    peaks = torch.cat([part.detach().amax(-1, True) for part in parts], -1)
    shifts, peak = finite_floor(peaks).split(1, -1), finite_floor(peaks.amax(-1, True))
    sums = [(part - shift).exp().sum(-1, True) for part, shift in zip(parts, shifts, strict=True)]
    return peak, (torch.cat(sums, -1) * (peaks - peak).exp()).sum(-1, True)


def softmax(input: Tensor, dim: int) -> Tensor:
    """Several blocks share a row. The backward pass finds the chances again, unrounded."""

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        peak, total = merge_parts(x.chunk(7, -1))

        def chances() -> Tensor:
            return (x - peak).exp() * total.reciprocal()

        return chances(), lambda g: [(g - (g * chances()).sum(-1, True)) * chances()]

    return along(partial(by_hand, passes), input, dim)


def reduce_losses(losses: Tensor, weights: Tensor, counts: Tensor, reduction: str) -> Tensor:
    losses = losses.where(counts, 0)
    if reduction == "none":
        return losses
    return losses.sum() / weights.where(counts, 0).sum() if reduction == "mean" else losses.sum()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Saves two numbers for each row, and makes the gradient from the logits in one pass."""
    if target.is_floating_point() or not input.numel():
        raise NotImplementedError("only class numbers as targets, and no empty input")
    logits, counts = input.movedim(min(1, input.ndim - 1), -1), target.long() != ignore_index
    weight = logits.new_ones(logits.shape[-1]) if weight is None else weight.detach()
    labels = target.long().where(counts, 0)[..., None]
    own, spread = (1 - label_smoothing) * weight[labels], weight * (label_smoothing / len(weight))

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        peak, total = merge_parts(x.chunk(5, -1))

        def pull(g: Tensor) -> list[Tensor]:
            slope = (x - peak).exp() * ((own + spread.sum()) / total) - spread
            return [
                (slope.scatter_add(-1, labels, -own) * g[..., None]).where(counts[..., None], 0)
            ]

        losses = own * (total.log() - (x.gather(-1, labels) - peak))
        if label_smoothing:
            losses = losses + spread.sum() * total.log() - ((x - peak) * spread).sum(-1, True)
        return losses[..., 0], pull

    return reduce_losses(by_hand(passes, logits), weight[labels][..., 0], counts, reduction)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The gradients of the weight and the bias are sums over parts of the tokens."""
    if weight.ndim != 2:
        raise NotImplementedError("only a matrix as the weight")

    def passes(x: Tensor, w: Tensor, b: Tensor | None) -> tuple[Tensor, Kernel]:
        def pull(g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            parts = zip(*(_as_rows(t, 1).tensor_split(4) for t in (g, x)), strict=True)
            sums = tree(torch.stack([pulls.T @ rows for pulls, rows in parts], -1))
            is_vector = b is not None and b.ndim == 1
            return g @ w, sums, _sum_in_stripes(_as_rows(g, 1)) if is_vector else g

        return x @ w.T if b is None else x @ w.T + b, pull

    return by_hand(passes, input, weight, bias)


SOUND: dict[str, tuple[str, Kernel]] = {
    "layer_norm with striped parameter gradients": checked("layer_norm", layer_norm),
    "rms_norm with a saved scale": checked("rms_norm", rms_norm),
    "add_rms_norm of the unrounded sum": checked("add_rms_norm", add_rms_norm),
    "silu_and_mul that recomputes its gate": checked("silu_and_mul", silu_and_mul),
    "gelu_and_mul that recomputes its gate": checked("gelu_and_mul", gelu_and_mul),
    "rotary_embedding from a stored table": checked("rotary_embedding", rotary_embedding),
    "softmax of split rows": fused("softmax", softmax),
    "cross_entropy from saved row statistics": fused("cross_entropy", cross_entropy),
    "linear with split parameter gradients": fused("linear", linear),
}
