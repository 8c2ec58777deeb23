"""The samples behind each tensor of a PyTorch function.

The function sees tensors of its own dtypes, on the CPU, wherever the samples lie. So it makes the
same ATen calls for every device. Samples belong to a storage, so that views and writes in place
need no rules. A storage's samples are real: a complex element takes two of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from opcheck.core.arrays import Array
from opcheck.core.torch.array import TorchDevice, to_tensor, wrap
from opcheck.reference.arithmetic import Arithmetic, NeedsFloat64
from opcheck.reference.frontends.aten.slice_memory import Region, SampleMemory, Write
from opcheck.reference.quantising import Coding

# Far below any rounding but float64's own.
_TIE_BREAK = 2.0**-48
# A few functions, such as torch.tensor, read a tensor's memory unseen. In a large case, only
# tensors up to this size hold their values: the memory of the others is never touched.
_MAX_FILLED = 2**12
# Two float4 codes in each element. PyTorch casts nothing to or from it, so its samples are bytes.
PAIRS = torch.float4_e2m1fn_x2


@dataclass
class Shadow:
    """The samples of one storage.

    memory: a row for each sample. perturbed: the memory as branches see it.
    jittered: the last `perturbed` whose ties were broken.
    is_tested: it descends from a tensor of the dtype under test.
    is_own: the function made the storage, so it may be written.
    grid: the dtype that it was last rounded to.
    is_picked: its `perturbed` came from the call that picked its values, or is off its kinks.
    compared, at_equality: for the result of a comparison, its sides and where they were equal.
    slices: how many have been taken of its tensors.
    is_wide: the function computed it in 32 bits or more, in every step from its inputs.
    has_wide_source: a tensor went into it that does not descend from the dtype under test.
    is_position: it holds angles or coordinates.
    is_whole: it descends from values that were made whole, and has not been rounded since.
    coding: if it holds quantised values, how. made_by: the name of the call that made it.
    scale_error: for a gradient, an error that only the gradient of a scale is to get from it.
    """

    memory: SampleMemory
    is_tested: bool = False
    is_own: bool = False
    grid: str | None = None
    perturbed: Tensor | None = None
    jittered: Tensor | None = None
    is_picked: bool = False
    compared: Sequence[Tensor] = ()
    at_equality: Tensor | None = None
    is_written: bool = False
    slices: int = 0
    is_wide: bool = False
    has_wide_source: bool = False
    is_position: bool = False
    is_whole: bool = False
    coding: Coding | None = None
    made_by: str = ""
    scale_error: Tensor | None = None


class ShadowStorage(WeakKeyDictionary[UntypedStorage, Shadow]):
    """The shadows of one pass, by the storage that they belong to.

    device: where a large case's samples lie. dtype: that of the samples of floats.
    has_loop: the function steps through a tensor. created: the elements of all tensors so far.
    has_free_signs: the noise samples have vectors whose signs were chosen at random.
    float8_products: by the number of an autograd node, its scaled float8 operands.
    """

    def __init__(
        self, device: TorchDevice | None = None, dtype: torch.dtype = torch.float64
    ) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype
        self.place = device.device if device else torch.device("cpu")
        self.has_loop, self.has_free_signs, self.created = False, False, 0
        self.float8_products: dict[int, Sequence[Tensor]] = {}

    def find(self, x: Tensor) -> Shadow | None:
        return self.get(x.untyped_storage())

    def count_elements(self) -> int:
        """Return how many elements the live tensors have. Those that share samples count once."""
        return sum(dict(shadow.memory.allocation for shadow in self.values()).values())

    def choose_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of the samples of a tensor that has this dtype."""
        if dtype.is_floating_point:
            return self.dtype
        if dtype.is_complex:
            return self.dtype.to_complex()
        return torch.bool if self.device and dtype is torch.bool else torch.float64

    def to_array(self, samples: Tensor) -> Array:
        return wrap(samples) if self.device else samples.numpy()

    def from_array(self, samples: Array) -> Tensor:
        return to_tensor(samples).to(self.place)

    def apply(self, function: Callable[..., Array], samples: Tensor, *args: Any) -> Tensor:
        """Call a function of the rounding model, which takes and returns arrays."""
        return self.from_array(function(self.to_array(samples), *args))

    def read(self, x: Tensor) -> Tensor:
        """Return a tensor's samples. One with no shadow is exact."""
        if shadow := self.find(x):
            return view_as(shadow.memory.read(), x)
        self._require_width(x.dtype)
        values = _view_pairs_as_bytes(x).resolve_conj().resolve_neg()
        return values.to(self.place).to(self.choose_dtype(x.dtype))[None]

    def read_lasting(self, x: Tensor) -> Tensor:
        """Return a tensor's samples in memory that no later write changes."""
        samples, shadow = self.read(x), self.find(x)
        return samples.clone() if shadow and shadow.memory.may_change else samples

    def read_perturbed(self, x: Tensor, rounding: Arithmetic, breaks_ties: bool = False) -> Tensor:
        """Return the samples to branch on. They are kept, so a backward pass branches alike."""
        shadow = self.find(x)
        if shadow is None or not x.is_floating_point():
            return self.read(x)
        if shadow.perturbed is None:
            rows = shadow.memory.read()
            # A flipped code comes from noise that was amplified already.
            holds_codes = x.itemsize == 1 or (shadow.coding and not shadow.coding.is_scaled)
            shadow.perturbed = rows if holds_codes else self.apply(rounding.perturb, rows)
            if self.has_free_signs:  # the other sign is no error to be amplified
                shadow.perturbed = torch.where(rows * rows[:1] < 0, rows, shadow.perturbed)
        # Only once, or an earlier maximum would no longer equal the element that it picked.
        if breaks_ties and shadow.perturbed is not shadow.jittered:
            shadow.perturbed = self.apply(rounding.jitter, shadow.perturbed, _TIE_BREAK)
            shadow.jittered = shadow.perturbed
        return view_as(shadow.perturbed, x)

    def pass_on_sides(self, source: Tensor, copy: Tensor) -> Tensor:
        """Let a large case's copy lie on the same sides of its kinks as its source. Return it."""
        shadow, is_whole = self.find(source), copy.nbytes == copy.untyped_storage().nbytes()
        if self.device and shadow and shadow.is_picked and is_whole and source.shape == copy.shape:
            assert shadow.perturbed is not None
            own = self[copy.untyped_storage()]
            own.perturbed, own.is_picked = lay_out_as(view_as(shadow.perturbed, source), copy), True
        return copy

    def create(self, like: Tensor, dtype: torch.dtype, samples: Tensor, is_tested: bool) -> Tensor:
        """Make a tensor with the strides of `like`, if those are dense. It may share `samples`."""
        if not is_tested:
            self._require_width(dtype)
        if like.is_meta:  # it is dense, and `empty_like` would run in Python
            x = torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="cpu")
        else:
            x = torch.empty_like(like, dtype=dtype, device="cpu")
        self.created += x.numel()
        self.fill(x, samples)
        memory = lay_out_as(samples.to(self.choose_dtype(dtype)), x)
        self[x.untyped_storage()] = Shadow(SampleMemory(memory), is_tested, is_own=True)
        return x

    def fill(self, x: Tensor, samples: Tensor) -> Tensor:
        """Put the exact values in a tensor's own memory, unless it is large. Return the tensor."""
        if self._is_filled(x):
            _view_pairs_as_bytes(x).copy_(samples[0])
        return x

    def reread(self, x: Tensor) -> None:
        """Take a new tensor's samples from its own memory, unless it is large."""
        if (shadow := self.find(x)) and self._is_filled(x) and not shadow.is_written:
            samples = _view_pairs_as_bytes(x).to(self.place).to(self.choose_dtype(x.dtype))[None]
            shadow.memory = SampleMemory(lay_out_as(samples.clone(), x))

    def attach_zeros(self, x: Tensor, like: Tensor) -> Tensor:
        """Make a new tensor hold zeros that descend from `like`, and return it."""
        zeros = torch.zeros((), dtype=self.dtype, device=self.place).expand(1, x.numel())
        is_tested = self[like.untyped_storage()].is_tested
        self[x.untyped_storage()] = Shadow(SampleMemory(zeros, True), is_tested, is_own=True)
        return x.zero_() if self._is_filled(x) else x

    def attach_copy(self, x: Tensor, source: Tensor) -> None:
        """Make a new tensor a copy of one with the same strides. Both fill their storages."""
        shadow = self[source.untyped_storage()]
        self[x.untyped_storage()] = Shadow(shadow.memory.copy(), shadow.is_tested, is_own=True)
        if self._is_filled(x):
            x.detach().copy_(source)

    def write(self, x: Tensor, samples: Tensor, is_tested: bool) -> None:
        """Write lasting samples. Of a tensor from outside the function, only the shadow changes."""
        storage = x.untyped_storage()
        if (shadow := self.find(x)) is None:
            whole = x.detach().as_strided([storage.nbytes() // x.itemsize], [1], 0)
            rows = _to_memory(self.read(whole), whole).flatten(1)
            shadow = self[storage] = Shadow(SampleMemory(rows))
        shadow.memory.write(Write(Region.locate(x), _to_memory(samples, x)))
        shadow.is_tested |= is_tested
        shadow.grid = shadow.perturbed = shadow.at_equality = shadow.scale_error = None
        shadow.is_written, shadow.is_picked = True, False
        shadow.is_wide = shadow.is_position = shadow.is_whole = False
        shadow.coding = None if x.is_floating_point() else shadow.coding
        if shadow.is_own:
            self.fill(x, samples)

    def _is_filled(self, x: Tensor) -> bool:
        return not self.device or x.untyped_storage().nbytes() <= _MAX_FILLED * x.itemsize

    def _require_width(self, dtype: torch.dtype) -> None:
        if dtype in (torch.float64, torch.complex128) and self.dtype is not torch.float64:
            raise NeedsFloat64


def _view_pairs_as_bytes(x: Tensor) -> Tensor:
    return x.detach().view(torch.uint8) if x.dtype is PAIRS else x.detach()


def lay_out_as(samples: Tensor, x: Tensor) -> Tensor:
    """Return the samples of a dense tensor in memory with its strides, copying only if need be."""
    if x.is_complex():
        memory = samples.real.new_empty(len(samples), 2 * x.numel())
        Region.locate(x).view(memory).copy_(_to_memory(samples, x))
        return memory
    shape, strides = (len(samples), x.numel()), (x.numel(), *x.stride())
    pairs = zip(samples.shape, samples.stride(), strides, strict=False)
    if samples.shape[1:] == x.shape and all(n == 1 or own == due for n, own, due in pairs):
        return samples.as_strided(shape, (x.numel(), 1))
    memory = samples.new_empty(shape)
    view_as(memory, x).copy_(samples)
    return memory


def view_as(memory: Tensor, x: Tensor) -> Tensor:
    """View a storage's samples with the shape, strides and offset of one of its tensors."""
    samples = Region.locate(x).view(memory)
    if x.is_complex():  # a copy, since a row may start at an odd offset
        real, imaginary = samples.unbind(-1)
        samples = torch.complex(real, -imaginary if x.is_conj() else imaginary)
    return -samples if x.is_neg() else samples


def _to_memory(samples: Tensor, x: Tensor) -> Tensor:
    """Return a tensor's samples as its storage holds them. PyTorch conjugates lazily."""
    samples = -samples if x.is_neg() else samples
    if not x.is_complex():
        return samples
    return torch.view_as_real((samples.conj() if x.is_conj() else samples).resolve_conj())
