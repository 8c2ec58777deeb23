"""Other values for a call's flags and scalars."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from opcheck.api.torch.arguments import FORM, CallTemplate, read_parameters
from opcheck.api.torch.changes import GivenCall, Technique, Techniques, have_same_values
from opcheck.api.torch.compared import Tried
from opcheck.api.torch.dry_runs import MANY_CALLS
from opcheck.core.case import Arguments

MAX_CONSTANTS = 12
_CHOICES = {"mean": ("sum",), "sum": ("mean",), "none": ("tanh", "mean"), "tanh": ("none",)}
_AXES = ("dim", "axis")
# Values for the keywords whose None says nothing of their type.
_FOR_NONE = {
    **dict.fromkeys(("scale", "softmax_scale", "sm_scale", "eps"), (0.375,)),
    **dict.fromkeys(("softcap", "logit_cap"), (2.0,)),
    **dict.fromkeys(_AXES, (0, -1)),
}
# Others, such as a weight decay, may be switched on by a test for a positive value.
_SIGNED = ("alpha", "beta")
# A smaller number, such as an epsilon, would hardly show if it were merely scaled.
_TINY = 1e-3
_FACTOR, _MOST_TO_MULTIPLY, _MOST_AXES = 8, 64, 5


class Constant(NamedTuple):
    """A flag, a scalar or a tuple of whole numbers, with its other values.

    alternatives: the most promising first. rare: those that `standard` adds.
    if_linear: more of those, for a mere factor. To other scalars, 0 or 1 may mean "off".
    items: for a tuple, the names of its numbers.
    """

    usual: Any
    alternatives: tuple[Any, ...] = ()
    rare: tuple[Any, ...] = ()
    if_linear: tuple[float, ...] = ()
    items: tuple[str, ...] = ()


def is_axis(name: str, value: object) -> bool:
    return name in _AXES and type(value) is int


def find_shared_defaults(kernel: object, reference: object) -> dict[str, Any]:
    """Return the plain defaults that both functions have."""
    ours, theirs = (
        {p.name: p.default for p in read_parameters(f) if isinstance(p.default, int | float | None)}
        for f in (kernel, reference)
    )
    return {name: x for name, x in ours.items() if name in theirs and theirs[name] == x}


def list_other_constants(
    template: CallTemplate, kernel: object, reference: object, lengths: Collection[int]
) -> dict[str, Constant]:
    """A keyword that the user leaves out counts if both functions name it.

    lengths: those of the tensors' axes. A number that states one stays as it is.
    """
    offered, given = template.list_defaults(kernel), template.form.get_constants()
    defaults, shared = template.list_defaults(reference), find_shared_defaults(kernel, reference)
    values = {n: x for n, x in defaults.items() if n in offered and n not in given} | given
    found = {}
    for name, x in reversed(values.items()):
        alternatives = _list_others(name, x, lengths)
        rare = [*_list_rare(name, x, lengths), *([shared[name]] if name in shared else [])]
        rare = [other for other in dict.fromkeys(rare) if other not in (x, *alternatives)]
        is_factor = type(x) is float and not 0 < abs(x) < _TINY
        factors = (0.0, 1.0, *[-1.5] * (name in _SIGNED)) if is_factor else ()
        if_linear = tuple(other for other in factors if other not in (x, *alternatives, *rare))
        found[name] = Constant(x, alternatives, tuple(rare), if_linear)
    first = [item for item in found.items() if item[1].alternatives]
    more = [item for item in found.items() if item[1].rare and item not in first]
    return dict([*first, *more][:MAX_CONSTANTS]) | dict(_list_tuples(given, lengths))


def _list_others(name: str, value: object, lengths: Collection[int]) -> tuple[Any, ...]:
    if type(value) is bool:
        return (not value,)
    if type(value) is str:
        return _CHOICES.get(value, ())
    if type(value) is float and math.isfinite(value):
        return (float(f"{value * 0.75:.3g}") if abs(value) > _TINY else 0.125,)
    if type(value) is not int or (value > 1 and value in lengths and name not in _AXES):
        return ()
    if value in (-1, 0, 1):
        return {-1: (0,), 0: (1,), 1: (0, 2) if name in _AXES else (2,)}[value]
    return (value // 2, value * 2) if value % 2 == 0 else (value - 2, value + 1)


def _list_rare(name: str, value: object, lengths: Collection[int]) -> tuple[Any, ...]:
    if value is None:
        return _FOR_NONE.get(name, ())
    if is_axis(name, value):
        return (*range(_MOST_AXES), -1, -2)
    if type(value) is str:
        return ("none",) * (value in ("mean", "sum"))
    if type(value) is float and _TINY < abs(value) < math.inf:
        return (float(f"{value / _FACTOR:.3g}"),)
    if type(value) is int and value > 1 and value not in lengths:
        return (1, *[value * _FACTOR] * (value <= _MOST_TO_MULTIPLY))
    return ()


def _list_tuples(
    given: Mapping[str, Any], lengths: Collection[int]
) -> Iterator[tuple[str, Constant]]:
    """Change the numbers of a tuple together: all to 1, and all but the first or last to 0 or 1."""
    groups = defaultdict(list)
    for name, value in given.items():
        if type(value) is int and (found := re.fullmatch(r"(.+)_\d", name)):
            groups[found[1]].append(name)
    for name, items in groups.items():
        own = tuple(given[item] for item in items)
        if own[1:] and min(own) >= 0 and not all(n in lengths for n in own):
            half = len(own) // 2
            halves = [
                ((n,) * half + own[half:], own[:half] + (n,) * (len(own) - half)) for n in (0, 1)
            ]
            others = dict.fromkeys([(1,) * len(own), own[::-1], *halves[0], *halves[1]])
            others.pop(own, None)
            yield name, Constant(own, rare=tuple(others), items=tuple(items))


def list_constant_changes(call: GivenCall, name: str, constant: Constant) -> Techniques:
    words = f"both functions get another {name}"
    for value in (*constant.alternatives, *constant.rare, *constant.if_linear):
        make = partial(_set_constant, call, name, constant, value)
        is_rare = value not in constant.alternatives
        yield value, Technique(make, words, is_refusable=True, is_rare=is_rare)


def _set_constant(
    call: GivenCall, name: str, constant: Constant, value: Any, dtype: str, arguments: Arguments
) -> Tried | None:
    """Change a constant, unless the reference takes it only to ignore it."""
    form, plain = call.get_form(arguments), call.reference.evaluate(arguments, dtype)
    # A flag such as `batch_first` may turn a long batch into as many steps of a loop.
    most_calls = max(MANY_CALLS, _FACTOR * plain.seen.total())

    def evaluate(x: Any) -> Tried:
        values = dict(zip(constant.items, x, strict=True)) if constant.items else {name: x}
        changed = arguments | {FORM: replace(form, changed={**form.changed, **values})}
        return changed, call.reference.evaluate(changed, dtype, most_calls=most_calls)

    changed, run = evaluate(value)
    # An axis that is counted from the other end gives the same answer by another way.
    is_mirrored = (
        is_axis(name, value)
        and is_axis(name, constant.usual)
        and (value < 0) != (constant.usual < 0)
    )
    if run.written != plain.written or (
        have_same_values(run.values, plain.values) and not is_mirrored
    ):
        return None
    if not call.is_defined(run, changed):
        return None
    if value in constant.if_linear:
        middle = evaluate((value + constant.usual) / 2)[1].values
        if not all(
            torch.allclose(
                y.double() + plain.values[key].double(), 2 * middle[key].double(), 1e-6, 1e-9
            )
            for key, y in run.values.items()
        ):
            return None
    return changed, run
