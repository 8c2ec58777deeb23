"""Ops over shards, which may lie on several devices."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opcheck.backends.torch.kernels.sparse import retain

_aten: Any = torch.ops.aten


def aggregate(shards: list[Tensor], rows: Tensor | None = None) -> Tensor:
    if len({shard.shape for shard in shards}) > 1:
        raise ValueError("the shards differ in shape")
    total = reduce(torch.add, [shard.to(shards[0].device) for shard in shards])
    if rows is None:
        return total
    return retain(total.coalesce() if total.is_sparse else total.to_sparse(1), rows)


def sync_batch_norm(
    inputs: list[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Tensor]:
    first, channels = inputs[0], inputs[0].shape[1]
    given = (running_mean, running_var, weight, bias)
    sizes = {x.shape[1] for x in inputs} | {len(t) for t in given if t is not None}
    if len(sizes) > 1:
        raise ValueError(f"the numbers of channels differ: {sorted(sizes)}")
    wide = torch.promote_types(first.dtype, torch.float32)
    mean, variance, gain, shift = (
        first.new_full((channels,), usual, dtype=wide) if t is None else t.to(wide).contiguous()
        for t, usual in zip(given, (0, 1, 1, 0), strict=True)
    )
    # Dynamo cannot trace SyncBatchNorm's CUDA kernels.
    has_kernels = first.is_cuda and not torch.compiler.is_compiling()
    normalise = _CudaSyncBatchNorm.apply if has_kernels else _compose_batch_norm
    outputs = normalise(mean, variance, gain, shift, momentum, eps, *inputs)
    for state, value in ((running_mean, mean), (running_var, variance)):
        if state is not None:
            state.copy_(value)
    return list(outputs)


def _compose_batch_norm(
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    momentum: float,
    eps: float,
    *inputs: Tensor,
) -> list[Tensor]:
    axes, shape = (0, *range(2, inputs[0].ndim)), (-1, *[1] * (inputs[0].ndim - 2))
    shards = [x.to(weight.dtype) for x in inputs]
    count = sum(x.numel() for x in shards) // len(weight)
    mean = torch.stack([x.sum(axes) for x in shards]).sum(0) / count
    centred = [x - mean.view(shape) for x in shards]
    variance = torch.stack([x.square().sum(axes) for x in centred]).sum(0) / count
    running_mean.mul_(1 - momentum).add_(mean.detach(), alpha=momentum)
    running_var.mul_(1 - momentum).add_(variance.detach(), alpha=momentum * count / (count - 1))
    scale = (variance + eps).rsqrt().view(shape)
    outputs = (x * scale * weight.view(shape) + bias.view(shape) for x in centred)
    return [y.to(inputs[0].dtype) for y in outputs]


def _make_dense(x: Tensor) -> Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    return x if any(x.is_contiguous(memory_format=f) for f in formats) else x.contiguous()


class _CudaSyncBatchNorm(torch.autograd.Function):
    """The kernels of nn.SyncBatchNorm, with copies between devices in place of its collectives."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        running_mean, running_var, weight, bias, momentum, eps, *shards = arguments
        shards = [_make_dense(x) for x in shards]
        filled = [x for x in shards if x.numel()]
        local = zip(*(torch.batch_norm_stats(x, eps) for x in filled), strict=True)
        means, scales = (torch.stack([t.to(weight.device) for t in each]) for each in local)
        counts = torch.tensor([x.numel() // len(weight) for x in filled], dtype=torch.int32)
        counts = counts.to(weight.device)
        mean, scale = torch.batch_norm_gather_stats_with_counts(
            shards[0], means, scales, running_mean, running_var, momentum, eps, counts.to(weight)
        )
        ctx.save_for_backward(mean, scale, weight, counts, *shards)
        return tuple(
            _aten.batch_norm_elemt(x, *_move_beside(x, weight, bias, mean, scale), eps)
            if x.numel()
            else torch.empty_like(x)
            for x in shards
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        mean, scale, weight, counts, *shards = ctx.saved_tensors
        pairs = [(_make_dense(g), x) for g, x in zip(upstream, shards, strict=True)]
        local = [
            _aten.batch_norm_backward_reduce(
                g, x, *_move_beside(x, mean, scale, weight), True, True, True
            )
            for g, x in pairs
            if x.numel()
        ]
        sum_g, sum_g_centred, to_weight, to_bias = (
            torch.stack(_move_beside(weight, *each)).sum(0) for each in zip(*local, strict=True)
        )
        shared = (mean, scale, weight, sum_g, sum_g_centred, counts)
        to_shards = (
            _aten.batch_norm_backward_elemt(g, x, *_move_beside(x, *shared)) if x.numel() else g
            for g, x in pairs
        )
        return None, None, to_weight, to_bias, None, None, *to_shards


def _move_beside(x: Tensor, *tensors: Tensor) -> Any:
    return [tensor.to(x.device) for tensor in tensors]
