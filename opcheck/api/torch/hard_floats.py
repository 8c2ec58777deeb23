"""Hard inputs that give a user's floating-point tensors the patterns of `hard_values`."""

import re
from dataclasses import replace
from functools import partial
from itertools import combinations, islice

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FORM
from opcheck.api.torch.changes import (
    MAX_TARGETS,
    Change,
    GivenCall,
    Technique,
    Techniques,
    apply_changes,
)
from opcheck.api.torch.compared import Tried
from opcheck.api.torch.hard_values import (
    ADDS_UP,
    FLOAT8,
    NOT_LINEAR,
    PATTERNS,
    TAKES_MAXIMA,
    oppose,
)
from opcheck.api.torch.indices import read_values
from opcheck.cases.data import make_rng
from opcheck.cases.exact_sums import CANCELLING, Part, draw_cancelling
from opcheck.cases.promotion import FIRST_RUN, FRONT_LOADED, draw_front_loaded
from opcheck.core.arrays import LARGE_ELEMENTS, get_device
from opcheck.core.case import Arguments
from opcheck.core.dtypes import FORMATS
from opcheck.core.operand import Operand
from opcheck.core.torch.array import to_tensor, wrap

# A large case with values of this size is still computed in float32, as its masked twin is.
_VERY_LOW = 2.0**19
_FEW_CALLS, _FEW_TERMS = 32, 64


def list_hard_floats(call: GivenCall) -> Techniques:
    seen, tensors = call.seen, call.tensors
    # Beside larger inputs, a vector is a weight or a bias.
    free = [n for n in call.free if n == call.free[0] or tensors[n].ndim > 1][:MAX_TARGETS]
    unsigned = [name for name in call.zeroable if name not in call.scales]
    targets = {
        "zeros": call.zeroable[: 2 * MAX_TARGETS],
        "all_zeros": [n for n in call.zeroable if n not in call.scales][: 2 * MAX_TARGETS],
        "zero_rows": [name for name in free if tensors[name].ndim > 1],
        # Where scores are products, it takes two tensors to lower them all.
        "sunken": free * (not call.reference.has_products),
        "signed": unsigned[:MAX_TARGETS] * call.is_unsigned,
    }
    for key, pattern in PATTERNS.items():
        suited = [n for n in targets.get(key, free) if tensors[n].dtype in pattern.dtypes]
        for name in suited if re.search(pattern.needs, seen) else ():
            make, words = partial(_use_pattern, call, key, name), pattern.words.format(name)
            flags = pattern.is_long, key == "signed", pattern.is_rare
            yield f"{key}.{name}", Technique(make, words, *flags)
    codes = [name for name in tensors if name in free and tensors[name].dtype in FLOAT8]
    # What tensor cores cut from each term adds up only where all terms have one sign.
    for a, b in islice(combinations(codes, 2), call.reference.has_products):
        make = partial(call.change, dict.fromkeys((a, b), torch.abs))
        yield f"positive.{a}.{b}", Technique(make, f"{a} and {b} have no negative value", True)
        for axis in _list_depth_axes(call, a, b):
            words = f"{a} and {b} make one large term, then zeros, then small terms"
            make = partial(_load_front, call, a, b, axis)
            yield (
                f"{FRONT_LOADED}.{a}.{b}{'.rows' * (axis == -1)}",
                Technique(make, words, True),
            )
    if call.reference.has_products and re.search(TAKES_MAXIMA, seen):
        wide = [name for name in tensors if name in free and tensors[name].is_float]
        for a, b in islice(combinations(wide, 2), 1):
            words = f"the products of {a} and {b} lie far below zero"
            yield f"opposed.{a}.{b}", Technique(partial(_oppose, call, a, b), words)
    if names := _list_summed(call):
        words = f"{', '.join(names)} and the upstream gradient hold whole numbers that cancel"
        make = partial(_cancel, call, names)
        yield CANCELLING, Technique(make, words, True, call.is_unsigned)


