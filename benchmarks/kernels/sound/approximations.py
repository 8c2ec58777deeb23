"""Sound pointwise kernels, built as a device's maths library builds them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import checked, fused

# The first part has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


class _WithBackward(torch.autograd.Function):
    """pull: from the upstream gradient and the input, the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Kernel, pull: Kernel) -> Tensor:
        ctx.save_for_backward(x)
        ctx.pull = pull
        return value(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return ctx.pull(upstream, *ctx.saved_tensors), None, None


def _horner(x: Tensor, coefficients: list[float]) -> Tensor:
    total = torch.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def polynomial_exp(input: Tensor) -> Tensor:
    """Cody and Waite's reduction, and a polynomial on what is left."""

    def value(x: Tensor) -> Tensor:
        reach, terms = (750, 14) if x.dtype is torch.float64 else (105, 8)
        x = x.clamp(-reach, reach)
        n = (x * math.log2(math.e)).round()
        rest = x - n * _LN2_HIGH - n * _LN2_LOW
        power = _horner(rest, [1 / math.factorial(i) for i in range(terms)])
        half = (n / 2).floor()  # 2**n alone may be out of range
        return power * half.exp2() * (n - half).exp2()

    return _WithBackward.apply(input, value, lambda g, x: g * polynomial_exp(x))


def series_log(input: Tensor) -> Tensor:
    """The exponent, plus the series of atanh on a fraction near 1."""

    def value(x: Tensor) -> Tensor:
        fraction, exponent = x.frexp()
        is_low = fraction < math.sqrt(0.5)
        fraction, n = torch.where(is_low, 2 * fraction, fraction), exponent - is_low.to(x.dtype)
        s, terms = (fraction - 1) / (fraction + 1), 11 if x.dtype is torch.float64 else 5
        near = s * _horner(s * s, [2 / (2 * i + 1) for i in range(terms)])
        return torch.where((x > 0) & x.isfinite(), near + n * _LN2_LOW + n * _LN2_HIGH, x.log())

    return _WithBackward.apply(input, value, torch.div)


def rational_tanh(input: Tensor) -> Tensor:
    """Lambert's continued fraction, on an argument that is clamped where tanh rounds to 1."""

    def value(x: Tensor) -> Tensor:
        reach, depth = (20, 32) if x.dtype is torch.float64 else (10, 16)
        near = x.clamp(-reach, reach)
        square, tail = near * near, torch.full_like(x, 2 * depth + 1)
        for odd in range(2 * depth - 1, 0, -2):
            tail = odd + square / tail
        return torch.where(x.abs() >= reach, x.sign(), (near / tail).clamp(-1, 1))

    def pull(upstream: Tensor, x: Tensor) -> Tensor:
        return upstream * (4 * (2 * x).sigmoid() * (-2 * x).sigmoid())

    return _WithBackward.apply(input, value, pull)


def newton_rsqrt(input: Tensor) -> Tensor:
    """An estimate of 8 bits, as from a table, and Newton's steps."""

    def value(x: Tensor) -> Tensor:
        special = x.rsqrt()
        fraction, exponent = special.frexp()
        y = (fraction * 256).round() / 256 * exponent.to(x.dtype).exp2()
        for _ in range(3 if x.dtype is torch.float64 else 2):
            y = y + 0.5 * y * (1 - x * y * y)
        return torch.where((x > 0) & x.isfinite(), y, special)

    return _WithBackward.apply(input, value, lambda g, x: -0.5 * g * newton_rsqrt(x) ** 3)


def gelu_without_cancellation(input: Tensor, approximate: str = "none") -> Tensor:
    """By erfc, or by a sigmoid in place of 1 + tanh."""
    if approximate == "none":
        return input * (0.5 * (input * -math.sqrt(0.5)).erfc())
    near = input.clamp(-30, 30)  # the sigmoid is 0 or 1 beyond, and the cube would overflow
    return input * (near * math.sqrt(8 / math.pi) * (1 + 0.044715 * near * near)).sigmoid()


def unfused_silu_and_mul(input: Tensor) -> Tensor:
    half = input.shape[-1] // 2
    return F.silu(input[..., :half]) * input[..., half:]


def dropout_by_random_words(
    input: Tensor, p: float = 0.5, training: bool = True, *, axes: tuple[int, ...] = ()
) -> Tensor:
    """Compares 32 random bits with a threshold, and multiplies by a reciprocal."""
    if not 0 <= p <= 1:
        raise ValueError(f"p is {p}, and must be from 0 to 1")
    if not input.is_floating_point():
        raise NotImplementedError("only floating-point data")
    if not training or p == 0:
        return input.clone()
    shape = list(input.shape)
    for axis in axes:
        shape[axis] = 1
    is_kept = torch.randint(2**32, shape, device=input.device) >= round(p * 2**32)
    return (wide(input) * is_kept * (0 if p == 1 else 1 / (1 - p))).to(input.dtype)


SOUND: dict[str, tuple[str, Kernel]] = {
    "exp by a polynomial": fused("exp", polynomial_exp),
    "log by a series": fused("log", series_log),
    "tanh by a continued fraction": fused("tanh", rational_tanh),
    "rsqrt by Newton's steps": fused("rsqrt", newton_rsqrt),
    "gelu by erfc or a sigmoid": fused("gelu", gelu_without_cancellation),
    "unfused silu_and_mul": checked("silu_and_mul", unfused_silu_and_mul),
    "dropout by random words": ("dropout", dropout_by_random_words),
}
