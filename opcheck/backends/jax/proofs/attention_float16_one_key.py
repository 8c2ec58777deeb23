"""On a GPU, `dot_product_attention` raises in float16 where there is one key."""

import jax
import jax.numpy as jnp

query, key = jnp.ones((2, 5, 2, 8), jnp.float16), jnp.ones((2, 1, 2, 8), jnp.float16)

try:
    y, pull = jax.vjp(jax.jit(jax.nn.dot_product_attention), query, key, key)
    got = pull(y)[2][0, 0, 0, 0]
except jax.errors.JaxRuntimeError as error:
    got = error
assert got == 5, f"the gradient of a value that five queries see is: {got}"
