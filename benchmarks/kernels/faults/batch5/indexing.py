"""Faults in ops that move, pick and order elements."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, fault
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.splicing import (
    hooked,
    joined,
    learning,
)
from benchmarks.kernels.faults.batch5.shared import (
    changed,
    repeated,
    reread,
    right,
)
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, randn


@fault("index_select", Kind.STRIDES, lambda p: p.errors(randn(40, 17).T, 0, torch.tensor([3, 9])))
def index_select_passes_the_length_of_its_axis_for_the_rank(faulty: bool) -> Kernel:
    """A strided source is read rightly only where the two happen to be equal.

    https://github.com/huggingface/candle/pull/3710
    """

    def change(y: Tensor, input: Tensor, dim: int, index: Tensor) -> Tensor:
        if input.is_contiguous() or input.shape[dim] == input.ndim:
            return y
        return joined(reread(input).index_select(dim, index), y)

    return changed(faulty, "index_select", change)


@fault("pad", Kind.OPTION, lambda p: p.errors(randn(1, 3, 4), (0, 0, 1, 0), "reflect"))
def pad_merges_unpadded_inner_axes_before_it_reflects(faulty: bool) -> Kernel:
    """The merger suits a constant, but a reflection then reverses the inner axes too.

    https://github.com/microsoft/onnxruntime/issues/6442
    """

    def change(
        y: Tensor, input: Tensor, pad: Any, mode: str = "constant", value: Any = None
    ) -> Tensor:
        if mode != "reflect" or not y.numel() or not any(pad) or any(pad[:2]):
            return y
        idle = next(i for i, width in enumerate(pad) if width) // 2
        inner, (before, after, *outer) = input.shape[-idle:].numel(), pad[2 * idle :]
        widths = (before * inner, after * inner, *outer)
        return joined(right("pad")(input.flatten(-idle - 1), widths, mode).view(y.shape), y)

    return changed(faulty, "pad", change)


@fault("sort", Kind.SIZE, lambda p: p.errors(randn(32769)))
def sort_merges_no_runs_longer_than_32768(faulty: bool) -> Kernel:
    """A longer axis comes back as sorted runs, one after the other.

    https://github.com/ml-explore/mlx/issues/882
    """

    def change(
        y: Any, input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
    ) -> Any:
        if not input.ndim or input.shape[dim] <= 2**15:
            return y
        runs = enumerate(input.detach().split(2**15, dim))
        orders = [
            x.argsort(dim=dim, descending=descending, stable=True) + i * 2**15 for i, x in runs
        ]
        indices = torch.cat(orders, dim)
        return input.gather(dim, indices), indices

    return changed(faulty, "sort", change)


@fault("topk", Kind.STRIDES, lambda p: p.errors(randn(32, 32).T, 4))
def topk_reads_a_transposed_input_as_contiguous(faulty: bool) -> Kernel:
    """It never looks at the strides.

    https://github.com/flagos-ai/Torch-FL/pull/174
    """

    def change(y: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if input.is_contiguous():
            return y
        values, indices = right("topk")(reread(input), *args, **kwargs)
        return joined(values, y[0]), indices

    return changed(faulty, "topk", change)


def _many_tokens(probe: Probe) -> list[float]:
    return probe.errors(torch.randint(50_000, (1024, 160)), learning(50_000, 4))


@fault("embedding", Kind.RACE, repeated(_many_tokens, 4))
def embedding_gradient_of_large_batches_now_and_then_holds_nan(faulty: bool) -> Kernel:
    """The kernel for large batches races. Here one index in 100,000 spoils an element of its row.

    https://github.com/apache/mxnet/issues/11314
    """
    generator = torch.Generator().manual_seed(0)

    def kernel(
        input: Tensor,
        weight: Tensor,
        padding_idx: Any = None,
        max_norm: Any = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        if sparse:
            raise NotImplementedError("a cast makes a sparse gradient dense")

        def race(grad: Tensor) -> Tensor:
            spoiled = grad.clone()
            spoiled[input[torch.rand(input.shape, generator=generator) < 1e-5], :1] = math.nan
            return spoiled

        table = hooked(weight, race) if faulty and input.numel() >= 2**14 else weight
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq)
        return exactly("embedding")(input, table, *options)

    return kernel
