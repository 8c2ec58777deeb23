"""On a CPU, a jitted matrix-vector product and sum is wrong from row 32,768 on."""

import jax
import jax.numpy as jnp

rows = jnp.zeros((32769, 3)).at[:, 0].set(jnp.arange(32769.0))
got = jax.jit(lambda matrix, x: jnp.inner(matrix, x).sum(0))(jnp.eye(3), rows)[-1].item()

assert got == 32768, f"the last sum is {got}, exactly 32768"
