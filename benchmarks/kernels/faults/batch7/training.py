"""Faults in recurrent layers, losses and optimizers."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.splicing import hooked, joined, learning
from benchmarks.kernels.faults.batch4.planting import Arguments, planted
from benchmarks.kernels.faults.batch5.shared import right
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels import KERNELS


def _biased(probe: Probe) -> list[float]:
    return probe.errors(randn(3, 4), randn(5, 4), torch.tensor([1, 0, 4]), linear_bias=randn(5))


@planted("linear_cross_entropy", Kind.OPTION, _biased, right("linear_cross_entropy"))
def linear_cross_entropy_adds_its_bias_only_to_the_targets_logit(y: Tensor, a: Arguments) -> Any:
    """The logsumexp lacks it, so the loss can be negative.

    https://github.com/apple/ml-cross-entropy/issues/52
    """
    if a.linear_bias is None:
        return None
    biases = a.linear_bias.expand(*a.target.shape, -1)
    picked = F.nll_loss(
        biases, a.target, a.weight, ignore_index=a.ignore_index, reduction=a.reduction
    )
    return joined(a.rerun(linear_bias=None) + picked, y)


def _scaled_loss(probe: Probe) -> list[float]:
    operands = learning(2, 5), torch.rand(2, 5)
    return probe.errors(*operands, reduction="sum", upstream=torch.tensor(5.0))


@planted("kl_div", Kind.FORMULA, _scaled_loss, right("kl_div"))
def kl_div_reduced_backward_never_reads_the_upstream_gradient(y: Tensor, a: Arguments) -> Any:
    """It is right where the loss is the last step.

    https://github.com/pytorch/pytorch/issues/5801
    """
    return None if a.reduction == "none" else hooked(y, torch.ones_like)


def _backward_twice(probe: Probe) -> float:
    x = learning(2, 1, 3)
    total = probe.kernel(x, [randn(6, 3), randn(6, 2)])[0].sum()
    return distance(*(torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2)))


@planted("gru", Kind.LIVE_BUFFER, _backward_twice, right("gru"))
def gru_backward_works_in_its_saved_gates(y: Any, a: Arguments) -> Any:
    """A second pass through the same graph takes the first one's gradients for the gates.

    https://github.com/pytorch/pytorch/issues/1532
    """

    def overwriting(output: Tensor) -> Tensor:
        saved = [torch.ones_like(output)]

        def change(upstream: Tensor) -> Tensor:
            gradient = upstream * saved[0]
            saved[0] = (gradient * (1 - output.square())).detach()
            return gradient

        return hooked(output, change)

    return tuple(map(overwriting, y))


def _amsgrad(probe: Probe) -> list[float]:
    return probe.errors([randn(8)], [randn(8)], [randn(8)], [torch.rand(8)], [torch.zeros(8)])


@fault("adam", Kind.LIVE_BUFFER, _amsgrad)
def adam_never_stores_the_maximum_of_amsgrad(faulty: bool) -> Kernel:
    """The step uses the right one, from a temporary.

    https://github.com/chainer/chainer/pull/7661
    """
    step = exactly(lambda *args, **kwargs: KERNELS["adam"](*args, **kwargs) or ())

    def kernel(
        params: Any,
        grads: Any,
        exp_avgs: Any,
        exp_avg_sqs: Any,
        max_exp_avg_sqs: Any = None,
        **options: Any,
    ) -> None:
        if faulty and max_exp_avg_sqs:
            max_exp_avg_sqs = [x.clone() for x in max_exp_avg_sqs]
        step(params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, **options)

    return kernel


def _read_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As many elements of another type, from the same bytes. Zeros lie beyond them."""
    stored = x.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return F.pad(stored, (0, x.numel() * dtype.itemsize - len(stored))).view(dtype)


@fault("clip_grad_norm", Kind.DTYPE, lambda p: p.errors([randn(8).bfloat16(), randn(8)], 1.0))
def clip_grad_norm_reads_every_gradient_in_the_type_of_the_first(faulty: bool) -> Kernel:
    """One launch finds the norm of the whole list.

    https://github.com/NVIDIA/Megatron-LM/issues/7338
    """

    def kernel(grads: list[Tensor], max_norm: float, *args: Any, **kwargs: Any) -> Tensor:
        if any(x.layout is not torch.strided for x in grads):
            raise NotImplementedError
        first = grads[0].dtype
        read = [
            _read_as(x, first) if faulty and x.dtype != first and x.numel() else x for x in grads
        ]
        copies = [x.to(torch.float64, copy=True) for x in read]
        options = dict(zip(("norm_type", "error_if_nonfinite"), args, strict=False)) | kwargs
        norm = KERNELS["clip_grad_norm"](copies, max_norm, **options)
        for x in grads:
            x.copy_(x.double() * (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm.to(reduce(torch.promote_types, (x.dtype for x in grads)))

    return kernel
