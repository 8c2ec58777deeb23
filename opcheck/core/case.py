"""A case: the description of one call of an op. It holds no data."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote

from opcheck.core.arrays import Device
from opcheck.core.contract import NO_CONTRACT, Contract
from opcheck.core.dtypes import FLOAT_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import LargeCase

LEVELS = ("quick", "standard", "full")
ORDINARY = "normal"
UPSTREAM = "upstream"
TWO_DEVICES = "two_devices"
# The argument of a block that holds its graph. No tensor can have this name.
GRAPH = "_graph"

# How a case takes gradients. docs/checks.md describes the modes.
ON, OFF, SECOND, JVP = "on", "off", "second", "jvp"
WRITE, ACCUMULATE, REPEAT = "write", "accumulate", "repeat"
MODES = (ON, OFF, SECOND, JVP, WRITE, ACCUMULATE, REPEAT)
WITHOUT, ONLY = "without_", "only_"
REPEATED_CALLS = 3
# The modes that combine with frozen arguments, as in "accumulate_without_bias".
MODES_WITH_FROZEN = (ACCUMULATE, JVP)

# The forms of a call that write its results into given memory. Each has a check of its name.
OUT, INPLACE = "out", "inplace"
FORMS = (OUT, INPLACE)

# The mode of a block's calls whose gradients add up from one to the next.
MICRO_BATCHES = "micro_batches"

# The layouts that repeat values. FILLED is one number seen at every index, which is what
# `y.sum().backward()` hands to a kernel.
FILLED = "filled"
REPEATING = ("expanded", FILLED, "expanded_second", "expanded_last", "overlapping")

T = TypeVar("T")
Arguments = dict[str, Any]
# Toggles by name, each with its value.
Setting = tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False)
class Case:
    """One point in an op's space.

    params: every size and option by name. `changed` names those that appear in the id.
    sizes: the names of the sizes among them.
    arguments: the op's arguments, with an `Operand` for each tensor.
    values: the pattern of hard values, or as in "zeros.weight" that of one argument alone.
    layouts: by argument, a layout other than contiguous.
    variation: a change that has been made to `arguments`. `cases/variations.py` lists them.
    gradients: a mode such as "write", the frozen arguments as in "without_bias" or "only_input",
        or both, as in "accumulate_without_bias".
    extension: the call goes beyond PyTorch's signature.
    may_refuse: an error is as good as a right answer, as with mixed dtypes.
    must_refuse_plainly: but only one that the kernel raises on purpose.
    invalid: names what is wrong with a call that must raise.
    identity: names another way to the same answer.
    long: names the size that is far beyond its ladder.
    ordeal, setting: the scenario and the toggles of the call. They do not change its data.
    is_given: the inputs are the user's own, and are not drawn.
    contract: what the kernel demands and may destroy. The case keeps to it.
    """

    op: str
    dtype: str
    params: Mapping[str, Any]
    changed: tuple[str, ...]
    arguments: Arguments
    values: str = ORDINARY
    layouts: Mapping[str, str] = field(default_factory=dict)
    gradients: str = ON
    extension: bool = False
    may_refuse: bool = False
    must_refuse_plainly: bool = False
    invalid: str | None = None
    identity: str | None = None
    large: LargeCase | None = None
    long: str | None = None
    ordeal: str | None = None
    setting: Setting = ()
    is_given: bool = False
    contract: Contract = NO_CONTRACT
    sizes: Collection[str] = ()
    variation: str | None = None

    @cached_property
    def id(self) -> str:
        words = [f"{name}={format_value(self.params[name])}" for name in self.changed]
        words += [f"variation={self.variation}"] if self.variation else []
        words += [f"values={self.values}"] if self.values != ORDINARY else []
        words += [f"{name}@{layout}" for name, layout in sorted(self.layouts.items())]
        words += [] if self.gradients == ON else [f"gradients={self.gradients}"]
        words += [f"invalid={self.invalid}"] if self.invalid else []
        words += [f"identity={self.identity}"] if self.identity else []
        words += [f"large={self.large.name}"] if self.large else []
        words += [f"long={self.long}"] if self.long else []
        words += [f"ordeal={self.ordeal}"] if self.ordeal else []
        words += [f"+{name}={quote(value, safe='')}" for name, value in self.setting]
        return f"{self.op}:{self.dtype}:{','.join(words)}"

    @cached_property
    def data_id(self) -> str:
        """The id that seeds the data. A user's inputs have the same answer in every layout."""
        if not self.is_given:
            return self.id
        repeating = {name: layout for name, layout in self.layouts.items() if layout in REPEATING}
        return replace(self.bare, layouts=repeating).id

    @property
    def bare_id(self) -> str:
        return self.id.partition(",ordeal=")[0].partition(",+")[0]

    @property
    def bare(self) -> "Case":
        """The same case with no scenario and no setting."""
        return replace(self, ordeal=None, setting=()) if self.ordeal or self.setting else self

    @property
    def graph(self) -> Any:
        """The block's graph, or None for a single op."""
        return self.arguments.get(GRAPH)

    def with_graph(self, graph: Any) -> "Case":
        return replace(self, arguments=self.arguments | {GRAPH: graph})

    @property
    def mode(self) -> str:
        """How the backend takes the gradients: `gradients`, less a frozen part after a mode."""
        first = self.gradients.partition("_")[0]
        return first if first in MODES_WITH_FROZEN else self.gradients

    @property
    def frozen_part(self) -> str:
        """The part of `gradients` that says which arguments get none, or else ""."""
        words = self.gradients.removeprefix(f"{self.mode}_")
        return words if words.startswith((WITHOUT, ONLY)) else ""

    @cached_property
    def operands(self) -> dict[str, Operand]:
        return dict(find_leaves(self.arguments, Operand))

    @cached_property
    def device(self) -> Device | None:
        """Where the data of a large case lies and is judged. None means NumPy, on the host."""
        return next((x.device for x in self.operands.values() if x.device), None)

    @cached_property
    def grad_operands(self) -> list[str]:
        """The names of the operands that get a gradient."""
        return [name for name, x in self.operands.items() if self._requires_grad(name, x)]

    def _requires_grad(self, name: str, operand: Operand) -> bool:
        argument, mode = name.partition(".")[0], self.frozen_part or self.gradients
        if mode in (OFF, WITHOUT + argument) or (mode.startswith(ONLY) and mode != ONLY + argument):
            return False
        if (operand.dtype or self.dtype) not in FLOAT_DTYPES:
            return False
        if self.large and not self.large.tiling.find_tile(name):
            return False
        return operand.requires_grad and operand.role in ("data", "parameter")

    def for_op(self, op: str) -> "Case":
        """Return this case for another op with the same space. It is faster than `replace`."""
        case = object.__new__(Case)
        vars(case).update(vars(self), op=op, id=op + self.id.removeprefix(self.op))
        vars(case).pop("data_id", None)
        return case

    def without_gradients(self) -> "Case":
        layouts = {name: layout for name, layout in self.layouts.items() if name != UPSTREAM}
        return replace(self, gradients=OFF, layouts=layouts)


