"""Mutations of the CUDA kernels for scaled quantisation and scaled products."""

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, ones, tensor

from benchmarks.kernels.fault import Kind, Witness
from benchmarks.kernels.mutation import Mutation
from benchmarks.kernels.witness import Probe, distance, randn

_FLOAT32, _BFLOAT16 = ("float32",), ("bfloat16",)


def _quantize(x: list[float], format: str, codes: list[float], **options: object) -> Witness:
    """A row of 32 repeats these values, and must start with these codes."""
    row = tensor([x * (32 // len(x))]).float()
    return lambda p: distance(p.kernel(row, format, **options)[0][0, : len(codes)], tensor(codes))


def _quantize_noise(rows: int, columns: int, *options: object, dtype: torch.dtype) -> Witness:
    return lambda probe: probe.errors(randn(rows, columns, dtype=dtype), *options)


def _multiply(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Witness:
    """Each scale covers an equal share of its operand."""

    def dequantize(x: Tensor, scale: Tensor) -> Tensor:
        block = ones(len(x) // len(scale), x.shape[1] // scale.shape[1])
        return x.double() * scale.double().kron(block)

    def witness(probe: Probe) -> float:
        codes = (x.to(float8_e4m3fn) for x in (a, b))
        wanted = dequantize(a, scale_a) @ dequantize(b, scale_b)
        return distance(probe.kernel(*codes, scale_a, scale_b), wanted)

    return witness


quantize_scaled_multiplies_by_a_bfloat16_reciprocal = Mutation(
    "quantize_scaled",
    Kind.ACCUMULATOR,
    "return fmaf(-fmaf(guess, divisor, -x[v]), reciprocal, guess);",
    "return x[v] * widened(convert<bfloat16>(reciprocal));",
    _quantize_noise(8, 256, "int8", (1, 128), dtype=bfloat16),
    _BFLOAT16,
)
quantize_scaled_puts_the_first_e2m1_code_in_the_high_nibble = Mutation(
    "quantize_scaled",
    Kind.FORMULA,
    "return sizes | (signs & 0x88888888);",
    "sizes |= signs & 0x88888888; return (sizes & 0x0f0f0f0f) << 4 | (sizes >> 4 & 0x0f0f0f0f);",
    _quantize([6, 1], "mxfp4", [0x27]),
    _BFLOAT16,
)
quantize_scaled_lets_integer_codes_wrap = Mutation(
    "quantize_scaled",
    Kind.RANGE,
    "fmin(fmax(x[n], float(-HALF)), HALF - 1.f)",
    "x[n]",
    _quantize([200], "int8", [127], scale=tensor(1.0)),
    _BFLOAT16,
)
quantize_scaled_rounds_integer_ties_away_from_zero = Mutation(
    "quantize_scaled",
    Kind.FORMULA,
    "fmin(fmax(x[n], float(-HALF)), HALF - 1.f)",
    "round(fmin(fmax(x[n], float(-HALF)), HALF - 1.f))",
    _quantize([2.5], "int8", [2], scale=tensor(1.0)),
    _FLOAT32,
)
quantize_scaled_takes_the_maximum_for_the_peak = Mutation(
    "quantize_scaled",
    Kind.FORMULA,
    "max_with_nan(peak, fabs(x[v]))",
    "max_with_nan(peak, x[v])",
    _quantize([-127, 1], "int8", [-127, 1], block=(1, 32)),
    _BFLOAT16,
)
quantize_scaled_divides_a_block_of_zeros_by_zero = Mutation(
    "quantize_scaled",
    Kind.NONFINITE,
    "larger(peak, 1e-10f) / LARGEST",
    "peak / LARGEST",
    _quantize([0.0], "float8_e4m3fn", [0]),
    _BFLOAT16,
)
quantize_scaled_divides_nvfp4_by_the_scale_before_it_is_rounded = Mutation(
    "quantize_scaled",
    Kind.FORMULA,
    "x, peak, divisor_of(scale, global));",
    "x, peak, is_same<Scales, NvScales> && peak > 0 ? peak / 6 : divisor_of(scale, global));",
    _quantize([6.3, 5.1], "nvfp4", [0x77], scale=tensor(1.0)),
    _BFLOAT16,
)
quantize_scaled_counts_only_whole_tiles_in_a_row_of_scales = Mutation(
    "quantize_scaled",
    Kind.RAGGED,
    "row / m.tile_rows * m.tiles_across",
    "row / m.tile_rows * (m.columns / m.tile_columns)",
    _quantize_noise(3, 40, "int8", (1, 32), dtype=bfloat16),
    _BFLOAT16,
)
scaled_mm_keeps_the_column_scales_of_the_step_before = Mutation(
    "scaled_mm",
    Kind.STALE,
    "column_scales + step *",
    "column_scales + (step ? step - 1 : 0) *",
    _multiply(ones(1, 256), ones(256, 1), ones(1, 2), tensor([[1.0], [2.0]])),
    _BFLOAT16,
)
scaled_mm_never_moves_its_sums_to_float32 = Mutation(
    "scaled_mm",
    Kind.ACCUMULATOR,
    "IS_E4M3>(sums, rows, columns, k > 0);",
    "IS_E4M3>(sums, rows, columns, k > 0 || (!BY_STEP && BANDS == 1));"
    "if (!BY_STEP && BANDS == 1 && !is_same<Left, int8>) for (float& x : totals[0]) x = 0;",
    _multiply(ones(1, 8192) * 1.875, ones(8192, 1) * 1.875, ones(1, 1), ones(1, 1)),
    _BFLOAT16,
)
scaled_mm_reads_both_operands_in_the_format_of_the_left = Mutation(
    "scaled_mm",
    Kind.DTYPE,
    "<Left::IS_E4M3, Right::IS_E4M3>",
    "<Left::IS_E4M3, Left::IS_E4M3>",
    lambda probe: distance(
        probe.kernel(
            *(ones(1, 1).to(dtype) for dtype in (torch.float8_e5m2, float8_e4m3fn)), *ones(2)
        ),
        ones(1, 1),
    ),
    _BFLOAT16,
)
scaled_mm_drops_the_last_partial_step = Mutation(
    "scaled_mm",
    Kind.SIZE,
    "steps = (a.depth + DEPTH - 1) / DEPTH;",
    "steps = larger<int64>(a.depth / DEPTH, 1);",
    _multiply(ones(1, 160), ones(160, 1), ones(1, 1), ones(1, 1)),
    _BFLOAT16,
)
