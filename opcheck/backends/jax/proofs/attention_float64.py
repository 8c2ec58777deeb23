"""In float64, `dot_product_attention` takes its softmax in float32."""

import jax
import jax.numpy as jnp

jax.config.update("jax_enable_x64", True)
zeros = jnp.zeros((1, 3, 1, 8), jnp.float64)

got = jax.jit(jax.nn.dot_product_attention)(zeros, zeros, zeros + 1)[0, 0, 0, 0].item()
assert abs(got - 1) < 1e-14, f"the mean of three ones is {got!r}"
