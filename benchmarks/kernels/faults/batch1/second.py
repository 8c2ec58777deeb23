"""Backward passes that give the right gradient, and are wrong when differentiated again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels import KERNELS


class _WithBackward(torch.autograd.Function):
    """`backward` takes the upstream gradient and the operands, and gives a gradient for each."""

    @staticmethod
    def forward(ctx: Any, function: Kernel, backward: Kernel, *operands: Tensor) -> Tensor:
        ctx.formula = backward
        ctx.save_for_backward(*operands)
        return function(*operands)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.formula(*upstream, *ctx.saved_tensors)


def _second_errors(*shapes: tuple[int, ...], **options: Any) -> Witness:
    """Of a gradient penalty's derivatives, by the operands and by the upstream gradient."""

    def witness(probe: Probe) -> list[float]:
        operands = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
        upstream = torch.randn_like(KERNELS[probe.op](*operands, **options)).requires_grad_()

        def second(kernel: Kernel) -> tuple[Tensor, ...]:
            y = kernel(*operands, **options)
            first = torch.autograd.grad(y, operands, upstream, create_graph=True)
            penalty = torch.stack([grad.square().sum() for grad in first]).sum()
            return torch.autograd.grad(penalty, [*operands, upstream], allow_unused=True)

        return list(map(distance, second(probe.kernel), second(KERNELS[probe.op])))

    return witness


@fault("log_softmax", Kind.SECOND, _second_errors((3, 5), dim=0))
def log_softmax_backward_takes_the_upstream_sum_for_a_constant(faulty: bool) -> Kernel:
    """Along any axis but the last, the sum comes from a kernel that records no history."""

    def kernel(input: Tensor, dim: int) -> Tensor:
        def backward(upstream: Tensor, x: Tensor) -> tuple[Tensor]:
            total = upstream.sum(dim, keepdim=True)
            untracked = faulty and dim not in (-1, max(x.ndim - 1, 0))
            return (upstream - x.log_softmax(dim).exp() * (total.detach() if untracked else total),)

        return _WithBackward.apply(lambda x: x.log_softmax(dim), backward, input)

    return exactly(kernel)


@fault("softplus", Kind.SECOND, _second_errors((8,), beta=2.0))
def softplus_second_derivative_lacks_beta(faulty: bool) -> Kernel:
    def kernel(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
        def backward(upstream: Tensor, x: Tensor) -> tuple[Tensor]:
            z = x.detach() * beta + (x - x.detach()).nan_to_num(0) if faulty else x * beta
            return (torch.where(z > threshold, upstream, upstream * F.logsigmoid(z).exp()),)

        return _WithBackward.apply(lambda x: F.softplus(x, beta, threshold), backward, input)

    return exactly(kernel)


@fault("conv_transpose2d", Kind.SECOND, _second_errors((1, 4, 3, 3), (4, 2, 2, 2), groups=2))
def conv_transpose2d_grouped_weight_gradient_forgets_the_input(faulty: bool) -> Kernel:
    """It is computed from a regrouped copy, which has no history."""

    def kernel(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        def conv(x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
            return F.conv_transpose2d(x, w, b, stride, padding, output_padding, groups, dilation)

        def backward(upstream: Tensor, x: Tensor, w: Tensor, *b: Tensor) -> list[Tensor]:
            copy = x.detach() if faulty else x
            by_input = torch.func.vjp(lambda x: conv(x, w), x)[1]
            by_parameters = torch.func.vjp(lambda *rest: conv(copy, *rest), w, *b)[1]
            return [*by_input(upstream), *by_parameters(upstream)]

        if groups == 1 or not input.numel():
            return conv(input, weight, bias)
        return _WithBackward.apply(conv, backward, input, weight, *([] if bias is None else [bias]))

    return exactly(kernel)
