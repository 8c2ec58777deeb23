"""Scaled dot-product attention."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Calls, Option, Params, Size, space
from opcheck.cases.variations import Scores
from opcheck.core.arrays import Array
from opcheck.core.case import OFF, Arguments
from opcheck.core.dtypes import FORMATS, HALF_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import BATCHED, LargeCase, Tile, Tiling
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import omit_unset
from opcheck.reference.primitives.allowances import or_nan, or_nan_gradient
from opcheck.reference.primitives.attention import MASKED, attend, repeat_heads
from opcheck.reference.primitives.choices import where

SIZES: dict[str, Any] = {
    "batch": Size(2, most=33),
    "queries": Size(5, most=257),
    "keys": Size(7, least=1, most=1025),
    "dim": Size(8, least=1, most=257, step=8),
}
MISALIGNED = ("offset", "padded")
# How many heads the query has, and how many the key and value.
_MODEL_HEADS = ((8, 1), (8, 2), (5, 1), (7, 1), (12, 4), (12, 12), (16, 2), (32, 1), (40, 8))
HEADS = Option((2, 2), (1, 1), (4, 2), (3, 1), rare=((6, 2), (6, 3)), sweep=_MODEL_HEADS)
HEAD_SIZES = (32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256, 512, 576)
# The axes of (batch, heads, queries, keys) along which an additive mask varies.
_BIASES = {"per_head": (0, 1, 0, 1), "per_sample": (1, 0, 1, 1), "per_key": (0, 0, 0, 1)}
_BIASES |= {"per_sample_and_key": (1, 0, 0, 1)}
_BATCHED_MASKS = ("padding", "additive", "shared", "left_padding", "least")
# Masks that hide whole tiles, by how far each key lies behind each query, if the last ones line up.
_BANDS = {"lower_right": (0, math.inf), "band": (-1, 2)}

_TILES = dict.fromkeys(("query", "key", "value"), Tile())
_LONG = {"batch": 1, "dim": 64}
# The first two stay under 2**16 samples, which is all that some kernels can launch.
LARGE = (
    LargeCase(BATCHED, Tiling(_TILES, (2**31,)), _LONG | {"queries": 264, "keys": 264}),
    LargeCase(
        "32_bits",
        Tiling(_TILES, (2**32,)),
        {**_LONG, "queries": 520, "keys": 520, "gradients": OFF},
    ),
    LargeCase("many_samples", Tiling(_TILES, counts=(2**15 + 37,)), {}),
)
_TYPICAL: tuple[Calls, ...] = (
    # Decoding, of one token or of a few that were guessed.
    {
        "queries": (1, 1, 2, 4),
        "keys": (130, 256, 520),
        "dim": (16, 64),
        "heads": ((1, 1), (4, 2), (8, 1)),
        "gradients": (OFF,),
    },
    # So long a cache is split among blocks of threads, whose results are merged.
    {"queries": (1,), "keys": (8200,), "heads": ((8, 1),), "dim": (8,), "gradients": (OFF,)},
    # Each head size, past a tile of queries and of keys.
    {
        "batch": (1,),
        "heads": ((1, 1),),
        "queries": (1, 17, 33),
        "keys": (33, 65),
        "dim": HEAD_SIZES,
    },
    # One head of keys and values serves all queries through a view.
    {
        "@key": ("expanded_second",),
        "@value": ("expanded_second",),
        "queries": (1, 17),
        "keys": (33, 64, 65),
        "mask": ("none", "bool", "additive"),
    },
    # Training and prefill, on several tiles of both.
    {"batch": (1,), "queries": (128, 136), "keys": (128, 77), "dim": (32, 64)},
    {"batch": (1,), "heads": ((1, 1),), "queries": (520,), "keys": (520,), "mask": ("causal",)},
)


def _mark_even(keys: int) -> Array:
    return np.arange(keys) % 2 == 0


def _inflate_hidden_keys(keys: Array, rng: Generator) -> Array:
    """Give hidden keys scores so large that a mask of a large finite number lets them through."""
    return np.where(_mark_even(keys.shape[-2])[:, None], keys, keys * 2**12)


def _mark_band(kind: str, queries: int, keys: int) -> Array:
    """Every query sees a key: those that lie before the first key see that one."""
    behind = np.maximum(np.arange(keys - queries, keys), 0)[:, None] - np.arange(keys)
    return (_BANDS[kind][0] <= behind) & (behind <= _BANDS[kind][1])


def _make_mask(kind: str, shape: tuple[int, int, int, int], dtype: str) -> Operand:
    batch, _, queries, keys = shape
    # As in a batch of prompts that are padded on the left.
    is_padding = (
        np.arange(keys) < (np.arange(1, batch + 1) * 3 % 4 * keys // 4)[:, None, None, None]
    )

    def draw_allowed(values: Array, rng: Generator) -> Array:
        mask = rng.random(values.shape) < 0.6
        np.put_along_axis(mask, rng.integers(0, keys, (*values.shape[:-1], 1)), True, -1)
        mask[..., :1, :] &= not kind.endswith("_row")
        return mask

    def mask_leading_keys(values: Array, rng: Generator) -> Array:
        return np.where(np.arange(keys) < keys * 3 // 4, -np.inf, values)

    if kind in ("additive", "shared"):
        return Operand(shape if kind == "additive" else (1, *shape[1:]), "parameter")
    if kind in _BIASES:
        own = tuple(n if is_kept else 1 for n, is_kept in zip(shape, _BIASES[kind], strict=True))
        return Operand(own, "parameter")
    if kind in _BANDS:
        return Operand(
            shape[2:], "constant", "bool", prepare=lambda *_: _mark_band(kind, *shape[2:])
        )
    if kind == "left_padding":
        return Operand(is_padding.shape, "constant", "bool", prepare=lambda *_: ~is_padding)
    if kind == "least":  # Transformers masks with the least finite number
        least = -FORMATS[dtype].largest
        return Operand(is_padding.shape, "constant", prepare=lambda *_: least * is_padding)
    if kind == "infinite_row":
        return Operand(
            shape[2:], "constant", prepare=lambda x, rng: np.where(draw_allowed(x, rng), x, -np.inf)
        )
    if kind == "bool_per_head":
        return Operand(shape, "constant", "bool", prepare=draw_allowed)
    if kind == "float32":  # a kernel that rounds it to 16 bits gets a lower grade
        return Operand(shape[2:], "constant", "float32", prepare=lambda x, _: x + 4)
    if kind == "garbage":
        return Operand(
            (queries, keys), "constant", "bool", prepare=lambda x, _: 0 * x + _mark_even(keys)
        )
    if kind == "leading":
        return Operand(shape[2:], "constant", prepare=mask_leading_keys)
    own = (batch, 1, 1, keys) if kind == "padding" else (queries, keys)
    return Operand(own, "constant", "bool", prepare=draw_allowed)


@space(
    **SIZES,
    heads=HEADS,
    mask=Option(
        "none",
        "causal",
        "causal_square",
        "bool",
        "padding",
        "additive",
        "shared",
        "leading",
        apart=("empty_row", "garbage"),
        rare=("per_head", "per_sample", "per_key", "bool_per_head", "float32"),
        sweep=(*_BANDS, "left_padding", "least", "infinite_row", "per_sample_and_key"),
    ),
    scale=Option(None, 0.75, rare=(1.0, 0.0, -0.5)),
    value_dim=Option("same", apart=("other",), rare=("half",), sweep=("two_thirds", "double")),
    # Their weighted mean fits float16, and their weighted sum does not.
    value=Option("ordinary", apart=("large",)),
    # Two batch axes, and keys and values that are broadcast over the batch or over the heads.
    batched=Option(True, apart=(False,), sweep=("twice", "one_sample", "one_head"), refusable=True),
    values=("positive", "broad", "saturated", "tiny", "constant", "nan"),
    invalid={
        "dim": lambda p: {"key": Operand((p.batch, 2, p.keys, 2 * p.dim))},
        "heads": lambda p: {"query": Operand((p.batch, 4, p.queries, p.dim))},
        "mask_size": lambda p: {"attn_mask": Operand((p.queries, p.keys + 1))},
    },
    bulk=2**14,
    large=LARGE,
    attends=Scores("query", "key", "value", "scale"),
    typical=_TYPICAL,
    layouts_apart=MISALIGNED,
)
def attention_cases(p: Params) -> Arguments | None:
    (heads, kv_heads), keys = p.heads, p.queries if p.mask == "causal_square" else p.keys
    outer = (2, p.batch) if p.batched == "twice" else (p.batch,) * bool(p.batched)
    shared = (1,) if p.batched == "one_sample" else outer
    is_grouped = heads != kv_heads and p.batched != "one_head"
    kv_heads = 1 if p.batched == "one_head" else kv_heads
    if not keys or (not p.batched and (p.mask in _BATCHED_MASKS or "per_" in p.mask)):
        return None
    if p.mask == "float32" and p.dtype not in HALF_DTYPES:
        return None
    widths = {"same": p.dim, "other": p.dim + 8, "half": (p.dim + 1) // 2, "double": 2 * p.dim}
    value_dim = widths.get(p.value_dim, -(-2 * p.dim // 3))
    domain = (3 * 2**13, 5 * 2**13) if p.value == "large" else (-math.inf, math.inf)
    prepare_key = _inflate_hidden_keys if p.mask == "garbage" else None
    given = {"enable_gqa": is_grouped, "is_causal": "causal" in p.mask}
    if p.mask != "none" and "causal" not in p.mask:
        given["attn_mask"] = _make_mask(p.mask, (p.batch, heads, p.queries, keys), p.dtype)
    return (
        {
            "query": Operand((*outer, heads, p.queries, p.dim)),
            "key": Operand((*shared, kv_heads, keys, p.dim), "parameter", prepare=prepare_key),
            "value": Operand((*shared, kv_heads, keys, value_dim), "parameter", domain=domain),
        }
        | omit_unset(given)
        | ({} if p.scale is None else {"scale": p.scale})
    )


@space(
    batch=SIZES["batch"],
    queries=Size(8, 1, 257),
    keys=Size(8, 1, 128),
    dim=Size(8, 1, 128, step=8),
    rate=Option(0.25, 0.5),
    heads=HEADS,
    mask=Option("none", "causal"),
    bulk=2**16,
    layouts_apart=MISALIGNED,
)
def attention_probes(p: Params) -> Arguments | None:
    """Use unit vectors as values, so that the output is the attention weights themselves."""
    arguments = attention_cases.build(Params(**vars(p) | {"keys": min(p.keys, p.dim)}))
    assert arguments is not None
    query = replace(arguments["query"], scale=0.25)
    value = replace(
        arguments["value"], prepare=lambda x, _: np.zeros(x.shape) + np.eye(*x.shape[-2:])
    )
    return arguments | {"query": query, "value": value, "dropout_p": p.rate}


@op("attention", attention_cases, probes=attention_probes, parts=8, not_covered=("nested tensors",))
def scaled_dot_product_attention(
    query: Var,
    key: Var,
    value: Var,
    attn_mask: Var | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Var:
    """A query that may see no key gives zeros or NaN."""
    if enable_gqa:
        key, value = repeat_heads(key, query.shape[-3]), repeat_heads(value, query.shape[-3])

    def apply_masks(scores: Var) -> Var:
        if is_causal:
            scores = where(np.tri(*scores.shape[-2:]), scores, MASKED)
        if attn_mask is None:
            return scores
        is_bool = call_context.get().dtypes.get("attn_mask") == "bool"
        if is_bool:
            return where(attn_mask, scores, MASKED)
        # Unlike a choice, a sum passes on the NaN of a softmax over nothing.
        is_empty = np.asarray((attn_mask.exact == -np.inf).all(-1, keepdims=True))
        return or_nan_gradient(scores + attn_mask, is_empty)

    y, _, _, sees_nothing = attend(query, key, value, scale, apply_masks, dropout_p)
    return or_nan(where(sees_nothing, 0.0, or_nan_gradient(y, sees_nothing)), sees_nothing)
