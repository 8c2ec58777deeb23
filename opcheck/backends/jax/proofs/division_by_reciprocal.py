"""Division by one number multiplies by its reciprocal, rounded to float16."""

import jax
import jax.numpy as jnp

x = jnp.full(64, 5, jnp.float16)

got, exact = jax.jit(lambda x: x / 3)(x)[0].item(), jnp.float16(5 / 3).item()
assert got == exact, f"5 / 3 is {got}, correctly rounded {exact}"
