"""Kernels with one planted fault each. All must fail, in every dtype listed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, forward_by, rounded_once, wide, with_gradient
from benchmarks.kernels.sound.basics import folded_batch_norm, unrolled_lstm
from opcheck.dtypes import FLOATS


class Fault(NamedTuple):
    """`tensor` is where the fault must be reported."""

    op: str
    kernel: Kernel
    tensor: str = "output"
    dtypes: tuple[str, ...] = FLOATS


def one_percent_off(kernel: Kernel) -> Kernel:
    return with_gradient(kernel, lambda gradient: gradient * 1.01)


def layer_norm_by(variance_of: Callable[[Tensor, tuple[int, ...]], Tensor]) -> Kernel:
    def kernel(
        x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        z, axes = wide(x), tuple(range(-len(shape), 0))
        y = (z - z.mean(axes, keepdim=True)) * (variance_of(z, axes) + eps).rsqrt()
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).to(x.dtype)

    return kernel


def one_pass_variance(z: Tensor, axes: tuple[int, ...]) -> Tensor:
    return (z.square().mean(axes, keepdim=True) - z.mean(axes, keepdim=True).square()).clamp(min=0)


def sample_variance(z: Tensor, axes: tuple[int, ...]) -> Tensor:
    squares = (z - z.mean(axes, keepdim=True)).square()
    return squares.sum(axes, keepdim=True) / max(z.shape[axes[0] :].numel() - 1, 1)


def blockwise_half_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Blocks of 16 are exact, as on tensor cores, and their running sum is float16."""
    blocks = zip(a.split(16, -1), b.split(16, max(b.ndim - 2, 0)), strict=True)
    products = [left.double() @ right.double() for left, right in blocks]
    total = products[0].half()
    for product in products[1:]:
        total = (total + product).half()
    return total


def tf32(x: Tensor) -> Tensor:
    bits = x.float().contiguous().view(torch.int32)
    return torch.where(x.isfinite(), ((bits + 0x1000) & ~0x1FFF).view(torch.float32), x)


def dropped_tail_sum(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Past one tile of 256, what is left over is forgotten."""
    if isinstance(dim, int) and x.ndim and x.shape[dim] > 256:
        x = x.narrow(dim, 0, x.shape[dim] // 256 * 256)
    return x.sum(dim, keepdim)


def dropped_tail_relu(x: Tensor) -> Tensor:
    kept = x.numel() if x.numel() < 1024 else x.numel() // 8 * 8
    return torch.where(torch.arange(x.numel()).reshape(x.shape) < kept, x.relu(), 0)


def ctc_ignoring_lengths(
    log_probs: Tensor, targets: Tensor, lengths: Any, *args: Any, **kwargs: Any
) -> Tensor:
    frames = torch.full((log_probs.shape[1],), len(log_probs))
    labels = torch.as_tensor(args[0])
    return F.ctc_loss(log_probs.nan_to_num(-1), targets.contiguous(), frames, labels, **kwargs)


def as_if_contiguous(x: Tensor) -> Tensor:
    if x.untyped_storage().nbytes() < (x.storage_offset() + x.numel()) * x.element_size():
        return x
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def online_softmax_without_guard(x: Tensor, dim: int) -> Tensor:
    """A first block that is all -inf makes the running sum NaN."""
    y = x.softmax(dim)
    if x.ndim and x.shape[dim] > 64:
        return torch.where(x.narrow(dim, 0, 64).amax(dim, keepdim=True).isinf(), torch.nan, y)
    return y


def grouped_dilated_conv2d(x: Tensor, *args: Any, dilation: Any = 1, **kwargs: Any) -> Tensor:
    """Off by one column, only with groups and dilation together."""
    y = F.conv2d(x, *args, dilation=dilation, **kwargs)
    return y.roll(1, -1) if dilation != 1 and kwargs.get("groups", 1) > 1 else y


def truncating_cast(x: Tensor, dtype: str) -> Tensor:
    if dtype == "bfloat16":
        return (x.float().contiguous().view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()
    return x.to(getattr(torch, dtype))


def stateless_batch_norm(x: Tensor, mean: Any, variance: Any, *args: Any, **kwargs: Any) -> Tensor:
    copies = (state if state is None else state.clone() for state in (mean, variance))
    return folded_batch_norm(x, *copies, *args, **kwargs)


exact_matmul = rounded_once(torch.matmul)
WIDE = ("float64", "float32")

FAULTS = {
    "biased running variance": Fault(
        "batch_norm", partial(folded_batch_norm, correction=0), "running_var"
    ),
    "state not written": Fault("batch_norm", stateless_batch_norm, "running_mean"),
    "one-pass variance": Fault("layer_norm", layer_norm_by(one_pass_variance), dtypes=WIDE),
    "n - 1 in the variance": Fault("layer_norm", layer_norm_by(sample_variance)),
    "eps ignored": Fault("layer_norm", rounded_once(lambda *a, eps=0, **k: F.layer_norm(*a, **k))),
    "float16 accumulator": Fault(
        "matmul", forward_by(blockwise_half_matmul, exact_matmul), dtypes=("float32", "float16")
    ),
    "silent TF32": Fault(
        "matmul", forward_by(lambda a, b: tf32(a) @ tf32(b), exact_matmul), dtypes=("float32",)
    ),
    "float64 through float32": Fault(
        "tanh", lambda x: x.float().tanh().double(), dtypes=("float64",)
    ),
    "dropped tail of a sum": Fault("sum", dropped_tail_sum),
    "dropped tail of a map": Fault("relu", dropped_tail_relu),
    "swapped LSTM gates": Fault("lstm", partial(unrolled_lstm, gate_order="figo")),
    "CTC ignoring lengths": Fault("ctc_loss", rounded_once(ctc_ignoring_lengths)),
    "1% gradient error": Fault(
        "layer_norm", one_percent_off(rounded_once(F.layer_norm)), "grad.input"
    ),
    "strides ignored": Fault("neg", lambda x: -as_if_contiguous(x)),
    "upstream strides ignored": Fault(
        "clone", with_gradient(torch.clone, lambda g: as_if_contiguous(g).clone()), "grad.input"
    ),
    "two options together": Fault("conv2d", rounded_once(grouped_dilated_conv2d)),
    "softmax without the maximum": Fault(
        "softmax", lambda x, dim: x.exp() / x.exp().sum(dim, keepdim=True)
    ),
    "masked leading block": Fault("softmax", online_softmax_without_guard),
    "NaN lost": Fault("relu", lambda x: torch.where(x > 0, x, 0)),
    "NaN leaks through where": Fault("where", rounded_once(lambda c, a, b: c * a + ~c * b)),
    "hypot overflows": Fault("hypot", lambda a, b: (a * a + b * b).sqrt()),
    "log1p by log": Fault("log1p", lambda x: (1 + x).log()),
    "ties rounded up": Fault("round", lambda x: (x.double() + 0.5).floor().to(x.dtype)),
    "tanh form of gelu": Fault("gelu", lambda x, **_: F.gelu(x, approximate="tanh"), dtypes=WIDE),
    "truncating cast": Fault("cast", truncating_cast, dtypes=("float32",)),
    "integers through float32": Fault("neg", lambda x: (-x.float()).to(x.dtype), dtypes=("int64",)),
}
