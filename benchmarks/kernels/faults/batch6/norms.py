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
    is_power_of_two,
    planted,
)
from benchmarks.kernels.faults.batch5.shared import reread, right
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import Probe, randn


def _next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _count_rows_in_a_block(rows: int, width: int) -> int:
    return min(_next_power_of_two(rows // 1024), 128) if width < 64 else 1


def _find_eps(x: Tensor, eps: float | None) -> float:
    return torch.finfo(wide(x).dtype).eps if eps is None else eps


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    return right("rms_norm")(input, normalized_shape, weight, _find_eps(input, eps))


def _as_rows(a: Arguments) -> Tensor:
    return a.input.reshape(-1, math.prod(a.normalized_shape))


@planted("rms_norm", Kind.SIZE, lambda p: p.errors(learning(2048, 2), (2,), None, 1e-6), _rms_norm)
def rms_norm_backward_broadcasts_row_sums_along_a_square_block(y: Tensor, a: Arguments) -> Any:
    """Many narrow rows share a block. Only a square one compiles, and only that is planted.

    https://github.com/BobMcDear/attorch/issues/17
    """
    if not (y.numel() and a.input.requires_grad):
        return None
    x = _as_rows(a).double()
    (rows, width), block = x.shape, _count_rows_in_a_block(*x.shape)
    if block == 1 or block != _next_power_of_two(width):
        return None
    still, weight = x.detach(), 1 if a.weight is None else a.weight.double().flatten()
    scale = (still.square().mean(1, True) + _find_eps(y, a.eps)).rsqrt()
    # What each element sends back through the scale, gathered by its column and not its row.
    shares = F.pad(x * still * scale**3 / width, (0, block - width, 0, -rows % block))
    sums = shares.view(-1, block, block).sum(1).flatten()[:rows, None]
    return joined(y, ((x * scale - still * (sums - sums.detach())) * weight).view(y.shape))


@planted(
    "layer_norm", Kind.SIZE, lambda p: p.errors(randn(2049, 8), (8,), learning(8), learning(8))
)
def layer_norm_parameter_gradients_lack_the_last_block_of_narrow_rows(
    y: Tensor, a: Arguments
) -> Any:
    """The buffer of partial sums rounds the number of blocks down, and the grid rounds it up.

    https://github.com/BobMcDear/attorch/issues/18
    """
    if not y.numel():
        return None
    rows, width = _as_rows(a).shape
    if not (rest := rows % _count_rows_in_a_block(rows, width)):
        return None
    weight, bias = (None if x is None else x.detach() for x in (a.weight, a.bias))
    frozen = a.rerun(weight=weight, bias=bias)
    return y.where(torch.arange(y.numel()).view(y.shape) < (rows - rest) * width, frozen)


@planted("rms_norm", Kind.STRIDES, lambda p: p.errors(randn(8, 4).T, (8,), None, 1e-6), _rms_norm)
def rms_norm_drops_the_column_stride_in_its_second_pass(y: Tensor, a: Arguments) -> Any:
    """The mean square is of the right elements, and it scales others.

    https://github.com/ModelTC/LightLLM/issues/1467
    """
    x = a.input
    if not y.numel() or len(a.normalized_shape) != 1 or x.stride(-1) == 1 or x.shape[-1] == 1:
        return None
    scale = (x.double().square().mean(-1, True) + _find_eps(y, a.eps)).rsqrt()
    value = reread(x, (*x.stride()[:-1], 1)) * scale * (1 if a.weight is None else a.weight)
    return joined(value.to(y.dtype), y)


def _sliced_tokens(probe: Probe) -> list[float]:
    return probe.errors(randn(2, 5, 8)[:, :3], randn(2, 3, 8), randn(8))


@planted("add_rms_norm", Kind.STRIDES, _sliced_tokens)
def add_rms_norm_has_one_stride_for_all_leading_axes(y: Any, a: Arguments) -> Any:
    """Gaps between rows are right, and gaps between samples are not.

    https://github.com/vllm-project/vllm/pull/24247
    """
    x = a.input
    if x.ndim < 3 or x.is_contiguous() or not x.numel():
        return None
    strides = [n * x.stride(-2) for n in torch.empty(x.shape[:-1], device="meta").stride()]
    return tuple(map(joined, a.rerun(input=reread(x, (*strides, x.stride(-1)))), y))


def _by_channel(x: Tensor | None, default: float) -> Tensor | float:
    return default if x is None else x[:, None]


@planted("group_norm", Kind.SIZE, lambda p: p.errors(randn(1, 6, 8), 2))
def group_norm_padding_lanes_take_in_the_next_groups_channels(y: Tensor, a: Arguments) -> Any:
    """A group is padded to a power of two, and the mask knows only the last channel of all.

    https://github.com/flagos-ai/FlagGems/pull/4985
    """
    size = y.shape[1] // a.num_groups
    if not y.numel() or a.num_groups == 1 or is_power_of_two(size):
        return None
    x, lanes = a.input.detach().double().reshape(*y.shape[:2], -1), _next_power_of_two(size)
    loaded, inside = (
        F.pad(t, (0, 0, 0, lanes - size)).unfold(1, lanes, size) for t in (x, torch.ones_like(x))
    )
    count = size * x.shape[2]
    mean = loaded.sum((2, 3), True) / count
    variance = ((loaded - mean) * inside).square().sum((2, 3), True) / count
    unit = ((x.unflatten(1, (-1, size)) - mean) * (variance + a.eps).rsqrt()).flatten(1, 2)
    value = unit * _by_channel(a.weight, 1) + _by_channel(a.bias, 0)
    return joined(value.reshape(y.shape).to(y.dtype), y)


@planted("group_norm", Kind.FORMULA, lambda p: p.errors(randn(2, 4, 8), 2, learning(4)))
def group_norm_weight_gradient_has_the_first_groups_statistics(y: Tensor, a: Arguments) -> Any:
    """Each core has one channel, and finds the group from its own count of channels.

    https://github.com/tenstorrent/tt-metal/pull/56202
    """
    if not y.numel() or a.num_groups == 1 or a.weight is None:
        return None
    x = a.input.detach().double().reshape(*y.shape[:2], -1)
    first = x[:, : y.shape[1] // a.num_groups]
    variance, mean = torch.var_mean(first, (1, 2), correction=0, keepdim=True)
    scaled = (x - mean) * (variance + a.eps).rsqrt() * a.weight[:, None]
    return joined(y, a.rerun(weight=a.weight.detach()) + scaled.reshape(y.shape))


@planted(
    "batch_norm",
    Kind.OPTION,
    lambda p: p.errors(learning(4, 3), torch.zeros(3), torch.ones(3)),
    right("batch_norm"),
)
def batch_norm_in_evaluation_has_the_gradient_of_training(y: Tensor, a: Arguments) -> Any:
    """The library's backward kernel knows only the batch's own statistics.

    https://github.com/FluxML/Flux.jl/issues/2179
    """
    if a.training or y.numel() <= y.shape[1]:
        return None
    return joined(y, a.rerun(running_mean=None, running_var=None, training=True))
