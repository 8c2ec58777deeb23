"""Sound pointwise kernels, built on the few functions that a GPU has in hardware."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.backward_passes import by_hand
from benchmarks.kernels.sound.reductions import (
    LOG2_E,
    checked,
    fused,
)
from opcheck.backends.torch.kernels import KERNELS
from opcheck.backends.torch.kernels.low_bit import expand_scales
from opcheck.core.scaling import E4M3, E5M2, LEAST_AMAX, RANGES, count_blocks, resolve_block

# A Chebyshev fit of the logarithm of the scaled erfc, good to a relative 1.2e-7.
_ERFC = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


def _gate(distribution: Callable[[Tensor], tuple[Tensor, Tensor]], input: Tensor) -> Tensor:
    """distribution: from a size, the chance of lying below minus that, and the density there."""

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        gate, up = x.tensor_split(2, -1)
        tail, density = distribution(gate.abs())
        share = tail.where(gate < 0, 1 - tail)
        value, slope = gate * share, share + gate * density
        return value * up, lambda g: [torch.cat([g * slope * up, g * value], -1)]

    return by_hand(passes, input)


def _logistic(size: Tensor) -> tuple[Tensor, Tensor]:
    power = (size * -LOG2_E).exp2()
    inverse = (1 + power).reciprocal()
    return power * inverse, power * inverse * inverse


def _normal(size: Tensor) -> tuple[Tensor, Tensor]:
    t, bell = (1 + size * math.sqrt(0.125)).reciprocal(), (size * size * (-LOG2_E / 2)).exp2()
    fit = torch.zeros_like(t)
    for coefficient in reversed(_ERFC):
        fit = fit * t + coefficient
    return t / 2 * fit.exp() * bell, bell / math.sqrt(2 * math.pi)


def gelu_and_mul(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate != "none" or input.dtype is torch.float64:
        raise NotImplementedError("the tanh form, or float64")
    return _gate(_normal, input)


def log1p(input: Tensor) -> Tensor:
    """Kahan's way, for a device that has only log: a quotient undoes the rounding of 1 + x."""

    def passes(x: Tensor) -> tuple[Tensor, Kernel]:
        total = 1 + x
        y = total.log() * (x / (total - 1))
        return x.where((total == 1) | (x == math.inf), y), lambda g: [g / total]

    return by_hand(passes, input)


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1.0,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Angles are counted in turns, of which only the fraction goes to the fast sine."""
    width = query.shape[-1] if rotary_dim is None else rotary_dim
    exponents = torch.arange(0, width, 2, device=query.device).double() / max(width, 1)
    rates = (exponents * -math.log2(rope_theta)).exp2() / (math.tau * rope_scale)
    turns = positions[:, None, None] * rates
    angles = (turns - turns.round()).to(wide(query).dtype) * math.tau
    shape, axis = ((width // 2, 2), -1) if interleave else ((2, width // 2), -2)
    cos, sin = angles.cos().unsqueeze(axis), torch.stack([-angles.sin(), angles.sin()], axis)

    def rotate(x: Tensor) -> Tensor:
        pairs = wide(x[..., :width]).unflatten(-1, shape)
        turned = (pairs * cos).addcmul(pairs.flip(axis), sin).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., width:]], -1)

    return rotate(query), rotate(key)


def _round_by_adding(steps: Tensor, format: str) -> Tensor:
    """Adding a large number pushes the unwanted bits out, with ties to even."""
    spacing = torch.ones_like(steps)
    if format != "int8":
        info = torch.finfo(getattr(torch, format))
        binade = (steps.view(torch.int32) & 0x7F800000).view(torch.float32)
        spacing = binade.clamp(min=info.tiny) * info.eps
    magic = 1.5 * 2**23 * spacing
    return (steps + magic - magic).copysign(steps).to(getattr(torch, format))


def quantize_scaled(
    input: Tensor, format: str = E4M3, block: Any = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For a device with no conversion of its own. The blocks' maxima are found by atomics."""
    KERNELS["quantize_scaled"](input, format, block, scale)  # to refuse invalid calls
    if format not in (E4M3, E5M2, "int8") or not input.numel():
        raise NotImplementedError("only 8-bit codes with float32 scales, and no empty input")
    x, (least, largest) = input.detach().float(), RANGES[format]
    if scale is None:
        counts, lengths = count_blocks(x.shape, block), resolve_block(x.shape, block)
        rows, columns = (torch.arange(x.shape[i], device=x.device) // lengths[i] for i in (0, 1))
        owners = rows[:, None] * (columns[-1] + 1) + columns
        peaks = x.new_full((math.prod(counts),), LEAST_AMAX)
        scale = (
            peaks.scatter_reduce(0, owners.flatten(), x.abs().flatten(), "amax").view(counts)
            / largest
        )
    steps = (x / expand_scales(scale.detach(), x.shape, block)).clamp(least, largest)
    return _round_by_adding(steps, format), scale.clone()


SOUND: dict[str, tuple[str, Kernel]] = {
    "silu_and_mul from the logistic tail": fused("silu_and_mul", partial(_gate, _logistic)),
    "gelu_and_mul by a fitted erfc": fused("gelu_and_mul", gelu_and_mul),
    "log1p by a corrected log": fused("log1p", log1p),
    "rotary_embedding in turns": checked("rotary_embedding", rotary_embedding),
    "quantize_scaled by a magic number": ("quantize_scaled", quantize_scaled),
}
