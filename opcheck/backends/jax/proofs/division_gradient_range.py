"""The gradient for a divisor squares it first, which overflows or vanishes: so too in `softmax`."""

import jax
import jax.numpy as jnp

# d(x / y)/dy = -x / y**2
slope = jax.jit(jax.grad(jnp.divide, 1))
small, large = jnp.float32(2.0**-70), jnp.float16(256)

got = slope(small, small).item(), slope(large, large).item()
assert got == (-(2.0**70), -1 / 256), f"the slopes are {got}, exactly -2**70 and -1/256"
