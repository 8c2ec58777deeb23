"""Mutations of the CUDA kernels for formulas, reductions, rows and random masks."""

import torch
from torch import Tensor, bfloat16, float16, float64, nan, tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.mutation import Mutation
from benchmarks.kernels.witness import Probe, distance, randn

amax_loses_nan = Mutation(
    "amax",
    Kind.NONFINITE,
    "{ return larger(a, b); }",
    "{ return a > b ? a : b; }",
    lambda probe: probe.errors(tensor([[nan, 1, 2]]).repeat(300, 1), 1),
    ("float32",),
)
amax_starts_at_least_int32 = Mutation(
    "amax",
    Kind.RANGE,
    "T(1ull << (8 * sizeof(T) - 1))",
    "T(-2147483647 - 1)",
    lambda probe: probe.errors(tensor([-(2**40), -(2**35)]), 0),
    ("int64",),
)
mul_truncates_to_bfloat16 = Mutation(
    "mul",
    Kind.ACCUMULATOR,
    "return {to_bfloat16(float(widened(x)))};",
    """{
      const union { float value; unsigned bits; } word{float(widened(x))};
      return {(unsigned short)(word.bits >> 16)};
    }""",
    lambda probe: probe.errors(*tensor([[1 + 2**-7], [1 - 2**-7]], dtype=bfloat16)),
    ("bfloat16",),
)
remainder_of_multiple_is_negative_divisor = Mutation(
    "remainder",
    Kind.FORMULA,
    "rest != 0 && (rest < 0) != (b < 0)",
    "(rest < 0) != (b < 0)",
    lambda probe: probe.errors(tensor([6.0]), tensor([-3.0])),
    ("float32",),
)
lgamma_gradient_starts_series_early = Mutation(
    "lgamma",
    Kind.FORMULA,
    "for (; x < 12; x += 1)",
    "for (; x < 6; x += 1)",
    lambda probe: probe.errors(tensor([1.0, 2, 3, 6], dtype=float64, requires_grad=True)),
    ("float64",),
)
adamw_scalars_pass_through_float32 = Mutation(
    "adamw",
    Kind.ACCUMULATOR,
    "scalars[n] = given[n].value",
    "scalars[n] = float(given[n].value)",
    lambda probe: probe.errors(*([x] for x in map(torch.clone, randn(4, 8, dtype=float64).abs()))),
    ("float64",),
)
# Only an update in place minds being done twice.
sgd_tail_threads_each_run_to_the_end = Mutation(
    "sgd",
    Kind.SIZE,
    "else map_at<1>(a, at);",
    """else for (int64 i = index; i < (a.vectors ? a.layout.count : index + 1); ++i) {
      int64 own[Map<F>::N] = {};
      a.layout.add(i, own);
      map_at<1>(a, own);
    }""",
    lambda probe: probe.errors([randn(39)], [torch.ones(39)], lr=0.5),
    ("float32",),
)
mean_over_outer_axis_shares_in_float32 = Mutation(
    "mean",
    Kind.ACCUMULATOR,
    "shares[v][threadIdx.x] = totals[v][r]",
    "shares[v][threadIdx.x] = float(totals[v][r])",
    lambda probe: probe.errors(randn(40, 6, dtype=float64), 0),
    ("float64",),
)
batch_norm_split_sums_transposed = Mutation(
    "batch_norm",
    Kind.SIZE,
    "(blockIdx.y * R + r)",
    "(r * gridDim.y + blockIdx.y)",
    lambda probe: probe.errors(randn(256, 128), None, None, training=True),
    ("float32",),
)
rms_norm_sums_eight_warps_at_most = Mutation(
    "rms_norm",
    Kind.SIZE,
    "warps = lanes / WARP",
    "warps = smaller(lanes, THREADS) / WARP",
    lambda probe: probe.errors(randn(2, 1025), (1025,)),
    ("float32",),
)
layer_norm_long_vector_rows_lose_last_round = Mutation(
    "layer_norm",
    Kind.SIZE,
    "column < length; column += lanes * V",
    "column < (V > 1 ? length & -(lanes * V) : length); column += lanes * V",
    lambda probe: probe.errors(randn(1, 9000), (9000,)),
    ("float32",),
)
layer_norm_saves_mean_in_storage_type = Mutation(
    "layer_norm",
    Kind.ACCUMULATOR,
    "a.means[row.index] = mean,",
    "a.means[row.index] = widened(convert<S>(mean)),",
    lambda probe: probe.errors((randn(8, 16, dtype=float16) + 1000).requires_grad_(), (16,)),
    ("float16",),
)
softmax_peak_of_each_vectors_first = Mutation(
    "softmax",
    Kind.RANGE,
    "peak = fmax(peak, x[v])",
    "peak = fmax(peak, x[0])",
    lambda probe: probe.errors(tensor([[0.0, 100, 1, 2]]), -1),
    ("float32",),
)
log_softmax_adds_peak_to_logarithm = Mutation(
    "log_softmax",
    Kind.CANCELLATION,
    "x[v] - peak - scale",
    "x[v] - (peak + scale)",
    lambda probe: probe.errors(randn(4, 8) + 1e5, -1),
    ("float32",),
)


