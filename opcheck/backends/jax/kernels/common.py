"""Helpers for compositions, which compute in at least float32 and round once, as if fused."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

# A `jax.Ref` where the op updates it. Both kinds are read with `[...]`.
State = Any
PerAxis = int | Sequence[int]


def widen(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def vector_norm(x: Array, order: Any) -> Array:
    """Return the norm along the last axis. JAX takes any order, but is annotated for integers."""
    return jnp.linalg.vector_norm(x, axis=-1, ord=order)


def store(state: State, value: Array) -> None:
    state[...] = lax.stop_gradient(value).astype(state.dtype)


def require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def require_shape(name: str, x: State | None, shape: Sequence[int]) -> None:
    if x is not None:
        require(x.shape == tuple(shape), f"{name} has the shape {x.shape}, not {tuple(shape)}")


def wrap_axis(dim: int, rank: int) -> int:
    """Return an axis counted from the front. As in PyTorch, a 0-d tensor has the axes 0 and -1."""
    rank = max(rank, 1)
    require(-rank <= dim < rank, f"the axis {dim} is out of range for {rank} dimensions")
    return dim % rank


def expand_tuple(value: PerAxis, rank: int) -> tuple[int, ...]:
    return (value,) * rank if isinstance(value, int) else tuple(value)
