"""Batch, instance and group norm: one formula along different axes, in any layout."""

from collections.abc import Sequence
from typing import NamedTuple

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import view_or_copy
from opcheck.backends.cupy.autograd import record_joint_vjp, requires_grad
from opcheck.backends.cupy.formulas import Value, assign, evaluate, reduce_sum, reduce_terms
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.reductions import add_all, compute_moments, count_along
from opcheck.backends.cupy.ops.shape import reshape
from opcheck.backends.cupy.tensor import Tensor, get_compute_dtype
from opcheck.core.arrays import Shape

_SCALE = "rsqrt(squares / count + eps)"


class _RunningStats(NamedTuple):
    """Running statistics. With `is_used` they normalise the data, as in inference."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    momentum: float = 0
    is_used: bool = False


def _compute_statistics(
    shards: Sequence[Tensor], axes: Shape, by_channel: Shape, running: _RunningStats
) -> tuple[Tensor, Tensor, int]:
    """Return the mean, a sum of squares and its divisor, and update the running statistics."""
    states = [view_or_copy(state, by_channel) for state in running[:2] if isinstance(state, Tensor)]
    if running.is_used:
        need(len(states) == 2, "inference needs the running mean and variance")
        return states[0], states[1], 1
    count = sum(count_along(x, axes) for x in shards)
    mean, squares = compute_moments(shards, axes)
    if states and count and mean.size:
        need(len(states) == 2, "the running mean and variance go together")
        for state, seen, divisor in zip(states, (mean, squares), (1, count - 1), strict=True):
            samples = seen.shape[0]
            assign(
                "state = (1 - momentum) * before + momentum * (seen / divisor)",
                {"state": state},
                before=state,
                seen=reduce_sum("x", [0], x=seen) if samples > 1 else seen,
                momentum=running.momentum,
                divisor=divisor * samples,
            )
    return mean, squares, count or 1


def _normalise(
    shards: Sequence[Tensor],
    axes: Shape,
    channels: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    running: _RunningStats,
) -> list[Tensor]:
    """Normalise along `axes`. The parameters span the axes from 1 on, with sizes `channels`."""
    dtype, rank = shards[0].dtype, shards[0].ndim
    need(all(x.shape[1:] == shards[0].shape[1:] for x in shards), "the shards differ in shape")
    by_channel, exact = (1, *channels, *[1] * (rank - 1 - len(channels))), get_compute_dtype(dtype)
    weight, bias = (t and reshape(t, by_channel) for t in (weight, bias))
    mean, squares, count = _compute_statistics(shards, axes, by_channel, running)
    variance: dict[str, Value] = {"squares": squares, "count": count, "eps": eps}
    gain = evaluate(f"{_SCALE} * factor", exact, **variance, factor=weight or 1)
    outputs = [
        evaluate("(x - mean) * gain + bias", dtype, x=x, mean=mean, gain=gain, bias=bias or 0)
        for x in shards
    ]

    def vjp(*upstream: Tensor | None) -> list[Tensor | None]:
        pairs = [(x, g or evaluate("0", dtype, x=x)) for x, g in zip(shards, upstream, strict=True)]
        # One pass along the axes that statistics and parameters both lack serves every gradient.
        shared = [axis for axis in axes if by_channel[axis] == 1]
        products = ["g * (x - mean)", "g"]
        sums = [reduce_terms(products, shared, x=x, g=g, mean=mean) for x, g in pairs]
        centred, to_bias = map(add_all, zip(*sums, strict=True))
        scale = evaluate(_SCALE, exact, **variance)
        to_weight = evaluate("a * b", exact, a=centred, b=scale)
        terms: dict[str, Value] = {"gain": gain, "mean": mean}
        if not running.is_used:
            terms["shift"], terms["stretch"] = reduce_terms(
                ["to_bias * gain / count", "to_weight * gain / count * scale"],
                [axis for axis in axes if axis not in shared],
                **{"to_bias": to_bias, "to_weight": to_weight, "gain": gain, "scale": scale},
                count=count,
            )
        slope = "g * gain" + ("" if running.is_used else " - shift - (x - mean) * stretch")
        found = [
            evaluate(slope, dtype, x=x, g=g, **terms) if requires_grad(x) else None
            for x, g in pairs
        ]
        return [*found, to_weight, to_bias]

    return record_joint_vjp(outputs, [*shards, weight, bias], vjp)


def _check_channels(input: Tensor, **by_channel: Tensor | None) -> Shape:
    need(input.ndim >= 2, "the input needs a batch and a channel axis")
    for name, tensor in by_channel.items():
        need_shape(tensor, input.shape[1:2], name)
    return input.shape[1:2]


def _normalise_channels(
    shards: Sequence[Tensor],
    over_batch: bool,
    running: _RunningStats,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> list[Tensor]:
    states = {"running_mean": running.mean, "running_var": running.variance}
    channels = _check_channels(shards[0], weight=weight, bias=bias, **states)
    axes = (*[0] * over_batch, *range(2, shards[0].ndim))
    return _normalise(shards, axes, channels, weight, bias, eps, running)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    running = _RunningStats(running_mean, running_var, momentum, not training)
    return _normalise_channels([input], True, running, weight, bias, eps)[0]


def sync_batch_norm(
    inputs: Sequence[Tensor],
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> list[Tensor]:
    running = _RunningStats(running_mean, running_var, momentum)
    return _normalise_channels(inputs, True, running, weight, bias, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    running = _RunningStats(running_mean, running_var, momentum, not use_input_stats)
    return _normalise_channels([input], False, running, weight, bias, eps)[0]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    [count] = _check_channels(input, weight=weight, bias=bias)
    need(num_groups > 0 and count % num_groups == 0, "the groups must divide the channels")
    channels = (num_groups, count // num_groups)
    x = reshape(input, (input.shape[0], *channels, *input.shape[2:]))
    [y] = _normalise([x], tuple(range(2, x.ndim)), channels, weight, bias, eps, _RunningStats())
    return reshape(y, input.shape)


KERNELS: dict[str, Kernel] = {
    "batch_norm": batch_norm,
    "sync_batch_norm": sync_batch_norm,
    "instance_norm": instance_norm,
    "group_norm": group_norm,
}