def _small_pulls_between_large(probe: Probe) -> list[float]:
    x, upstream = torch.zeros(1, 32, dtype=bfloat16), torch.ones(1, 32, dtype=bfloat16)
    x[0, 5], upstream[0, 0], upstream[0, -1] = 16, 256, -256
    return probe.errors(x.requires_grad_(), -1, upstream=upstream)


log_softmax_gradient_lane_sums_in_storage_type = Mutation(
    "log_softmax",
    Kind.ACCUMULATOR,
    "total += LOG ? g[v] : g[v] * y[v];",
    "total = widened(convert<S>(total + (LOG ? g[v] : g[v] * y[v])));",
    _small_pulls_between_large,
    ("bfloat16",),
)


def _stretches_that_round_down() -> Tensor:
    """Every fourth stretch of 64 adds up to 257, which the next two take away."""
    x = torch.zeros(16, 4, 64, dtype=bfloat16)
    x[:, 0, 0], x[:, 0, 1], x[:, 1, 0], x[:, 2, 0] = 256, 1, -256, -1
    return x.flatten()


cumsum_carries_in_storage_type = Mutation(
    "cumsum",
    Kind.ACCUMULATOR,
    "stretches[threadIdx.x] = total;",
    "stretches[threadIdx.x] = widened(convert<R>(total));",
    lambda probe: probe.errors(_stretches_that_round_down(), 0),
    ("bfloat16",),
)
# New data for each call, since shared memory may still hold the right sums of an earlier one.
cumsum_waits_for_own_warp_only = Mutation(
    "cumsum",
    Kind.RACE,
    "__syncthreads();\n\n  total = 0;",
    "__shfl_xor_sync(WHOLE_WARP, 0, 1);\n\n  total = 0;",
    lambda probe: max(probe.errors(randn(4, 2**15), 1)[0] for _ in range(4)),
    ("float32",),
)


def _likeness_of_shifted_masks(probe: Probe) -> float:
    first, second = (probe.kernel(torch.ones(2**14)) != 0 for _ in range(2))
    return abs(float((first[4:] == second[:-4]).double().mean()) - 0.5)


dropout_next_mask_is_last_one_shifted = Mutation(
    "dropout",
    Kind.MASKS,
    "thread >> 32),\n                      unsigned(draw), unsigned(draw >> 32)};",
    "thread >> 32), 0, 0};\n  bits[0] += draw;",
    _likeness_of_shifted_masks,
    ("float32",),
)
dropout_rate_cut_to_eight_bits = Mutation(
    "dropout",
    Kind.MASKS,
    "bits[n] >= a.threshold",
    "bits[n] >> 24 >= a.threshold >> 24",
    lambda probe: distance(
        (probe.kernel(torch.ones(2**19), 0.0038) == 0).double().mean(), tensor(0.0038)
    ),
    ("float32",),
)
