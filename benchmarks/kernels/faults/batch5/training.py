"""Faults in recurrent layers, losses and optimizers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.splicing import (
    hooked,
    learning,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    right,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels import KERNELS


def _two_layers(probe: Probe) -> list[float]:
    weights, biases = [learning(12, 3) for _ in range(4)], [learning(12) for _ in range(4)]
    return probe.errors(randn(5, 2, 3), weights, biases, num_layers=2)


@fault("lstm", Kind.FORMULA, _two_layers)
def lstm_top_layer_of_a_stack_gives_its_hidden_bias_no_gradient(faulty: bool) -> Kernel:
    """The library has one bias for both, and the copy of its gradient stops a layer early.

    https://github.com/apache/mxnet/issues/17818
    """

    def kernel(input: Tensor, weights: Any, biases: Any = None, *args: Any, **kwargs: Any) -> Any:
        if faulty and biases and kwargs.get("num_layers", 1) > 1:
            biases = list(biases)
            for place in (-1, -3) if kwargs.get("bidirectional") else (-1,):
                biases[place] = hooked(biases[place], lambda grad: grad * 0)
        return right("lstm")(input, weights, biases, *args, **kwargs)

    return kernel


def _scaled_loss(probe: Probe) -> list[float]:
    return probe.errors(learning(3, 5), torch.tensor([1, 0, 4]), upstream=torch.tensor(0.25))


@fault("cross_entropy", Kind.FORMULA, _scaled_loss)
def cross_entropy_backward_takes_the_upstream_gradient_for_one(faulty: bool) -> Kernel:
    """A plain `loss.backward()` is right, and a scaled loss is not.

    https://github.com/pytorch/pytorch/pull/94226
    """

    def change(y: Tensor, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return y if target.is_floating_point() else hooked(y, torch.ones_like)

    return changed(faulty, "cross_entropy", change)


class _Linearised(torch.autograd.Function):
    """The function's value and gradient, where the gradient does not depend on the operand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Kernel) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function = function
        return function(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (x,), is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            constant = x.detach().requires_grad_()
            y = ctx.function(constant)
        (grad,) = torch.autograd.grad(y, constant, upstream, create_graph=is_recorded)
        return torch.where(torch.tensor(True), grad, x), None


def _curvature(probe: Probe) -> float:
    logits, target = learning(3, 5, dtype=torch.float64), torch.tensor([1, 0, 4])

    def hessian(kernel: Kernel) -> Any:
        return torch.autograd.functional.hessian(lambda x: kernel(x, target), logits)

    return distance(hessian(probe.kernel), hessian(F.cross_entropy))


@fault("cross_entropy", Kind.SECOND, _curvature)
def cross_entropy_saves_its_gradient_as_a_constant(faulty: bool) -> Kernel:
    """The forward pass computes the gradient too, and so the Hessian is zero.

    https://github.com/tensorflow/tensorflow/issues/5876
    """

    def change(y: Tensor, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if target.is_floating_point():
            return y
        return _Linearised.apply(
            input, lambda x: right("cross_entropy")(x, target, *args, **kwargs)
        )

    return changed(faulty, "cross_entropy", change)


def _step(op: str, *args: Any, **kwargs: Any) -> None:
    """An optimizer's step in float64, with its state rounded once."""
    exactly(lambda *given, **options: KERNELS[op](*given, **options) or ())(*args, **kwargs)


def _small_gradients(probe: Probe) -> list[float]:
    return probe.errors([randn(8)], [randn(8) * 1e-7], [torch.zeros(8)], [torch.zeros(8)])


@fault("adam", Kind.FORMULA, _small_gradients)
def adam_adds_eps_before_it_corrects_the_second_moment(faulty: bool) -> Kernel:
    """Both corrections are folded into the rate, which enlarges eps in the early steps.

    https://github.com/tensorflow/tensorflow/issues/35102
    """

    def kernel(*args: Any, eps: float = 1e-8, **kwargs: Any) -> None:
        correction = 1 - kwargs.get("betas", (0.9, 0.999))[1] ** (kwargs.get("step", 0) + 1)
        _step("adam", *args, eps=eps / math.sqrt(correction) if faulty else eps, **kwargs)

    return kernel


def _transposed_parameter(probe: Probe) -> list[float]:
    return probe.errors([randn(2, 3).T], [randn(2, 3).T], *([torch.zeros(2, 3).T] for _ in "mv"))


@fault("adamw", Kind.STRIDES, _transposed_parameter)
def adamw_steps_a_copy_of_a_transposed_parameter(faulty: bool) -> Kernel:
    """The last operation, a fused division and addition, is wrong for a strided destination.

    https://github.com/pytorch/pytorch/issues/118115
    """

    def kernel(params: list[Tensor], *args: Any, **kwargs: Any) -> None:
        decay = 1 - kwargs.get("lr", 0.001) * kwargs.get("weight_decay", 0.01)
        struck = [(x, x.detach() * decay) for x in params if faulty and not x.is_contiguous()]
        _step("adamw", params, *args, **kwargs)
        for x, decayed in struck:
            x.data.copy_(decayed)

    return kernel
