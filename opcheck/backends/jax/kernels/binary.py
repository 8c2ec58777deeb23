"""Functions of several tensors, element by element."""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from opcheck.backends import Kernel


def _scale(other: ArrayLike, alpha: float) -> ArrayLike:
    return other if alpha == 1 else other * alpha


def _div(input: ArrayLike, other: ArrayLike, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(input, other)
    quotient = jnp.divide(input, other)
    return jnp.trunc(quotient) if rounding_mode == "trunc" else quotient


KERNELS: dict[str, Kernel] = {
    "add": lambda input, other, alpha=1: jnp.add(input, _scale(other, alpha)),
    "sub": lambda input, other, alpha=1: jnp.subtract(input, _scale(other, alpha)),
    "mul": jnp.multiply,
    "div": _div,
    "pow": jnp.power,
    "remainder": jnp.remainder,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "hypot": jnp.hypot,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "add_n": lambda inputs: reduce(lax.add, inputs),
    "where": jnp.where,
}
