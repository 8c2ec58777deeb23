"""The gradient of a broadcast is added up in the 16-bit type."""

import jax
import jax.numpy as jnp

# In any order, some column starts with 2048 + 1.
rows = jnp.array([[2048, 1, -2048], [1, -2048, 2048], [-2048, 2048, 1]], jnp.float16)
_, pull = jax.vjp(jax.jit(lambda x: jnp.broadcast_to(x, (3, 3))), rows[0])

got = pull(rows)[0].tolist()
assert got == [1, 1, 1], f"the sums are {got}, each exactly 1"
