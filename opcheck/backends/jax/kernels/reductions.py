"""Reductions along axes, running sums and the softmaxes."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, nn

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, widen

Axes = int | Sequence[int] | None


def _apply_along(function: Kernel, input: Array, dim: Axes, **options: object) -> Array:
    """Call a function along `dim`, which a 0-d tensor has in PyTorch and lacks in JAX."""
    y = function(jnp.atleast_1d(input), axis=dim, **options)
    return y if input.ndim else y.reshape(())


def _reduce(function: Kernel, input: Array, dim: Axes = None, keepdim: bool = False) -> Array:
    return _apply_along(function, input, dim, keepdims=keepdim)


def _var(input: Array, dim: Axes = None, correction: float = 1, keepdim: bool = False) -> Array:
    return _apply_along(jnp.var, input, dim, correction=correction, keepdims=keepdim)


def _scan(function: Kernel, input: Array, dim: int) -> Array:
    is_float = jnp.issubdtype(input.dtype, jnp.floating)
    return _apply_along(function, input, dim, dtype=None if is_float else jnp.int64)


def _cumprod(input: Array, dim: int) -> Array:
    if not jnp.issubdtype(input.dtype, jnp.floating):
        return _scan(jnp.cumprod, input, dim)
    return _scan(jnp.cumprod, widen(input), dim).astype(input.dtype)


def _vector_norm(x: Array, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Array:
    y = _apply_along(jnp.linalg.vector_norm, widen(x), dim, ord=ord, keepdims=keepdim)
    is_defined = x.size or not y.size or 0 <= ord < math.inf
    require(is_defined, f"an empty vector has no norm of order {ord}")
    return y.astype(x.dtype)


KERNELS: dict[str, Kernel] = {
    "sum": partial(_reduce, jnp.sum),
    "mean": partial(_reduce, jnp.mean),
    "amax": partial(_reduce, jnp.max),
    "logsumexp": partial(_reduce, nn.logsumexp),
    "softmax": lambda input, dim: _apply_along(nn.softmax, input, dim),
    "log_softmax": lambda input, dim: _apply_along(nn.log_softmax, input, dim),
    "var": _var,
    "cumsum": partial(_scan, jnp.cumsum),
    "cumprod": _cumprod,
    "vector_norm": _vector_norm,
}
