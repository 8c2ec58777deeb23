"""A paged cache of keys and values: writing into it, and decoding from it."""

import math

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import convert, make_dense
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import launch, launch_each
from opcheck.backends.cupy.layout import VECTOR_BYTES, Layout, next_power_of_two
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.transformer import holds_vectors
from opcheck.backends.cupy.tensor import ITEMSIZES, Tensor, empty, get_compute_dtype
from opcheck.core.dtypes import HALF_DTYPES, INDEX_DTYPES

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
# As in paged.cuh and paged_attention.cu.
_PART, _PITCH, _WARP, _MOST_WARPS = 256, 256 + 16, 32, 4


def kv_cache_write(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    _check_caches(key_cache, value_cache, key.dtype)
    need(
        slot_mapping.ndim == 1 and slot_mapping.dtype in INDEX_DTYPES,
        "slots must be a vector of integers",
    )
    shape = (slot_mapping.size, *key_cache.shape[2:])
    need_shape(key, shape, "key")
    need_shape(value, shape, "value")
    need(key.dtype == value.dtype, "key and value must have one dtype")
    width = VECTOR_BYTES // key.itemsize
    if not all(holds_vectors(x, width) for x in (key, value, key_cache, value_cache)):
        width = 1

    sides, strides = [], []
    for x, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        sides.append((cache, x, _read_floats(scale, 1, key, "a scale"), cache.strides[:2]))
        strides += [x[:, :, ::width].strides, (0, *cache[:, :, :, ::width].strides[2:])]
    strides.append((*slot_mapping.strides, 0, 0))
    layout = Layout.merge_axes(key[:, :, ::width].shape, strides, range(3))
    entry = f"write_slots<{key.dtype}, {key_cache.dtype}, {slot_mapping.dtype}, {width}>"
    arguments = (sides, slot_mapping, layout.packed, key_cache.shape[:2])
    launch_each(Source("kv_cache.cu", entry), layout.length, arguments)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    _check_caches(key_cache, value_cache, query.dtype)
    need(query.ndim == 3, "query must be (batch, heads, head)")
    (batch, heads, size), (pages, page_size, key_heads, _) = query.shape, key_cache.shape
    need(key_cache.shape[3] == size, "query and the caches must have the same last axis")
    need(key_heads and heads % key_heads == 0, f"{heads} heads of queries cannot share {key_heads}")
    need(block_tables.shape[:-1] == (batch,), f"block_tables must have {batch} rows")
    need_shape(seq_lens, (batch,), "seq_lens")
    need(
        {block_tables.dtype, seq_lens.dtype} <= {*INDEX_DTYPES},
        "tables and lengths must be integers",
    )
    need(window is None or window > 0, f"window must be positive, not {window}")
    tables, lengths = convert(block_tables, "int32"), convert(seq_lens, "int32")

    capacity, wide = tables.shape[1] * page_size, get_compute_dtype(query.dtype)
    window = min(window or capacity, capacity)
    count = -(-window // _PART)
    partial = [empty((batch, count, heads, n), wide) for n in (size, 1, 1)]
    parts = (partial, lengths, lengths.strides, capacity, window, count, heads, size)

    method, most_heads = _choose_method(query, key_cache, value_cache)
    group = heads // key_heads
    tasks = key_heads * -(-group // most_heads)
    warps = math.gcd(tasks, _MOST_WARPS)
    launch(
        Source("paged_attention.cu", f"attend_to_part<{query.dtype}, {key_cache.dtype}, {method}>"),
        batch * count * tasks // warps,
        parts,
        [(x, x.strides) for x in (query, key_cache, value_cache, tables)],
        (pages, page_size, group, tasks // warps),
        _read_floats(alibi_slopes, heads, query, "alibi_slopes"),
        _read_floats(k_scale, 1, query, "k_scale"),
        (float(max(size, 1) ** -0.5 if scale is None else scale), float(softcap)),
        threads=warps * _WARP,
        shared=warps * min(group, most_heads) * _PITCH * ITEMSIZES[wide],
    )

    output, logsumexp = empty(query.shape, query.dtype), empty((batch, heads), wide)
    launch_each(
        Source("paged_attention.cu", f"merge_parts<{query.dtype}, {1 if size % 4 else 4}>"),
        batch * heads * _WARP,
        (parts, output, logsumexp),
        _read_floats(sinks, heads, query, "sinks"),
        _read_floats(v_scale, 1, query, "v_scale"),
        batch * heads,
    )
    return (output, logsumexp) if return_lse else output


def _choose_method(query: Tensor, keys: Tensor, values: Tensor) -> tuple[str, int]:
    """Return how to multiply, and how many query heads a warp then takes."""

    def fits(width: int) -> bool:
        return all(holds_vectors(x, width) for x in (query, keys, values))

    size = query.shape[2]
    columns = math.gcd(size, 128)
    width = min(VECTOR_BYTES // keys.itemsize, columns // 8)
    if query.dtype in HALF_DTYPES and columns >= 64 and fits(width):
        return f"OnTensorCores<{width}, {columns}>", 8
    # Float8 codes cost more instructions for each byte, so fewer lanes share a token's sums.
    if (query.dtype, keys.itemsize) == ("float32", 1) and size > 64 and fits(8):
        return "OnCores<8, 16>", 4
    width = min(VECTOR_BYTES // max(query.itemsize, 4), next_power_of_two(size // _WARP))
    return f"OnCores<{width if fits(width) else 1}, {_WARP}>", 4


def _check_caches(keys: Tensor, values: Tensor, dtype: str) -> None:
    need(keys.ndim == 4, "the caches must be (pages, page_size, kv_heads, head)")
    need_shape(values, keys.shape, "value_cache")
    allowed = (dtype, *_FLOAT8)
    need(keys.dtype == values.dtype in allowed, f"the caches must share a dtype among {allowed}")


def _read_floats(x: Tensor | None, count: int, data: Tensor, name: str) -> Tensor | None:
    """Return so many numbers, contiguous and in the type in which the data is computed."""
    need(x is None or x.size == count, f"{name} must have {count} elements")
    return x and make_dense(convert(x, get_compute_dtype(data.dtype)))


KERNELS: dict[str, Kernel] = {"kv_cache_write": kv_cache_write, "paged_attention": paged_attention}
