"""Attention by each implementation of `jax.nn.dot_product_attention`, and composed."""

import math
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, nn

from opcheck.backends import Kernel
from opcheck.backends.jax.kernels.common import require, widen
from opcheck.backends.jax.kernels.dropout import dropout

_CUDNN_MAX_DIM = 128


def _require_heads(query: Array, key: Array, enable_gqa: bool) -> None:
    heads, shared = query.shape[-3], key.shape[-3]
    require(enable_gqa or heads == shared, f"{heads} heads on {shared} need enable_gqa")


def _call_library(
    implementation: Literal["xla", "cudnn"],
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    _require_heads(query, key, enable_gqa)
    if dropout_p or value.shape[-1] != query.shape[-1]:
        raise NotImplementedError("dot_product_attention has no dropout, and one size of head")
    if implementation == "cudnn":
        _require_cudnn(query)
    is_bool = attn_mask is not None and attn_mask.dtype == bool
    y = nn.dot_product_attention(
        query.swapaxes(-2, -3),
        key.swapaxes(-2, -3),
        value.swapaxes(-2, -3),
        bias=None if is_bool else attn_mask,
        mask=attn_mask if is_bool else None,
        scale=scale,
        is_causal=is_causal,
        implementation=implementation,
    ).swapaxes(-2, -3)
    # JAX masks with a large number, so a query that may see no key gets the mean of the values.
    if attn_mask is not None and is_bool:
        return jnp.where(attn_mask.any(-1, keepdims=True), y, 0)
    return y


def _require_cudnn(query: Array) -> None:
    if jax.default_backend() != "gpu" or query.dtype.itemsize != 2:
        raise NotImplementedError("cuDNN's attention needs a GPU and a 16-bit type")
    if query.shape[-1] % 8 or query.shape[-1] > _CUDNN_MAX_DIM or not query.size:
        raise NotImplementedError("cuDNN's attention needs queries, of 8, 16, ... 128 numbers")


def _compose_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    _require_heads(query, key, enable_gqa)
    key, value = (jnp.repeat(widen(x), query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = widen(query) @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == bool
        scores = jnp.where(attn_mask, scores, -jnp.inf) if is_bool else scores + widen(attn_mask)
    is_fully_masked = (scores == -jnp.inf).all(-1, keepdims=True)
    weights = jnp.where(is_fully_masked, 0, nn.softmax(jnp.where(is_fully_masked, 0, scores)))
    return (dropout(weights, dropout_p) @ value).astype(query.dtype)


_VARIANTS: dict[str, Kernel] = {
    "cudnn": partial(_call_library, "cudnn"),
    "xla": partial(_call_library, "xla"),
    "composed": _compose_attention,
}
KERNELS = {"scaled_dot_product_attention": _VARIANTS}
