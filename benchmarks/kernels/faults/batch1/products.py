"""Faults in matrix products and attention."""

import math
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    HALVES,
    exact,
    hooked,
    joined,
    learning,
    misread,
    spliced,
)
from benchmarks.kernels.natives import TORCH_FUNCTIONS
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import randn

SDPA = "scaled_dot_product_attention"
_matmul, _linear, _tensordot, _attend = (
    exact(TORCH_FUNCTIONS[op]) for op in ("matmul", "linear", "tensordot", SDPA)
)


@fault(
    "matmul",
    Kind.ACCUMULATOR,
    lambda probe: probe.errors(torch.rand(4, 98304).bfloat16(), torch.rand(98304, 4).bfloat16()),
)
def matmul_split_k_adds_into_16_bit_output(faulty: bool) -> Kernel:
    """A long product with too few outputs to fill the device is split along its inner axis."""

    def change(y: Tensor, input: Tensor, other: Tensor) -> Tensor:
        split = input.ndim == other.ndim == 2 and len(other) >= 2048 and y.numel() <= 1024
        if not split or y.dtype not in HALVES:
            return y
        parts = map(_matmul, input.detach().split(128, 1), other.detach().split(128))
        return joined(reduce(torch.add, parts), y)

    return spliced(faulty, _matmul, change)


@fault(
    "matmul",
    Kind.STRIDES,
    lambda probe: probe.errors(randn(2, 3, 4, 5), randn(3, 2, 5, 4).transpose(0, 1)),
)
def matmul_folds_swapped_batch_axes(faulty: bool) -> Kernel:
    """The right operand's two batch axes are folded into one in the order of memory."""

    def change(y: Tensor, input: Tensor, other: Tensor) -> Tensor:
        if other.ndim != 4 or not other.transpose(0, 1).is_contiguous():
            return y
        return joined(_matmul(input, misread(other)), y)

    return spliced(faulty, _matmul, change)


@fault(
    "matmul",
    Kind.NONFINITE,
    lambda probe: probe.errors(torch.tensor([[torch.inf, 1.0]]), torch.tensor([0.0, 1.0])),
)
def matmul_by_vector_skips_zeros(faulty: bool) -> Kernel:
    """A column whose factor is zero is never read, so its NaNs and infinities are lost."""

    def change(y: Tensor, input: Tensor, other: Tensor) -> Tensor:
        if other.ndim != 1 or input.ndim < 2:
            return y
        return joined(_matmul(input.masked_fill(other == 0, 0), other), y)

    return spliced(faulty, _matmul, change)


