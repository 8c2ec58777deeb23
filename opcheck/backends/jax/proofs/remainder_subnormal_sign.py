"""On a CPU, a subnormal `remainder` is not flushed, and may have the wrong sign."""

import jax
import jax.numpy as jnp

x = jax.lax.bitcast_convert_type(jnp.uint32(2**31 + 2**20), jnp.float32)  # -2**-129

[bits] = jax.jit(jnp.remainder)(x[None], jnp.ones(1)).view(jnp.uint32).tolist()
assert bits <= 2**31, f"-2**-129 % 1 has the bits {bits:#x}, of a number below zero"
