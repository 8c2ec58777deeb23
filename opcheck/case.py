"""A case: the description of one call of an op. It holds no data."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from numpy.random import Generator

from opcheck.dtypes import Array, Shape

LEVELS = ("quick", "standard", "full")
ORDINARY = "normal"
UPSTREAM = "upstream"

T = TypeVar("T")
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Operand:
    """A tensor argument.

    role: "data" takes the case's hard values, "parameter" keeps ordinary ones, "state" is
        updated by the op, and "constant" gets no gradient.
    prepare: turns the drawn values into the final ones, for operands with structure.
    """

    shape: Shape
    role: Literal["data", "parameter", "state", "constant"] = "data"
    dtype: str | None = None
    scale: float = 1.0
    domain: tuple[float, float] = (-math.inf, math.inf)
    prepare: Callable[[Array, Generator], Array] | None = None
    on_host: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Case:
    """One point in an op's space.

    params: every size and option by name; `changed` names those that appear in the id.
    arguments: the op's arguments, with an `Operand` for each tensor.
    extension: the call goes beyond PyTorch's signature.
    may_refuse: an error is as good as a right answer, as with mixed dtypes.
    invalid: names what is wrong with a call that must raise.
    """

    op: str
    dtype: str
    params: Mapping[str, Any]
    changed: tuple[str, ...]
    arguments: Arguments
    values: str = ORDINARY
    layouts: Mapping[str, str] = field(default_factory=dict)
    gradients: bool = True
    extension: bool = False
    may_refuse: bool = False
    invalid: str | None = None

    @cached_property
    def id(self) -> str:
        words = [f"{name}={label(self.params[name])}" for name in self.changed]
        words += [f"values={self.values}"] if self.values != ORDINARY else []
        words += [f"{name}@{layout}" for name, layout in sorted(self.layouts.items())]
        words += [] if self.gradients else ["gradients=off"]
        words += [f"invalid={self.invalid}"] if self.invalid else []
        return f"{self.op}:{self.dtype}:{','.join(words)}"

    @property
    def operands(self) -> dict[str, Operand]:
        return dict(leaves(self.arguments, Operand))

    def forward_only(self) -> "Case":
        layouts = {name: layout for name, layout in self.layouts.items() if name != UPSTREAM}
        return replace(self, gradients=False, layouts=layouts)


def label(value: object) -> str:
    """An option's value as it appears in an id, which a shell must leave alone."""
    if isinstance(value, tuple):
        return "x".join(label(part) for part in value)
    return str(value).lower()


def leaves(arguments: Mapping[str, Any], kind: type[T]) -> Iterator[tuple[str, T]]:
    """The arguments of one type by name. Items of a list are named as in `weights.0`."""
    for name, value in arguments.items():
        if isinstance(value, kind):
            yield name, value
        elif isinstance(value, list):
            yield from leaves({f"{name}.{i}": item for i, item in enumerate(value)}, kind)


def substituted(arguments: Mapping[str, Any], by_name: Mapping[str, Any]) -> Arguments:
    """The arguments with the named leaves replaced."""
    return {
        name: [by_name.get(f"{name}.{i}", item) for i, item in enumerate(value)]
        if isinstance(value, list)
        else by_name.get(name, value)
        for name, value in arguments.items()
    }
