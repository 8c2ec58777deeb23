"""`gamma` rounds its logarithm to the 16-bit type before it exponentiates."""

import math

import jax
import jax.numpy as jnp

got, exact = jax.jit(jax.scipy.special.gamma)(jnp.bfloat16(30)).item(), math.factorial(29)
assert abs(got / exact - 1) < 0.02, f"gamma(30) is {got:.4g}, exactly {exact:.4g}"
