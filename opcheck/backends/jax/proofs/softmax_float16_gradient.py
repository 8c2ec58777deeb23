"""In float16, the gradient of `softmax` loses a term once the exponentials add up to 256."""

import jax
import jax.numpy as jnp

x = jnp.zeros(256, jnp.float16)

# The outputs add up to 1, whatever the input.
got = jax.jit(jax.grad(lambda x: 256 * jax.nn.softmax(x).sum()))(x)[0].item()
assert abs(got) < 0.01, f"the gradient is {got}, exactly 0"
