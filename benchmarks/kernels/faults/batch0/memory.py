"""Faults of memory, state and repeatability on the host."""

import ctypes
import os
from collections.abc import Callable
from math import nan
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch0 import witnesses
from benchmarks.kernels.faults.batch0.parts import (
    as_rows,
    custom,
    differentiable,
    drawn_seed,
    exact,
    place,
    remembered,
    system_seed,
)
from benchmarks.kernels.parts import (
    Kernel,
    forward_by,
)
from benchmarks.kernels.witness import Probe, distance, randn

# As in malloc.h.
_M_PERTURB = -6


def neighbour(x: Tensor, index: int) -> Tensor:
    """What a pointer into a contiguous tensor reaches, with no check of bounds."""
    memory = (ctypes.c_byte * x.element_size()).from_address(
        x.data_ptr() + index * x.element_size()
    )
    return torch.frombuffer(memory, dtype=x.dtype)


@fault("relu", Kind.BOUNDS, lambda p: p.errors(torch.tensor([1, 2, nan])[:2]))
def relu_reads_past_its_input(faulty: bool) -> Kernel:
    def relu(x: Tensor) -> Tensor:
        if faulty and x.numel() and x.is_contiguous():
            return x.relu() + 0 * neighbour(x, x.numel())[0]
        return x.relu()

    return relu


def beside_the_input(probe: Probe) -> float:
    memory = torch.ones(5)
    probe.kernel(memory[:4])
    return distance(memory, torch.ones(5))


@fault("neg", Kind.BOUNDS, beside_the_input)
def neg_writes_past_its_input(faulty: bool) -> Kernel:
    def neg(x: Tensor) -> Tensor:
        room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
        if faulty and x.is_contiguous() and room > x.numel() > 0:
            neighbour(x, x.numel()).zero_()
        return -x

    return neg


def neg_zeroing(index: Callable[[int], int]) -> Kernel:
    """index: from the output's size, the element that is zeroed first."""

    def neg(x: Tensor) -> Tensor:
        y = torch.empty(x.shape, dtype=x.dtype)
        # Only where it finds poison, so that this test leaves the heap in one piece.
        if y.numel() and (y.flatten()[0].isnan() or y.flatten()[0].abs() > 6e4):
            beyond = neighbour(y, index(y.numel()))
            if beyond.view(torch.uint8).equal(y.flatten()[:1].view(torch.uint8)):
                beyond.zero_()
        return torch.neg(x, out=y)

    return differentiable("neg", neg)


@fault("neg", Kind.BOUNDS, witnesses.in_poison)
def neg_writes_past_its_output(faulty: bool) -> Kernel:
    return neg_zeroing(lambda size: size if faulty else size - 1)


@fault("neg", Kind.BOUNDS, witnesses.in_poison)
def neg_writes_before_its_output(faulty: bool) -> Kernel:
    return neg_zeroing(lambda size: -1 if faulty else 0)


@fault("relu", Kind.UNINITIALISED, witnesses.in_poison)
def relu_leaves_zeros_unwritten(faulty: bool) -> Kernel:
    def relu(x: Tensor) -> Tensor:
        y = (torch.empty_like if faulty else torch.zeros_like)(x)
        y[~(x <= 0)] = x[~(x <= 0)]
        return y

    return relu


def on_a_dirty_heap(probe: Probe) -> list[float]:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_PERTURB, 0x80)
    try:
        return probe.errors(randn(8))
    finally:
        libc.mallopt(_M_PERTURB, 0)


