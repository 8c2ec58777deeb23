"""What backends and reports may know of an op: its signature and rules, but not its maths."""

from dataclasses import dataclass
from inspect import Signature
from typing import Literal, NamedTuple

from opcheck.core.dtypes import DEFAULT_FLOATS

# The family of all blocks.
BLOCKS = "blocks"
# The prefix of the name of an op that `opcheck.compare` makes.
COMPARED = "compare_"


class Rules(NamedTuple):
    """How an op behaves as a node of a block. The tuples name arguments.

    layout: "leads" moves to channels last, "follows" stays there if its input is, "any" takes any
        order of the axes, and "permutes" changes that order. None needs inputs in their own order.
    amp: the dtype under mixed precision: the "narrow" one, "float32", the "widest" of its
        operands', or those that it was "traced" with.
    fuses: how it joins a fused kernel: as a "formula" or as a "view".
    promotes: its floating-point operands may differ in dtype, and its result has the widest.
    shape_only: only the shapes of these are read. constants: these get no gradient through it.
    state: the op updates these. rate: the argument that holds its dropout rate.
    host_bound: with any of these set, kernels go through the host, which a CUDA graph cannot hold.
    barred: with any of these set, it cannot be a node.
    wide: these may be float32 beside 16-bit data.
    """

    layout: Literal["leads", "follows", "any", "permutes"] | None = None
    amp: Literal["narrow", "float32", "widest", "traced"] = "widest"
    fuses: Literal["formula", "view"] | None = None
    promotes: bool = False
    shape_only: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    rate: str | None = None
    host_bound: tuple[str, ...] = ()
    barred: tuple[str, ...] = ()
    wide: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class OpSpec:
    name: str
    family: str
    signature: Signature
    dtypes: tuple[str, ...] = DEFAULT_FLOATS
    outputs: tuple[str, ...] = ("output",)
    rules: Rules = Rules()  # noqa: RUF009

    @property
    def is_block(self) -> bool:
        """True if its calls carry a graph, which the passes may optimise, and it has no kernel."""
        return self.family == BLOCKS
