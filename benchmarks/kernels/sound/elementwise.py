"""Sound kernels for activations and losses."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import LOG2_E, ByHand, Map, checked, fused, stored


def _pointwise(input: Tensor, value: Map, slope: Map) -> Tensor:
    """The slope is written out, since that of a chain would cancel or overflow."""
    return ByHand.apply(input, lambda x: (value(x), lambda g: (g * slope(wide(x))).to(x.dtype)))


def unfused_softsign(input: Tensor) -> Tensor:
    def slope(x: Tensor) -> Tensor:
        return (1 + x.abs()).reciprocal().square()

    return _pointwise(input, lambda x: x / (1 + x.abs()), slope)


def unfused_elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return _pointwise(
        input,
        lambda x: x.clamp(min=0) + alpha * x.clamp(max=0).expm1(),
        lambda x: torch.where(x > 0, 1, alpha * x.exp()),
    )


def unfused_tanh_gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate != "tanh":
        raise NotImplementedError("only the tanh form")

    def value(x: Tensor) -> Tensor:
        # The gate is flat beyond 30. (1 + tanh u) / 2 is sigmoid 2u, which does not cancel.
        z = x.clamp(-30, 30)
        return x * (math.sqrt(8 / math.pi) * (z + 0.044715 * (z * z * z))).sigmoid()

    def slope(x: Tensor) -> Tensor:
        z, gain = x.clamp(-30, 30), math.sqrt(8 / math.pi)
        u = gain * (z + 0.044715 * z**3)
        return u.sigmoid() * (1 + z * (-u).sigmoid() * gain * (1 + 3 * 0.044715 * z * z))

    return _pointwise(input, value, slope)


def _decay(x: Tensor) -> Tensor:
    return (x.abs() * -LOG2_E).exp2()


def _logistic(x: Tensor) -> Tensor:
    return torch.where(x > 0, 1, _decay(x)) / (1 + _decay(x))


def _logistic_slope(x: Tensor) -> Tensor:
    return _decay(x) / (1 + _decay(x)).square()


def base_2_sigmoid(input: Tensor) -> Tensor:
    return _pointwise(input, _logistic, _logistic_slope)


def base_2_softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    if not beta:
        raise NotImplementedError("a beta of 0")

    def value(x: Tensor) -> Tensor:
        z = x * beta
        return torch.where(z > threshold, x, x.where(z > 0, 0) + _decay(z).log1p() / beta)

    return _pointwise(
        input, value, lambda x: _logistic(x * beta).masked_fill(x * beta > threshold, 1)
    )


def expm1_tanh(input: Tensor) -> Tensor:
    def value(x: Tensor) -> Tensor:
        t = (-2 * x.abs()).expm1()
        return (t / (t + 2)).copysign(x)

    return _pointwise(input, value, lambda x: 4 * _logistic_slope(2 * x))


def _from_output(value: Map, slope: Map) -> Kernel:
    """The backward pass sees only the rounded output."""

    def passes(x: Tensor) -> tuple[Tensor, Map]:
        y = value(wide(x)).to(x.dtype)
        return y, lambda g: (g * slope(wide(y))).to(x.dtype)

    return lambda input: ByHand.apply(input, passes)


def unfused_mse_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Any = None
) -> Tensor:
    """The difference is rounded to the inputs' type. Its square might not fit, and stays wide."""
    dtype = input.dtype
    if target.dtype != dtype or (weight is not None and weight.dtype != dtype):
        raise NotImplementedError("mixed dtypes")
    error = stored(wide(input) - wide(target), dtype)
    weighted = error if weight is None else error * wide(weight)
    if reduction != "mean":
        return (weighted * error if reduction == "none" else (weighted * error).sum()).to(dtype)
    count = error.numel() if weight is None else wide(weight).sum()
    if (error.abs() > 2**40).any():  # the sum could overflow where the mean does not
        return (weighted / count * error).sum().to(dtype)
    return ((weighted * error).sum() / count).to(dtype)


def base_2_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if not input.numel():
        raise NotImplementedError("an empty tensor")
    axis = min(input.ndim - 1, 1)
    shifted = input - input.detach().amax(axis, keepdim=True)
    logs = shifted - (shifted * LOG2_E).exp2().sum(axis, keepdim=True).log2() / LOG2_E
    costs = -logs.movedim(axis, -1) * (1 if weight is None else weight)
    share = label_smoothing / input.shape[axis]
    if target.is_floating_point():
        losses = (costs * (target.movedim(axis, -1) * (1 - label_smoothing) + share)).sum(-1)
        count: Any = losses.numel()
    else:
        logs = logs.contiguous()  # the backward pass of nll_loss takes no other layout
        losses = F.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction="none")
        live = (target != ignore_index).reshape(losses.shape)
        if label_smoothing:
            losses = (1 - label_smoothing) * losses + (costs * share).sum(-1).where(live, 0)
        count = (
            live.sum() if weight is None else weight[target[target != ignore_index].long()].sum()
        )
    if reduction == "mean":
        large = bool((losses.abs() > 2**40).any())
        return (losses / count).sum() if large else losses.sum() / count
    return losses if reduction == "none" else losses.sum()


SOUND: dict[str, tuple[str, Kernel]] = {
    "unfused softsign": checked("softsign", unfused_softsign),
    "unfused elu": checked("elu", unfused_elu),
    "unfused tanh-form gelu": checked("gelu", unfused_tanh_gelu),
    "unfused mse_loss": checked("mse_loss", unfused_mse_loss),
    "base-2 sigmoid": fused("sigmoid", base_2_sigmoid),
    "base-2 softplus": fused("softplus", base_2_softplus),
    "base-2 cross_entropy": fused("cross_entropy", base_2_cross_entropy),
    "tanh by expm1": fused("tanh", expm1_tanh),
    "sigmoid gradient from the output": checked(
        "sigmoid", _from_output(torch.sigmoid, lambda y: y * (1 - y))
    ),
    "tanh gradient from the output": checked(
        "tanh", _from_output(torch.tanh, lambda y: (1 - y) * (1 + y))
    ),
}
