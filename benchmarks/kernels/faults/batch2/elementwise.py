"""Faults in pointwise ops, activations and binary ops."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.second import _second_errors, _WithBackward
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning, spliced
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import randn
from opcheck.backends.torch.kernels import KERNELS


@fault(
    "sinh",
    Kind.RANGE,
    lambda probe: probe.errors(torch.tensor([89.0, -89.25])),
    dtypes=("float32", "bfloat16"),
)
def sinh_overflows_before_it_halves(faulty: bool) -> Kernel:
    """From 88.73 to 89.41 the answer fits, but the exponential does not."""

    def change(y: Tensor, input: Tensor) -> Tensor:
        return joined(torch.where(wide(input).abs().exp().isinf(), y * torch.inf, y), y)

    return spliced(faulty, exactly("sinh"), change)


@fault(
    "softplus",
    Kind.CANCELLATION,
    lambda probe: probe.errors(torch.linspace(-10, -6, 16), beta=2.0),
)
def softplus_with_beta_adds_its_tail_to_one(faulty: bool) -> Kernel:
    """Only the path for a beta of 1 has `log1p`, so the other loses small results."""

    def change(y: Tensor, input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
        if beta == 1:
            return y
        z = wide(input) * beta
        tail = ((1 + z.exp()).log() / beta).to(y.dtype)
        return joined(torch.where(z < min(threshold, 0), tail, y), y)

    return spliced(faulty, exactly("softplus"), change)


@fault(
    "erfinv",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(torch.linspace(0.998, 0.999, 16, dtype=torch.float64)),
    dtypes=("float64",),
)
def erfinv_refines_only_its_central_branch_to_float64(faulty: bool) -> Kernel:
    """The float32 polynomials change at -log(1 - x²) = 5. The tail lacks its Newton step."""

    def change(y: Tensor, input: Tensor) -> Tensor:
        tail = (-input.double().square()).log1p() < -5
        return joined(torch.where(tail, y.float().to(y.dtype), y), y)

    return spliced(faulty, exactly("erfinv"), change)


@fault(
    "gelu",
    Kind.RANGE,
    lambda probe: probe.errors(
        torch.tensor([300.0, -300.0]).half().requires_grad_(), approximate="tanh"
    ),
    dtypes=("float16",),
)
def gelu_tanh_gradient_squares_float16_before_widening(faulty: bool) -> Kernel:
    """From 256 on the square is infinite, and meets a factor of zero."""
    right = exactly("gelu")

    def kernel(input: Tensor, *, approximate: str = "none") -> Tensor:
        if faulty and approximate == "tanh" and input.dtype is torch.float16:
            overflows = input.detach().square().isinf()
            input = hooked(input, lambda grad: grad.masked_fill(overflows, torch.nan))
        return right(input, approximate=approximate)

    return kernel


@fault("silu", Kind.SECOND, _second_errors((8,)))
def silu_backward_takes_its_saved_output_for_a_constant(faulty: bool) -> Kernel:
    """The slope is s + y (1 - s), and y was saved without its history."""

    def backward(upstream: Tensor, x: Tensor) -> tuple[Tensor]:
        y = x * x.sigmoid()
        return (upstream * (x.sigmoid() + (y.detach() if faulty else y) * (-x).sigmoid()),)

    return exactly(lambda input: _WithBackward.apply(KERNELS["silu"], backward, input))


@fault(
    "abs",
    Kind.BOUNDS,
    lambda probe: probe.errors(randn(257, dtype=torch.float16)[1:]),
    dtypes=("float16", "bfloat16"),
)
def abs_of_16_bit_pairs_rounds_an_odd_address_down(faulty: bool) -> Kernel:
    """The packed path asks for an even count, but not for an aligned start."""

    def change(y: Tensor, input: Tensor) -> Tensor:
        packed = input.itemsize == 2 and input.is_contiguous() and input.numel() % 2 == 0
        start = int(input.storage_offset())
        if not (packed and start % 2):
            return y
        return joined(input.detach().as_strided(input.shape, input.stride(), start - 1).abs(), y)

    return spliced(faulty, KERNELS["abs"], change)


@fault("clamp", Kind.OPTION, lambda probe: probe.errors(randn(16).requires_grad_(), -1.0, 0.0))
def clamp_gradient_takes_an_upper_bound_of_zero_for_none(faulty: bool) -> Kernel:
    """Backward tests the bound's truth, and not its presence."""
    right = KERNELS["clamp"]

    def change(y: Tensor, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
        if isinstance(max, Tensor) or max != 0 or not input.requires_grad:
            return y
        return joined(y, input if min is None else right(input, min))

    return spliced(faulty, right, change)


@fault("pow", Kind.FORMULA, lambda probe: probe.errors(randn(16), 5))
def pow_by_an_odd_scalar_beyond_the_cube_loses_the_sign(faulty: bool) -> Kernel:
    """Whole exponents up to 3 are multiplied out. The others go by the logarithm of abs(x)."""

    def change(y: Tensor, input: Any, exponent: Any) -> Tensor:
        if isinstance(exponent, Tensor) or abs(exponent) <= 3 or exponent % 2 != 1:
            return y
        return joined(y.abs(), y)

    return spliced(faulty, exactly("pow"), change)


@fault(
    "div",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(torch.arange(1.0, 17) * 41, 41.0, rounding_mode="floor"),
)
def div_by_a_scalar_rounds_a_product_with_the_reciprocal(faulty: bool) -> Kernel:
    """An exact multiple can land just short of its quotient, and so lose a whole unit."""

    def change(y: Tensor, input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
        if isinstance(other, Tensor) or rounding_mode is None:
            return y
        x = wide(input)
        whole = getattr(torch, rounding_mode)(x * x.new_tensor(other).reciprocal()).to(y.dtype)
        return joined(torch.where(whole.isfinite() & y.isfinite(), whole, y), y)

    return spliced(faulty, exactly("div"), change)


@fault("mul", Kind.STRIDES, lambda probe: probe.errors(x := randn(4, 4), x.T))
def mul_takes_two_views_at_one_address_for_a_square(faulty: bool) -> Kernel:
    """To save a load it compares addresses, types and shapes, but not strides."""

    def change(y: Tensor, input: Any, other: Any) -> Tensor:
        if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
            return y
        first, second = ((x.data_ptr(), x.dtype, x.shape) for x in (input, other))
        return joined(input * input, y) if first == second else y

    return spliced(faulty, KERNELS["mul"], change)


@fault(
    "where",
    Kind.NONFINITE,
    lambda probe: probe.errors(
        torch.tensor([True, False]), learning(2), learning(2), upstream=torch.tensor([torch.inf, 1])
    ),
)
def where_gradient_multiplies_by_the_condition(faulty: bool) -> Kernel:
    """An upstream gradient that is not finite reaches the branch that was not taken, as NaN."""

    def kernel(condition: Tensor, input: Any, other: Any) -> Tensor:
        y = torch.where(condition, input, other)
        if faulty and y.requires_grad:
            return joined(y, condition.to(y.dtype) * input + (~condition).to(y.dtype) * other)
        return y

    return kernel
