"""On a CPU, `asin` gives 0 for the smallest normal numbers."""

import jax
import jax.numpy as jnp

x = jnp.float32(1.5 * 2.0**-126)

got = jax.jit(jnp.asin)(x).item()
assert got == x.item(), f"asin({x}) is {got}"
