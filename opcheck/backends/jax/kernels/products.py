"""Matrix products."""

import jax.numpy as jnp
from jax import Array

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, require_shape, widen


def add_bias(y: Array, bias: Array | None, axis: int) -> Array:
    if bias is None:
        return y
    require_shape("the bias", bias, [y.shape[axis]])
    return (widen(y) + widen(bias).reshape(len(bias), *[1] * (-axis - 1))).astype(y.dtype)


def _add_product(
    rank: int, input: Array, left: Array, right: Array, beta: float = 1, alpha: float = 1
) -> Array:
    require(left.ndim == right.ndim == rank, f"both factors must have {rank} axes")
    require(left.shape[:-2] == right.shape[:-2], "the factors' batches differ")
    y = jnp.matmul(widen(left), widen(right)) * alpha
    added = jnp.broadcast_to(widen(input), y.shape)
    return (y + added * beta if beta else y).astype(input.dtype)


KERNELS: dict[str, Kernel] = {
    "matmul": jnp.matmul,
    "linear": lambda input, weight, bias=None: add_bias(jnp.inner(input, weight), bias, -1),
    "addmm": lambda input, mat1, mat2, **factors: _add_product(2, input, mat1, mat2, **factors),
    "baddbmm": lambda input, batch1, batch2, **factors: _add_product(
        3, input, batch1, batch2, **factors
    ),
    "dot": jnp.dot,
    "tensordot": jnp.tensordot,
}
