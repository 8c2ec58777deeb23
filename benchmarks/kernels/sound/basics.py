"""Sound kernels for activations, reductions, products, norms and the LSTM."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, in_float32, wide


def _peak(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True) if x.numel() else x.new_zeros(())


def unfused_softmax(x: Tensor, dim: int) -> Tensor:
    powers = (x - _peak(x, dim)).exp()
    # In float16 this quotient's gradient would underflow on long rows, which is a real fault.
    return (wide(powers) / wide(powers).sum(dim, keepdim=True)).to(x.dtype)


def base_2_softmax(x: Tensor, dim: int) -> Tensor:
    scaled = x * math.log2(math.e)
    powers = (scaled - _peak(scaled, dim)).exp2()
    return powers * powers.sum(dim, keepdim=True).reciprocal()


def logsumexp_log_softmax(x: Tensor, dim: int) -> Tensor:
    return x - x.logsumexp(dim, keepdim=True)


def sequential_sum(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """NumPy's cumsum adds one by one in the given type, the least accurate sound order."""
    total = x.sum(dim, keepdim)
    if isinstance(dim, int) and x.numel() and x.ndim:
        with np.errstate(all="ignore"):
            last = x.detach().cpu().numpy().cumsum(dim).take([-1], dim)
        return _with_value(total, torch.from_numpy(last).reshape(total.shape).to(x.device))
    return total


def _with_value(graph: Tensor, value: Tensor) -> Tensor:
    replaced = graph.clone()
    replaced.data.copy_(value)
    return replaced


def split_k_matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        raise TypeError("the dtypes differ")
    parts = zip(
        wide(a).tensor_split(4, -1), wide(b).tensor_split(4, max(b.ndim - 2, 0)), strict=True
    )
    products = [left @ right for left, right in parts]
    return sum(products[1:], products[0]).to(a.dtype)


def two_pass_layer_norm(
    x: Tensor, shape: tuple[int, ...], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    axes, z = tuple(range(-len(shape), 0)), wide(x)
    centred = z - z.mean(axes, keepdim=True)
    y = (centred / (centred.square().mean(axes, keepdim=True) + eps).sqrt()).to(x.dtype)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def folded_batch_norm(
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    correction: int = 1,
) -> Tensor:
    """One multiply and one add per element, with the mean folded into the bias."""
    if not x.numel():
        raise NotImplementedError("an empty batch")
    z, axes, shape = wide(x), (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    if training:
        variance, mean = torch.var_mean(z, axes, correction=0)
        if running_mean is not None:
            with torch.no_grad():
                seen = z.var(axes, correction=correction)
                running_mean.copy_((1 - momentum) * wide(running_mean) + momentum * z.mean(axes))
                running_var.copy_((1 - momentum) * wide(running_var) + momentum * seen)
    else:
        variance, mean = wide(running_var), wide(running_mean)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = -mean * scale + (0 if bias is None else bias)
    return (z * scale.reshape(shape) + shift.reshape(shape)).to(x.dtype)


def im2col_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str) or x.ndim < 4 or not x.numel() or x.dtype != weight.dtype:
        raise NotImplementedError("only batched calls with explicit padding")
    shape = F.conv2d(x.to("meta"), weight.to("meta"), None, stride, padding, dilation, groups).shape
    columns = F.unfold(wide(x), weight.shape[2:], dilation, padding, stride)
    y = wide(weight).reshape(groups, len(weight) // groups, -1) @ columns.unflatten(1, (groups, -1))
    y = y.reshape(shape).to(x.dtype)
    return y if bias is None else (wide(y) + wide(bias)[:, None, None]).to(x.dtype)


def unrolled_lstm(
    x: Tensor,
    weights: list[Tensor],
    biases: Any = None,
    h0: Any = None,
    c0: Any = None,
    gate_order: str = "ifgo",
    **others: Any,
) -> tuple[Tensor, ...]:
    """One layer, with every step rounded to the tested type."""
    if others:
        raise NotImplementedError(f"no {', '.join(others)}")
    zeros = x.new_zeros(x.shape[1], weights[1].shape[1])
    h, c, outputs = zeros if h0 is None else h0[0], zeros if c0 is None else c0[0], []
    b_input, b_hidden = biases or (None, None)
    for step in x:
        gates = F.linear(step, weights[0], b_input) + F.linear(h, weights[1], b_hidden)
        gate = dict(zip(gate_order, gates.chunk(4, -1), strict=True))
        c = gate["f"].sigmoid() * c + gate["i"].sigmoid() * gate["g"].tanh()
        h = gate["o"].sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs), h[None], c[None]


def unfused_gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate != "none":
        raise NotImplementedError("only the exact form")
    return x * 0.5 * (1 + (x / math.sqrt(2)).erf())


SOUND: dict[str, tuple[str, Kernel]] = {
    "unfused softmax": ("softmax", unfused_softmax),
    "base-2 softmax": ("softmax", in_float32(base_2_softmax)),
    "softmax by logsumexp": (
        "softmax",
        in_float32(lambda x, dim: logsumexp_log_softmax(x, dim).exp()),
    ),
    "log_softmax by logsumexp": ("log_softmax", in_float32(logsumexp_log_softmax)),
    "sequential sum": ("sum", in_float32(sequential_sum)),
    "split-K matmul": ("matmul", split_k_matmul),
    "two-pass layer_norm": ("layer_norm", two_pass_layer_norm),
    "folded batch_norm": ("batch_norm", folded_batch_norm),
    "im2col conv2d": ("conv2d", im2col_conv2d),
    "unrolled lstm": ("lstm", unrolled_lstm),
    "unfused gelu": ("gelu", unfused_gelu),
    "unfused silu": ("silu", lambda x: x * x.sigmoid()),
    "relu by a mask": ("relu", lambda x: x * (x > 0)),
    "relu with slope 1 at 0": ("relu", lambda x: x.clamp(min=0)),
    "base-2 exp": ("exp", in_float32(lambda x: (x * math.log2(math.e)).exp2())),
    "log10 by log": ("log10", lambda x: x.log() / math.log(10)),
    "rsqrt by sqrt": ("rsqrt", lambda x: 1 / x.sqrt()),
}
