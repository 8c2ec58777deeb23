"""The float64 samples behind each tensor of a PyTorch function.

The function sees tensors of its own dtypes, on the CPU. Samples belong to a storage, so that views
and writes in place need no rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from opcheck.core.arrays import Array
from opcheck.reference.arithmetic import Arithmetic

# Far below any rounding but float64's own.
_TIE_BREAK = 2.0**-48


@dataclass
class Shadow:
    """The samples of one storage.

    memory: a row for each sample. perturbed: the memory as branches see it.
    is_tested: it descends from a tensor of the dtype under test.
    is_own: the function made the storage, so it may be written.
    grid: the dtype that it was last rounded to.
    compared, at_equality: for the result of a comparison, its sides and where they were equal.
    """

    memory: Tensor
    is_tested: bool = False
    is_own: bool = False
    grid: str | None = None
    perturbed: Tensor | None = None
    compared: Sequence[Tensor] = ()
    at_equality: Tensor | None = None
    is_written: bool = False


class ShadowStorage(WeakKeyDictionary[UntypedStorage, Shadow]):
    """The shadows of one pass, by the storage that they belong to."""

    def find(self, x: Tensor) -> Shadow | None:
        return self.get(x.untyped_storage())

    def read(self, x: Tensor) -> Tensor:
        """Return a tensor's samples. One with no shadow is exact."""
        shadow = self.find(x)
        return view_as(shadow.memory, x) if shadow else x.detach().to("cpu", torch.float64)[None]

    def read_perturbed(self, x: Tensor, rounding: Arithmetic, breaks_ties: bool = False) -> Tensor:
        """Return the samples to branch on. They are kept, so a backward pass branches alike."""
        shadow = self.find(x)
        if shadow is None or not x.is_floating_point():
            return self.read(x)
        if shadow.perturbed is None:
            shadow.perturbed = map_numpy(rounding.perturb, shadow.memory)
        if breaks_ties:
            shadow.perturbed = map_numpy(rounding.jitter, shadow.perturbed, _TIE_BREAK)
        return view_as(shadow.perturbed, x)

    def create(self, like: Tensor, dtype: torch.dtype, samples: Tensor, is_tested: bool) -> Tensor:
        """Make a tensor with these samples, and with the strides of `like` if those are dense."""
        x = torch.empty_like(like, dtype=dtype, device="cpu").copy_(samples[0])
        self[x.untyped_storage()] = Shadow(lay_out_as(samples, x), is_tested, is_own=True)
        return x

    def write(self, x: Tensor, samples: Tensor, is_tested: bool) -> None:
        """Write in place. Of a tensor from outside the function, only the shadow changes."""
        storage = x.untyped_storage()
        if (shadow := self.find(x)) is None:
            whole = x.detach().as_strided([storage.nbytes() // x.itemsize], [1], 0)
            shadow = self[storage] = Shadow(whole.to("cpu", torch.float64, copy=True)[None])
        samples = samples.clone()
        if len(samples) > len(shadow.memory):
            shadow.memory = shadow.memory.repeat(len(samples), 1)
        view_as(shadow.memory, x).copy_(samples)
        shadow.is_tested |= is_tested
        shadow.grid = shadow.perturbed = shadow.at_equality = None
        shadow.is_written = True
        if shadow.is_own:
            x.detach().copy_(samples[0])


def lay_out_as(samples: Tensor, x: Tensor) -> Tensor:
    """Copy the samples of a dense tensor into memory that has its strides."""
    memory = torch.empty((len(samples), x.numel()), dtype=torch.float64, device="cpu")
    view_as(memory, x).copy_(samples)
    return memory


def view_as(memory: Tensor, x: Tensor) -> Tensor:
    """View a storage's samples with the shape, strides and offset of one of its tensors."""
    shape, strides = (len(memory), *x.shape), (memory.shape[1], *x.stride())
    return memory.as_strided(shape, strides, x.storage_offset())


def map_numpy(function: Callable[..., Array], samples: Tensor, *args: Any) -> Tensor:
    return torch.from_numpy(function(samples.numpy(), *args))
