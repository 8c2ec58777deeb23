"""`log2` and `log10` round the natural logarithm, and their constant, to the 16-bit type."""

import jax
import jax.numpy as jnp

exponents = jnp.arange(1, 100)
powers = jnp.ldexp(jnp.float32(1), exponents).astype(jnp.bfloat16)

wrong = exponents[jax.jit(jnp.log2)(powers) != exponents].tolist()
assert not wrong, f"log2(2**n) is not n for these n: {wrong}"
