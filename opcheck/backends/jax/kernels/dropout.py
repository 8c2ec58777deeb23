"""Dropout."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from opcheck.backends.jax import next_key
from opcheck.backends.jax.kernels.common import require, widen, wrap_axis


def dropout(input: Array, p: float = 0.5, training: bool = True, axes: Sequence[int] = ()) -> Array:
    require(0 <= p <= 1, f"the rate must lie from 0 to 1, not at {p}")
    if not (training and p):
        return input
    shared = [wrap_axis(axis, input.ndim) for axis in axes]
    shape = [1 if axis in shared else n for axis, n in enumerate(input.shape)]
    kept = jax.random.bernoulli(next_key(), 1 - p, shape)
    return jnp.where(kept, widen(input) / (1 - p or 1), 0).astype(input.dtype)


KERNELS = {"dropout": dropout}
