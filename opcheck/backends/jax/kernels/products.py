"""Matrix products."""

import jax.numpy as jnp
from jax import Array

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require_shape, widen


def add_bias(y: Array, bias: Array | None, axis: int) -> Array:
    if bias is None:
        return y
    require_shape("the bias", bias, [y.shape[axis]])
    return (widen(y) + widen(bias).reshape(len(bias), *[1] * (-axis - 1))).astype(y.dtype)


KERNELS: dict[str, Kernel] = {
    "matmul": jnp.matmul,
    "linear": lambda input, weight, bias=None: add_bias(jnp.inner(input, weight), bias, -1),
    "dot": jnp.dot,
    "tensordot": jnp.tensordot,
}
