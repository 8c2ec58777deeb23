"""Sound kernels for normalisation."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.sound.reductions import (
    ByHand,
    Map,
    chan,
    checked,
    mended,
    merge_moments,
    power_of_two,
    stored,
    tree,
    unit_of,
    welford,
)


def _corrected_two_pass(rows: Tensor) -> Tensor:
    """The second pass also sums the deviations, which mends the first one's mean."""
    count = rows.shape[-1]
    rough = rows[..., :1] + (rows - rows[..., :1]).mean(-1, keepdim=True)
    error = (rows - rough).mean(-1, keepdim=True)
    squares = (rows - rough - error).square().sum(-1)
    return torch.stack([torch.full_like(squares, count), (rough + error)[..., 0], squares])


def _standardised(rows: Tensor, moments: Map, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, their means and their unbiased variances."""
    unit = unit_of(rows.detach(), eps)
    z = rows.detach() / unit
    count, mean, squares = moments(z)[..., None]
    scale = (squares / count + eps / unit / unit).rsqrt()
    y = (z - mean) * scale

    def pull(g: Tensor) -> Tensor:
        return (g - g.mean(1, keepdim=True) - y * (g * y).mean(1, keepdim=True)) * scale / unit

    centre, variance = mended(mean, z) * unit, squares / (count - 1) * unit * unit
    return ByHand.apply(rows, lambda _: (y, pull)), centre[:, 0], variance[:, 0]


def _widened(input: Tensor) -> Tensor:
    if not input.numel():
        raise NotImplementedError("an empty tensor")
    return wide(input)


def _rows(z: Tensor, shape: Any) -> Tensor:
    return z.reshape(-1, math.prod(shape))


def _affine(y: Tensor, weight: Any, bias: Any) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _by_channel(y: Tensor, input: Tensor, weight: Any, bias: Any) -> Tensor:
    last = y.reshape(input.shape).movedim(1, -1)
    return _affine(last, weight, bias).movedim(-1, 1).to(input.dtype)


def _by_running(z: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return ((z.movedim(1, -1) - mean) * (variance.to(z.dtype) + eps).rsqrt()).movedim(-1, 1)


def _track(running: Tensor | None, seen: Tensor, momentum: float) -> None:
    if running is not None:
        running.copy_((1 - momentum) * wide(running) + momentum * seen)


def layer_norm_by(
    moments: Map,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    y, _, _ = _standardised(_rows(_widened(input), normalized_shape), moments, eps)
    return _affine(y.reshape(input.shape), weight, bias).to(input.dtype)


def chan_batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    z = _widened(input)
    if not training:
        return _by_channel(_by_running(z, running_mean, running_var, eps), input, weight, bias)
    channels = z.transpose(0, 1)
    y, mean, variance = _standardised(channels.flatten(1), chan, eps)
    _track(running_mean, mean, momentum)
    _track(running_var, variance, momentum)
    return _by_channel(y.reshape(channels.shape).transpose(0, 1), input, weight, bias)


def corrected_instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    z = _widened(input)
    if not use_input_stats:
        return _by_channel(_by_running(z, running_mean, running_var, eps), input, weight, bias)
    y, mean, variance = _standardised(_rows(z, z.shape[2:]), _corrected_two_pass, eps)
    _track(running_mean, (mean.reshape(len(z), -1) / len(z)).sum(0), momentum)
    _track(running_var, (variance.reshape(len(z), -1) / len(z)).sum(0), momentum)
    return _by_channel(y, input, weight, bias)


def channelwise_group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Each channel has its own moments, which are then merged."""

    def moments(rows: Tensor) -> Tensor:
        channels = rows.unflatten(1, (input.shape[1] // num_groups, -1))
        return tree(_corrected_two_pass(channels), merge_moments)

    y, _, _ = _standardised(_widened(input).reshape(len(input) * num_groups, -1), moments, eps)
    return _by_channel(y, input, weight, bias)


def _scaled_rows(input: Tensor, shape: Any, eps: float | None) -> tuple[Tensor, Tensor]:
    """The rows and eps, in units in which the squares fit."""
    rows = _rows(_widened(input), shape)
    eps = torch.finfo(rows.dtype).eps if eps is None else eps
    peak = rows.detach().abs().nan_to_num(0, 0).amax(1, keepdim=True)
    unit = power_of_two(peak.clamp(min=math.sqrt(eps)))
    return rows / unit, eps / unit / unit


def llama_rms_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Tensor:
    """Rounded to the input's type before the weight multiplies it."""
    z, floor = _scaled_rows(input, normalized_shape, eps)
    y = (z * (z.square().mean(1, keepdim=True) + floor).rsqrt()).reshape(input.shape)
    # A large weight would bring out what a subnormal number has lost.
    y = y.where(y.abs() < torch.finfo(input.dtype).tiny, stored(y, input.dtype))
    return _affine(y, weight, None).to(input.dtype)


def rms_norm_by_length(
    input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Tensor:
    """x sqrt(n) / sqrt(x.x + n eps), with the sum by a tree."""
    z, floor = _scaled_rows(input, normalized_shape, eps)
    length = (tree(z * z)[:, None] + z.shape[1] * floor).sqrt()
    y = (z * math.sqrt(z.shape[1]) / length).reshape(input.shape)
    return _affine(y, weight, None).to(input.dtype)


SOUND: dict[str, tuple[str, Kernel]] = {
    "Welford layer_norm": checked("layer_norm", partial(layer_norm_by, welford)),
    "Chan layer_norm": checked("layer_norm", partial(layer_norm_by, chan)),
    "Chan batch_norm": checked("batch_norm", chan_batch_norm),
    "corrected two-pass instance_norm": checked("instance_norm", corrected_instance_norm),
    "group_norm from channel moments": checked("group_norm", channelwise_group_norm),
    "LLaMA rms_norm": checked("rms_norm", llama_rms_norm),
    "rms_norm by the length": checked("rms_norm", rms_norm_by_length),
}
