"""Right kernels, misread tensors and witnesses that this batch's faults share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Witness
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.splicing import spliced
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.witness import Probe, distance, tensors_in
from opcheck.backends.torch.kernels import KERNELS


def right(op: str) -> Kernel:
    """The op on contiguous operands in float64, rounded once."""

    def dense(x: Any) -> Any:
        return x.contiguous() if isinstance(x, Tensor) and x.ndim > 1 else x

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return KERNELS[op](*map(dense, args), **{name: dense(x) for name, x in kwargs.items()})

    return exactly(kernel)


def changed(faulty: bool, op: str, change: Kernel) -> Kernel:
    return spliced(faulty, right(op), change)


def reread(x: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    """What lies in the tensor's storage at other strides, by default at contiguous ones."""
    if not x.numel():
        return x.detach()
    stored = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    places = torch.tensor(x.storage_offset())
    for size, stride in zip(x.shape, strides or torch.empty(x.shape).stride(), strict=True):
        places = places[..., None] + torch.arange(size) * stride
    return stored[places % len(stored)]


def reverse_axes(x: Tensor) -> Tensor:
    return x.permute(tuple(reversed(range(x.ndim))))


def is_column_major(x: Tensor) -> bool:
    return reverse_axes(x).is_contiguous() and not x.is_contiguous()


def list_axes(x: Tensor, dim: Any) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted(axis % max(x.ndim, 1) for axis in named)


def as_stored(probe: Probe, *args: Any, **kwargs: Any) -> list[float]:
    """Errors against PyTorch on the operands as they are, for types that float64 cannot replace."""
    got, wanted = (tensors_in(f(*args, **kwargs)) for f in (probe.kernel, KERNELS[probe.op]))
    return [distance(*pair) for pair in zip(got, wanted, strict=True)]


def repeated(witness: Witness, times: int) -> Witness:
    """The largest errors of several runs."""
    return lambda probe: torch.tensor([witness(probe) for _ in range(times)]).amax(0).tolist()
