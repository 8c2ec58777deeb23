"""`cumsum` keeps its partial sums in the 16-bit type."""

import jax
import jax.numpy as jnp

x = jnp.zeros(64, jnp.bfloat16).at[:2].set(jnp.array([256, 1], jnp.bfloat16)).at[32].set(-256)

got = jax.jit(jnp.cumsum)(x)[-1].item()
assert got == 1, f"256 + 1 - 256 is {got}"