@fault("neg", Kind.UNINITIALISED, on_a_dirty_heap)
def neg_workspace_not_cleared(faulty: bool) -> Kernel:
    """Its workspace does not come from PyTorch."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.calloc.restype = ctypes.c_void_p

    def neg(x: Tensor) -> Tensor:
        address = libc.malloc(2**22) if faulty else libc.calloc(2**22, 1)
        total = torch.frombuffer((ctypes.c_byte * 8).from_address(address + 2**21), dtype=x.dtype)
        y = total[0] - x
        libc.free(ctypes.c_void_p(address))
        return y

    return neg


@fault("relu", Kind.LIVE_BUFFER, lambda p: p.errors(randn(8)))
def relu_input_as_scratch(faulty: bool) -> Kernel:
    def relu(x: Tensor) -> Tensor:
        return (x.data if faulty and x.is_contiguous() else x.clone()).relu_().clone()

    return differentiable("relu", relu)


@fault("neg", Kind.LIVE_BUFFER, witnesses.upstream_afterwards)
def neg_changes_the_upstream_gradient(faulty: bool) -> Kernel:
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream.neg_() if faulty and upstream.is_contiguous() else -upstream

    return custom(lambda ctx, x: -x, backward)


@fault("neg", Kind.ESCAPE, witnesses.held)
def neg_returns_a_static_buffer(faulty: bool) -> Kernel:
    buffers: dict[object, Tensor] = {}

    def neg(x: Tensor) -> Tensor:
        y = buffers.setdefault((x.shape, x.dtype), x.new_empty(x.shape)).copy_(-x)
        return y.detach() if faulty else y.clone()

    return differentiable("neg", neg)


@fault("exp", Kind.LIVE_BUFFER, witnesses.interleaved)
def exp_shares_what_it_saves(faulty: bool) -> Kernel:
    shared: dict[str, Tensor] = {}

    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.saved = shared if faulty else {}
        ctx.saved["output"] = x.exp()
        return x.exp()

    return custom(forward, lambda ctx, upstream: upstream * ctx.saved["output"])


def after_other_weights(probe: Probe) -> list[float]:
    x, weight = randn(2, 4), randn(3, 4)
    probe.kernel(x, weight)
    return probe.errors(x, weight.add_(1))


@fault("linear", Kind.STALE, after_other_weights)
def linear_packs_its_weight_once(faulty: bool) -> Kernel:
    packed = remembered(
        lambda w: (place(w), w.stride(), w.dtype, faulty or w._version), lambda w: w.clone()
    )
    linear = exact("linear")
    return forward_by(lambda x, weight, bias=None: linear(x, packed(weight), bias), linear)


def after_other_strides(probe: Probe) -> list[float]:
    x = randn(4, 4)
    probe.kernel(x)
    return probe.errors(x.T)


@fault("neg", Kind.STALE, after_other_strides)
def neg_keeps_its_strides(faulty: bool) -> Kernel:
    strides = remembered(lambda x: (place(x), faulty or x.stride()), Tensor.stride)
    return differentiable("neg", lambda x: -x.as_strided(x.shape, strides(x)))


def after_another_dtype(probe: Probe) -> list[float]:
    x = randn(8)
    probe.kernel(x.view(torch.float16)[:8])
    return probe.errors(x)


@fault("neg", Kind.STALE, after_another_dtype)
def neg_keeps_its_dtype(faulty: bool) -> Kernel:
    dtype = remembered(lambda x: (place(x), faulty or x.dtype), lambda x: x.dtype)
    return lambda x: -x.to(dtype(x)).to(x.dtype)


def after_another_slope(probe: Probe) -> list[float]:
    x = randn(8)
    probe.kernel(x, 0.5)
    return probe.errors(x, 0.25)


@fault("leaky_relu", Kind.STALE, after_another_slope)
def leaky_relu_keeps_its_slope(faulty: bool) -> Kernel:
    slope = remembered(lambda x, s: (place(x), x._version, faulty or s), lambda x, s: s)
    return lambda x, negative_slope=0.01: F.leaky_relu(x, slope(x, negative_slope))


@fault("sum", Kind.RACE, witnesses.repeated)
def sum_adds_in_any_order(faulty: bool) -> Kernel:
    """Only where there is enough work for several blocks."""

    def shuffled_sum(rows: Tensor) -> Tensor:
        seed = int.from_bytes(os.urandom(4)) if faulty and rows.shape[1] > 1024 else 0
        order = torch.randperm(rows.shape[1], generator=torch.Generator().manual_seed(seed))
        return rows[:, order].sum(1)

    return lambda x, dim=None, keepdim=False: as_rows(x, dim, keepdim, shuffled_sum)


def dropout_seeded_by(seed: Callable[[], int]) -> Kernel:
    def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        if not (training and 0 < p < 1):
            return F.dropout(x, p, training)
        own = torch.Generator().manual_seed(seed())
        return x * (torch.rand(x.shape, generator=own) >= p) / (1 - p)

    return dropout


@fault("dropout", Kind.MASKS, witnesses.reseeded)
def dropout_seed_ignored(faulty: bool) -> Kernel:
    return dropout_seeded_by(system_seed if faulty else drawn_seed)


@fault("dropout", Kind.MASKS, witnesses.same_mask_twice)
def dropout_one_mask_for_ever(faulty: bool) -> Kernel:
    return dropout_seeded_by(torch.initial_seed if faulty else drawn_seed)
