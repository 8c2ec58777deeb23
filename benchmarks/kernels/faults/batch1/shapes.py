"""Faults in ops that move elements, and in quantisation."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.hooked import hooked
from benchmarks.kernels.parts import Kernel, forward_by, rounded_once
from benchmarks.kernels.witness import randn
from opcheck.backends.torch.kernels import KERNELS

Bounds = Sequence[int | None]


@fault(
    "cat",
    Kind.RAGGED,
    lambda probe: probe.errors([randn(4, n).requires_grad_() for n in (2, 0, 3)], 1),
)
def cat_gradient_gives_a_boundary_slice_to_an_empty_piece(faulty: bool) -> Kernel:
    """The search of the offsets stops at an inner empty piece, so the next misses a slice."""

    def kernel(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        pieces = list(tensors)
        for i in range(2, len(pieces)):
            if faulty and pieces[i].numel() and not pieces[i - 1].numel():
                pieces[i] = hooked(pieces[i], lambda g: g.index_fill(dim, torch.tensor([0]), 0))
        return torch.cat(pieces, dim)

    return kernel


@fault(
    "space_to_depth",
    Kind.STRIDES,
    lambda probe: probe.errors(
        randn(1, 8, 4, 4).contiguous(memory_format=torch.channels_last), 2, "crd"
    ),
)
def space_to_depth_copies_whole_channels_last_vectors_in_either_order(faulty: bool) -> Kernel:
    """The path for multiples of four channels always gives the order "dcr"."""

    def kernel(input: Tensor, block: int, order: str = "dcr") -> Tensor:
        last = input.is_contiguous(memory_format=torch.channels_last) and not input.is_contiguous()
        if faulty and last and input.shape[1] % 4 == 0:
            order = "dcr"
        # By way of "dcr", since `pixel_unshuffle` does not reshape an empty tensor.
        y = KERNELS["space_to_depth"](input, block)
        if order == "crd":
            return y.unflatten(1, (block**2, input.shape[1])).transpose(1, 2).flatten(1, 2)
        return y

    return kernel


@fault(
    "pad",
    Kind.FORMULA,
    lambda probe: probe.errors(randn(2, 3, 5).requires_grad_(), (3, 3), "reflect"),
)
def pad_gradient_keeps_one_reflection_where_both_sides_overlap(faulty: bool) -> Kernel:
    """The left and the right border mirror the same column only if they are wide."""

    def kernel(
        input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> Tensor:
        y = rounded_once(KERNELS["pad"])(input, pad, mode, value)
        if not (faulty and mode == "reflect"):
            return y
        source, end = pad[0] - torch.arange(y.shape[-1]), input.shape[-1] - 1
        lost = (source > 0) & (source < end) & (source >= end - pad[1])
        return hooked(y, lambda grad: grad.masked_fill(lost, 0))

    return kernel


@fault(
    "index_add",
    Kind.OPTION,
    lambda probe: probe.errors(
        randn(3, 5), 1, torch.tensor([4, 0]), randn(3, 2).requires_grad_(), alpha=2
    ),
)
def index_add_gradient_along_the_last_axis_omits_alpha(faulty: bool) -> Kernel:
    """Vectors take the path for rows, which is right."""
    right = rounded_once(KERNELS["index_add"])

    def graph(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
        last = input.ndim > 1 and dim in (-1, input.ndim - 1)
        return right(input, dim, index, source, alpha=1 if last else alpha)

    return forward_by(right, graph) if faulty else right


@fault(
    "index_select",
    Kind.STRIDES,
    lambda probe: probe.errors(randn(6, 3).requires_grad_(), 0, torch.arange(6)[::2]),
)
def index_select_gradient_ignores_the_step_of_the_index(faulty: bool) -> Kernel:
    """Forward makes the index contiguous, but saves the original."""
    right = rounded_once(KERNELS["index_select"])

    def graph(input: Tensor, dim: int, index: Tensor) -> Tensor:
        if index.ndim == 1 and index.stride(0) > 1 and input.ndim and input.numel():
            # The gaps may hold anything, and must not raise.
            index = index.as_strided(index.shape, (1,)) % input.shape[dim]
        return right(input, dim, index)

    return forward_by(right, graph) if faulty else right


@fault(
    "slice",
    Kind.FORMULA,
    lambda probe: probe.errors(randn(8).requires_grad_(), (None,), (None,), (-3,)),
)
def slice_gradient_counts_a_negative_step_from_the_low_end(faulty: bool) -> Kernel:
    """It is right if the step is -1, or lands on the last element of the range."""
    right = KERNELS["slice"]

    def graph(input: Tensor, begin: Bounds, end: Bounds, step: Bounds = ()) -> Tensor:
        starts = []
        for dim, bounds in enumerate(zip_longest(begin, end, step)):
            picked = range(input.shape[dim])[slice(*bounds)]
            backwards = picked and picked.step < 0
            starts.append(picked.start - (picked[-1] - picked.stop - 1) if backwards else bounds[0])
        return right(input, starts, end, step)

    return forward_by(right, graph) if faulty else right


@fault(
    "quantize",
    Kind.SIZE,
    lambda probe: probe.errors(torch.linspace(0, 1, 20000), dtype="uint8"),
    dtypes=("float32", "float16", "bfloat16"),
)
def quantize_finds_its_range_in_the_first_64_blocks(faulty: bool) -> Kernel:
    """The second pass is one group of 64 threads, with no loop over the blocks of 256."""

    def kernel(input: Tensor, low: Any = None, high: Any = None, dtype: str = "int8") -> Any:
        if faulty and (low is None or high is None) and input.numel() > 64 * 256:
            seen = input.flatten()[: 64 * 256]
            low, high = seen.amin(), seen.amax()
        return rounded_once(KERNELS["quantize"])(input, low, high, dtype)

    return kernel


@fault(
    "dequantize",
    Kind.RANGE,
    lambda probe: probe.errors(
        torch.arange(-127, 128, dtype=torch.int8), *torch.tensor([-1e-4, 1e-4]).half()
    ),
    dtypes=("float16",),
)
def dequantize_keeps_the_int8_step_in_float16(faulty: bool) -> Kernel:
    """The step is subnormal for a range below 0.008."""
    right = rounded_once(KERNELS["dequantize"])

    def value(input: Tensor, low: Tensor, high: Tensor) -> Tensor:
        if (input.dtype, low.dtype) != (torch.int8, torch.float16):
            return right(input, low, high)
        return input.double() * (torch.maximum(low.abs(), high.abs()) / 127).double()

    return forward_by(value, right) if faulty else right
