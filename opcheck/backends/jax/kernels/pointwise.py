"""Functions of one tensor, element by element, and the activations."""

import jax.numpy as jnp
from jax import Array, lax, nn
from jax.scipy import special

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, widen

_IN_NUMPY = """
    abs square sign floor ceil trunc round exp reciprocal sqrt cbrt expm1 log log2 log10 log1p
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg logical_not
    zeros_like ones_like
""".split()  # noqa: SIM905


def _clamp(
    input: Array, min: Array | float | None = None, max: Array | float | None = None
) -> Array:
    require(min is not None or max is not None, "clamp needs a min or a max")
    return jnp.clip(input, min, max)


def _smooth_l1(input: Array, beta: float = 1.0) -> Array:
    x = widen(input)
    is_near = abs(x) < beta
    near = jnp.where(is_near, x, 0)
    return jnp.where(is_near, 0.5 * near * near / beta, abs(x) - 0.5 * beta).astype(input.dtype)


def _prelu(input: Array, weight: Array) -> Array:
    channels = input.shape[1] if input.ndim > 1 else 1
    require(weight.size in (1, channels), f"{weight.size} slopes do not fit {channels} channels")
    slopes = widen(weight).reshape(-1, *[1] * (input.ndim - 2))
    return nn.leaky_relu(widen(input), slopes).astype(input.dtype)


def _softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    x = widen(input)
    return jnp.where(x * beta > threshold, x, nn.softplus(x * beta) / beta).astype(input.dtype)


KERNELS: dict[str, Kernel] = {
    **{name: getattr(jnp, name) for name in _IN_NUMPY},
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "erf": special.erf,
    "erfinv": special.erfinv,
    "gamma": special.gamma,
    "lgamma": special.gammaln,
    "round_half_away": lambda input: lax.round(input, lax.RoundingMethod.AWAY_FROM_ZERO),
    "rcbrt": lambda input: jnp.reciprocal(jnp.cbrt(widen(input))).astype(input.dtype),
    "clone": jnp.copy,
    "clamp": _clamp,
    "smooth_l1": _smooth_l1,
    "cast": lambda input, dtype: input.astype(dtype),
    "relu": nn.relu,
    "leaky_relu": nn.leaky_relu,
    "prelu": _prelu,
    "elu": nn.elu,
    "selu": nn.selu,
    "sigmoid": nn.sigmoid,
    "silu": nn.silu,
    "softsign": nn.soft_sign,
    "gelu": lambda input, approximate="none": nn.gelu(input, approximate == "tanh"),
    "softplus": _softplus,
}
