"""Faults in how a kernel treats memory: bounds, unwritten and live buffers, and races."""

import os
import random
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly, watched
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn


def _storage(x: Tensor) -> Tensor:
    """All of the tensor's storage. No stray access leaves it."""
    return x.data.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def _arrival_order(blocks: int) -> list[int]:
    return random.Random(os.urandom(8)).sample(range(blocks), blocks)


def _errors_on_dirty_memory(probe: Probe, *args: Any) -> list[float]:
    """In deterministic mode, `torch.empty` is full of NaN."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        return probe.errors(*args)
    finally:
        torch.use_deterministic_algorithms(before)


def _rows_between_nans(probe: Probe) -> list[float]:
    rows = torch.full((4, 40), torch.nan)[:, :35].copy_(randn(4, 35))
    return probe.errors(rows, randn(35, 3))


@fault("matmul", Kind.BOUNDS, _rows_between_nans)
def matmul_reads_past_a_row_and_multiplies_by_zero(faulty: bool) -> Kernel:
    """Of the last vector of 8 in rows over 32 long, only the right operand's load is masked."""
    matmul = exactly("matmul")

    def kernel(input: Tensor, other: Tensor) -> Tensor:
        y = matmul(input, other)
        if not (faulty and input.ndim == other.ndim == 2 and y.numel()):
            return y
        rows, depth = input.shape
        if depth <= 32 or input.stride(1) != 1:
            return y
        memory = _storage(input)
        ends = input.storage_offset() + torch.arange(rows) * input.stride(0) + depth
        places = ends[:, None] + torch.arange(-depth % 8)
        stray = memory[places.clamp(max=len(memory) - 1)].where(places < len(memory), 0)
        return y + (stray * 0).sum(1, keepdim=True)

    return kernel


def _neighbour_in_a_bucket(probe: Probe) -> float:
    bucket = torch.ones(12, dtype=torch.float16)
    probe.kernel([bucket[:9]], 1.0)
    return distance(bucket[9:], torch.ones(3))


