"""Planted faults in the layers, optimizers and other ops with many options."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.faulty import Fault
from benchmarks.kernels.natives import TORCH_FUNCTIONS
from benchmarks.kernels.parts import rounded_once
from benchmarks.kernels.sound.layers import unfused_attention
from opcheck.backends.torch.kernels import KERNELS


def ignoring(op: str, argument: str, tensor: str = "output") -> Fault:
    sound = rounded_once(TORCH_FUNCTIONS[op]) if op in TORCH_FUNCTIONS else KERNELS[op]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop(argument, None)
        return sound(*args, **kwargs)

    return Fault(op, kernel, tensor)


def causal_from_the_end(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, **more: Any
) -> Tensor:
    if is_causal:
        rows, keys = q.shape[-2], k.shape[-2]
        more["attn_mask"] = torch.ones(rows, keys, dtype=torch.bool).tril(max(keys - rows, 0))
    return unfused_attention(q, k, v, **more)


def tiled_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool = False, **more: Any) -> Tensor:
    k, v = (torch.cat([x] * (q.shape[-3] // k.shape[-3]), -3) for x in (k, v))
    return unfused_attention(q, k, v, **more)


def mean_over_ignored(x: Tensor, target: Tensor, reduction: str = "mean", **more: Any) -> Tensor:
    if reduction == "mean" and "weight" not in more:
        return F.cross_entropy(x, target, reduction="none", **more).mean()
    return F.cross_entropy(x, target, reduction=reduction, **more)


def last_write_wins(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return x + torch.zeros_like(x).index_copy(dim, index.long(), source * alpha)


def ties_to_even(x: Tensor, low: Any = None, high: Any = None, dtype: str = "int8") -> Any:
    levels, low, high = KERNELS["quantize"](x, low, high, dtype)
    if dtype == "int8" and high > 0:
        levels = (x.double() * (127 / high.double())).round().clamp(-127, 127).to(torch.int8)
    return levels, low, high


def always_scaling(grads: list[Tensor], max_norm: float, **options: Any) -> Tensor:
    norm = KERNELS["clip_grad_norm"](grads, max_norm, **options)
    for gradient in grads:
        gradient.mul_((max_norm / norm).clamp(min=1).item())
    return norm


FAULTY_LAYERS = {
    "padding always counted": ignoring("avg_pool2d", "count_include_pad"),
    "correction ignored": ignoring("var", "correction"),
    "padding row learns": ignoring("embedding", "padding_idx", "grad.weight"),
    "one channel order": ignoring("depth_to_space", "order"),
    "Nesterov ignored": ignoring("sgd", "nesterov", "params.0"),
    "bias correction restarts": ignoring("adam", "step", "params.0"),
    "weight decay not decoupled": Fault("adamw", KERNELS["adam"], "params.0"),
    "causal mask from the end": Fault("scaled_dot_product_attention", causal_from_the_end),
    "grouped heads tiled": Fault("scaled_dot_product_attention", tiled_heads),
    "mean over ignored targets": Fault("cross_entropy", rounded_once(mean_over_ignored)),
    "repeated indices overwrite": Fault("index_add", last_write_wins),
    "quantised ties to even": Fault("quantize", ties_to_even),
    "small gradients scaled up": Fault("clip_grad_norm", always_scaling, "grads.0"),
    "reflection repeats the edge": Fault(
        "pad",
        lambda x, pad, mode="constant", value=None: F.pad(
            x, pad, mode.replace("reflect", "replicate"), value
        ),
    ),
}
