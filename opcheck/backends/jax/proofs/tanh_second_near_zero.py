"""The second derivatives of tanh and atanh cancel to nothing near zero."""

import jax
import jax.numpy as jnp

x = jnp.bfloat16(2**-10)
got = [jax.jit(jax.grad(jax.grad(f)))(x).item() for f in (jnp.tanh, jnp.atanh)]

exact = [-(2**-9), 2**-9]
assert got == exact, f"they are {got}, and rounded once {exact}"
