"""A matrix times a vector rounds each product to the 16-bit type before it adds them up."""

import jax
import jax.numpy as jnp

near_one = 1 + 2**-7
matrix = jnp.tile(jnp.array([near_one, 1 + 2**-6], jnp.bfloat16), (513, 2, 1))
vector = jnp.array([near_one, -1], jnp.bfloat16)
with jax.default_matmul_precision("highest"):
    got = jax.jit(jnp.dot)(matrix, vector)[0, 0].item()

exact = 2**-14
assert got == exact, f"the product is {got}, exactly {exact}"
