"""Under jit on a CPU, `dot_product_attention` raises in float16."""

import jax
import jax.numpy as jnp

x = jnp.ones((1, 4, 2, 8), jnp.float16)

try:
    got = jax.jit(jax.nn.dot_product_attention)(x, x, x)[0, 0, 0, 0]
except ValueError as error:
    got = error
assert got == 1, f"the mean of ones is: {got}"
