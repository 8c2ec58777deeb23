"""What all hard inputs of `compare` share: a user's call, and how its tensors are changed."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FORM, CallForm
from opcheck.api.torch.compared import TorchReference, Tried, ran_out_of_memory
from opcheck.api.torch.dry_runs import DryRun
from opcheck.api.torch.hard_values import (
    FLOAT8,
    sort_tensors,
)
from opcheck.api.torch.indices import CUSTOM, is_index, read_values
from opcheck.cases.data import scale_to
from opcheck.cases.given import find_scales
from opcheck.core.arrays import LARGE_ELEMENTS, Array, to_host
from opcheck.core.case import Arguments
from opcheck.core.dtypes import FORMATS
from opcheck.core.operand import Operand
from opcheck.core.torch.array import wrap

# Each technique is tried on this many tensors or pairs, the largest first.
MAX_TARGETS = 3

Change = Callable[[Tensor], Tensor]


class Technique(NamedTuple):
    """One value of a hard option. `make` takes the dtype under test and the arguments so far.

    is_rare: it is tried from `standard` on. The other flags are those of `HardOption`.
    """

    make: Callable[[str, Arguments], Tried | None]
    words: str
    is_long: bool = False
    is_refusable: bool = False
    is_rare: bool = False
    is_due: bool = False
    is_costly: bool = False


Techniques = Iterator[tuple[Any, Technique]]


class GivenCall:
    """A user's call, with its tensors sorted by the changes that they can take.

    gradients: they are part of the answer. seen: the names of the reference's ATen calls.
    outs: floats that are only written. free: those that may take any values, largest first.
    zeroable: those that may take zeros. is_unsigned: none of them has both signs.
    """

    def __init__(self, reference: TorchReference, form: CallForm, gradients: bool) -> None:
        self.reference, self.form, self.gradients = reference, form, gradients
        self.tensors = {name: x for name, x in reference.tensors.items() if not x.is_captured}
        self.floats = [
            n for n, x in self.tensors.items() if (x.is_float or x.dtype in FLOAT8) and x.size
        ]
        self.seen, self.calls = " ".join(reference.first_run.seen), reference.first_run.seen.total()
        if self.runs(CUSTOM):  # its other floats may hold indices, as a RoI's do
            self.floats = sorted(self.floats, key=lambda name: -self.tensors[name].size)[:1]
        self.outs = list(filter(self._is_only_written, self.floats))
        read = (name for name in self.floats if name not in self.outs)
        values = {name: read_floats(self.tensors[name]) for name in read}
        free, self.zeroable, self.is_unsigned = sort_tensors(values)
        self.scales = find_scales(self.tensors)
        self.free = [name for name in free if name not in self.scales]

    def runs(self, pattern: str) -> bool:
        """True if one of the reference's ATen calls matches the regular expression."""
        return bool(re.search(pattern, self.seen))

    def is_index(self, name: str) -> bool:
        return is_index(self.tensors[name])

    def get_form(self, arguments: Arguments) -> CallForm:
        form: CallForm = arguments.get(FORM, self.form)
        return form

    def change(
        self,
        changes: Mapping[str, Change],
        dtype: str,
        arguments: Arguments,
        masked_shape: object = None,
    ) -> Tried | None:
        """Change some values, if they then differ and the answer stays defined."""
        changed = apply_changes(changes, arguments)
        if all(torch.equal(read_floats(changed[n]), read_floats(arguments[n])) for n in changes):
            return None
        return self.try_call(dtype, changed, masked_shape)

    def try_call(
        self, dtype: str, arguments: Arguments, masked_shape: object = None
    ) -> Tried | None:
        run = self.reference.evaluate(arguments, dtype)
        return (arguments, run) if self.is_defined(run, arguments, masked_shape) else None

    def is_defined(self, run: DryRun, arguments: Arguments, masked_shape: object = None) -> bool:
        """True if each result is finite in its dtype, or -inf as that of a masked log-softmax."""
        for key, y in run.values.items():
            form = FORMATS.get(run.dtypes[key] if isinstance(key, int) else arguments[key].dtype)
            may_mask = y.shape == masked_shape or not self.reference.first_run.fits
            fits = y.abs() <= (form.largest if form else torch.inf)
            if not (fits | (y == -torch.inf) if may_mask else fits).all():
                return False
        return True

    def _is_only_written(self, name: str) -> bool:
        """True for an `out` argument, whose values may be those of `torch.empty`."""
        reference, dtype = self.reference, self.reference.dtype
        if not self.tensors[name].updated:
            return False
        changes = {name: partial(torch.full_like, fill_value=torch.nan)}
        return bool(attempt(self.change, changes, dtype, reference.make_arguments(dtype, {})))


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Return the function's result, or None if the reference refuses what it is given there."""
    try:
        return function(*args)
    except Exception as error:
        if ran_out_of_memory(error):
            raise
        return None


def apply_changes(changes: Mapping[str, Change], arguments: Arguments) -> Arguments:
    def prepare(change: Change, operand: Operand, *_: object) -> Array:
        x = read_values(operand)
        wide = x.float() if x.is_floating_point() and x.itemsize < 4 else x
        values = scale_to(wrap(change(wide)), str(operand.dtype))
        return values if values.size > LARGE_ELEMENTS else to_host(values)

    return arguments | {
        name: replace(arguments[name], prepare=partial(prepare, change, arguments[name]))
        for name, change in changes.items()
    }


def read_floats(operand: Operand) -> Tensor:
    """Return an operand's values. PyTorch computes little in float8, so those are widened."""
    x = read_values(operand)
    return x.bfloat16() if operand.dtype in FLOAT8 else x


def is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def have_same_values(a: Mapping[Any, Tensor], b: Mapping[Any, Tensor]) -> bool:
    return a.keys() == b.keys() and all(is_same(a[key], b[key].to(a[key])) for key in a)


def set_values(operand: Operand, x: Tensor) -> Operand:
    """Return a contiguous operand with these values, which may have another shape."""
    values = to_host(wrap(x.contiguous()))
    return replace(operand, shape=tuple(x.shape), geometry=None, prepare=lambda *_: values)
