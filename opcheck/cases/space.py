"""How an op declares its sizes, options and values, and how a point of them becomes a case."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

from opcheck.cases.values import PATTERNS
from opcheck.cases.variations import Scores, changes_dtype, list_sharing, list_variations
from opcheck.cases.views import ALL_VIEWS, CONTIGUOUS, keeps_contract, layout_applies
from opcheck.core.case import (
    MODES,
    MODES_WITH_FROZEN,
    OFF,
    ON,
    ONLY,
    ORDINARY,
    REPEATING,
    TWO_DEVICES,
    UPSTREAM,
    WITHOUT,
    Arguments,
    Case,
    find_leaves,
    format_value,
)
from opcheck.core.contract import NO_CONTRACT, Contract
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.errors import UsageError, require
from opcheck.core.operand import Operand
from opcheck.core.tiling import BATCHED, LargeCase, Tiling

MAX_ELEMENTS = 2**22
MAX_LONG_ELEMENTS = 2**28
_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
KEYWORDS = ("values", "gradients", "invalid", "identity", "large", "long", "ordeal", "variation")

# A point sets sizes and options by name, the `KEYWORDS`, and layouts as "@argument".
Point = dict[str, Any]
# What a builder reads: the sizes and options as attributes, and `dtype`.
Params = SimpleNamespace
Builder = Callable[[Params], Arguments | None]
Calls = Mapping[str, Sequence[Any]]
InvalidCalls = Mapping[str, Callable[[Params], Arguments]]


@dataclass(frozen=True)
class Size:
    """A dimension: its usual size, and the least and the most that the standard level tries.

    step: unless it is the size being varied, it stays a multiple of this, as some kernels demand.
    is_implicit: it is an axis of a user's call that opcheck may cut. Ids name it only if it is cut.
    multiple: it is always a multiple of this. A point's other lengths are rounded up to one.
    """

    usual: int
    least: int = 0
    most: int = 4097
    step: int = 1
    is_implicit: bool = False
    multiple: int = 1

    def allows(self, n: int) -> bool:
        return self.least <= n <= self.most

    def round_up(self, n: int) -> int:
        return n + -n % self.multiple


class Option:
    """Values that are crossed pairwise with everything else. The first is the usual one.

    apart: values that get a few cases of their own. Kernels may refuse them or leave their main
        path for them, which in the pairwise cover would hide the other pairs of the same case.
    extensions: like `apart`, but beyond PyTorch's signature.
    rare: edge values, which get a few cases of their own from `standard` on. Adding one changes
        no other case.
    sweep: further values that real calls use. They may be many, so each gets only a case or two
        from `standard` on. The last is the most extreme, and meets each crossed value.
        An option that has no other unusual value stays out of all covers.
    refusable: the library that the op follows refuses the swept values, and so a kernel may.
        One that takes them must be right.
    """

    def __init__(
        self,
        *crossed: Any,
        apart: tuple[Any, ...] = (),
        extensions: tuple[Any, ...] = (),
        rare: tuple[Any, ...] = (),
        sweep: tuple[Any, ...] = (),
        refusable: bool = False,
    ) -> None:
        self.usual = crossed[0]
        self.crossed = crossed
        self.apart = apart + extensions
        self.extensions = extensions
        self.rare = rare
        self.sweep = sweep
        self.refused = sweep * refusable
        self.values = crossed + self.apart + rare + sweep
        self.is_only_swept = bool(sweep) and self.values[1:] == sweep


@dataclass(frozen=True, eq=False)
class Space:
    """All the calls of an op that cases can be made from.

    build: returns the op's arguments at a point, or None where the point makes no valid call.
    values: the names of the patterns of hard values that apply.
    invalid: by name, the arguments to change in the usual call so that it must raise. With None,
        not even tensors on two devices are tried.
    bulk: how many elements the data of the biggest standard cases should pass.
    layouts_apart: layouts that kernels commonly crash on. Like an option's `apart`, they would hide
        the other pairs of a case, so below `full` each comes alone.
    samples: how the tensors grow with the batch, if none of the `large` cases says so.
    generator: makes a `CaseGenerator` from the space and a dtype, if the usual one does not suit.
    is_given: the operands hold the user's own values, and the usual case is the user's own call.
    allows_mixed_dtypes: kernels may not refuse a call for having several floating-point dtypes.
    contract: its cases keep to this. `cases/contracts.narrow_space` sets it.
    attends: the arguments that make an attention's scores.
    typical: kinds of call that real models make and libraries have a kernel for, such as decoding.
        Each gives some sizes and options the values that they take there. They may be of any size.
    """

    build: Builder
    sizes: Mapping[str, Size]
    options: Mapping[str, Option]
    values: tuple[str, ...] = ()
    invalid: InvalidCalls | None = field(default_factory=dict)
    bulk: int = 2**16
    large: tuple[LargeCase, ...] = ()
    layouts_apart: tuple[str, ...] = ()
    samples: Tiling | None = None
    generator: Callable[["Space", str], Any] | None = None
    is_given: bool = False
    allows_mixed_dtypes: bool = False
    contract: Contract = NO_CONTRACT
    attends: Scores | None = None
    typical: tuple[Calls, ...] = ()

    @cached_property
    def batching(self) -> tuple[Tiling, Point] | None:
        """The tensors' batch axes, and the options under which samples are independent."""
        if self.samples:
            return self.samples, {}
        large = next((large for large in self.large if large.name == BATCHED), None)
        if large is None:
            return None
        return large.tiling, {k: v for k, v in large.point.items() if k in self.options}

    @cached_property
    def usual(self) -> Point:
        axes: dict[str, Size | Option] = {**self.sizes, **self.options}
        return {name: axis.usual for name, axis in axes.items()}

    @cached_property
    def _size_names(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @cached_property
    def _stepped(self) -> list[str]:
        return [name for name, size in self.sizes.items() if size.multiple > 1]

    def make_case(self, op: str, dtype: str, point: Point) -> Case | None:
        """Return the case at a point. Omitted values are usual, and idle layouts are dropped."""
        built = self.build_at(dtype, point)
        if built is None:
            return None
        dtypes = {operand.dtype or dtype for operand in built.operands.values()}
        is_mixed = len(dtypes & set(FLOAT_DTYPES)) > 1
        arguments, layouts = built.arguments, built.select_layouts(point)
        if variation := point.get("variation"):
            vary = list_variations(arguments, dtype, self.attends).get(variation)
            if vary is None or not _fit_one_memory(list_sharing(variation), layouts):
                return None
            arguments = vary()
        may_refuse = is_mixed and not (self.is_given or self.allows_mixed_dtypes)
        return Case(
            op=op,
            dtype=dtype,
            params=built.params,
            changed=(*built.named_sizes, *built.changed),
            arguments=arguments,
            values=point.get("values", ORDINARY),
            layouts=layouts,
            gradients=point.get("gradients", ON),
            extension=any(built.params[n] in self.options[n].extensions for n in built.changed),
            may_refuse=may_refuse or changes_dtype(variation) or self.is_refusable(built.params),
            identity=point.get("identity"),
            large=point.get("large"),
            long=point.get("long"),
            ordeal=point.get("ordeal"),
            is_given=self.is_given,
            contract=self.contract,
            sizes=self._size_names,
            variation=variation,
        )

    def is_refusable(self, params: Mapping[str, Any]) -> bool:
        """True if some option has a value that a kernel may refuse."""
        return any(params.get(name) in option.refused for name, option in self.options.items())

    def build_at(self, dtype: str, point: Point) -> "BuiltArguments | None":
        if self._stepped:
            point = point | {
                k: self.sizes[k].round_up(point[k]) for k in self._stepped if k in point
            }
        return _build_cached(self, dtype, *map(point.get, self.usual, self.usual.values()))

    def make_invalid_cases(self, op: str, dtype: str) -> list[Case]:
        if self.invalid is None:
            return []
        usual = self.make_case(op, dtype, {})
        assert usual is not None, f"the usual point of {op} must be valid"
        params = Params(dtype=dtype, **usual.params)
        changes = {name: change(params) for name, change in self.invalid.items()}
        # A 0-d tensor may live on the host beside any device.
        movable = [
            (name, value)
            for name, value in usual.arguments.items()
            if isinstance(value, Operand) and value.shape and value.role != "constant"
        ]
        if len(movable) > 1:
            name, operand = movable[1]
            changes[TWO_DEVICES] = {name: replace(operand, on_host=True)}
        return [
            replace(usual, arguments=usual.arguments | change, invalid=name)
            for name, change in changes.items()
        ]

    def parse(self, op: str, dtype: str, words: str) -> Case:
        """Return the case that an id's last part describes, whether or not any level has it."""
        point: Point = {}
        long = f",{words}".partition(",long=")[2].partition(",")[0]
        for word in filter(None, words.split(",")):
            name, is_layout, layout = word.partition("@")
            if is_layout:
                point[f"@{name}"] = require("layout", layout, ALL_VIEWS)
            else:
                name, _, text = word.partition("=")
                point[name] = self._parse_value(name, text, dtype, name == long)
        if "invalid" in point:
            invalid = {str(case.invalid): case for case in self.make_invalid_cases(op, dtype)}
            return invalid[require("invalid call", point["invalid"], invalid)]
        # A user's own reference decides for itself which sizes it has room for.
        most = math.inf if self.is_given else MAX_LONG_ELEMENTS if long else MAX_ELEMENTS
        too_large = f"a case may hold at most {most:,} elements. Use smaller sizes."
        # Broadcasts and products make results that are larger than any operand.
        if math.prod(sorted(point.get(name, 1) for name in self.sizes)[-2:]) > most:
            raise UsageError(too_large)
        case = self.make_case(op, dtype, point)
        if case is None:
            raise UsageError(f"{words!r} makes no valid call of {op}. Copy an id from a run.")
        for name in (key[1:] for key in point if key.startswith("@")):
            if name not in case.layouts:
                raise UsageError(f"{name!r} cannot take that layout here. Copy an id from a run.")
        arguments = dict.fromkeys(name.partition(".")[0] for name in case.operands)
        if alone := case.values.partition(".")[2]:
            require("argument in values", alone, [*arguments, UPSTREAM])
        frozen = [prefix + name for prefix in (WITHOUT, ONLY) for name in arguments]
        combined = [f"{mode}_{part}" for mode in MODES_WITH_FROZEN for part in frozen]
        require("gradients", case.gradients, [*MODES, *frozen, *combined])
        if sum(operand.size for operand in case.operands.values()) > most:
            raise UsageError(too_large)
        return case

    def _parse_value(self, name: str, text: str, dtype: str, is_long: bool) -> Any:
        require("size or option", name, [*self.usual, *KEYWORDS])
        if name in self.sizes:
            least = self.sizes[name].least
            most = MAX_LONG_ELEMENTS if is_long else self.sizes[name].most * 64
            if not (text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
                raise UsageError(f"{name} must be a whole number from {least} to {most}: {text!r}")
            if int(text) % (multiple := self.sizes[name].multiple):
                raise UsageError(f"{name} must be a multiple of {multiple}: {text!r}")
            return int(text)
        if name in ("invalid", "identity", "gradients", "ordeal", "variation"):
            return text
        if name == "long":
            return require("size", text, self.sizes)
        if name == "large":
            by_name = {large.name: large for large in self.large}
            return by_name[require("large case", text, by_name)]
        if name == "values":
            pattern, _, alone = text.partition(".")  # one argument may have a dtype of its own
            require(
                "values", pattern, [k for k, v in PATTERNS.items() if alone or dtype in v.dtypes]
            )
            return text
        by_label = {format_value(value): value for value in self.options[name].values}
        return by_label[require(f"value of {name}", text, by_label)]


def _fit_one_memory(names: Sequence[str], layouts: Mapping[str, str]) -> bool:
    """False if a tensor and the one whose memory it shares have layouts with gaps or repeats."""
    return all(layouts.get(name) in (None, "transposed") for name in names)


def space(
    *,
    values: tuple[str, ...] = (),
    invalid: InvalidCalls | None = None,
    bulk: int = Space.bulk,
    large: tuple[LargeCase, ...] = (),
    layouts_apart: tuple[str, ...] = (),
    attends: Scores | None = None,
    typical: tuple[Calls, ...] = (),
    **axes: Size | Option,
) -> Callable[[Builder], Space]:
    """Turn a builder of arguments into a space over the given sizes and options."""
    sizes = {name: axis for name, axis in axes.items() if isinstance(axis, Size)}
    options = {name: axis for name, axis in axes.items() if isinstance(axis, Option)}
    details = (values, invalid or {}, bulk, large, layouts_apart)
    return lambda build: Space(build, sizes, options, *details, attends=attends, typical=typical)


def require_size_name(name: object, also_taken: Sequence[str] = ()) -> None:
    """Refuse a name for a user's size or option that could not be a word of a case's id."""
    taken = (*also_taken, "dtype", *KEYWORDS)
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in taken:
        raise UsageError(
            f"{name!r} cannot name a size or an option. Use up to 64 letters, digits and '_', "
            f"and none of {', '.join(taken)}"
        )


def select_unusual(p: Params, options: Mapping[str, Option]) -> Arguments:
    """Return only the options that are not as usual, so that a kernel's defaults are checked."""
    return {name: getattr(p, name) for name, o in options.items() if getattr(p, name) != o.usual}


class BuiltArguments:
    """The arguments at some sizes and options. Points that differ in the rest share one."""

    def __init__(self, space: Space, params: Point, arguments: Arguments) -> None:
        self.params, self.arguments, self._contract = params, arguments, space.contract
        self.operands = dict(find_leaves(arguments, Operand))
        self.shapes = [operand.shape for operand in self.operands.values()]
        self.named_sizes = [
            name for name, s in space.sizes.items() if not s.is_implicit or params[name] != s.usual
        ]
        self.changed = [name for name, o in space.options.items() if params[name] != o.usual]
        self._accepted: dict[tuple[str, str], bool] = {}

    def select_layouts(self, point: Point) -> dict[str, str]:
        """Return those of the point's layouts that change some strides and keep the contract."""
        return {
            key[1:]: layout
            for key, layout in point.items()
            if key[0] == "@" and layout != CONTIGUOUS
            if keeps_contract(self._contract, key[1:], layout)
            if (
                point.get("gradients") != OFF
                if key[1:] == UPSTREAM
                else self._accepts_layout(key[1:], layout)
            )
        }

    def _accepts_layout(self, name: str, layout: str) -> bool:
        if (name, layout) not in self._accepted:
            own = find_leaves({name: self.arguments.get(name)}, Operand)
            dense = [operand for _, operand in own if not operand.sparse]
            # Repeating values would undo an operand's structure, and state must be writable.
            is_fixed = any(o.prepare or o.holds_indices or o.is_state for o in dense)
            applies = any(layout_applies(layout, o.shape) for o in dense)
            self._accepted[name, layout] = applies and not (is_fixed and layout in REPEATING)
        return self._accepted[name, layout]


@lru_cache(maxsize=2048, typed=True)
def _build_cached(space: Space, dtype: str, *values: Any) -> BuiltArguments | None:
    params = dict(zip(space.usual, values, strict=True))
    arguments = space.build(Params(dtype=dtype, **params))
    if arguments is None:
        return None
    built = BuiltArguments(space, params, arguments)
    return built if space.contract.empty or all(map(math.prod, built.shapes)) else None


forget_built_arguments = _build_cached.cache_clear
