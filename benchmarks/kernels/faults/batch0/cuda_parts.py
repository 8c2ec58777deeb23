"""Launches the float32 kernels of cuda_parts.cu. Only a launch needs CuPy and a GPU."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.faults.batch0.parts import (
    as_rows,
    custom,
    differentiable,
)
from benchmarks.kernels.mutation import WholeSource
from benchmarks.kernels.parts import Kernel
from opcheck.backends.cupy import device

# As in cuda_parts.cu.
NONE, WHOLE_VECTORS, SKIP_ZEROS, INPUT_AS_SCRATCH, ONE_TOO_MANY, NO_BARRIER = range(6)
_BLOCK = 256


@cache
def _function(name: str) -> Any:
    """CuPy's own compiler would flush subnormal numbers to zero."""
    source = WholeSource("", name, Path(__file__).with_suffix(".cu").read_text())
    return device._load_function(source, False)


def launch(name: str, threads: int, *arguments: Tensor | int, stream: Any = None) -> None:
    import cupy

    values = tuple(np.int64(a.data_ptr() if isinstance(a, Tensor) else a) for a in arguments)
    if threads:
        with cupy.cuda.Stream.from_external(stream or torch.cuda.current_stream()):
            _function(name)((-(-threads // _BLOCK),), (_BLOCK,), values)


def dense(x: Tensor) -> Tensor:
    if x.dtype is not torch.float32:
        raise NotImplementedError("float32 only")
    return x.contiguous()


def negated(x: Tensor, y: Tensor | None = None, stream: Any = None) -> Tensor:
    x = dense(x)
    y = torch.empty_like(x) if y is None else y
    launch("scale", x.numel(), x, y, x.numel(), -1, stream=stream)
    return y


def relu(fault: int) -> Kernel:
    def kernel(x: Tensor) -> Tensor:
        y = torch.empty_like(x := dense(x))
        launch("relu", x.numel(), x, y, x.numel(), fault)
        return y

    return differentiable("relu", kernel)


def reduction(op: str, of_rows: Callable[[Tensor], Tensor]) -> Kernel:
    return differentiable(op, lambda x, dim=None, keepdim=False: as_rows(x, dim, keepdim, of_rows))


def summed(
    atomic: bool = False, fault: int = NONE, start: Callable[[Tensor], Tensor] | None = None
) -> Kernel:
    def row_sum(rows: Tensor) -> Tensor:
        y = (start or torch.zeros_like)(rows.new_empty(len(rows)))
        if atomic:
            launch("atomic_row_sum", rows.numel(), dense(rows), y, *rows.shape)
        else:
            launch("tree_row_sum", len(rows) * _BLOCK, dense(rows), y, rows.shape[1], fault)
        return y

    return reduction("sum", row_sum)


@cache
def _captured(shape: torch.Size, purpose: object) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(shape, device="cuda")
    y = negated(x)
    with torch.cuda.graph(graph):
        negated(x, y)
    return graph, x, y


def replayed(x: Tensor, purpose: object, escapes: bool = False, is_new: bool = True) -> Tensor:
    if not x.numel():
        return negated(x)
    graph, static_input, static_output = _captured(x.shape, purpose)
    if is_new:
        static_input.copy_(dense(x))
    graph.replay()
    return static_output.detach() if escapes else static_output.clone()


def dropout(seed: Callable[[], int]) -> Kernel:
    def kernel(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        if not (training and 0 < p < 1):
            return F.dropout(x, p, training)
        own = seed()

        def masked(ctx: Any, values: Tensor) -> Tensor:
            y = torch.empty_like(values := dense(values))
            launch("dropout", y.numel(), values, y, y.numel(), int(p * 2**53), own)
            return y

        return custom(masked, masked)(x)

    return kernel
