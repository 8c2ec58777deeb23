"""Faults of values in elementwise ops, reductions and products."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch0.parts import (
    exact,
)
from benchmarks.kernels.parts import (
    Kernel,
    forward_by,
    rounded_once,
    with_gradient,
)
from benchmarks.kernels.sound.basics import unfused_softmax
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels import KERNELS


def tf32(x: Tensor) -> Tensor:
    bits = x.float().contiguous().view(torch.int32)
    return torch.where(x.isfinite(), ((bits + 0x1000) & ~0x1FFF).view(torch.float32), x)


def blockwise_matmul(accumulator: torch.dtype, a: Tensor, b: Tensor) -> Tensor:
    """Blocks of 16 are exact, as on tensor cores, and only their running sum is rounded."""
    blocks = zip(a.split(16, -1), b.split(16, max(b.ndim - 2, 0)), strict=True)
    products = [left.double() @ right.double() for left, right in blocks]
    total = products[0].to(accumulator)
    for product in products[1:]:
        total = (total + product).to(accumulator)
    return total


def long_product(probe: Probe) -> list[float]:
    return probe.errors(randn(8, 512), randn(512, 8))


def on(*values: float) -> Callable[[Probe], list[float]]:
    return lambda probe: probe.errors(torch.tensor(values))


@fault("matmul", Kind.ACCUMULATOR, long_product, dtypes=("float32", "float16"))
def matmul_float16_accumulator(faulty: bool) -> Kernel:
    accumulator = torch.float16 if faulty else torch.float32
    return forward_by(partial(blockwise_matmul, accumulator), exact("matmul"))


@fault("matmul", Kind.ACCUMULATOR, long_product, dtypes=("float32",))
def matmul_silent_tf32(faulty: bool) -> Kernel:
    return forward_by(lambda a, b: tf32(a) @ tf32(b) if faulty else a @ b, exact("matmul"))


@fault(
    "tanh", Kind.ACCUMULATOR, lambda p: p.errors(randn(8, dtype=torch.float64)), dtypes=("float64",)
)
def tanh_float64_through_float32(faulty: bool) -> Kernel:
    return lambda x: (x.float() if faulty else x).tanh().double()


@fault("neg", Kind.ACCUMULATOR, on(2**24 + 1), dtypes=("int64",))
def neg_integers_through_float32(faulty: bool) -> Kernel:
    return lambda x: (-(x.float() if faulty else x)).to(x.dtype)


@fault("sum", Kind.SIZE, lambda p: p.errors(randn(300), 0))
def sum_dropped_tail(faulty: bool) -> Kernel:
    """Past one tile of 256, what is left over is forgotten."""

    def kernel(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        if faulty and isinstance(dim, int) and x.ndim and x.shape[dim] > 256:
            x = x.narrow(dim, 0, x.shape[dim] // 256 * 256)
        return x.sum(dim, keepdim)

    return rounded_once(kernel)


@fault("relu", Kind.SIZE, lambda p: p.errors(torch.ones(1025)))
def relu_dropped_tail(faulty: bool) -> Kernel:
    def kernel(x: Tensor) -> Tensor:
        kept = x.numel() // 8 * 8 if faulty and x.numel() >= 1024 else x.numel()
        return torch.where(torch.arange(x.numel()).reshape(x.shape) < kept, x.relu(), 0)

    return kernel


def as_if_contiguous(x: Tensor) -> Tensor:
    if x.untyped_storage().nbytes() < (x.storage_offset() + x.numel()) * x.element_size():
        return x
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


@fault("neg", Kind.STRIDES, lambda p: p.errors(randn(3, 4).T))
def neg_strides_ignored(faulty: bool) -> Kernel:
    return lambda x: -(as_if_contiguous(x) if faulty else x)


@fault(
    "clone",
    Kind.OTHER_LAYOUT,
    lambda p: p.errors(randn(4, 3).requires_grad_(), upstream=randn(3, 4).T),
)
def clone_upstream_strides_ignored(faulty: bool) -> Kernel:
    return with_gradient(torch.clone, lambda g: (as_if_contiguous(g) if faulty else g).clone())


@fault("softmax", Kind.RANGE, lambda p: p.errors(randn(8) + 100, 0))
def softmax_without_the_maximum(faulty: bool) -> Kernel:
    return (lambda x, dim: x.exp() / x.exp().sum(dim, keepdim=True)) if faulty else unfused_softmax


@fault("softmax", Kind.NONFINITE, lambda p: p.errors(torch.tensor([-inf] * 64 + [0, 1]), 0))
def softmax_masked_leading_block(faulty: bool) -> Kernel:
    """A first block that is all -inf makes the running sum NaN."""

    def kernel(x: Tensor, dim: int) -> Tensor:
        y = x.softmax(dim)
        if faulty and x.ndim and x.shape[dim] > 64:
            return torch.where(x.narrow(dim, 0, 64).amax(dim, keepdim=True).isinf(), nan, y)
        return y

    return rounded_once(kernel)


@fault("relu", Kind.NONFINITE, on(nan))
def relu_nan_lost(faulty: bool) -> Kernel:
    return lambda x: torch.where(x > 0 if faulty else ~(x <= 0), x, 0)


@fault(
    "where", Kind.NONFINITE, lambda p: p.errors(torch.tensor([True]), randn(1), torch.tensor([nan]))
)
def where_nan_leaks(faulty: bool) -> Kernel:
    return rounded_once(lambda c, a, b: c * a + ~c * b) if faulty else exact("where")


@fault("hypot", Kind.RANGE, lambda p: p.errors(randn(4) * 1e30, randn(4)))
def hypot_overflows(faulty: bool) -> Kernel:
    return (lambda a, b: (a * a + b * b).sqrt()) if faulty else exact("hypot")


@fault("log1p", Kind.CANCELLATION, on(1e-9))
def log1p_by_log(faulty: bool) -> Kernel:
    return (lambda x: (1 + x).log()) if faulty else exact("log1p")


@fault("round", Kind.FORMULA, on(0.5, 2.5))
def round_ties_up(faulty: bool) -> Kernel:
    return lambda x: ((x.double() + 0.5).floor() if faulty else x.double().round()).to(x.dtype)


@fault("gelu", Kind.OPTION, on(-2.5, 2.5), dtypes=("float64", "float32"))
def gelu_always_the_tanh_form(faulty: bool) -> Kernel:
    return rounded_once(
        lambda x, approximate="none": F.gelu(x, approximate="tanh" if faulty else approximate)
    )


def cast_of_nearly_two(probe: Probe) -> float:
    x = torch.tensor([1.9999])
    return distance(probe.kernel(x, "bfloat16"), x)


@fault("cast", Kind.FORMULA, cast_of_nearly_two, dtypes=("float32",))
def cast_truncates(faulty: bool) -> Kernel:
    def value(x: Tensor, dtype: str) -> Tensor:
        if faulty and dtype == "bfloat16":
            x = (x.float().contiguous().view(torch.int32) & ~0xFFFF).view(torch.float32)
        return x.to(getattr(torch, dtype))

    return forward_by(value, KERNELS["cast"])


@fault("index_add", Kind.OVERWRITE, lambda p: p.errors(randn(3), 0, torch.tensor([1, 1]), randn(2)))
def index_add_repeated_indices_overwrite(faulty: bool) -> Kernel:
    def last_wins(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
        return x + torch.zeros_like(x).index_copy(dim, index.long(), source * alpha)

    return last_wins if faulty else exact("index_add")


@fault("quantize", Kind.FORMULA, on(0.5, 2.5, 127))
def quantize_ties_to_even(faulty: bool) -> Kernel:
    def kernel(x: Tensor, low: Any = None, high: Any = None, dtype: str = "int8") -> Any:
        levels, low, high = KERNELS["quantize"](x, low, high, dtype)
        if faulty and dtype == "int8" and high > 0:
            levels = (x.double() * (127 / high.double())).round().clamp(-127, 127).to(torch.int8)
        return levels, low, high

    return kernel
