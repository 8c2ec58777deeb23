"""Normalisation layers, around `jax.nn.standardize`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax, nn

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import State, require, require_shape, store, widen


def _standardize(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    """Return x standardized, its mean and its variance, which JAX would take as E[x²] - E[x]²."""
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return nn.standardize(x, axes, mean, variance, eps), mean, variance


def _scale_shift(x: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]) -> Array:
    x = x if weight is None else x * widen(weight).reshape(shape)
    return x if bias is None else x + widen(bias).reshape(shape)


def _find_last_axes(input: Array, shape: Sequence[int]) -> tuple[int, ...]:
    require(input.shape[-len(shape) :] == tuple(shape), f"{input.shape} does not end in {shape}")
    return tuple(range(-len(shape), 0))


def _get_channel_shape(input: Array) -> tuple[int, ...]:
    return (input.shape[1], *[1] * (input.ndim - 2))


def _layer_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    normal, _, _ = _standardize(widen(input), _find_last_axes(input, normalized_shape), eps)
    return _scale_shift(normal, weight, bias, normalized_shape).astype(input.dtype)


def _rms_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Array:
    x = widen(input)
    square = jnp.square(x).mean(_find_last_axes(input, normalized_shape), keepdims=True)
    normal = x * lax.rsqrt(square + (jnp.finfo(x.dtype).eps if eps is None else eps))
    return _scale_shift(normal, weight, None, normalized_shape).astype(input.dtype)


def _standardize_and_track(
    input: Array,
    axes: tuple[int, ...],
    running: tuple[State | None, State | None],
    training: bool,
    momentum: float,
    eps: float,
) -> Array:
    """Standardize by the running statistics, or in training by x's own, and update them."""
    x, states = widen(input), [state for state in running if state is not None]
    for state in states:
        require_shape("a running statistic", state, input.shape[1:2])
    if not training:
        require(states, "inference needs running statistics")
        mean, variance = (widen(state[...]).reshape(_get_channel_shape(input)) for state in states)
        return nn.standardize(x, axes, mean, variance, eps)
    if not x.size:
        return x
    normal, mean, variance = _standardize(x, axes, eps)
    count = math.prod(x.shape[axis] for axis in axes)
    for state, seen in zip(states, (mean, variance * (count / (count - 1))), strict=False):
        store(state, (1 - momentum) * widen(state[...]) + momentum * seen.mean(0).ravel())
    return normal


def _batch_norm(
    input: Array,
    running_mean: State | None,
    running_var: State | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    axes, running = (0, *range(2, input.ndim)), (running_mean, running_var)
    normal = _standardize_and_track(input, axes, running, training, momentum, eps)
    return _scale_shift(normal, weight, bias, _get_channel_shape(input)).astype(input.dtype)


def _sync_batch_norm(
    inputs: list[Array],
    running_mean: State | None,
    running_var: State | None,
    weight: Array | None = None,
    bias: Array | None = None,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Sequence[Array]:
    """Normalise the shards as one array, which is what a sharded batch is under jit."""
    whole = jnp.concatenate(inputs)
    y = _batch_norm(whole, running_mean, running_var, weight, bias, True, momentum, eps)
    return lax.split(y, [len(shard) for shard in inputs])


def _instance_norm(
    input: Array,
    running_mean: State | None = None,
    running_var: State | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    axes, running = tuple(range(2, input.ndim)), (running_mean, running_var)
    normal = _standardize_and_track(input, axes, running, use_input_stats, momentum, eps)
    return _scale_shift(normal, weight, bias, _get_channel_shape(input)).astype(input.dtype)


def _group_norm(
    input: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    batch, channels, *spatial = input.shape
    require(channels % num_groups == 0, f"{channels} channels do not make {num_groups} groups")
    x = widen(input).reshape(batch, num_groups, channels // num_groups * math.prod(spatial))
    normal = _standardize(x, (2,), eps)[0].reshape(input.shape)
    return _scale_shift(normal, weight, bias, _get_channel_shape(input)).astype(input.dtype)


KERNELS: dict[str, Kernel] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    "sync_batch_norm": _sync_batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
}
