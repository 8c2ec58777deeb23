"""Faults in what outlives a call: caches, plans, graphs' buffers and accumulated gradients."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly, is_dense, watched
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, randn


class _Graphs:
    """Pretended graphs, one for each signature, whose results lie in static buffers."""

    def __init__(self, escapes: bool, warm_up: int, buffers: int) -> None:
        self._escapes, self._warm_up, self._buffers = escapes, warm_up, buffers
        self._calls: Counter[Any] = Counter()
        self._static: dict[Any, Tensor] = {}

    def replayed(self, result: Tensor, *signature: Any) -> Tensor:
        key = (result.shape, result.dtype, *signature)
        self._calls[key] += 1
        # Only small launches gain from a graph.
        if self._calls[key] <= self._warm_up or result.numel() > 2**16:
            return result.detach()
        slot = (key, self._calls[key] % self._buffers)
        static = self._static.setdefault(slot, torch.empty_like(result))
        static.data.copy_(result.detach())
        return static.data if self._escapes else static.clone()


def _weight_changed_in_place(probe: Probe) -> list[float]:
    x, weight = randn(1, 2, 5, 5), randn(3, 2, 3, 3)
    probe.kernel(x, weight)
    return probe.errors(x, weight.neg_())


@fault("conv2d", Kind.STALE, _weight_changed_in_place)
def conv2d_keeps_a_packed_weight_after_an_update(faulty: bool) -> Kernel:
    """The transform of the last frozen 3 by 3 filter is kept, and known by its address."""
    conv = exactly("conv2d")
    last: dict[str, Any] = {}

    def kernel(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if weight.shape[2:] == (3, 3) and not (weight.requires_grad and torch.is_grad_enabled()):
            key = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
            if not faulty or last.get("key") != key:
                # Holding the weight keeps its address from being reused.
                last.update(key=key, owner=weight, packed=weight.detach().clone())
            weight = last["packed"]
        return conv(input, weight, *args, **kwargs)

    return kernel


def _another_eps(probe: Probe) -> list[float]:
    x = randn(2, 4, 5)
    probe.kernel(x, 2)
    return probe.errors(x, 2, eps=0.1)


@fault("group_norm", Kind.STALE, _another_eps)
def group_norm_plan_key_omits_eps(faulty: bool) -> Kernel:
    norm = exactly("group_norm")
    plans: dict[Any, float] = {}

    def kernel(
        input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        key = (input.shape, input.stride(), input.dtype, num_groups, weight is None, bias is None)
        planned = plans.setdefault(key if faulty else (key, eps), eps)
        return norm(input.contiguous(), num_groups, weight, bias, planned)

    return kernel


def _another_layout(probe: Probe) -> list[float]:
    probe.kernel(randn(3, 4), 1)
    return probe.errors(randn(4, 3).T, 1)


@fault("cumsum", Kind.STALE, _another_layout)
def cumsum_plan_key_omits_strides(faulty: bool) -> Kernel:
    """Dense inputs are read in place, with the strides of the first of their shape."""
    cumsum = exactly("cumsum")
    plans: dict[Any, tuple[int, ...]] = {}

    def kernel(input: Tensor, dim: int) -> Tensor:
        if input.numel() and is_dense(input):
            key = (input.shape, input.dtype, dim, None if faulty else input.stride())
            if (strides := plans.setdefault(key, input.stride())) != input.stride():
                input = input.as_strided(input.shape, strides)
        return cumsum(input, dim)

    return kernel


def _outputs_held(probe: Probe) -> list[float]:
    held = [(y := probe.kernel(randn(8)), y.clone()) for _ in range(4)]
    return [distance(*pair) for pair in held]


@fault("leaky_relu", Kind.ESCAPE, _outputs_held)
def leaky_relu_graph_hands_out_its_two_output_buffers(faulty: bool) -> Kernel:
    """They take turns, so an output survives one replay but not two."""
    relu, graphs = exactly("leaky_relu"), _Graphs(faulty, warm_up=0, buffers=2)

    def kernel(input: Tensor, negative_slope: float = 0.01) -> Tensor:
        y = relu(input, negative_slope)
        y.data = graphs.replayed(y, input.stride(), negative_slope)
        return y

    return kernel


def _gradients_held(probe: Probe) -> list[float]:
    weight, held = randn(3, 2, 3).requires_grad_(), []
    for _ in range(3):
        (grad,) = torch.autograd.grad(probe.kernel(randn(1, 2, 6), weight).sum(), weight)
        held.append((grad, grad.clone()))
    return [distance(*pair) for pair in held]


@fault("conv1d", Kind.ESCAPE, _gradients_held)
def conv1d_graph_hands_out_its_weight_gradient(faulty: bool) -> Kernel:
    """The backward pass is captured after one eager run."""
    conv, graphs = exactly("conv1d"), _Graphs(faulty, warm_up=1, buffers=1)

    def kernel(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def replayed(grad: Tensor) -> Tensor:
            return grad if torch.is_grad_enabled() else graphs.replayed(grad, input.shape)

        return conv(input, watched(weight, replayed), *args, **kwargs)

    return kernel


def _accumulation_error(probe: Probe, leaf: Tensor, *args: Any) -> float:
    probe.kernel(*args).sum().backward()
    assert leaf.grad is not None
    once = leaf.grad.clone()
    probe.kernel(*args).sum().backward()
    return distance(leaf.grad, 2 * once)


def _table_twice(probe: Probe) -> float:
    weight = randn(16, 4).requires_grad_()
    return _accumulation_error(probe, weight, torch.tensor([1, 5]), weight)


@fault("embedding", Kind.OVERWRITE, _table_twice)
def embedding_backward_stores_rows_when_no_index_repeats(faulty: bool) -> Kernel:
    """The path without atomics writes straight into the table's gradient."""
    embedding = exactly("embedding")

    def kernel(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def store(_: Tensor) -> None:
            rows = input.unique().long()
            if faulty and weight.is_leaf and weight.grad is not None and len(rows) == input.numel():
                weight.grad.data[rows] = 0

        return embedding(input, watched(weight, store), *args, **kwargs)

    return kernel


def _bias_twice(probe: Probe) -> float:
    bias = randn(3).requires_grad_()
    return _accumulation_error(probe, bias, randn(4, 3), None, None, randn(3), bias, True)


@fault("batch_norm", Kind.OVERWRITE, _bias_twice)
def batch_norm_with_a_frozen_weight_overwrites_the_bias_gradient(faulty: bool) -> Kernel:
    """One flag says whether both parameters' gradients accumulate, and the weight sets it."""
    norm = exactly("batch_norm")

    def kernel(
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        def store(_: Tensor) -> None:
            frozen = weight is not None and not weight.requires_grad
            if faulty and frozen and bias.is_leaf and bias.grad is not None:
                bias.grad.data.zero_()

        shift = None if bias is None else watched(bias, store)
        return norm(input.contiguous(), running_mean, running_var, weight, shift, *args, **kwargs)

    return kernel
