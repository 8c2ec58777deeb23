"""Mutations of the CUDA kernels for products, pooling, indexing and CTC, and of large offsets."""

import torch
from torch import Tensor, bfloat16, float16, inf, tensor

from benchmarks.kernels.fault import Kind
from benchmarks.kernels.mutation import Mutation
from benchmarks.kernels.witness import Probe, distance, randn

_WIDTH, _LAST = 1024, 4
_ROWS = 2**32 // _WIDTH + _LAST


def _ones_past_32_bits() -> Tensor:
    """Zeros, and then rows of ones. It requires a gradient so that it is not copied back."""
    x = torch.zeros(_ROWS, _WIDTH, dtype=float16)
    x[-_LAST:] = 1
    return x.requires_grad_()


sum_row_start_wraps_at_32_bits = Mutation(
    "sum",
    Kind.OFFSETS,
    "at[c][n] = first[n];",
    "at[c][n] = unsigned(first[n]);",
    lambda probe: distance(
        probe.kernel(_ones_past_32_bits(), 1)[-_LAST:], torch.full((_LAST,), _WIDTH)
    ),
    ("float16",),
    "cuda",
)
index_select_source_offset_wraps_at_32_bits = Mutation(
    "index_select",
    Kind.OFFSETS,
    "a.source[at[1] + checked(a.index[at[2]], a.size) * a.step]",
    "a.source[unsigned(at[1] + checked(a.index[at[2]], a.size) * a.step)]",
    lambda probe: distance(
        probe.kernel(_ones_past_32_bits(), 0, torch.arange(_ROWS - _LAST, _ROWS)),
        torch.ones(_LAST, _WIDTH),
    ),
    ("float16",),
    "cuda",
)


def _one_row_picked_often(probe: Probe) -> list[float]:
    upstream = torch.full((2048, 1), 2.0**-6, dtype=bfloat16)
    upstream[0] = 256
    weight = randn(2, 1, dtype=bfloat16).requires_grad_()
    return probe.errors(torch.zeros(2048, dtype=torch.int64), weight, upstream=upstream)


embedding_gradient_flushes_into_storage_type = Mutation(
    "embedding",
    Kind.ACCUMULATOR,
    "total += recent, recent = 0;",
    "total = widened(convert<R>(total + recent)), recent = 0;",
    _one_row_picked_often,
    ("bfloat16",),
)
# The left operand's zeros hide it, but for an infinity at the start of the depth.
matmul_masks_depth_tail_on_left_only = Mutation(
    "matmul",
    Kind.NONFINITE,
    "{at[2], k < end_k ? 0 : PAST_THE_END}",
    "{at[2], 0}",
    lambda probe: probe.errors(torch.ones(2, 3), tensor([[inf, 1], [1, 1], [1, 1]])),
    ("float32",),
)
matmul_large_tiles_round_to_tf32 = Mutation(
    "matmul",
    Kind.ACCUMULATOR,
    "own[i + v][j]) = pack[v];",
    "own[i + v][j]) = SIDE > 64 ? S(__uint_as_float(to_tf32(pack[v]))) : pack[v];",
    lambda probe: probe.errors(randn(65, 8), randn(8, 65)),
    ("float32",),
)
# It shows only where both operands are read in chunks.
linear_chunks_past_depth_not_zeroed = Mutation(
    "linear",
    Kind.SIZE,
    "sources[n], real[n]);",
    "sources[n], real[n] || !PADDED);",
    lambda probe: probe.errors(randn(3, 24, dtype=float16), randn(5, 24, dtype=float16)),
    ("float16",),
)
conv2d_bias_added_by_each_part_of_depth = Mutation(
    "conv2d",
    Kind.SIZE,
    "has_column && blockIdx.y == 0",
    "has_column",
    lambda probe: probe.errors(randn(1, 64, 4, 4), randn(2, 64, 3, 3), randn(2)),
    ("float32",),
)
avg_pool3d_counts_overhang_of_ceil_mode = Mutation(
    "avg_pool3d",
    Kind.OPTION,
    "smaller(o * stride - padding + reach, size + padding)",
    "smaller(o * stride - padding + reach, padding ? size + reach : size)",
    lambda probe: probe.errors(randn(1, 1, 4, 4, 4), 3, 2, 1, ceil_mode=True),
    ("float32",),
)
adaptive_avg_pool2d_gradient_from_two_windows_at_most = Mutation(
    "adaptive_avg_pool2d",
    Kind.SIZE,
    "((i + 1) * outputs + size - 1) / size}",
    "smaller(((i + 1) * outputs + size - 1) / size, i * outputs / size + 2)}",
    lambda probe: probe.errors(randn(1, 1, 3, 3).requires_grad_(), (2, 5)),
    ("float32",),
)


def _alignment(frames: int, labels: int) -> tuple[Tensor, Tensor, list[int], list[int]]:
    log_probs = randn(frames, 2, 5).log_softmax(2)
    return log_probs, torch.randint(1, 5, (2, labels)), [frames] * 2, [labels] * 2


def _visits_missing_from_frames(probe: Probe) -> float:
    """Each path visits one class a frame, so each frame's gradient adds up to -1."""
    log_probs, *rest = _alignment(80, 36)
    loss = probe.kernel(log_probs.requires_grad_(), *rest, reduction="sum")
    [gradient] = torch.autograd.grad(loss, log_probs)
    return distance(gradient.sum(2), -torch.ones(80, 2))


ctc_loss_gradient_sums_one_blank_a_lane = Mutation(
    "ctc_loss",
    Kind.SIZE,
    "for (int s = 2 * lane; s < states; s += 2 * WARP) blanks += visits[s];",
    "if (2 * lane < states) blanks = visits[2 * lane];",
    _visits_missing_from_frames,
    ("float32",),
)
ctc_loss_frames_wait_for_own_warp_only = Mutation(
    "ctc_loss",
    Kind.RACE,
    "__syncthreads();\n    T* const free = before;",
    "__shfl_xor_sync(WHOLE_WARP, 0, 1);\n    T* const free = before;",
    lambda probe: probe.errors(*_alignment(300, 100), reduction="none"),
    ("float32",),
)
