"""A paged cache of keys and values: writing to it, and decoding from it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from opcheck.cases.ragged import make_ragged_lengths
from opcheck.cases.space import Option, Params, Size
from opcheck.cases.variations import Scores
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import NARROW_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import LargeCase, Tile, Tiling
from opcheck.reference.definition import call_context, op, update_state
from opcheck.reference.engine import Var, detach, using
from opcheck.reference.ops.attention import HEAD_SIZES
from opcheck.reference.ops.common import omit_unset
from opcheck.reference.ops.serving import (
    SCORE_OPTIONS,
    build_score_options,
    list_result_dtypes,
    make_constant,
    mixed_space,
)
from opcheck.reference.primitives.attention import attend_padded, gather_padded
from opcheck.reference.primitives.codes import in_float32, round_to_codes
from opcheck.reference.primitives.shapes import concat, take

# By a case's option `cache`: the cache's dtype, and the range of its scales if it has any.
# Under these, a few ordinary values pass the largest code.
_CACHES = {
    "same": (None, None),
    "e4m3": ("float8_e4m3fn", (2.0**-8, 2.0**-7)),
    "e5m2": ("float8_e5m2", (2.0**-15, 2.0**-14)),
    "e4m3_unscaled": ("float8_e4m3fn", None),
}
_PAGE, _SPARE_PAGES = 16, 2
_LONG = 2**9
# Under these windows the slots before them hold NaN too, as a server may have freed them.
_FREEING_WINDOWS = (7, 16)
_PLAIN = {"lengths": "equal", "group": 1}
_SHARED: dict[str, Any] = {
    "kv_heads": Size(2, least=1, most=33),
    "dim": Size(8, least=1, most=257, step=8),
    "page_size": Option(_PAGE, 1, 5, apart=(64, 256), rare=(32, 48, 512), sweep=(2, 4, 8, 128)),
    "cache": Option("same", "e4m3", apart=("e5m2", "e4m3_unscaled")),
}


def _make_large(tensors: Sequence[str], indices: str, step: int, **sizes: Any) -> tuple[LargeCase]:
    """Declare caches past 2**31 elements, in which each repeat has pages of its own."""
    tiles = dict.fromkeys((*tensors, "key_cache", "value_cache"), Tile())
    tiling = Tiling(tiles | {indices: Tile(step=step)}, (2**31,))
    return (LargeCase("cache_31_bits", tiling, {"kv_heads": 3, "dim": 128, **sizes}),)


def _build_scales(p: Params) -> Arguments:
    bounds = _CACHES[p.cache][1]
    scale = bounds and Operand((), "constant", "float32", domain=bounds)
    return omit_unset({"k_scale": scale, "v_scale": scale})


def _make_cache(p: Params, pages: int, **details: Any) -> Operand:
    dtype, bounds = _CACHES[p.cache]
    spread = 1 / (4 * bounds[1]) if bounds else 1.0
    return Operand((pages, p.page_size, p.kv_heads, p.dim), dtype=dtype, scale=spread, **details)


@mixed_space(
    tokens=Size(7, most=1025),
    **_SHARED,
    padding=Option("none", "some", apart=("all",), sweep=("tail",)),
    index=Option("int64", "int32"),
    values=("broad", "saturated", "tiny", "ties", "nan", "inf"),
    invalid={
        "tokens": lambda p: {"slot_mapping": make_constant(np.arange(p.tokens + 1), "int64")},
        "dim": lambda p: {"key": Operand((p.tokens, p.kv_heads, p.dim + 1), requires_grad=False)},
    },
    bulk=2**15,
    # A token's keys fill several blocks of threads.
    typical=(
        {"tokens": (1, 9), "kv_heads": (1, 3, 8), "dim": (64, 80, 128, 576), "page_size": (2, 8)},
    ),
    large=_make_large(
        ("key", "value"), "slot_mapping", (3 + _SPARE_PAGES) * _PAGE, tokens=3 * _PAGE
    ),
)
def kv_cache_write_cases(p: Params) -> Arguments:
    pages = p.tokens // p.page_size + _SPARE_PAGES

    def draw_slots(values: Array, rng: Generator) -> Array:
        inner = 1 + rng.permutation(pages * p.page_size - 2)
        if p.padding == "none":
            return rng.permutation(np.r_[0, len(inner) + 1, inner][: p.tokens])
        if p.padding == "tail":  # a prompt fills its slots in order, and a captured batch is padded
            return np.where(np.arange(p.tokens) <= p.tokens * 2 // 3, np.arange(p.tokens) + 1, -1)
        # The first and last slots stay free, to show a -1 that is clamped or wraps round.
        is_padding = (np.arange(p.tokens) % 3 == 1) | (p.padding == "all")
        return np.where(is_padding, -1, inner[: p.tokens])

    new = Operand((p.tokens, p.kv_heads, p.dim), requires_grad=False)
    cache = _make_cache(p, pages, role="state")
    return {
        "key": new,
        "value": new,
        "key_cache": cache,
        "value_cache": cache,
        "slot_mapping": Operand((p.tokens,), "constant", p.index, prepare=draw_slots),
    } | _build_scales(p)


@op("transformer", kv_cache_write_cases, outputs=(), rules={"barred": ("key_cache",)})
def kv_cache_write(
    key: Var,
    value: Var,
    key_cache: Var,
    value_cache: Var,
    slot_mapping: Var,
    k_scale: Var | None = None,
    v_scale: Var | None = None,
) -> None:
    """As vLLM's `reshape_and_cache_flash`, into (pages, page_size, kv_heads, head) caches.

    Token t goes to page `slot_mapping[t]` // page_size, or nowhere if its slot is negative. A
    float8 cache gets the nearest code to x / scale, computed in float32, and saturates. The scales
    are 0-d float32 tensors, and 1 by default.
    """
    slots = key_cache.shape[0] * key_cache.shape[1]
    written = np.flatnonzero(slot_mapping.exact >= 0)
    sources = np.arange(slots)
    sources[slot_mapping.integers[written]] = slots + written
    dtype = call_context.get().dtypes.get("key_cache")
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        stored = detach(new)
        if dtype in NARROW_DTYPES:
            with using(in_float32()):
                stored = round_to_codes(stored if scale is None else stored / scale, dtype)
        rows = concat([_flatten_pages(cache), stored], 0)
        update_state(cache, take(rows, sources).reshape(*cache.shape))


def _flatten_pages(cache: Var) -> Var:
    pages, page_size, *rest = cache.shape
    return detach(cache).reshape(pages * page_size, *rest)


class _Pages(NamedTuple):
    """tables: each sequence's pages. is_used: for each page and slot, whether it holds a key."""

    tables: Array
    is_used: Array


