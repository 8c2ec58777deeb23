"""Faults in recurrent layers, losses and optimizers."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import right
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn
from opcheck.backends.torch.kernels import KERNELS


@planted(
    "lstm",
    Kind.SIZE,
    lambda p: p.errors(randn(2, 1, 3), [randn(520, 3), randn(520, 130) / 10]),
    right("lstm"),
)
def lstm_cell_computes_only_one_block_of_128_units(y: Any, a: Arguments) -> Any:
    """Nothing loops over the hidden axis, so the other units stay zero.

    https://github.com/flagos-ai/FlagGems/issues/5014
    """
    hidden = len(a.weights[0]) // 4
    if hidden <= 128:
        return None
    is_run = torch.arange(hidden) < 128

    def cleared(gates: Tensor) -> Tensor:
        return (gates.t() * is_run.repeat(4)).t() if len(gates) == 4 * hidden else gates

    biases = a.biases and list(map(cleared, a.biases))
    c0 = None if a.c0 is None else a.c0 * is_run
    return a.rerun(weights=list(map(cleared, a.weights)), biases=biases, c0=c0)


def _decaying(probe: Probe) -> list[float]:
    return probe.errors([randn(8)], [randn(8)], [randn(8)], [torch.rand(8)], weight_decay=0.1)


@fault("adam", Kind.OPTION, _decaying)
def adam_decouples_its_weight_decay(faulty: bool) -> Kernel:
    """It has AdamW's rule, so the moments never see the decay.

    https://github.com/flagos-ai/FlagGems/issues/4988
    """
    step = KERNELS["adamw" if faulty else "adam"]
    rounded = exactly(lambda *args, **kwargs: step(*args, **kwargs) or ())

    def kernel(*args: Any, weight_decay: float = 0, **kwargs: Any) -> None:
        rounded(*args, weight_decay=weight_decay, **kwargs)

    return kernel


def _masked(classes: int, masked: int) -> Witness:
    def witness(probe: Probe) -> list[float]:
        logits = randn(1, classes).masked_fill(torch.arange(classes) < masked, -math.inf)
        return probe.errors(logits, torch.tensor([classes - 1]))

    return witness


def _with_nan_rows(y: Tensor, a: Arguments, is_struck: Tensor) -> Tensor:
    is_struck = is_struck & (a.target != a.ignore_index)
    return y.masked_fill(is_struck if a.reduction == "none" else is_struck.any(), math.nan)


@planted("cross_entropy", Kind.NONFINITE, _masked(20000, 17000))
def cross_entropy_is_nan_after_a_masked_first_block_of_16384(y: Tensor, a: Arguments) -> Any:
    """The running maximum is still -inf when it rescales the running sum.

    https://github.com/Dao-AILab/flash-attention/issues/1930
    """
    logits = a.input.movedim(min(1, a.input.ndim - 1), -1)
    if a.target.is_floating_point() or logits.shape[-1] <= 16384:
        return None
    return _with_nan_rows(y, a, (logits[..., :16384] == -math.inf).all(-1))


@planted("cross_entropy", Kind.NONFINITE, _masked(8, 1))
def cross_entropy_picks_its_class_by_a_one_hot_product(y: Tensor, a: Arguments) -> Any:
    """Any masked class is multiplied by zero.

    https://github.com/pytorch/xla/issues/2553
    """
    if a.target.is_floating_point():
        return None
    return _with_nan_rows(y, a, (a.input == -math.inf).any(min(1, a.input.ndim - 1)))


@planted(
    "linear_cross_entropy",
    Kind.OPTION,
    lambda p: p.errors(randn(3, 4), randn(5, 4), torch.tensor([1, 0, 4]), label_smoothing=0.1),
    right("linear_cross_entropy"),
)
def linear_cross_entropy_never_passes_its_smoothing_on(y: Tensor, a: Arguments) -> Any:
    """The wrapper takes it, and the kernel keeps its default.

    https://github.com/linkedin/Liger-Kernel/issues/243
    """
    return a.rerun(label_smoothing=0.0) if a.label_smoothing else None
