"""What backends and reports may know of an op."""

from dataclasses import dataclass
from inspect import Signature
from typing import Literal, NamedTuple

from opcheck.core.dtypes import DEFAULT_FLOATS

BLOCKS = "blocks"
# Begins the name of an op that `opcheck.compare` makes.
COMPARED = "compare_"


class Rules(NamedTuple):
    """How an op behaves as a node of a block. The tuples name arguments.

    layout: it "leads" to channels last, "follows" an input that is there, takes "any" order of the
        axes, or "permutes" them itself. With None its inputs go back to their own order.
    amp: under mixed precision it runs in the "narrow" type, in "float32", in the "widest" of its
        operands' types, or in the types that it was "traced" with.
    fuses: as a "formula" or as a "view".
    promotes: its floating-point operands may differ in type, and its result has the widest.
    shape_only: their values are not read. constants: they get no gradient through it.
    state: the op updates them. rate: that of dropout.
    host_bound: given one, kernels go through the host, which a CUDA graph cannot hold.
    barred: given one, it cannot be a node.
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
        return self.family == BLOCKS
