"""The float64 lanes behind each tensor of a PyTorch function.

The function sees tensors of its own dtypes, on the CPU. Lanes belong to a storage, so that views
and writes in place need no rules.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from opcheck.reference.arithmetic import Arithmetic

# Far below any rounding but float64's own.
_TIE_BREAK = 2.0**-48


@dataclass
class Shadow:
    """memory: a row for each lane. is_own: the function made it, so it may be written.

    is_tested: it descends from a tensor of the dtype under test.
    grid: the type that it was last rounded to. strayed: its memory as branches see it.
    """

    memory: Tensor
    is_tested: bool = False
    is_own: bool = False
    grid: str | None = None
    strayed: Tensor | None = None
    is_written: bool = False


class ShadowStorage:
    def __init__(self) -> None:
        self._of: WeakKeyDictionary[UntypedStorage, Shadow] = WeakKeyDictionary()

    def find(self, x: Tensor) -> Shadow | None:
        return self._of.get(x.untyped_storage())

    def samples(self, x: Tensor) -> Tensor:
        """A tensor with no shadow is exact."""
        shadow = self.find(x)
        return _viewed(shadow.memory, x) if shadow else x.detach().to("cpu", torch.float64)[None]

    def strayed(self, x: Tensor, rules: Arithmetic, breaks_ties: bool) -> Tensor:
        """It is kept, so that a backward pass branches as the forward pass did."""
        shadow = self.find(x)
        if shadow is None or not x.is_floating_point():
            return self.samples(x)
        if shadow.strayed is None:
            shadow.strayed = torch.from_numpy(rules.perturb(shadow.memory.numpy()))
        if breaks_ties:
            shadow.strayed = torch.from_numpy(rules.jitter(shadow.strayed.numpy(), _TIE_BREAK))
        return _viewed(shadow.strayed, x)

    def made(self, like: Tensor, dtype: torch.dtype, samples: Tensor, is_tested: bool) -> Tensor:
        """A new tensor, with the strides of `like` if those are dense."""
        x = torch.empty_like(like, dtype=dtype, device="cpu").copy_(samples[0])
        self._of[x.untyped_storage()] = Shadow(laid_like(x, samples), is_tested, is_own=True)
        return x

    def write(self, x: Tensor, samples: Tensor, is_tested: bool) -> None:
        """A tensor from outside the function stays as it is: only its shadow changes."""
        storage = x.untyped_storage()
        if (shadow := self.find(x)) is None:
            whole = x.detach().as_strided([storage.nbytes() // x.itemsize], [1], 0)
            shadow = self._of[storage] = Shadow(whole.to("cpu", torch.float64, copy=True)[None])
        samples = samples.clone()
        if len(samples) > len(shadow.memory):
            shadow.memory = shadow.memory.repeat(len(samples), 1)
        _viewed(shadow.memory, x).copy_(samples)
        shadow.is_tested |= is_tested
        shadow.grid, shadow.strayed, shadow.is_written = None, None, True
        if shadow.is_own:
            x.detach().copy_(samples[0])


def laid_like(x: Tensor, samples: Tensor) -> Tensor:
    """Memory for the lanes of a dense tensor."""
    memory = torch.empty((len(samples), x.numel()), dtype=torch.float64, device="cpu")
    _viewed(memory, x).copy_(samples)
    return memory


def _viewed(memory: Tensor, x: Tensor) -> Tensor:
    shape, strides = (len(memory), *x.shape), (memory.shape[1], *x.stride())
    return memory.as_strided(shape, strides, x.storage_offset())
