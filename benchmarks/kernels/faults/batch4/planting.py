"""A fault as a change to the result of a sound kernel, which is its twin and vets every call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Fault, Kind, Witness
from benchmarks.kernels.faults.batch1.plumbing import exactly
from benchmarks.kernels.faults.batch1.splicing import joined, spliced
from benchmarks.kernels.natives import TORCH_FUNCTIONS
from benchmarks.kernels.parts import Kernel
from opcheck.backends.binding import invoke
from opcheck.backends.torch.kernels import KERNELS
from opcheck.reference.ops import OPS

HALVES = ("float16", "bfloat16")


class Arguments:
    """A call's arguments as attributes, with their defaults."""

    def __init__(self, op: str, sound: Kernel, args: Any, kwargs: Any) -> None:
        self._signature, self._sound = OPS[op].spec.signature, sound
        self._given = self._signature.bind(*args, **kwargs).arguments

    def __getattr__(self, name: str) -> Any:
        return self._given.get(name, self._signature.parameters[name].default)

    def rerun(self, **changes: Any) -> Any:
        """The sound result for other arguments."""
        arguments = self._signature.bind(**self._given | changes).arguments
        return invoke(self._sound, self._signature, arguments)


# From the sound result and the arguments: the faulty result, or None where the fault sleeps.
Change = Callable[[Any, Arguments], Any]


def planted(
    op: str, kind: Kind, witness: Witness, sound: Kernel | None = None, **details: Any
) -> Callable[[Change], Fault]:
    right = sound or (exactly(op) if op in TORCH_FUNCTIONS else KERNELS[op])

    def plant(change: Change) -> Fault:
        def changed(y: Any, *args: Any, **kwargs: Any) -> Any:
            wrong = change(y, Arguments(op, right, args, kwargs))
            return y if wrong is None else wrong

        return Fault(op, kind, lambda faulty: spliced(faulty, right, changed), witness, **details)

    return plant


def read_with(x: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor read with other strides. Zeros lie beyond its storage."""
    memory = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    offsets = torch.tensor(x.storage_offset())
    for length, stride in zip(x.shape, strides, strict=True):
        offsets = offsets[..., None] + torch.arange(length) * stride
    return joined(memory[offsets.clamp(max=len(memory) - 1)].where(offsets < len(memory), 0), x)


def first_changed(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """For an op that returns one tensor or several."""
    return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)


def is_power_of_two(n: int) -> bool:
    return n & (n - 1) == 0


def bounds(*ends: int) -> Tensor:
    return torch.tensor([0, *ends], dtype=torch.int32)
