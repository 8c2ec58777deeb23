"""The gradient of the norm of a vector of zeros is NaN."""

import jax
import jax.numpy as jnp

got = jax.jit(jax.grad(jnp.linalg.vector_norm))(jnp.zeros(1)).item()
assert abs(got) <= 1, f"the gradient is {got}, and every subgradient lies between -1 and 1"
