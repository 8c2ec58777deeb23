"""Faults of memory, state, streams and repeatability, as CUDA kernels."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch0 import witnesses
from benchmarks.kernels.faults.batch0.cuda_parts import (
    INPUT_AS_SCRATCH,
    NO_BARRIER,
    ONE_TOO_MANY,
    SKIP_ZEROS,
    WHOLE_VECTORS,
    dense,
    dropout,
    launch,
    negated,
    reduction,
    relu,
    replayed,
    summed,
)
from benchmarks.kernels.faults.batch0.parts import (
    custom,
    differentiable,
    drawn_seed,
    place,
    remembered,
    system_seed,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn
from opcheck.backends.torch.streams import get_side_stream

on_cuda = partial(fault, device="cuda", dtypes=("float32",))
in_poison = partial(witnesses.in_poison, device="cuda")
repeated = partial(witnesses.repeated, device="cuda")


@on_cuda("amax", Kind.BOUNDS, lambda p: p.errors(torch.arange(4.0).cuda()[:3], 0))
def cuda_amax_reads_past_its_input(faulty: bool) -> Kernel:
    def row_max(rows: Tensor) -> Tensor:
        y = rows.new_empty(len(rows))
        launch("row_max", len(rows), dense(rows), y, *rows.shape, ONE_TOO_MANY * faulty)
        return y

    return reduction("amax", row_max)


@on_cuda("relu", Kind.BOUNDS, in_poison)
def cuda_relu_writes_past_its_output(faulty: bool) -> Kernel:
    return relu(WHOLE_VECTORS * faulty)


@on_cuda("relu", Kind.UNINITIALISED, in_poison)
def cuda_relu_leaves_zeros_unwritten(faulty: bool) -> Kernel:
    return relu(SKIP_ZEROS * faulty)


@on_cuda("relu", Kind.LIVE_BUFFER, lambda p: p.errors(randn(8).cuda()))
def cuda_relu_input_as_scratch(faulty: bool) -> Kernel:
    return relu(INPUT_AS_SCRATCH * faulty)


def recycled_block(like: Tensor) -> Tensor:
    """Straight from the caching allocator, as a native kernel gets it."""
    storage = torch.UntypedStorage(like.nbytes, device=like.device)
    return like.new_empty(0).set_(storage, 0, like.shape)


def after_freeing_blocks(probe: Probe) -> float:
    x = torch.ones(4, 32, device="cuda")
    used = [x.new_full((128,), 1000) for _ in range(64)]
    used.clear()
    return distance(probe.kernel(x, 1), torch.full((4,), 32))


@on_cuda("sum", Kind.UNINITIALISED, after_freeing_blocks)
def cuda_sum_recycled_block_not_cleared(faulty: bool) -> Kernel:
    return summed(start=recycled_block if faulty else None)


@on_cuda("neg", Kind.LIVE_BUFFER, partial(witnesses.upstream_afterwards, device="cuda"))
def cuda_neg_changes_the_upstream_gradient(faulty: bool) -> Kernel:
    return custom(
        lambda _, x: negated(x), lambda _, g: negated(g := dense(g), g if faulty else None)
    )


@on_cuda("exp", Kind.LIVE_BUFFER, partial(witnesses.interleaved, device="cuda"))
def cuda_exp_shares_what_it_saves(faulty: bool) -> Kernel:
    workspace = cache(lambda shape: torch.empty(shape, device="cuda"))

    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x := dense(x))
        ctx.saved = workspace(x.shape) if faulty else torch.empty_like(x)
        launch("exponential", x.numel(), x, y, ctx.saved, x.numel())
        return y

    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        gradient = torch.empty_like(upstream := dense(upstream))
        launch("multiply", gradient.numel(), upstream, ctx.saved, gradient, gradient.numel())
        return gradient

    return custom(forward, backward)


@on_cuda("neg", Kind.ESCAPE, partial(witnesses.held, device="cuda"))
def cuda_neg_graph_output_escapes(faulty: bool) -> Kernel:
    return differentiable("neg", lambda x: replayed(x, "output", escapes=faulty))


@on_cuda("neg", Kind.ESCAPE, partial(witnesses.held, device="cuda", backward=True))
def cuda_neg_graph_gradient_escapes(faulty: bool) -> Kernel:
    return custom(lambda _, x: negated(x), lambda _, g: replayed(g, "gradient", escapes=faulty))


def after_other_data(probe: Probe) -> list[float]:
    x = randn(8).cuda()
    probe.kernel(x)
    return probe.errors(x.add_(1))


@on_cuda("neg", Kind.STALE, after_other_data)
def cuda_neg_graph_keeps_its_input(faulty: bool) -> Kernel:
    fresh = remembered(lambda x: (place(x), x.stride(), faulty or x._version), lambda x: [True])
    return differentiable(
        "neg", lambda x: replayed(x, "input", is_new=bool((new := fresh(x)) and new.pop()))
    )


def neg_pass(on_default_stream: bool) -> Kernel:
    return lambda _, x: negated(
        x, stream=torch.cuda.default_stream() if on_default_stream else None
    )


@on_cuda("neg", Kind.STREAM, witnesses.late_input)
def cuda_neg_forward_on_the_default_stream(faulty: bool) -> Kernel:
    return custom(neg_pass(faulty), neg_pass(False))


@on_cuda("neg", Kind.STREAM, witnesses.late_upstream)
def cuda_neg_backward_on_the_default_stream(faulty: bool) -> Kernel:
    return custom(neg_pass(False), neg_pass(faulty))


@on_cuda("neg", Kind.STREAM, witnesses.late_input)
def cuda_neg_own_stream_does_not_wait(faulty: bool) -> Kernel:
    own = cache(torch.cuda.Stream)

    def neg(x: Tensor) -> Tensor:
        y, current = torch.empty_like(x := dense(x)), torch.cuda.current_stream()
        own().wait_stream(torch.cuda.default_stream() if faulty else current)
        negated(x, y, own())
        current.wait_stream(own())
        return y

    return differentiable("neg", neg)


@on_cuda("neg", Kind.STREAM, witnesses.late_default_stream)
def cuda_neg_result_left_on_another_stream(faulty: bool) -> Kernel:
    def neg(x: Tensor) -> Tensor:
        x = dense(x)
        torch.cuda.current_stream().synchronize()
        return negated(x, stream=torch.cuda.default_stream() if faulty else None)

    return differentiable("neg", neg)


@on_cuda("sum", Kind.RACE, repeated)
def cuda_sum_by_atomics(faulty: bool) -> Kernel:
    return summed(atomic=faulty)


@on_cuda("sum", Kind.RACE, repeated)
def cuda_sum_missing_barrier(faulty: bool) -> Kernel:
    return summed(fault=NO_BARRIER * faulty)


def idle_and_busy(probe: Probe) -> float:
    x = randn(8, 4096).cuda()
    idle = probe.kernel(x, 1)
    witnesses.hold_up(get_side_stream(x.device))  # the one that the kernel watches
    return distance(probe.kernel(x, 1), idle)


@on_cuda("sum", Kind.RACE, idle_and_busy)
def cuda_sum_order_depends_on_load(faulty: bool) -> Kernel:
    """It takes the atomic path only while some other stream has work to do."""

    def kernel(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        return summed(atomic=faulty and not get_side_stream(x.device).query())(x, dim, keepdim)

    return kernel


@on_cuda("dropout", Kind.MASKS, partial(witnesses.reseeded, device="cuda"))
def cuda_dropout_seed_ignored(faulty: bool) -> Kernel:
    return dropout(system_seed if faulty else drawn_seed)


@on_cuda("dropout", Kind.MASKS, partial(witnesses.same_mask_twice, device="cuda"))
def cuda_dropout_one_mask_for_ever(faulty: bool) -> Kernel:
    return dropout(torch.initial_seed if faulty else drawn_seed)