def format_value(value: object) -> str:
    """Write an option's value for an id, with no character that a shell would act on."""
    if isinstance(value, tuple):
        return "x".join(format_value(part) for part in value) or "empty"
    return str(value).lower()


def name_outputs(count: int) -> list[str]:
    """Return the names of the outputs of a block, or of a user's function."""
    return ["output"] if count == 1 else [f"output.{index}" for index in range(count)]


def find_leaves(arguments: Mapping[str, Any], kind: type[T]) -> Iterator[tuple[str, T]]:
    """Yield the arguments of one type by name. Items of a list are named as in `weights.0`."""
    for name, value in arguments.items():
        if isinstance(value, kind):
            yield name, value
        elif isinstance(value, list):
            yield from find_leaves({f"{name}.{i}": item for i, item in enumerate(value)}, kind)


def substitute(arguments: Mapping[str, Any], by_name: Mapping[str, Any]) -> Arguments:
    """Return the arguments with some replaced, named as `find_leaves` names them."""
    return {
        name: [by_name.get(f"{name}.{i}", item) for i, item in enumerate(value)]
        if isinstance(value, list)
        else by_name.get(name, value)
        for name, value in arguments.items()
    }


def format_setting(setting: Setting) -> str:
    return " ".join(f"{name}={value}" for name, value in setting)
