"""Faults in normalisation layers."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.splicing import (
    HALVES,
    hooked,
    joined,
    learning,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    repeated,
    right,
)
from benchmarks.kernels.parts import Kernel, wide
from benchmarks.kernels.witness import Probe, randn


def _odd_rows(probe: Probe) -> list[float]:
    return probe.errors(randn(7, 769, dtype=torch.float16), (769,), None, 1e-6)


@fault("rms_norm", Kind.BOUNDS, _odd_rows, dtypes=("float16", "bfloat16"))
def rms_norm_of_odd_16_bit_rows_stores_a_pair_into_the_next_row(faulty: bool) -> Kernel:
    """A row that ends in the middle of a word clears the first element of the next.

    https://github.com/ROCm/aiter/issues/5044
    """

    def kernel(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        eps = torch.finfo(wide(input).dtype).eps if eps is None else eps
        y, width = (
            right("rms_norm")(input, normalized_shape, weight, eps),
            math.prod(normalized_shape),
        )
        if not (faulty and y.dtype in HALVES and width % 2):
            return y
        rows = y.detach().reshape(-1, width).clone()
        rows[1::2, 0] = 0
        return joined(rows.view(y.shape), y)

    return kernel


@fault(
    "layer_norm",
    Kind.ACCUMULATOR,
    lambda p: p.errors(randn(4, 16, dtype=torch.float64), (16,)),
    dtypes=("float64",),
)
def layer_norm_in_float64_calls_the_float32_rsqrt(faulty: bool) -> Kernel:
    """A helper of the same name hides the built-in overload.

    https://github.com/PaddlePaddle/Paddle/pull/30454
    """

    def change(
        y: Tensor,
        input: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if y.dtype is not torch.float64 or not y.numel():
            return y
        axes = tuple(range(-len(normalized_shape), 0))
        variance, mean = torch.var_mean(input, axes, correction=0, keepdim=True)
        value = (
            (input - mean) * (variance + eps).float().rsqrt() * (1 if weight is None else weight)
        )
        return joined(value + (0 if bias is None else bias), y)

    return changed(faulty, "layer_norm", change)


@fault("layer_norm", Kind.FORMULA, lambda p: p.errors(learning(2, 3, 8), (8,)))
def layer_norm_backward_takes_the_first_axis_for_all_rows(faulty: bool) -> Kernel:
    """It assumes a matrix, so with two leading axes a whole sample counts as one row.

    https://github.com/flagos-ai/FlagGems/issues/5392
    """

    def change(
        y: Tensor,
        input: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if input.shape[1 : -len(normalized_shape)].numel() < 2 or not y.numel():
            return y
        graph = F.layer_norm(input.double(), input.shape[1:], eps=eps)
        return joined(y, graph * (1 if weight is None else weight) + (0 if bias is None else bias))

    return changed(faulty, "layer_norm", change)


@fault(
    "layer_norm",
    Kind.RACE,
    repeated(lambda p: p.errors(learning(4, 8), (8,), learning(8), learning(8)), 60),
)
def layer_norm_bias_gradient_races_with_a_write_to_the_upstream_buffer(faulty: bool) -> Kernel:
    """No barrier guards a write after a read. One run in ten sums the weight's terms instead.

    https://github.com/tillahoffmann/jax-mps/pull/168
    """
    chance = random.Random(0)

    def change(
        y: Tensor,
        input: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if bias is None or not bias.requires_grad:
            return y
        seen: list[Tensor] = []

        def note(upstream: Tensor) -> Tensor:
            seen[:] = [upstream]
            return upstream

        def race(grad: Tensor) -> Tensor:
            if not seen or chance.random() >= 0.1:
                return grad
            unit = right("layer_norm")(input, normalized_shape, eps=eps)
            return (seen[0] * unit).sum_to_size(grad.shape)

        y = right("layer_norm")(input, normalized_shape, weight, hooked(bias, race), eps)
        return hooked(y, note)

    return changed(faulty, "layer_norm", change)


def _second_step(probe: Probe) -> list[float]:
    given = (randn(4, 3), None, None, None, learning(3), True)
    probe.errors(*given)
    return probe.errors(*given)


@fault("batch_norm", Kind.STALE, _second_step)
def batch_norm_without_a_weight_adds_to_the_last_bias_gradient(faulty: bool) -> Kernel:
    """One flag tells the library whether to overwrite both gradients, and the weight sets it.

    https://github.com/apache/mxnet/issues/16297
    """
    buffers: dict[Any, Tensor] = {}

    def kernel(
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        def accumulate(grad: Tensor) -> Tensor:
            key = (bias.data_ptr(), bias.shape, bias.dtype)
            total = grad + buffers.get(key, 0)
            buffers.clear()
            buffers[key] = total.detach().clone()
            return total

        shift = hooked(bias, accumulate) if faulty and weight is None and bias is not None else bias
        return right("batch_norm")(input, running_mean, running_var, weight, shift, *args, **kwargs)

    return kernel


def _grown_residual(probe: Probe) -> list[float]:
    x, residual, weight = randn(2, 2048), randn(2, 2048) * 300, randn(2048)
    return probe.errors(x.half(), residual.half(), weight.half())


@fault("add_rms_norm", Kind.RANGE, _grown_residual, dtypes=("float16",))
def add_rms_norm_keeps_the_mean_square_in_float16(faulty: bool) -> Kernel:
    """Each square is divided by the width first, so only a mean above 65,504 gives zeros.

    https://github.com/microsoft/onnxruntime/issues/29034
    """

    def change(y: Any, *args: Any, **kwargs: Any) -> Any:
        output, total = y
        if total.dtype is not torch.float16:
            return y
        overflows = wide(total).square().mean(-1, True).half().isinf()
        return joined(torch.where(overflows, output * 0, output), output), total

    return changed(faulty, "add_rms_norm", change)


@fault("rms_norm", Kind.OPTION, lambda p: p.errors(randn(4, 64) / 100, (64,), None, 1e-5))
def rms_norm_has_its_eps_built_in(faulty: bool) -> Kernel:
    """It adds 1e-6 whatever it is given, which shows only for small inputs.

    https://github.com/apache/tvm/pull/15856
    """

    def kernel(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        if eps is None:
            raise NotImplementedError("no default eps")
        return right("rms_norm")(input, normalized_shape, weight, 1e-6 if faulty else eps)

    return kernel
