"""The gradient of `remainder` for the divisor rounds the quotient before it takes its floor."""

import jax
import jax.numpy as jnp

x, y = jnp.float16(2047), jnp.float16(186.125)  # 11 * y is 2047.375

got = jax.jit(jax.grad(jnp.remainder, 1))(x, y).item()
assert got == -10, f"the slope is {got}, exactly -10"
