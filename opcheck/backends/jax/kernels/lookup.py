"""Embedding tables."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import State, require, store, vector_norm, widen


def _route_gradient(table: Array, values: Array, slopes: Array) -> Array:
    """Return `values`, and send their gradient, times `slopes`, to `table`."""
    # Defined in here, so that a repro script that copies this function gets the derivative too.
    function = jax.custom_jvp(lambda table, values, slopes: values)
    function.defjvps(lambda tangent, _, table, values, slopes: tangent * slopes, None, None)
    return function(table, values, slopes)


def _prepare_table(
    index: Array,
    weight: State,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
) -> Array:
    """Return the table with the rows in use cut to `max_norm`, and its gradient scaled."""
    require(jnp.issubdtype(index.dtype, jnp.integer), f"indices cannot be {index.dtype}")
    table, rows = widen(weight[...]), weight.shape[0]
    values, slopes = lax.stop_gradient(table), jnp.ones((rows, 1), table.dtype)
    hits = jnp.bincount(index.ravel(), length=rows)[:, None]
    if max_norm is not None:
        norms = vector_norm(values, norm_type)[:, None]
        is_cut = (hits > 0) & (norms > max_norm)
        values = jnp.where(is_cut, values * (max_norm / (norms + 1e-7)), values)
        store(weight, values)
    if scale_grad_by_freq:
        slopes /= jnp.maximum(hits, 1)
    if padding_idx is not None:
        require(-rows <= padding_idx < rows, f"padding_idx {padding_idx} is none of {rows} rows")
        slopes = slopes.at[padding_idx].set(0)
    return _route_gradient(table, values, slopes)


def _embedding(
    input: Array,
    weight: State,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Array:
    table = _prepare_table(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    return jnp.take(table, input, axis=0).astype(weight.dtype)


def _embedding_bag(
    input: Array,
    weight: State,
    offsets: Array | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    *,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    require(mode in ("sum", "mean", "max"), f"mode must be sum, mean or max, not {mode!r}")
    table = _prepare_table(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    starts = jnp.arange(len(input)) * input.shape[-1] if offsets is None else offsets
    index, bags = input.ravel(), len(starts) - include_last_offset
    bag = jnp.searchsorted(starts[:bags], jnp.arange(index.size), "right") - 1
    if padding_idx is not None:  # segments out of range are dropped
        bag = jnp.where(index == padding_idx % len(table), bags, bag)
    terms = jnp.take(table, index, axis=0)
    counts = jax.ops.segment_sum(jnp.ones_like(bag), bag, bags)[:, None]
    if per_sample_weights is not None:
        terms *= widen(per_sample_weights).reshape(-1, 1)
    if mode == "max":
        y = jnp.where(counts > 0, jax.ops.segment_max(terms, bag, bags), 0)
    else:
        y = jax.ops.segment_sum(terms, bag, bags)
    return (y / jnp.maximum(counts, 1) if mode == "mean" else y).astype(weight.dtype)


KERNELS: dict[str, Kernel] = {"embedding": _embedding, "embedding_bag": _embedding_bag}
