"""Clipping and summing lists of gradients."""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import State, store, vector_norm, widen


def _clip_grad_norm(
    grads: list[State], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Array:
    if error_if_nonfinite:
        raise NotImplementedError("under jit, values raise no errors")
    values = [widen(gradient[...]) for gradient in grads]
    total = vector_norm(jnp.concatenate(values, axis=None), norm_type)
    scale = jnp.minimum(max_norm / (total + 1e-6), 1)
    for gradient, value in zip(grads, values, strict=True):
        store(gradient, value * scale)
    return total.astype(grads[0].dtype)


def _aggregate(shards: list[Array], rows: Array | None = None) -> Array:
    if rows is not None:
        raise NotImplementedError("the result would be sparse")
    return reduce(lax.add, map(widen, shards)).astype(shards[0].dtype)


KERNELS: dict[str, Kernel] = {"clip_grad_norm": _clip_grad_norm, "aggregate": _aggregate}