@lru_cache(maxsize=256)
def _allocate_pages(lengths: Shape, page_size: int, shares_prefix: bool) -> _Pages:
    """Deal shuffled pages to the sequences. Entries past a length name a page that none uses."""
    counts = -(-np.array(lengths, int) // page_size)
    # Equal sequences leave the table no spare column, so that they may fill it to the last slot.
    is_full = len(set(lengths)) == 1 and lengths[0] > 0
    is_owned = np.arange(counts.max(initial=0) + (not is_full)) < counts[:, None]
    order = np.random.default_rng(lengths).permutation(counts.sum() + _SPARE_PAGES)
    tables = np.full(is_owned.shape, order[-1])
    tables[is_owned] = order[: counts.sum()]
    if shares_prefix:
        tables[np.array(lengths) >= page_size, 0] = order[-2]
    is_used = np.zeros((len(order), page_size), bool)
    is_key = np.arange(tables.shape[1] * page_size) < np.array(lengths)[:, None]
    is_used.flat[_find_slots(tables, page_size)[is_key]] = True
    return _Pages(tables, is_used)


def _find_slots(tables: Array, page_size: int) -> Array:
    """Return the slot of each sequence's each position."""
    positions = np.arange(tables.shape[1] * page_size)
    slots: Array = tables[:, positions // page_size] * page_size + positions % page_size
    return slots


@mixed_space(
    batch=Size(3, most=65),
    length=Size(21, least=1, most=2049),
    **_SHARED,
    # Kernels use tensor cores only for a model's head size. It comes with many tiles of keys.
    head=Option("any", apart=(64, 128)),
    # Kernels split a long sequence and merge its parts, which every option must survive.
    context=Option("short", "long"),
    group=Option(2, 1, 4, apart=(7,), rare=(8, 16, 17), sweep=(3, 5, 6, 12, 32, 48, 128)),
    lengths=Option("ragged", "equal", apart=("empty",)),
    shared_prefix=Option(False, apart=(True,)),
    scale=Option(None, 0.75, sweep=(1.0,)),
    window=Option(
        None, 6, apart=(1, 100), rare=_FREEING_WINDOWS, sweep=(2, 15, 17, 20, 21, 22, 2**30)
    ),
    **SCORE_OPTIONS,
    return_lse=Option(False, True),
    index=Option("int32", apart=("int64",)),
    values=("positive", "broad", "saturated", "tiny", "constant", "nan"),
    invalid={
        "dim": lambda p: {"query": _make_query(p, p.kv_heads, 2 * p.dim)},
        "heads": lambda p: {"query": _make_query(p, p.kv_heads + 1, p.dim)},
    },
    bulk=2**15,
    large=_make_large(
        ("query", "seq_lens"), "block_tables", 9 + _SPARE_PAGES, batch=1, length=9 * _PAGE, **_PLAIN
    ),
    typical=(
        {
            "batch": (2,),
            "kv_heads": (1,),
            "length": (33, 70),
            "group": (1, 4, 8),
            "dim": HEAD_SIZES,
        },
        # Sequences that end at the edge of a part, beside a window and in many small pages.
        {
            "batch": (1, 2),
            "kv_heads": (1,),
            "length": (512, 1024, 4100, 8200),
            "group": (1, 8),
            "window": (None, None, 100),
        },
        {"batch": (128, 257), "kv_heads": (1,), "length": (5, 17), "page_size": (4, 8)},
    ),
    attends=Scores("query", "key_cache", "value_cache", "scale"),
    samples=Tiling(dict.fromkeys(("query", "block_tables", "seq_lens"), Tile())),
)
def paged_attention_cases(p: Params) -> Arguments:
    if p.context == "long":
        longer = {"length": p.length + _LONG, "window": p.window and p.window + _LONG // 2}
        p = Params(**vars(p) | longer)
    if p.head != "any":
        p = Params(**vars(p) | {"dim": p.head, "length": max(p.length, 2**14 // p.head + 9)})
    shortest = {"ragged": 1, "equal": p.length, "empty": 0}[p.lengths]
    lengths = make_ragged_lengths(p.batch, p.length, shortest)
    tables, is_used = _allocate_pages(lengths, p.page_size, p.shared_prefix)

    if p.window in _FREEING_WINDOWS and not p.shared_prefix:
        slots = _find_slots(tables, p.page_size)
        is_used = is_used.copy()
        is_used.flat[slots[np.arange(slots.shape[1]) < np.array(lengths)[:, None] - p.window]] = (
            False
        )

    def poison_unused(values: Array, rng: Generator) -> Array:
        return np.where(is_used[..., None, None], values, np.nan)

    heads = p.kv_heads * p.group
    cache = _make_cache(p, len(is_used), role="parameter", prepare=poison_unused)
    return {
        "query": _make_query(p, heads, p.dim),
        "key_cache": replace(cache, requires_grad=False),
        "value_cache": replace(cache, requires_grad=False),
        "block_tables": make_constant(tables, p.index),
        "seq_lens": make_constant(np.array(lengths, int), p.index),
        **omit_unset({"scale": p.scale, "window": p.window}),
        **build_score_options(p, heads, requires_grad=False),
        **_build_scales(p),
    }


def _make_query(p: Params, heads: int, dim: int) -> Operand:
    return Operand((p.batch, heads, dim), requires_grad=False)


_READ = ("query", "key_cache", "value_cache", "alibi_slopes", "sinks", "k_scale", "v_scale")


@op(
    "transformer",
    paged_attention_cases,
    outputs=("output", "lse"),
    result_dtype=list_result_dtypes,
    rules={"amp": "traced", "constants": _READ},
    parts=2,
)
def paged_attention(
    query: Var,
    key_cache: Var,
    value_cache: Var,
    block_tables: Var,
    seq_lens: Var,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
    alibi_slopes: Var | None = None,
    sinks: Var | None = None,
    k_scale: Var | None = None,
    v_scale: Var | None = None,
    return_lse: bool = False,
) -> Var | tuple[Var, Var]:
    """One step of decoding, as in vLLM, for a (batch, heads, head) query. It has no gradients.

    Sequence b has `seq_lens[b]` keys, in the pages `block_tables[b]` of the caches that
    `kv_cache_write` fills. With `window` it sees only its last so many keys. All slots that it
    does not see may hold NaN. A float8 cache's codes are multiplied by their scale. The other
    options are as in `varlen_attention`, and the logsumexp is (batch, heads).
    """
    lengths = seq_lens.integers[:, None]
    slots = _find_slots(block_tables.integers, key_cache.shape[1])[:, : lengths.max(initial=1)]
    distance = lengths - 1 - np.arange(slots.shape[1])
    visible = (distance >= 0) & (distance < (window or np.inf))

    def read(cache: Var, factor: Var | None) -> Var:
        rows = gather_padded(_flatten_pages(cache), slots, visible)
        return rows if factor is None else rows * factor

    y, lse = attend_padded(
        query[:, :, None],
        read(key_cache, k_scale),
        read(value_cache, v_scale),
        visible[:, None, None],
        distance[:, None, None],
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )
    return (y[:, :, 0], lse[:, :, 0]) if return_lse else y[:, :, 0]
