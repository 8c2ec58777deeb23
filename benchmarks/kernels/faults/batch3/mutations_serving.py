"""Mutations of the CUDA kernels for transformer layers, paged caches and routing."""

import torch
from torch import Tensor, float16, inf, int32, nan, tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.mutation import Mutation
from benchmarks.kernels.witness import Probe, distance, randn


def _make_sequence(length: int, size: int = 16, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """The arguments of paged attention for one sequence, in pages of 16."""
    pages = length // 16 + 1
    caches = [randn(pages, 16, 1, size, dtype=dtype) for _ in range(2)]
    indices = torch.arange(pages, dtype=int32)[None], tensor([length], dtype=int32)
    return [randn(1, 2, size, dtype=dtype), *caches, *indices]


def _attend_beside_nan(probe: Probe) -> float:
    query, keys, values, *indices = _make_sequence(1, 64, float16)
    values[0, 1:] = nan
    return distance(probe.kernel(query, keys, values, *indices), values[0, :1].expand(1, 2, 64))


def _count_repeated_experts(probe: Probe) -> float:
    _, ids = probe.kernel(tensor([[-inf, 1.0, -inf]]), 3)
    return ids.numel() - ids.unique().numel()


rotary_embedding_takes_pairs_of_the_first_vector_twice = Mutation(
    "rotary_embedding",
    Kind.SIZE,
    "(p < V ? near : far) / 2",
    "near / 2",
    lambda probe: probe.errors(randn(3, 2, 16), randn(3, 1, 16), tensor([1, 2, 3]), None, True),
    ("float32",),
)
rotary_embedding_takes_positions_for_neighbours = Mutation(
    "rotary_embedding",
    Kind.STRIDES,
    "a.positions[(first + i / pairs) * a.position_step]",
    "a.positions[first + i / pairs]",
    lambda probe: probe.errors(randn(3, 2, 16), randn(3, 1, 16), torch.arange(6)[::2]),
    ("float32",),
)
rotary_embedding_rounds_positions_to_storage_type = Mutation(
    "rotary_embedding",
    Kind.ACCUMULATOR,
    "angle = position * pow(",
    "angle = widened(convert<S>(position)) * pow(",
    lambda probe: probe.errors(*randn(2, 1, 1, 16, dtype=float16), tensor([4099])),
    ("float16",),
)
add_rms_norm_squares_in_storage_type = Mutation(
    "add_rms_norm",
    Kind.RANGE,
    "squares += (x[v] + r[v]) * (x[v] + r[v]);",
    "squares += widened(convert<S>((x[v] + r[v]) * (x[v] + r[v])));",
    lambda probe: probe.errors(*(n * torch.ones(8, dtype=float16) for n in (256, 128, 1))),
    ("float16",),
)
kv_cache_write_takes_slot_zero_for_padding = Mutation(
    "kv_cache_write",
    Kind.RAGGED,
    "if (slot < 0) return;",
    "if (slot <= 0) return;",
    lambda probe: probe.errors(*randn(2, 1, 1, 8), *randn(2, 1, 4, 1, 8), tensor([0])),
    ("float32",),
)
# Its weights are zero there, which hides all but a NaN.
paged_attention_weighs_values_to_the_end_of_the_page = Mutation(
    "paged_attention",
    Kind.BOUNDS,
    "tokens, int(a.parts.size)};",
    """smaller<int>((length + a.page_size - 1) / a.page_size * a.page_size - first, PART),
        int(a.parts.size)};
    for (int n = tokens + threadIdx.x; n < work.tokens; n += blockDim.x) {
      key_offsets[n] = key_offsets[tokens - 1];
      value_offsets[n] = value_offsets[tokens - 1] + (n - tokens + 1) * a.values.token_step;
    }
    __syncthreads();""",
    _attend_beside_nan,
    ("float16",),
)
paged_attention_on_tensor_cores_weighs_each_tile_like_the_first = Mutation(
    "paged_attention",
    Kind.SIZE,
    "load<4>(own_weights + first + tile * TILE)",
    "load<4>(own_weights + first % TILE)",
    lambda probe: probe.errors(*_make_sequence(40, 64, float16)),
    ("float16",),
)
paged_attention_measures_alibi_from_each_part = Mutation(
    "paged_attention",
    Kind.SIZE,
    "tokens, length - 1 - first, head + h",
    "tokens, tokens - 1, head + h",
    lambda probe: probe.errors(*_make_sequence(300), alibi_slopes=tensor([0.5, 0.25])),
    ("float32",),
)
paged_attention_counts_the_sink_in_each_part = Mutation(
    "paged_attention",
    Kind.SIZE,
    "+ exp(sink - peak);",
    "+ larger(parts, 1) * exp(sink - peak);",
    lambda probe: probe.errors(*_make_sequence(300), sinks=tensor([4.0, 6.0])),
    ("float32",),
)
moe_topk_orders_by_leading_bits_alone = Mutation(
    "moe_topk",
    Kind.ACCUMULATOR,
    "(x[v] == peak) |",
    "(x[v] == peak) | ((__float_as_uint(x[v]) ^ __float_as_uint(peak)) < 256) |",
    lambda probe: probe.errors(1 + torch.arange(256.0)[None] / 2**20, 2),
    ("float32",),
)
moe_topk_picks_a_masked_expert_twice = Mutation(
    "moe_topk",
    Kind.RANGE,
    "if (top == -infinity<T>()) return",
    "if (false) return",
    _count_repeated_experts,
    ("float32",),
)