def _list_summed(call: GivenCall) -> list[str]:
    """List the tensors to draw for exact sums. Few of those outlast many steps, or an exp."""
    tensors, seen = call.tensors, call.reference.first_run.seen
    is_plain = seen.total() <= _FEW_CALLS and not re.search(NOT_LINEAR, call.seen)
    # A broadcast operand's gradient is a sum too.
    shapes = {x.shape for x in call.reference.tensors.values() if x.is_float}
    if not (is_plain and (re.search(ADDS_UP, call.seen) or len(shapes) > 1)):
        return []
    names = call.free
    if call.is_unsigned and names:  # a tensor of lower rank may be a scale or a variance
        names = [n for n in call.zeroable if tensors[n].ndim >= tensors[names[0]].ndim]
    return [name for name in names if tensors[name].is_float and name not in call.scales]


def _cancel(call: GivenCall, names: list[str], dtype: str, arguments: Arguments) -> Tried | None:
    def draw(name: str, x: Tensor) -> Tensor:
        part = Part.INPUT if name == names[0] else Part.WEIGHT
        rng, own = make_rng(CANCELLING, name), arguments[name].dtype
        device = get_device(wrap(x)) if x.numel() > LARGE_ELEMENTS else None
        return to_tensor(draw_cancelling(tuple(x.shape), part, own, rng, device)).to(x)

    if max(max(arguments[name].shape, default=0) for name in names) < _FEW_TERMS:
        return None
    return call.change({name: partial(draw, name) for name in names}, dtype, arguments)


def _list_depth_axes(call: GivenCall, a: str, b: str) -> list[int]:
    """List the axes of `b` that a product may sum along, with the last one of `a`."""
    left, right = call.tensors[a].shape, call.tensors[b].shape
    return [axis for axis in (-2, -1) if left and right[1:] and right[axis] == left[-1]]


def _load_front(
    call: GivenCall, a: str, b: str, axis: int, dtype: str, arguments: Arguments
) -> Tried | None:
    def draw(name: str, own_axis: int, x: Tensor) -> Tensor:
        rng, own = make_rng(FRONT_LOADED, name), arguments[name].dtype
        values = draw_front_loaded(tuple(x.shape), own_axis, own, rng)
        return torch.from_numpy(values).to(x)

    if arguments[a].shape[-1] <= FIRST_RUN:
        return None
    return call.change({a: partial(draw, a, -1), b: partial(draw, b, axis)}, dtype, arguments)


def _use_pattern(
    call: GivenCall, key: str, name: str, dtype: str, arguments: Arguments
) -> Tried | None:
    own_dtype = arguments[name].dtype

    def change(x: Tensor) -> Tensor:
        return PATTERNS[key].change(x, own_dtype)

    if PATTERNS[key].shifts:
        arguments = arguments | {FORM: replace(call.get_form(arguments), rounded=(name,))}
    if key.startswith("masked"):
        return _mask(call, name, change, dtype, arguments)
    return call.change({name: change}, dtype, arguments)


def _mask(
    call: GivenCall, name: str, change: Change, dtype: str, arguments: Arguments
) -> Tried | None:
    """Plant -inf, if it acts as a very low number does and is no NaN that is then replaced."""
    shape, indices = arguments[name].shape, filter(call.is_index, call.tensors)
    labels = [arguments[each] for each in indices if arguments[each].shape == shape[:-1]]
    masked = partial(_spare_labels, change, labels[:1])
    if not (tried := call.change({name: masked}, dtype, arguments, masked_shape=shape)):
        return None
    least = -min(_VERY_LOW, FORMATS[arguments[name].dtype].largest / 2)
    lowered = apply_changes({name: lambda x: masked(x).clamp(min=least)}, arguments)
    low, own = call.reference.evaluate(lowered, dtype).values, tried[1].values
    is_alike = all(
        ((y == -torch.inf) | (y.float() == low[key].float())).all() for key, y in own.items()
    )
    return tried if is_alike else None


def _oppose(call: GivenCall, a: str, b: str, dtype: str, arguments: Arguments) -> Tried | None:
    changes = {n: partial(oppose, sign=s, dtype=arguments[n].dtype) for n, s in [(a, 1), (b, -1)]}
    return call.change(changes, dtype, arguments)


def _spare_labels(change: Change, labels: list[Operand], x: Tensor) -> Tensor:
    """Keep the values that labels point at, since a masked label has an infinite loss."""
    y = change(x)
    for operand in labels:
        index = read_values(operand).to(x.device).long().clamp(0, x.shape[-1] - 1)[..., None]
        y.scatter_(-1, index, x.gather(-1, index))
    return y
