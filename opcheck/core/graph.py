"""A block's graph: values, nodes and groups. They hold no data, and are sent to child processes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from opcheck.core.case import Arguments, find_leaves
from opcheck.core.operand import Operand
from opcheck.core.spec import OpSpec

# The ops that passes insert.
HELPERS = ("cast", "permute", "reshape")

Purpose = Literal["casts", "transposes", "weight_transposes"]
GroupKind = Literal["fused", "captured"]


@dataclass(frozen=True, repr=False)
class Value(Operand):
    """A tensor in a graph: an operand with a name and a definite dtype."""

    dtype: str = ""
    name: str = ""

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def kind(self) -> str:
        """The word for its role in a graph's text and in a saved block."""
        return {"data": "input", "constant": "input", "result": "value"}.get(self.role, self.role)

    @property
    def is_owned(self) -> bool:
        """True for a parameter or state, which the block holds from call to call."""
        return self.role in ("parameter", "state")

    @property
    def type_text(self) -> str:
        return f"{self.dtype}{list(self.shape)}{f' {self.sparse.storage}' if self.sparse else ''}"


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an op.

    layout: the name of its images' order, such as "NHWC", if a pass moved them to channels last.
    purpose: why a pass inserted it, which names the counter that it adds to. A transpose is a copy.
    """

    name: str
    op: OpSpec
    arguments: Arguments
    outputs: tuple[Value, ...]
    layout: str | None = None
    purpose: Purpose | None = None

    @cached_property
    def operands(self) -> dict[str, Value]:
        return dict(find_leaves(self.arguments, Value))

    @cached_property
    def read(self) -> dict[str, Value]:
        """The operands whose values matter, and not only their shapes."""
        return {k: v for k, v in self.operands.items() if k not in self.op.rules.shape_only}

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self.operands.values())

    @property
    def images(self) -> tuple[str, ...]:
        """The arguments that `layout` applies to, as it does to all outputs."""
        return ("input", "weight") if self.op.rules.layout == "leads" else ("input",)

    @property
    def is_random(self) -> bool:
        rate, parameters = self.op.rules.rate, self.op.signature.parameters
        if rate is None or not self.arguments.get("training", True):
            return False
        return bool(self.arguments.get(rate, parameters[rate].default))

    @property
    def has_effects(self) -> bool:
        """True if it draws random numbers or updates state, and so must keep its place in order."""
        return self.is_random or self.has_any_argument(self.op.rules.state)

    def has_any_argument(self, names: Iterable[str]) -> bool:
        """True if any of these arguments is set to something other than None, False or 0."""
        return any(self.arguments.get(name) for name in names)

    @property
    def call_text(self) -> str:
        words = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.op.name}({words})"

    def format_lines(self) -> Iterator[str]:
        types = ", ".join(value.type_text for value in self.outputs)
        marks = [self.layout, self.purpose and "inserted"]
        yield " ".join([f"{self.name} = {self.call_text} -> {types}", *filter(None, marks)])


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Steps in an order in which they can run. Graphs with the same text are equal.

    helpers: the specs of the ops that passes insert.
    is_cut: `cut` made it from the first nodes of a block.
    """

    inputs: tuple[Value, ...]
    steps: tuple["Step", ...]
    outputs: tuple[Value, ...]
    helpers: Mapping[str, OpSpec] = field(default_factory=dict)
    is_cut: bool = False

    @cached_property
    def nodes(self) -> list[Node]:
        """All nodes, with those inside groups."""
        return [n for s in self.steps for n in (s.nodes if isinstance(s, Group) else [s])]

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each value is an operand or an output."""
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])

    @cached_property
    def text(self) -> str:
        lines = [f"{value.kind} {value}: {value.type_text}" for value in self.inputs]
        lines += [line for step in self.steps for line in step.format_lines()]
        return "\n".join([*lines, f"return {', '.join(value.name for value in self.outputs)}"])

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def cut(self, count: int) -> "Graph":
        """Return the graph of the first nodes, with all of their results as outputs."""
        nodes = tuple(self.nodes[:count])
        outputs = tuple(value for node in nodes for value in node.outputs)
        return replace(self, steps=nodes, outputs=outputs, is_cut=True)

    def make_group(self, kind: GroupKind, members: Sequence["Step"]) -> "Group":
        """Group some steps, with the values that they take from the rest and give to it."""
        made = [value for step in members for value in step.outputs]
        inside, own = set(members), set(made)
        taken = dict.fromkeys(v for step in members for v in step.inputs if v not in own)
        wanted = {v for step in self.steps if step not in inside for v in step.inputs}
        given = tuple(value for value in made if value in wanted or value in self.outputs)
        return Group(tuple(taken), tuple(members), given, kind=kind)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Group(Graph):
    """A graph within a graph, which runs as one kernel or as one CUDA graph."""

    kind: GroupKind

    def format_lines(self) -> Iterator[str]:
        yield f"{self.kind}, giving {', '.join(value.name for value in self.outputs)}:"
        yield from (f"    {line}" for step in self.steps for line in step.format_lines())


Step = Node | Group
