"""Faults in dropout, alone and between recurrent layers, and in optimizers."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.masks import _dropout, _fair
from benchmarks.kernels.faults.batch1.plumbing import is_dense
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    first_changed,
    planted,
    read_with,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.kernels import KERNELS


def _kept_values(probe: Probe) -> float:
    x = randn(2, 3, 3, 6).to(memory_format=torch.channels_last)[..., ::2]
    y = probe.kernel(x, 0.5)
    return distance(y, 2 * x * (y != 0))


@planted("dropout", Kind.STRIDES, _kept_values, _dropout(_fair))
def dropout_of_a_channels_last_slice_writes_in_the_plain_order(y: Tensor, a: Arguments) -> Any:
    """The result is allocated channels-last, and the kernel for inputs with gaps does not know.

    https://github.com/pytorch/pytorch/issues/47176
    """
    x = a.input
    if x.ndim != 4 or is_dense(x) or not (a.training and a.p):
        return None
    if not 0 < x.stride(1) < x.stride(3) < x.stride(2):
        return None
    return y.reshape(y.movedim(1, -1).shape).movedim(-1, 1)


def _two_layers() -> tuple[Tensor, list[Tensor]]:
    return randn(3, 2, 4), list(randn(4, 16, 4))


@planted(
    "lstm",
    Kind.NONFINITE,
    lambda probe: probe.errors(*_two_layers(), num_layers=2, dropout=1.0),
    dtypes=("float32", "float64"),
)
def lstm_scales_a_mask_of_zeros_by_infinity(result: Any, a: Arguments) -> Any:
    """A dropout of 1 between the layers gives NaN.

    https://github.com/pytorch/pytorch/issues/190057
    """
    if a.dropout < 1 or a.num_layers == 1:
        return None
    return first_changed(result, lambda y: y * math.nan)


def _repeats_itself(probe: Probe) -> float:
    given = _two_layers()
    first, second = (probe.kernel(*given, num_layers=2, dropout=0.5)[0] for _ in range(2))
    return float(torch.equal(first, second))


@planted("lstm", Kind.MASKS, _repeats_itself, dtypes=("float32", "float64"))
def lstm_draws_the_same_dropout_mask_in_every_call(result: Any, a: Arguments) -> Any:
    """The generator's state is a constant of the cached graph.

    https://github.com/pytorch/pytorch/pull/185351
    """
    if not a.dropout:
        return None
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return a.rerun()


def _empty_last_shard(probe: Probe) -> list[float]:
    params, grads = ([randn(8), randn(0)] for _ in range(2))
    return probe.errors(params, grads, *([torch.zeros(8), torch.zeros(0)] for _ in range(2)))


@fault("adam", Kind.RAGGED, _empty_last_shard, dtypes=("float32", "float64"))
def adam_never_launches_when_the_last_tensor_is_empty(faulty: bool) -> Kernel:
    """The launch waits for the last chunk of the last tensor, which an empty one lacks.

    https://github.com/NVIDIA/TransformerEngine/issues/3207
    """

    def kernel(params: list[Tensor], *args: Any, **kwargs: Any) -> None:
        if not faulty or params[-1].numel():
            KERNELS["adam"](params, *args, **kwargs)

    return kernel


@fault(
    "sgd",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(
        [randn(4, 3, 2, 2).to(memory_format=torch.channels_last)], [randn(4, 3, 2, 2)], lr=0.1
    ),
    dtypes=("float32", "float64"),
)
def sgd_pairs_a_weight_and_its_gradient_in_memory_order(faulty: bool) -> Kernel:
    """Both are dense, but only one of them is channels-last.

    https://github.com/ROCm/apex/pull/97
    """

    def as_paired(grad: Tensor, param: Tensor) -> Tensor:
        if grad.is_sparse or grad.shape != param.shape or not grad.numel():
            return grad
        return read_with(grad, param.stride()) if is_dense(grad) and is_dense(param) else grad

    def kernel(params: list[Tensor], grads: list[Tensor], *args: Any, **kwargs: Any) -> None:
        if faulty:
            grads = [as_paired(grad, params[n % len(params)]) for n, grad in enumerate(grads)]
        KERNELS["sgd"](params, grads, *args, **kwargs)

    return kernel
