"""Optimizers, which update refs in place."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import State, require_shape, store, widen

# Maps a step's number, a gradient, its weight and the state to the new weight and state.
Rule = Callable[..., Sequence[Array]]


def _apply_steps(
    rule: Rule,
    params: list[State],
    grads: list[Array],
    states: list[list[State] | None],
    done: int,
    masters: list[State] | None,
) -> None:
    for place, param in enumerate(params):
        refs = [own[place] for own in (masters or params, *states) if own]
        values: Sequence[Array] = [widen(ref[...]) for ref in refs]
        for number, gradient in enumerate(grads[place :: len(params)], start=done + 1):
            require_shape("a gradient", gradient, param.shape)
            values = rule(number, widen(gradient), *values)
        for ref, value in zip(refs, values, strict=True):
            store(ref, value)
        if masters:
            store(param, values[0])


def _sgd(
    params: list[State],
    grads: list[Array],
    momentum_buffers: list[State] | None = None,
    *,
    lr: float = 1e-3,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    maximize: bool = False,
    step: int = 0,
    masters: list[State] | None = None,
) -> None:
    def rule(number: int, g: Array, weight: Array, buffer: Array | None = None) -> list[Array]:
        g = -g if maximize else g
        g = g + weight_decay * weight if weight_decay else g
        if buffer is None:
            return [weight - lr * g]
        buffer = g if number == 1 else momentum * buffer + (1 - dampening) * g
        return [weight - lr * (g + momentum * buffer if nesterov else buffer), buffer]

    _apply_steps(rule, params, grads, [momentum_buffers], step, masters)


def _adam(
    is_decoupled: bool,
    params: list[State],
    grads: list[Array],
    exp_avgs: list[State],
    exp_avg_sqs: list[State],
    max_exp_avg_sqs: list[State] | None = None,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    maximize: bool = False,
    step: int = 0,
    masters: list[State] | None = None,
) -> None:
    def rule(
        number: int, g: Array, weight: Array, mean: Array, square: Array, *peak: Array
    ) -> list[Array]:
        g = -g if maximize else g
        if weight_decay and is_decoupled:
            weight = weight * (1 - lr * weight_decay)
        elif weight_decay:
            g = g + weight_decay * weight
        mean = betas[0] * mean + (1 - betas[0]) * g
        square = betas[1] * square + (1 - betas[1]) * g * g
        squares = [square, *(jnp.maximum(old, square) for old in peak)]
        denominator = jnp.sqrt(squares[-1]) / math.sqrt(1 - betas[1] ** number) + eps
        return [weight - lr / (1 - betas[0] ** number) * (mean / denominator), mean, *squares]

    _apply_steps(rule, params, grads, [exp_avgs, exp_avg_sqs, max_exp_avg_sqs], step, masters)


KERNELS: dict[str, Kernel] = {
    "sgd": _sgd,
    "adam": partial(_adam, False),
    "adamw": partial(_adam, True, weight_decay=0.01),
}