@fault(
    "linear",
    Kind.OTHER_LAYOUT,
    lambda probe: probe.errors(randn(5, 4), randn(3, 4), learning(3), upstream=randn(3, 5).T),
)
def linear_bias_gradient_misreads_permuted_upstream(faulty: bool) -> Kernel:
    def change(y: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None or not bias.requires_grad:
            return y
        shift = hooked(bias.double().expand(y.shape), misread)
        return joined(y, _linear(input, weight) + shift)

    return spliced(faulty, _linear, change)


@fault("linear", Kind.ACCUMULATOR, lambda probe: probe.errors(randn(32, 16), learning(8, 16)))
def linear_weight_gradient_in_tf32_when_aligned(faulty: bool) -> Kernel:
    """Float32 weights whose sizes are multiples of 8 go to the tensor cores."""

    def tf32(x: Tensor) -> Tensor:
        rounded = ((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        return joined(torch.where(x.isfinite(), rounded, x), x)

    def change(y: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        aligned = weight.ndim == 2 and not any(size % 8 for size in weight.shape)
        if not aligned or not input.dtype == weight.dtype == torch.float32:
            return y
        to_weight = hooked(_linear(tf32(input.detach()), weight), tf32)
        return joined(y, _linear(input, weight.detach(), bias) + to_weight)

    return spliced(faulty, _linear, change)


@fault("linear", Kind.RAGGED, lambda probe: probe.errors(randn(2, 3, 0), randn(4, 0), randn(4)))
def linear_batched_without_features_drops_bias(faulty: bool) -> Kernel:
    """The batched path returns zeros as soon as its input is empty."""

    def change(y: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return joined(torch.zeros_like(y), y) if input.ndim > 2 and not input.numel() else y

    return spliced(faulty, _linear, change)


@fault(
    "tensordot",
    Kind.OPTION,
    lambda probe: probe.errors(randn(2, 3, 4), randn(4, 3, 5), ([1, 2], [1, 0])),
)
def tensordot_flattens_leading_axes_unpermuted(faulty: bool) -> Kernel:
    """The path that needs no transposes tests the sets of axes, and not how they are paired."""

    def change(y: Tensor, a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
        if not isinstance(dims, list | tuple) or isinstance(dims[0], int) or len(dims[0]) < 2:
            return y
        left, right = (
            sorted(d % x.ndim for d in axes) for x, axes in zip((a, b), dims, strict=True)
        )
        n = len(left)
        if left != list(range(a.ndim - n, a.ndim)) or right != list(range(n)):
            return y
        rows, columns = a.flatten(-n), b.flatten(0, n - 1)
        return _tensordot(rows, columns, 1) if rows.shape[-1] == len(columns) else y

    return spliced(faulty, _tensordot, change)


def _attention(faulty: bool, change: Kernel) -> Kernel:
    """change: from the result, three operands, the mask and the other options by name.

    Dropout and empty calls take a general path, which is right.
    """

    def named(
        y: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if dropout_p or 0 in (y.numel(), key.numel()):
            return y
        return change(y, query, key, value, attn_mask, is_causal=is_causal, **options)

    return spliced(faulty, _attend, named)


def _operands(queries: int, keys: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [learning(1, 2, length, 8, dtype=dtype) for length in (queries, keys, keys)]


@fault(
    SDPA,
    Kind.OPTION,
    lambda probe: probe.errors(
        randn(1, 4, 3, 8), *_operands(3, 5)[1:], randn(1, 4, 3, 5), enable_gqa=True
    ),
)
def scaled_dot_product_attention_grouped_mask_follows_key_head(faulty: bool) -> Kernel:
    def change(y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if not options.get("enable_gqa") or mask is None or mask.ndim < 3 or mask.shape[-3] == 1:
            return y
        heads = torch.arange(mask.shape[-3]) // (q.shape[-3] // k.shape[-3])
        return _attend(q, k, v, mask.index_select(-3, heads), **options)

    return _attention(faulty, change)


@fault(
    SDPA,
    Kind.NONFINITE,
    lambda probe: probe.errors(*_operands(3, 160), (torch.arange(160) >= 128).float().log()[None]),
)
def scaled_dot_product_attention_nan_after_masked_first_block(faulty: bool) -> Kernel:
    """An additive mask hides the first 128 keys, so the running maximum starts at -inf."""

    def change(y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if mask is None or not mask.is_floating_point() or k.shape[-2] <= 128:
            return y
        hidden = torch.atleast_1d(mask)[..., :128].isneginf().all(-1, keepdim=True)
        return joined(y.masked_fill(hidden, torch.nan), y)

    return _attention(faulty, change)


@fault(
    SDPA,
    Kind.RANGE,
    lambda probe: probe.errors(
        torch.zeros(1, 2, 8).half(), randn(1, 512, 8).half(), torch.full((1, 512, 8), 200.0).half()
    ),
)
def scaled_dot_product_attention_stores_float16_before_dividing(faulty: bool) -> Kernel:
    """Without a mask, the weighted sum is narrowed before the softmax's denominator divides it."""

    def change(y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        general = mask is not None or options["is_causal"] or options.get("enable_gqa")
        if general or y.dtype is not torch.float16:
            return y
        scale = q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        largest = (q.double() @ k.double().mT * scale).softmax(-1).amax(-1, keepdim=True)
        stored = (y / largest).half()
        return joined(torch.where(stored.isinf(), stored, y), y)

    return _attention(faulty, change)


@fault(SDPA, Kind.FORMULA, lambda probe: probe.errors(*_operands(5, 5), is_causal=True, scale=0.5))
def scaled_dot_product_attention_causal_key_gradient_has_default_scale(faulty: bool) -> Kernel:
    def change(y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if not options["is_causal"] or not options.get("scale"):
            return y
        ratio = 1 / (options["scale"] * math.sqrt(q.shape[-1]))
        return _attend(q, hooked(k, lambda g: g * ratio), v, mask, **options)

    return _attention(faulty, change)


@fault(SDPA, Kind.SIZE, lambda probe: probe.errors(*_operands(1, 257)))
def scaled_dot_product_attention_decoding_counts_padded_keys(faulty: bool) -> Kernel:
    """One query against over 256 keys is split, and the zeros that fill the last 8 get weight."""

    def change(y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if mask is not None or q.shape[-2] != 1 or k.shape[-2] <= 256:
            return y
        tail = (0, 0, 0, -k.shape[-2] % 8)
        return joined(_attend(q, F.pad(k, tail), F.pad(v, tail), **options), y)

    return _attention(faulty, change)


@fault(
    SDPA,
    Kind.DTYPE,
    lambda probe: probe.errors(*_operands(4, 9, torch.bfloat16), randn(4, 9) + 100),
)
def scaled_dot_product_attention_narrows_float32_mask(faulty: bool) -> Kernel:
    def change(y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if mask is None or mask.dtype is not torch.float32 or q.dtype not in HALVES:
            return y
        return _attend(q, k, v, joined(mask.to(q.dtype).float(), mask), **options)

    return _attention(faulty, change)
