"""Hard inputs for a user's masks, indices and offsets."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

from opcheck.api.torch.changes import (
    MAX_TARGETS,
    GivenCall,
    Technique,
    Techniques,
    apply_changes,
    attempt,
    have_same_values,
)
from opcheck.api.torch.compared import Tried
from opcheck.api.torch.indices import TRUSTS_INDICES, list_extents, read_values
from opcheck.api.torch.segments import empty_one_segment
from opcheck.core.case import Arguments, find_leaves
from opcheck.core.operand import Operand

_SENTINELS = (-1, -100)


def list_hard_indices(call: GivenCall) -> Techniques:
    tensors = call.tensors
    masks = [name for name, x in tensors.items() if x.dtype == "bool" and x.ndim]
    for name, value in product(masks[:MAX_TARGETS], (False, True)):
        make = partial(call.change, {name: partial(_fill_leading_block, value)})
        words = f"rows of {name} begin with a block of {value}"
        yield f"leading_{value}.{name}".lower(), Technique(make, words, is_long=True)
        make = partial(call.change, {name: partial(torch.full_like, fill_value=value)})
        words = f"all of {name} is {value}"
        yield f"all_{value}.{name}".lower(), Technique(make, words, is_refusable=True, is_rare=True)
    indices = [] if call.runs(TRUSTS_INDICES) else list(filter(call.is_index, tensors))
    for name in indices[:MAX_TARGETS]:
        words = f"{name} holds a negative index that the reference takes as a sentinel"
        make = partial(_plant_sentinels, call, name)
        yield f"sentinels.{name}", Technique(make, words, is_refusable=True)
        words = f"{name} is shifted up to the largest index that the reference takes"
        yield f"largest.{name}", Technique(partial(_shift_up, call, name), words, is_long=True)
        words = f"most rows of {name} are the same"
        yield f"repeated.{name}", Technique(partial(_repeat, call, name), words, True, True, True)
    for name in call.reference.index_rules.list_offsets()[:MAX_TARGETS]:
        words = f"one of the sequences or groups that {name} bounds is empty"
        make = partial(_empty_segment, call, name)
        yield f"empty.{name}", Technique(make, words, is_refusable=True, is_due=True)


def _repeat(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    """Pile indices up, if the user's have repeats. A row's own stay distinct if they were."""

    def pile_up(x: Tensor) -> Tensor:
        y = x.clone()
        y[len(y) // 4 :] = y[-1].clone()
        return y

    rules, values = call.reference.index_rules, read_values(arguments[name])
    if not values.ndim or not rules.may_repeat(name):
        return None
    # Lengths may belong to the rows of a table, and indices to the lengths of their rows.
    others = (x for key, x in call.tensors.items() if key != name and call.is_index(key))
    if any(x.shape[:1] == call.tensors[name].shape[:1] for x in others):
        return None
    return call.change({name: pile_up}, dtype, arguments)


def _plant_sentinels(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    """Plant the first negative number that the reference takes, if it is special there."""
    values = read_values(arguments[name])
    if values.min() < 0 or call.reference.index_rules.has_structure(name):
        return None

    def plant(value: int) -> Tried | None:
        changed = apply_changes({name: partial(_plant, value)}, arguments)
        run = attempt(call.reference.evaluate, changed, dtype)
        return (changed, run) if run and call.is_defined(run, changed) else None

    for sentinel in _SENTINELS:
        if tried := plant(sentinel):
            # A length of -1 acts as 0 does. A position, or an index from the end, is unlike -2.
            own, zero, lower = tried[1].values, plant(0), plant(sentinel - 1)
            is_length = zero and have_same_values(own, zero[1].values)
            is_number = lower and not have_same_values(own, lower[1].values)
            return None if is_length or is_number else tried
    return None


def _shift_up(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    """Shift indices to the end of the axis that the reference holds them to."""
    most = int(read_values(arguments[name]).max())
    if most < 0 or call.reference.index_rules.has_structure(name):
        return None

    def shift(last: int) -> Tried | None:
        return call.change({name: lambda x: x.where(x < 0, x + (last - most))}, dtype, arguments)

    extents = list_extents(x.shape for _, x in find_leaves(arguments, Operand))
    for n in sorted({n for n in extents if n > most}):
        if attempt(shift, n) is None:
            return shift(n - 1)
    return None


def _empty_segment(call: GivenCall, name: str, dtype: str, arguments: Arguments) -> Tried | None:
    names = call.reference.index_rules.list_offsets()
    found = empty_one_segment(name, {n: read_values(arguments[n]).tolist() for n in names})
    changes = {n: partial(Tensor.new_tensor, data=ends) for n, ends in found.items()}
    return call.change(changes, dtype, arguments)


def _fill_leading_block(value: bool, x: Tensor) -> Tensor:
    """Begin every other row with a block of one value, and end it with the other."""
    y = x.clone(memory_format=torch.contiguous_format)
    rows = y.view(-1, y.shape[-1])[::2]
    rows[:, : y.shape[-1] * 3 // 4], rows[:, -1] = value, not value
    return y


def _plant(value: int, x: Tensor) -> Tensor:
    y = x.clone(memory_format=torch.contiguous_format)
    y.view(-1)[min(1, y.numel() - 1) :: 5] = value
    return y
