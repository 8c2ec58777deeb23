"""The slope of `x ** 0.0` at 0 is NaN."""

import jax
import jax.numpy as jnp

got = jax.jit(jax.grad(jnp.power))(jnp.float32(0), jnp.float32(0)).item()
assert got == 0, f"the slope of a constant is {got}"
