"""Matrix products."""

import jax.numpy as jnp
from jax import Array

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require_shape, wide


def biased(y: Array, bias: Array | None, axis: int) -> Array:
    if bias is None:
        return y
    require_shape("the bias", bias, [y.shape[axis]])
    return (wide(y) + wide(bias).reshape(len(bias), *[1] * (-axis - 1))).astype(y.dtype)


KERNELS: dict[str, Kernel] = {
    "matmul": jnp.matmul,
    "linear": lambda input, weight, bias=None: biased(jnp.inner(input, weight), bias, -1),
    "dot": jnp.dot,
    "tensordot": jnp.tensordot,
}
