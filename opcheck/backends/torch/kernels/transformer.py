"""A transformer's fused layers, composed from PyTorch's own operations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opcheck.backends.base import Kernel
from opcheck.backends.torch.kernels.composed import widen


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    width = query.shape[-1] if rotary_dim is None else rotary_dim
    if width % 2 or width > query.shape[-1]:
        raise ValueError(f"rotary_dim must be even and at most {query.shape[-1]}, not {width}")
    wide = torch.promote_types(query.dtype, torch.float32)
    frequencies = rope_theta ** (-torch.arange(0, width, 2, device=query.device).to(wide) / width)
    angles = positions[:, None, None].to(wide) / rope_scale * frequencies
    cos, sin = angles.cos(), angles.sin()
    shape, axis = ((width // 2, 2), -1) if interleave else ((2, width // 2), -2)

    def rotate(x: Tensor) -> Tensor:
        a, b = widen(x[..., :width]).unflatten(-1, shape).unbind(axis)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., width:]], -1)

    return rotate(query), rotate(key)


def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = input + residual
    return F.rms_norm(widen(total), total.shape[-1:], widen(weight), eps).to(total.dtype), total


def _gate(activation: Callable[..., Tensor], input: Tensor, **options: Any) -> Tensor:
    gate, up = input.unflatten(-1, (2, input.shape[-1] // 2)).unbind(-2)
    return activation(gate, **options) * up


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    """Take the loss of widened logits, as Hugging Face's models do."""
    logits = widen(F.linear(input, linear_weight, linear_bias))
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    weight = None if weight is None else widen(weight)
    return F.cross_entropy(logits, target, weight, **options).to(input.dtype)


def _run_chunked_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    if softcap or options.get("label_smoothing"):
        raise NotImplementedError("it has no cap and no smoothing")
    if options.get("reduction", "mean") not in ("mean", "sum", "none"):
        raise ValueError("reduction must be 'mean', 'sum' or 'none'")
    chunking = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True)
    loss = F.linear_cross_entropy(input, linear_weight, target, **options, options=chunking)
    if loss.requires_grad:
        loss.register_hook(_refuse_second_order)
    return loss


def _refuse_second_order(upstream: Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("PyTorch documents that it has no second derivative")


def kv_cache_write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    if not key.shape == value.shape == (*slot_mapping.shape, *key_cache.shape[2:]):
        raise ValueError("key and value must be (tokens, kv_heads, head), with a slot per token")
    if not len(slot_mapping):
        return
    # Selecting the real tokens would wait for the device, so padding repeats a real token's write.
    # If there is none, slot 0 gets its own contents.
    tokens = torch.arange(len(slot_mapping), device=slot_mapping.device)
    tokens = torch.where(slot_mapping >= 0, tokens, slot_mapping.argmax())
    slots, page_size = slot_mapping[tokens], key_cache.shape[1]
    places = slots.clamp(min=0) // page_size, slots.clamp(min=0) % page_size
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        rows, target = new[tokens], cache
        if cache.itemsize == 1:
            largest = torch.finfo(cache.dtype).max
            rows = rows if scale is None else widen(rows) / scale
            rows = rows.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)
            target = cache.view(torch.uint8)  # few kernels take float8
        target[places] = torch.where(slots[:, None, None] >= 0, rows, target[places])


FUSED_LAYERS: dict[str, Kernel] = {
    "rotary_embedding": rotary_embedding,
    "add_rms_norm": add_rms_norm,
    "silu_and_mul": partial(_gate, F.silu),
    "gelu_and_mul": partial(_gate, F.gelu),
    "kv_cache_write": kv_cache_write,
    "linear_cross_entropy": linear_cross_entropy,
}
# PyTorch has had a kernel of its own since 2.13.
CHUNKED_LOSSES = (
    {"linear_cross_entropy": {"chunked": _run_chunked_loss, "composed": linear_cross_entropy}}
    if hasattr(torch.nn, "LinearCrossEntropyOptions")
    else {}
)
