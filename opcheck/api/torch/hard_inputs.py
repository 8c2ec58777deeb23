"""The hard inputs of `compare`: changes to the user's call under which its answer stays defined."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations, islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opcheck.api.torch.arguments import FORM, CallForm, make_name
from opcheck.api.torch.compared import TorchReference, Tried, ran_out_of_memory
from opcheck.api.torch.dry_runs import DryRun
from opcheck.api.torch.hard_values import (
    ADDS_UP,
    FLOAT8,
    NOT_LINEAR,
    PATTERNS,
    TAKES_MAXIMA,
    oppose,
    sort_tensors,
)
from opcheck.api.torch.indices import is_index, list_extents, read_values
from opcheck.api.torch.parameters import STATE_OPTION
from opcheck.api.torch.segments import empty_one_segment
from opcheck.api.torch.unused import guess_unused
from opcheck.cases.data import make_rng, scale_to
from opcheck.cases.exact_sums import CANCELLING, Part, draw_cancelling
from opcheck.cases.given import find_scales
from opcheck.cases.given_space import HardOption
from opcheck.cases.promotion import FIRST_RUN, FRONT_LOADED, draw_front_loaded
from opcheck.cases.space import KEYWORDS
from opcheck.core.arrays import LARGE_ELEMENTS, Array, get_device, to_host
from opcheck.core.case import Arguments, find_leaves, format_value
from opcheck.core.dtypes import FORMATS
from opcheck.core.operand import Operand
from opcheck.core.torch.array import to_tensor, wrap

# Each technique is tried on this many tensors or pairs, the largest first.
_MAX_TARGETS = 3
_CUSTOM = "::"
# These read through an invalid index and do not raise, so they cannot be asked which are valid.
_TRUSTS_INDICES = (
    rf"{_CUSTOM}|ctc_loss|embedding_bag|unpool|margin_loss|(\b|_)lu_|ldl_|segment_reduce"
    "|repeat_interleave"
)
_LARGE, _LARGE_FLOAT8 = 2.0**10, 2.0**8
# A large case with values of this size is still computed in float32, as its masked twin is.
_VERY_LOW = 2.0**19
_FEW_CALLS, _FEW_TERMS = 32, 64
_SENTINELS = (-1, -100)
_ADVICE = "If the kernel is not meant for such inputs, have it or the reference raise on them"

Change = Callable[[Tensor], Tensor]


class _Technique(NamedTuple):
    """One value of a hard option. `make` takes the dtype under test and the plain arguments."""

    make: Callable[[str, Arguments], Tried | None]
    words: str
    is_long: bool = False
    is_refusable: bool = False


class HardInputs:
    """The options that `compare` adds to a call, and the arguments that each value leads to.

    form: the user's call. constants: by name, the own value of a flag or a scalar, and others.
    gradients: they are part of the answer.
    """

    def __init__(
        self,
        reference: TorchReference,
        form: CallForm,
        constants: Mapping[str, tuple[Any, ...]],
        gradients: bool,
    ) -> None:
        self._reference, self._form, self._gradients = reference, form, gradients
        self._tensors = {name: x for name, x in reference.tensors.items() if not x.is_captured}
        self._floats = [
            n for n, x in self._tensors.items() if (x.is_float or x.dtype in FLOAT8) and x.size
        ]
        seen = " ".join(reference.first_run.seen)
        if re.search(_CUSTOM, seen):  # its other floats may hold indices, as a RoI's do
            self._floats = sorted(self._floats, key=lambda name: -self._tensors[name].size)[:1]
        self._seen = seen
        self._outs = list(filter(self._is_only_written, self._floats))
        read = (name for name in self._floats if name not in self._outs)
        values = {name: _read_floats(self._tensors[name]) for name in read}
        free, self._zeroable, self._is_unsigned = sort_tensors(values)
        self._scales = find_scales(self._tensors)
        self._free = [name for name in free if name not in self._scales]
        self._latest_guess: tuple[object, dict[str, Tensor]] = None, {}
        self._techniques: dict[str, dict[Any, _Technique]] = {}
        self.options: dict[str, HardOption] = {}
        self._add_option("inputs", "given", dict(self._list_inputs()))
        self._add_option("alias", "none", dict(self._list_aliases()))
        for name, (usual, *others) in constants.items():
            words = f"both functions get another {name}"
            made = {x: partial(self._set_constant, name, x) for x in others}
            own = {x: _Technique(make, words, is_refusable=True) for x, make in made.items()}
            self._add_option(name, usual, own, are_alternatives=True)

    def apply(self, name: str, value: Any, dtype: str, arguments: Arguments) -> Tried | None:
        return self._techniques[name][value].make(dtype, arguments)

    def explain(self, ids: list[str]) -> list[str]:
        """Say what the hard inputs in these ids of failures are."""
        words = {word for each in ids for word in each.rpartition(":")[2].split(",")}
        lines = [
            f"  {word}: {technique.words}"
            for name, techniques in self._techniques.items()
            for value, technique in techniques.items()
            if (word := f"{name}={format_value(value)}") in words
        ]
        head = "These cases change your inputs, and the reference's answer stays defined:"
        return ["\n".join([head, *lines, f"{_ADVICE}."])] if lines else []

    def _is_only_written(self, name: str) -> bool:
        """True for an `out` argument, whose values may be those of `torch.empty`."""
        reference, dtype = self._reference, self._reference.dtype
        if not self._tensors[name].updated:
            return False
        changes = {name: partial(torch.full_like, fill_value=torch.nan)}
        return bool(_attempt(self._change, changes, dtype, reference.make_arguments(dtype, {})))

    def _add_option(
        self, name: str, usual: Any, own: Mapping[Any, _Technique], are_alternatives: bool = False
    ) -> None:
        taken = [*self._reference.sizes, *self.options, *KEYWORDS, "dtype", "scale", STATE_OPTION]
        name = make_name(name, taken, "")
        # Ids are in lower case, which may make one word of two tensors' names.
        own = {value: own[value] for value in {format_value(v): v for v in own}.values()}
        long = [value for value, technique in own.items() if technique.is_long]
        refusable = [value for value, technique in own.items() if technique.is_refusable]
        self._techniques[name] = dict(own)
        self.options[name] = HardOption(usual, list(own), long, refusable, are_alternatives)

    def _list_inputs(self) -> Iterator[tuple[str, _Technique]]:
        seen, tensors = self._seen, self._tensors
        # Beside larger inputs, a vector is a weight or a bias.
        free = [n for n in self._free if n == self._free[0] or tensors[n].ndim > 1][:_MAX_TARGETS]
        unsigned = [name for name in self._zeroable if name not in self._scales]
        targets = {
            "zeros": self._zeroable[: 2 * _MAX_TARGETS],
            "zero_rows": [name for name in free if tensors[name].ndim > 1],
            # Where scores are products, it takes two tensors to lower them all.
            "sunken": free * (not self._reference.has_products),
            "signed": unsigned[:_MAX_TARGETS] * self._is_unsigned,
        }
        for key, pattern in PATTERNS.items():
            suited = [n for n in targets.get(key, free) if tensors[n].dtype in pattern.dtypes]
            for name in suited if re.search(pattern.needs, seen) else ():
                make, words = partial(self._use_pattern, key, name), pattern.words.format(name)
                yield f"{key}.{name}", _Technique(make, words, pattern.is_long, key == "signed")
        codes = [name for name in tensors if name in free and tensors[name].dtype in FLOAT8]
        # What tensor cores cut from each term adds up only where all terms have one sign.
        for a, b in islice(combinations(codes, 2), self._reference.has_products):
            make = partial(self._change, dict.fromkeys((a, b), torch.abs))
            yield f"positive.{a}.{b}", _Technique(make, f"{a} and {b} have no negative value", True)
            for axis in self._list_depth_axes(a, b):
                words = f"{a} and {b} make one large term, then zeros, then small terms"
                make = partial(self._load_front, a, b, axis)
                yield (
                    f"{FRONT_LOADED}.{a}.{b}{'.rows' * (axis == -1)}",
                    _Technique(make, words, True),
                )
        if self._reference.has_products and re.search(TAKES_MAXIMA, seen):
            wide = [name for name in tensors if name in free and tensors[name].is_float]
            for a, b in islice(combinations(wide, 2), 1):
                words = f"the products of {a} and {b} lie far below zero"
                yield f"opposed.{a}.{b}", _Technique(partial(self._oppose, a, b), words)
        if names := self._list_summed():
            words = f"{', '.join(names)} and the upstream gradient hold whole numbers that cancel"
            make = partial(self._cancel, names)
            yield CANCELLING, _Technique(make, words, True, self._is_unsigned)
        for name in self._floats:
            words = f"{name} holds NaN wherever the answer does not depend on it"
            yield f"poisoned.{name}", _Technique(partial(self._poison, name), words)
        masks = [name for name, x in tensors.items() if x.dtype == "bool" and x.ndim]
        for name, value in product(masks[:_MAX_TARGETS], (False, True)):
            make = partial(self._change, {name: partial(_fill_leading_block, value)})
            words = f"rows of {name} begin with a block of {value}"
            yield f"leading_{value}.{name}".lower(), _Technique(make, words, is_long=True)
        indices = [] if re.search(_TRUSTS_INDICES, seen) else list(filter(self._is_index, tensors))
        for name in indices[:_MAX_TARGETS]:
            words = f"{name} holds a negative index that the reference takes as a sentinel"
            make = partial(self._plant_sentinels, name)
            yield f"sentinels.{name}", _Technique(make, words, is_refusable=True)
            words = f"{name} is shifted up to the largest index that the reference takes"
            yield f"largest.{name}", _Technique(partial(self._shift_up, name), words, is_long=True)
        for name in self._reference.index_rules.list_offsets()[:_MAX_TARGETS]:
            words = f"one of the sequences or groups that {name} bounds is empty"
            make = partial(self._empty_segment, name)
            yield f"empty.{name}", _Technique(make, words, is_refusable=True)

    def _list_aliases(self) -> Iterator[tuple[str, _Technique]]:
        tensors = self._tensors
        written = [name for name in self._floats if tensors[name].updated]
        read = [name for name in self._floats if name not in written]
        free = combinations(filter(self._free.__contains__, read), 2)
        # A kernel may read and write any other state in an order of its own.
        shapes = self._reference.first_run.shapes
        is_in_place = len(written) == 1 and shapes in ([], [tensors[written[0]].shape])
        for pairs in (
            product(written if is_in_place else self._outs, read),
            ((b, a) for a, b in free),
        ):
            alike = ((a, b) for a, b in pairs if _are_alike(tensors[a], tensors[b]))
            for a, b in islice(alike, _MAX_TARGETS):
                make, words = partial(self._alias, a, b), f"{b} is passed as {a} too"
                yield f"{a}.{b}", _Technique(make, words, is_refusable=True)

    def _list_summed(self) -> list[str]:
        """List the tensors to draw for exact sums. Few of those outlast many steps, or an exp."""
        tensors, seen = self._tensors, self._reference.first_run.seen
        is_plain = seen.total() <= _FEW_CALLS and not re.search(NOT_LINEAR, self._seen)
        # A broadcast operand's gradient is a sum too.
        shapes = {x.shape for x in self._reference.tensors.values() if x.is_float}
        if not (is_plain and (re.search(ADDS_UP, self._seen) or len(shapes) > 1)):
            return []
        names = self._free
        if self._is_unsigned and names:  # a tensor of lower rank may be a scale or a variance
            names = [n for n in self._zeroable if tensors[n].ndim >= tensors[names[0]].ndim]
        return [name for name in names if tensors[name].is_float and name not in self._scales]

    def _cancel(self, names: list[str], dtype: str, arguments: Arguments) -> Tried | None:
        def draw(name: str, x: Tensor) -> Tensor:
            part = Part.INPUT if name == names[0] else Part.WEIGHT
            rng, own = make_rng(CANCELLING, name), arguments[name].dtype
            device = get_device(wrap(x)) if x.numel() > LARGE_ELEMENTS else None
            return to_tensor(draw_cancelling(tuple(x.shape), part, own, rng, device)).to(x)

        if max(max(arguments[name].shape, default=0) for name in names) < _FEW_TERMS:
            return None
        return self._change({name: partial(draw, name) for name in names}, dtype, arguments)

    def _list_depth_axes(self, a: str, b: str) -> list[int]:
        """List the axes of `b` that a product may sum along, with the last one of `a`."""
        left, right = self._tensors[a].shape, self._tensors[b].shape
        return [axis for axis in (-2, -1) if left and right[1:] and right[axis] == left[-1]]

    def _load_front(
        self, a: str, b: str, axis: int, dtype: str, arguments: Arguments
    ) -> Tried | None:
        def draw(name: str, own_axis: int, x: Tensor) -> Tensor:
            rng, own = make_rng(FRONT_LOADED, name), arguments[name].dtype
            values = draw_front_loaded(tuple(x.shape), own_axis, own, rng)
            return torch.from_numpy(values).to(x)

        if arguments[a].shape[-1] <= FIRST_RUN:
            return None
        return self._change({a: partial(draw, a, -1), b: partial(draw, b, axis)}, dtype, arguments)

    def _use_pattern(self, key: str, name: str, dtype: str, arguments: Arguments) -> Tried | None:
        own_dtype = arguments[name].dtype

        def change(x: Tensor) -> Tensor:
            return PATTERNS[key].change(x, own_dtype)

        if PATTERNS[key].shifts:
            arguments = arguments | {
                FORM: replace(arguments.get(FORM, self._form), rounded=(name,))
            }
        if key == "masked":
            return self._mask(name, change, dtype, arguments)
        return self._change({name: change}, dtype, arguments)

    def _mask(self, name: str, change: Change, dtype: str, arguments: Arguments) -> Tried | None:
        """Plant -inf, if it acts as a very low number does and is no NaN that is then replaced."""
        shape, indices = arguments[name].shape, filter(self._is_index, self._tensors)
        labels = [arguments[each] for each in indices if arguments[each].shape == shape[:-1]]
        masked = partial(_spare_labels, change, labels[:1])
        if not (tried := self._change({name: masked}, dtype, arguments, masked_shape=shape)):
            return None
        least = -min(_VERY_LOW, FORMATS[arguments[name].dtype].largest / 2)
        lowered = _apply_changes({name: lambda x: masked(x).clamp(min=least)}, arguments)
        low, own = self._reference.evaluate(lowered, dtype).values, tried[1].values
        is_alike = all(
            ((y == -torch.inf) | (y.float() == low[key].float())).all() for key, y in own.items()
        )
        return tried if is_alike else None

    def _is_index(self, name: str) -> bool:
        return is_index(self._tensors[name])

    def _oppose(self, a: str, b: str, dtype: str, arguments: Arguments) -> Tried | None:
        changes = {
            n: partial(oppose, sign=s, dtype=arguments[n].dtype) for n, s in [(a, 1), (b, -1)]
        }
        return self._change(changes, dtype, arguments)

    def _change(
        self,
        changes: Mapping[str, Change],
        dtype: str,
        arguments: Arguments,
        masked_shape: object = None,
    ) -> Tried | None:
        changed = _apply_changes(changes, arguments)
        if all(torch.equal(_read_floats(changed[n]), _read_floats(arguments[n])) for n in changes):
            return None
        run = self._reference.evaluate(changed, dtype)
        return (changed, run) if self._is_defined(run, changed, masked_shape) else None

    def _is_defined(self, run: DryRun, arguments: Arguments, masked_shape: object = None) -> bool:
        """True if each result is finite in its dtype, or -inf as that of a masked log-softmax."""
        for key, y in run.values.items():
            form = FORMATS.get(run.dtypes[key] if isinstance(key, int) else arguments[key].dtype)
            may_mask = y.shape == masked_shape or not self._reference.first_run.fits
            fits = y.abs() <= (form.largest if form else torch.inf)
            if not (fits | (y == -torch.inf) if may_mask else fits).all():
                return False
        return True

    def _poison(self, name: str, dtype: str, arguments: Arguments) -> Tried | None:
        unused = self._guess_unused(dtype, arguments).get(name)
        if unused is None or not unused.any():
            return None
        plain = self._reference.evaluate(arguments, dtype)
        # Both signs show a dependence that NaN does not, as that of a comparison.
        large = _LARGE_FLOAT8 if arguments[name].dtype in FLOAT8 else _LARGE
        for value in (large, -large, torch.nan):
            changed = _apply_changes({name: partial(_fill, unused, value)}, arguments)
            run = self._reference.evaluate(changed, dtype, self._gradients)
            wanted = dict(plain.values)
            if name in wanted:
                untouched = wanted[name] == read_values(arguments[name]).to(wanted[name])
                wanted[name] = _fill(unused & untouched, value, wanted[name])
                wanted |= {
                    k: wanted[name] for k in wanted if _is_same(plain.values[k], plain.values[name])
                }
            # An ignored row leaves a loss as it is, and may still put NaN into a weight's gradient.
            if not (run.has_finite_gradients and _have_same_values(run.values, wanted)):
                return None
        return changed, run

    def _guess_unused(self, dtype: str, arguments: Arguments) -> dict[str, Tensor]:
        """Guess for all inputs in one backward pass, or else take what the call overwrites."""
        key = dtype, [x.shape for _, x in find_leaves(arguments, Operand)]
        if self._latest_guess[0] != key:
            found = _attempt(guess_unused, self._reference, arguments, dtype, self._floats)
            if found is None:
                written = (name for name in self._floats if self._tensors[name].updated)
                found = {name: torch.ones((), dtype=torch.bool) for name in written}
            self._latest_guess = key, {name: mask for name, mask in found.items() if mask.any()}
        return self._latest_guess[1]

    def _plant_sentinels(self, name: str, dtype: str, arguments: Arguments) -> Tried | None:
        """Plant the first negative number that the reference takes, if it is special there."""
        values = read_values(arguments[name])
        if values.min() < 0 or self._reference.index_rules.has_structure(name):
            return None

        def plant(value: int) -> Tried | None:
            changed = _apply_changes({name: partial(_plant, value)}, arguments)
            run = _attempt(self._reference.evaluate, changed, dtype)
            return (changed, run) if run and self._is_defined(run, changed) else None

        for sentinel in _SENTINELS:
            if tried := plant(sentinel):
                # A length of -1 acts as 0 does. A position, or an index from the end, is unlike -2.
                own, zero, lower = tried[1].values, plant(0), plant(sentinel - 1)
                is_length = zero and _have_same_values(own, zero[1].values)
                is_number = lower and not _have_same_values(own, lower[1].values)
                return None if is_length or is_number else tried
        return None

    def _shift_up(self, name: str, dtype: str, arguments: Arguments) -> Tried | None:
        """Shift indices to the end of the axis that the reference holds them to."""
        most = int(read_values(arguments[name]).max())
        if most < 0 or self._reference.index_rules.has_structure(name):
            return None

        def shift(last: int) -> Tried | None:
            return self._change(
                {name: lambda x: x.where(x < 0, x + (last - most))}, dtype, arguments
            )

        extents = list_extents(x.shape for _, x in find_leaves(arguments, Operand))
        for n in sorted({n for n in extents if n > most}):
            if _attempt(shift, n) is None:
                return shift(n - 1)
        return None

    def _empty_segment(self, name: str, dtype: str, arguments: Arguments) -> Tried | None:
        names = self._reference.index_rules.list_offsets()
        found = empty_one_segment(name, {n: read_values(arguments[n]).tolist() for n in names})
        changes = {n: partial(Tensor.new_tensor, data=ends) for n, ends in found.items()}
        return self._change(changes, dtype, arguments)

    def _alias(self, name: str, other: str, dtype: str, arguments: Arguments) -> Tried | None:
        """Pass one tensor twice, if the reference then gives what it gives for a copy."""
        own, source = arguments[name], arguments[other]
        if not _are_alike(own, source):
            return None
        is_written = own.updated
        needs_gradient = (own.requires_grad or source.requires_grad) and not is_written
        aliased = {key: x for key, x in arguments.items() if key != name}
        aliased[other] = replace(source, updated=is_written, requires_grad=needs_gradient)
        aliased[FORM] = arguments.get(FORM, self._form).with_alias(name, other)
        if not self._is_defined(run := self._reference.evaluate(aliased, dtype), aliased):
            return None
        if is_written:
            apart = self._reference.evaluate(arguments | {name: source}, dtype).values
            if not _have_same_values(
                run.values, {other if k == name else k: apart[k] for k in apart}
            ):
                return None
        return aliased, run

    def _set_constant(
        self, name: str, value: Any, dtype: str, arguments: Arguments
    ) -> Tried | None:
        """Change a constant, unless the reference takes it only to ignore it."""
        changed = arguments | {
            FORM: replace(arguments.get(FORM, self._form), changed={name: value})
        }
        run, plain = (self._reference.evaluate(each, dtype) for each in (changed, arguments))
        if run.written != plain.written or _have_same_values(run.values, plain.values):
            return None
        return (changed, run) if self._is_defined(run, changed) else None


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Return the function's result, or None if the reference refuses what it is given there."""
    try:
        return function(*args)
    except Exception as error:
        if ran_out_of_memory(error):
            raise
        return None