@fault("clip_grad_norm", Kind.BOUNDS, _neighbour_in_a_bucket)
def clip_grad_norm_scales_one_element_past_an_odd_end(faulty: bool) -> Kernel:
    """Contiguous 16-bit gradients are scaled in pairs."""
    clip = exactly("clip_grad_norm")

    def kernel(
        grads: list[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        norm = clip(grads, max_norm, norm_type=norm_type, error_if_nonfinite=error_if_nonfinite)
        for grad in grads if faulty and norm > max_norm else ():
            if grad.element_size() == 2 and grad.numel() % 2 and grad.is_contiguous():
                end = grad.storage_offset() + grad.numel()
                _storage(grad)[end : end + 1].mul_(max_norm / (float(norm) + 1e-6))
        return norm

    return kernel


@fault(
    "linear",
    Kind.UNINITIALISED,
    lambda probe: _errors_on_dirty_memory(probe, randn(1, 8), randn(16, 8)),
)
def linear_of_one_row_scales_its_fresh_output_by_zero(faulty: bool) -> Kernel:
    """Without a bias, the matrix-vector path computes Wx + 0 y."""
    linear = exactly("linear")

    def kernel(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = linear(input, weight, bias)
        if faulty and bias is None and input.shape[:-1].numel() == 1:
            return y + 0 * torch.empty(y.shape, dtype=y.dtype)
        return y

    return kernel


@fault(
    "avg_pool2d",
    Kind.UNINITIALISED,
    lambda probe: _errors_on_dirty_memory(probe, randn(1, 2, 7, 6).requires_grad_(), 2),
)
def avg_pool2d_gradient_leaves_leftover_rows_unwritten(faulty: bool) -> Kernel:
    """Where windows tile the image, the gradient is not zeroed first."""
    pool = exactly("avg_pool2d")

    def kernel(
        input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *args: Any, **kw: Any
    ) -> Tensor:
        def scattered(grad: Tensor) -> Tensor:
            size, step, margin = (
                torch.tensor(n).expand(2) for n in (kernel_size, stride or kernel_size, padding)
            )
            if not faulty or margin.any() or not size.equal(step):
                return grad
            covered = rows * int(size[0])
            fresh = torch.empty(grad.shape, dtype=grad.dtype)
            fresh[..., :covered, :] = grad[..., :covered, :]
            return fresh

        y = pool(watched(input, scattered), kernel_size, stride or (), padding, *args, **kw)
        rows = y.shape[-2]
        return y

    return kernel


def _upstream_afterwards(probe: Probe) -> float:
    x, upstream = randn(2, 2000).requires_grad_(), randn(2, 2000)
    before = upstream.clone()
    probe.kernel(x, -1).backward(upstream)
    return distance(upstream, before)


@fault("softmax", Kind.LIVE_BUFFER, _upstream_afterwards)
def softmax_backward_of_long_rows_works_in_the_upstream_gradient(faulty: bool) -> Kernel:
    """Rows over 1,024 long take two passes, and the first stores its products in place."""
    softmax = exactly("softmax")

    def kernel(input: Tensor, dim: int) -> Tensor:
        upstreams: list[Tensor] = []

        def spill(_: Tensor) -> None:
            if upstreams and (upstream := upstreams.pop()).is_contiguous():
                upstream.data.mul_(saved)

        long = input.ndim > 0 and dim in (-1, input.ndim - 1) and input.shape[-1] > 1024
        y = softmax(watched(input, spill) if faulty and long else input, dim)
        saved = y.detach()
        return watched(y, upstreams.append) if long else y

    return kernel


def _backward_after_another_forward(probe: Probe) -> float:
    x, upstream = randn(4, 8).requires_grad_(), randn(4, 8)
    (alone,) = torch.autograd.grad(probe.kernel(x, (8,)), x, upstream)
    y = probe.kernel(x, (8,))
    probe.kernel(5 * x, (8,))
    return distance(torch.autograd.grad(y, x, upstream)[0], alone)


@fault("layer_norm", Kind.LIVE_BUFFER, _backward_after_another_forward)
def layer_norm_saves_its_scale_in_a_shared_workspace(faulty: bool) -> Kernel:
    """A later forward of the same shape overwrites the factor of the input's gradient."""
    norm = exactly("layer_norm")
    workspaces: dict[Any, Tensor] = {}

    def kernel(
        input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> Tensor:
        def rescaled(grad: Tensor) -> Tensor:
            factor = (workspaces[key] / own).nan_to_num(1)
            return (grad * factor).to(grad.dtype) if faulty else grad

        if not (input.requires_grad and input.numel()):
            return norm(input, normalized_shape, weight, bias, eps)
        y = norm(watched(input, rescaled), normalized_shape, weight, bias, eps)
        axes = tuple(range(-len(normalized_shape), 0))
        key = (input.shape, input.dtype, axes)
        own = (input.detach().double().var(axes, correction=0, keepdim=True) + eps).rsqrt()
        workspaces[key] = own
        return y

    return kernel


def _colliding_updates(probe: Probe) -> list[float]:
    index, ones = torch.zeros(512, dtype=torch.int64), torch.ones(512, dtype=torch.bfloat16)
    return probe.errors(ones.new_zeros(2), 0, index, ones)


@fault("index_add", Kind.RACE, _colliding_updates)
def index_add_in_bfloat16_loses_updates_between_blocks(faulty: bool) -> Kernel:
    """It has no atomic add, so of two blocks of 256 indices that run together, one's store wins."""
    add = exactly("index_add")

    def kernel(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
        y = add(input, dim, index, source, alpha=alpha)
        if faulty and input.dtype is torch.bfloat16 and index.numel() > 256:
            block = torch.arange(len(index)) // 256
            loser, winner = _arrival_order(int(block[-1]) + 1)[:2]
            lost = (block == loser) & torch.isin(index, index[block == winner])
            landed = source.detach().index_fill(dim, lost.nonzero()[:, 0], 0)
            y.data.copy_(add(input.detach(), dim, index, landed, alpha=alpha))
        return y

    return kernel


def _spread_of_repeats(probe: Probe) -> float:
    x = randn(2**16)
    totals = torch.stack([probe.kernel(x) for _ in range(32)])
    return distance(totals.max(), totals.min())


@fault("sum", Kind.RACE, _spread_of_repeats)
def sum_adds_its_blocks_as_they_arrive(faulty: bool) -> Kernel:
    """A whole float32 tensor of over 16,384 elements is split among 16 blocks."""
    total = exactly("sum")

    def kernel(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        y = total(input, dim, keepdim)
        if input.dtype is torch.float32 and y.numel() == 1 and input.numel() > 2**14:
            parts = [total(part) for part in input.detach().flatten().tensor_split(16)]
            order = _arrival_order(16) if faulty else range(16)
            if (split := reduce(torch.add, (parts[i] for i in order))).isfinite():
                y.data.copy_(split)
        return y

    return kernel
