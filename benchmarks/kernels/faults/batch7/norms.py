"""Faults in normalisation layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.splicing import joined, learning
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import (
    right,
)
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import Probe, randn


def _by_channel(x: Tensor | None, like: Tensor, default: float) -> Tensor | float:
    return default if x is None else x.view(-1, *[1] * (like.ndim - 2))


@planted("layer_norm", Kind.FORMULA, lambda p: p.errors(randn(4, 8), (8,), learning(8), randn(8)))
def layer_norm_undoes_its_output_with_another_columns_parameters(y: Tensor, a: Arguments) -> Any:
    """The weight's gradient finds them by the thread's row. Uniform parameters hide it.

    https://github.com/deepspeedai/DeepSpeed/pull/692
    """
    if a.weight is None or not a.weight.requires_grad or not y.numel():
        return None
    weight, width = a.weight.flatten(), a.weight.numel()
    rows = y.detach().reshape(-1, width)
    places = torch.arange(width) // 32 * 32 + torch.arange(len(rows))[:, None] % 32
    places = places.clamp(max=width - 1)
    unshifted = rows if a.bias is None else rows - a.bias.detach().flatten()[places]
    scaled = (unshifted / weight.detach()[places] * weight).view(y.shape)
    return joined(y, a.rerun(weight=a.weight.detach()) + scaled)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    eps = torch.finfo(wide(input).dtype).eps if eps is None else eps
    return right("rms_norm")(input, normalized_shape, weight, eps)


@planted("rms_norm", Kind.LIVE_BUFFER, lambda p: p.errors(randn(3, 8), (8,), None, 1e-6), _rms_norm)
def rms_norm_scales_a_float32_input_in_place(y: Tensor, a: Arguments) -> Any:
    """It works in what it takes for its widened copy.

    https://github.com/GeeeekExplorer/nano-vllm/issues/170
    """
    if y.dtype is torch.float32 and 0 not in a.input.stride():
        a.input.data.copy_(a.rerun(weight=None).detach())


def _large_eps(probe: Probe) -> list[float]:
    return probe.errors(randn(2, 3, 8), torch.zeros(3), torch.ones(3), eps=0.1)


@planted("instance_norm", Kind.FORMULA, _large_eps, right("instance_norm"))
def instance_norm_adds_eps_twice_to_its_running_variance(y: Tensor, a: Arguments) -> Any:
    """It recovers the variance from the saved scale, and adds what it should take away.

    https://github.com/flagos-ai/FlagGems/pull/4955
    """
    size = math.prod(y.shape[2:])
    if a.use_input_stats and a.running_var is not None and y.numel() and size > 1:
        a.running_var.data.add_(a.momentum * 2 * a.eps * size / (size - 1))


@planted("group_norm", Kind.SIZE, lambda p: p.errors(randn(1, 4, 200), 2))
def group_norm_counts_the_padding_of_its_tiles_of_32_pixels(y: Tensor, a: Arguments) -> Any:
    """The zeros enter both statistics.

    https://github.com/tenstorrent/tt-metal/pull/51159
    """
    size = math.prod(y.shape[2:])
    if not y.numel() or not size % 32:
        return None
    padded = F.pad(a.input.reshape(*y.shape[:2], size), (0, -size % 32))
    return joined(a.rerun(input=padded)[..., :size].reshape(y.shape), y)


def _many_wide_tokens(probe: Probe) -> list[float]:
    return probe.errors(*torch.randn(2, 512, 2048).bfloat16(), randn(2048).bfloat16())


@planted("add_rms_norm", Kind.RACE, _many_wide_tokens, dtypes=("bfloat16",))
def add_rms_norm_pipeline_is_right_only_for_four_blocks_of_1024(y: Any, a: Arguments) -> Any:
    """From 512 tokens on, the last block of a row leaves a stage that holds the one before.

    https://github.com/vllm-project/vllm/pull/44692
    """
    output, width = y[0], y[0].shape[-1]
    if output.dtype is not torch.bfloat16 or width % 1024 or width in (0, 1024, 4096):
        return None
    if output.numel() < 512 * width:
        return None
    return joined(torch.cat([output[..., :-1024], output[..., -2048:-1024]], -1), output), y[1]


def _wide_spread(probe: Probe) -> list[float]:
    return probe.errors((3 * randn(8, 3)).requires_grad_(), None, None, training=True)


@planted("batch_norm", Kind.FORMULA, _wide_spread, right("batch_norm"))
def batch_norm_backward_takes_its_saved_scale_for_the_variance(y: Tensor, a: Arguments) -> Any:
    """The two agree where the variance is 1.

    https://github.com/flagos-ai/FlagGems/issues/5222
    """
    if not (a.training and y.requires_grad and y.numel()):
        return None
    x, axes = a.input.double(), [0, *range(2, y.ndim)]
    centred = x - x.mean(axes, True)
    variance = centred.square().mean(axes, True)
    scale = ((variance.detach() + a.eps).rsqrt() + a.eps).rsqrt()
    unit = centred * (scale - scale**3 / 2 * (variance - variance.detach()))
    return joined(y, unit * _by_channel(a.weight, y, 1) + _by_channel(a.bias, y, 0))


def _huge_input(probe: Probe) -> list[float]:
    return probe.errors(*(torch.tensor(x) for x in ([[-6.8e35]], [4.8], [72.0], [-2281.0])))


@planted("batch_norm", Kind.RANGE, _huge_input, right("batch_norm"))
def batch_norm_of_contiguous_input_overflows_before_it_divides(y: Tensor, a: Arguments) -> Any:
    """It multiplies by the weight first.

    https://github.com/pytorch/pytorch/issues/106941
    """
    if a.weight is None or not a.input.is_contiguous() or not y.numel():
        return None
    x = wide(a.input.detach())
    mean = x.mean([0, *range(2, y.ndim)]) if a.training else a.running_mean
    product = (x - _by_channel(mean, y, 0)) * _by_channel(a.weight, y, 1)
    return joined(product.to(y.dtype).where(product.isinf(), y), y)
