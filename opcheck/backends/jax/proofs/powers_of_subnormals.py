"""On a CPU, `cbrt` and `power` of a subnormal number are neither right nor those of zero."""

import jax
import jax.numpy as jnp

x = jax.lax.bitcast_convert_type(jnp.uint32(2**20), jnp.float32)  # 2**-129

got = jax.jit(jnp.cbrt)(x).item(), jax.jit(jnp.power)(x, jnp.float32(1 / 3)).item()
is_right = all(y == 0 or abs(y * 2**43 - 1) < 0.001 for y in got)
assert is_right, f"the cube root of 2**-129 is {got}, exactly {2.0**-43}"