def _apply_changes(changes: Mapping[str, Change], arguments: Arguments) -> Arguments:
    def prepare(change: Change, operand: Operand, *_: object) -> Array:
        x = read_values(operand)
        wide = x.float() if x.is_floating_point() and x.itemsize < 4 else x
        values = scale_to(wrap(change(wide)), str(operand.dtype))
        return values if values.size > LARGE_ELEMENTS else to_host(values)

    return arguments | {
        name: replace(arguments[name], prepare=partial(prepare, change, arguments[name]))
        for name, change in changes.items()
    }


def _read_floats(operand: Operand) -> Tensor:
    """Return an operand's values. PyTorch computes little in float8, so those are widened."""
    x = read_values(operand)
    return x.bfloat16() if operand.dtype in FLOAT8 else x


def _are_alike(a: Operand, b: Operand) -> bool:
    return (a.shape, a.dtype, a.on_host) == (b.shape, b.dtype, b.on_host)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _have_same_values(a: Mapping[Any, Tensor], b: Mapping[Any, Tensor]) -> bool:
    return a.keys() == b.keys() and all(_is_same(a[key], b[key].to(a[key])) for key in a)


def _fill(where: Tensor, value: float, x: Tensor) -> Tensor:
    return x.masked_fill(where.to(x.device), value)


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


def _spare_labels(change: Change, labels: list[Operand], x: Tensor) -> Tensor:
    """Keep the values that labels point at, since a masked label has an infinite loss."""
    y = change(x)
    for operand in labels:
        index = read_values(operand).to(x.device).long().clamp(0, x.shape[-1] - 1)[..., None]
        y.scatter_(-1, index, x.gather(-1, index))
    return y
