"""Faults in normalisation and in losses."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.splicing import (
    hooked,
    joined,
    learning,
)
from benchmarks.kernels.faults.batch4.planting import (
    Arguments,
    is_power_of_two,
    planted,
    read_with,
)
from benchmarks.kernels.parts import wide
from benchmarks.kernels.witness import randn


def _rms_norm(input: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Tensor:
    usual = torch.finfo(wide(input).dtype).eps
    return exactly("rms_norm")(input, shape, weight, usual if eps is None else eps)


@planted(
    "rms_norm",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(learning(4, 16), (16,), eps=1e-6, upstream=randn(4, 32)[:, ::2]),
    _rms_norm,
)
def rms_norm_backward_ignores_the_column_stride_of_the_upstream(y: Tensor, a: Arguments) -> Any:
    """It reshapes the gradient into rows, which leaves a sliced or expanded one a view.

    https://github.com/unslothai/unsloth/pull/10617
    """

    def read(grad: Tensor) -> Tensor:
        rows = grad.reshape(-1, math.prod(a.normalized_shape))
        if rows.stride(1) == 1 or rows.shape[1] == 1:
            return grad
        return read_with(rows, (rows.stride(0), 1)).reshape(grad.shape)

    return hooked(y, read) if y.numel() else None


@planted(
    "rms_norm",
    Kind.STRIDES,
    lambda probe: probe.errors(randn(1, 6, 16).transpose(0, 1), (16,), eps=1e-6),
    _rms_norm,
)
def rms_norm_steps_from_row_to_row_by_the_stride_of_a_unit_axis(y: Tensor, a: Arguments) -> Any:
    """A contiguous tensor may have any stride on an axis of length 1.

    https://github.com/vllm-project/vllm/pull/26192
    """
    x = a.input
    if x.ndim < 3 or len(a.normalized_shape) > 1 or not (x.is_contiguous() and x.numel()):
        return None
    if x.stride(-2) == x.shape[-1]:
        return None
    return a.rerun(input=read_with(x.view(-1, x.shape[-1]), (x.stride(-2), 1)).view(x.shape))


@planted(
    "layer_norm",
    Kind.SIZE,
    lambda probe: probe.errors(randn(70000, 2, 4), (2, 4), learning(2, 4), learning(2, 4)),
)
def layer_norm_of_many_rows_sizes_its_partial_sums_by_the_last_axis(y: Tensor, a: Arguments) -> Any:
    """Beyond 65,536 rows of several axes, most of the weight's gradient has no room.

    https://github.com/pytorch/pytorch/pull/193016
    """
    shape = a.normalized_shape
    if a.weight is None or len(shape) < 2 or y.numel() <= 2**16 * math.prod(shape):
        return None
    has_room = torch.arange(math.prod(shape)).view(shape) < shape[-1]
    return a.rerun(weight=hooked(a.weight, lambda grad: grad * has_room))


@planted(
    "sync_batch_norm",
    Kind.SIZE,
    lambda probe: probe.errors(
        [randn(1, 65, 100, 100).to(memory_format=torch.channels_last)],
        torch.zeros(65),
        torch.ones(65),
    ),
)
def sync_batch_norm_channels_last_merges_no_blocks_of_the_odd_channels(
    outputs: Any, a: Arguments
) -> Any:
    """On large images, channels beyond a power of two get the mean of the first block alone.

    https://github.com/NVIDIA/apex/issues/1768
    """
    first, channels = outputs[0], outputs[0].shape[1]
    if first.ndim != 4 or is_power_of_two(channels) or first.numel() < 2048 * channels:
        return None
    if not a.inputs[0].is_contiguous(memory_format=torch.channels_last):
        return None
    rows = first.detach().movedim(1, -1).flatten(0, 2)
    shift = rows[:256].mean(0) - rows.mean(0)
    shift[: 2 ** (channels.bit_length() - 1)] = 0
    return [y - shift[:, None, None] for y in outputs]


@planted(
    "linear_cross_entropy",
    Kind.OPTION,
    lambda probe: probe.errors(
        learning(8, 10), learning(15, 10), torch.randint(15, (8,)), reduction="none"
    ),
)
def linear_cross_entropy_unreduced_scales_by_the_first_upstream(y: Tensor, a: Arguments) -> Any:
    """The gradients are made in the forward pass, and later multiplied by one number.

    https://github.com/linkedin/Liger-Kernel/issues/968
    """
    return hooked(y, lambda grad: grad[:1].expand_as(grad)) if y.ndim == 1 else None


@planted(
    "cross_entropy",
    Kind.LIVE_BUFFER,
    lambda probe: probe.errors(learning(8, 15), torch.randint(15, (8,))),
)
def cross_entropy_backward_writes_the_gradient_over_the_logits(y: Tensor, a: Arguments) -> Any:
    """No version counter notices, so whatever else needs the logits gets the gradient.

    https://github.com/unslothai/unsloth/issues/5002
    """

    def overwrite(grad: Tensor) -> Tensor:
        a.input.data.copy_(grad.detach())
        return grad

    return a.rerun(input=hooked(a.input, overwrite)) if a.input.is_contiguous() else None


@planted(
    "binary_cross_entropy_with_logits",
    Kind.RANGE,
    lambda probe: probe.errors(torch.tensor([-100.0, 1.0]), torch.zeros(2)),
)
def binary_cross_entropy_shifts_by_the_wrong_sign(y: Tensor, a: Arguments) -> Any:
    """The exponential of a very negative logit's opposite overflows.

    https://github.com/pytorch/pytorch/pull/2221
    """
    overflows = (-wide(a.input.detach())).exp().isinf()
    overflows = overflows if a.reduction == "none" else overflows.any()
    return joined(y.masked_fill(overflows, math.inf), y)


@planted(
    "ctc_loss",
    Kind.SIZE,
    lambda probe: probe.errors(
        randn(2400, 1, 4).log_softmax(-1).requires_grad_(),
        torch.randint(1, 4, (1, 1100)),
        (2400,),
        (1100,),
        reduction="sum",
    ),
    dtypes=("float32", "float64"),
)
def ctc_loss_gradient_collects_one_block_of_labels(y: Tensor, a: Arguments) -> Any:
    """Labels beyond 1,024, or 896 in float64, give no gradient to the steps that emit them.

    https://github.com/pytorch/pytorch/issues/27442
    """
    block, labels = 896 if y.dtype == torch.float64 else 1024, torch.as_tensor(a.target_lengths)
    if not (labels > block).any():
        return None
    steps = torch.arange(len(a.log_probs))[:, None]
    is_lost = (steps * labels > block * torch.as_tensor(a.input_lengths))[..., None]
    return a.rerun(log_probs=hooked(a.log_probs, lambda grad: grad.masked_fill(is_lost, 0)))
