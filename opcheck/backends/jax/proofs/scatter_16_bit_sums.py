"""Adding by index, as the gradient of `take` does too, sums in the 16-bit type."""

import jax
import jax.numpy as jnp

index, ones = jnp.zeros(4096, int), jnp.ones(4096, jnp.float16)

got = jax.jit(lambda index, x: jnp.zeros(2, x.dtype).at[index].add(x))(index, ones)[0].item()
assert got == 4096, f"4,096 ones add up to {got}"
