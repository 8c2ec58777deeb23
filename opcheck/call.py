"""What goes to a backend and what comes back. Both cross process boundaries."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from opcheck.case import ON, Arguments, leaves
from opcheck.dtypes import Array, Shape
from opcheck.precision import Precision
from opcheck.spec import OpSpec
from opcheck.tiling import Tiling


@dataclass(frozen=True)
class Entries:
    """Where a sparse tensor stores values: row numbers, then column numbers unless it has ROWS."""

    storage: str
    indices: tuple[Array, ...]


@dataclass(frozen=True)
class Sparse:
    """A sparse result. An entry may occur several times, and then its values add up."""

    shape: Shape
    entries: Entries
    values: Array


Returned = Array | Sparse


@dataclass(frozen=True)
class Buffer:
    """A tensor as a view of flat memory. Strides and offset count elements.

    entries: the backend is to make a sparse tensor of these elements. The others are zero.
    """

    base: Array
    shape: Shape
    strides: Shape
    offset: int = 0
    needs_gradient: bool = False
    is_state: bool = False
    on_host: bool = False
    shard: int = 0
    entries: Entries | None = None

    def view(self, base: Array | None = None) -> Array:
        """The tensor's elements, in its own memory or in a copy of that memory."""
        base = self.base if base is None else base
        # Unsigned integers stand in, since as_strided does not know bfloat16.
        bits = base.view(f"u{base.itemsize}")[self.offset :]
        strides = [stride * base.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(bits, self.shape, strides).view(base.dtype)


@dataclass(frozen=True)
class Call:
    """An op with its arguments.

    upstream: if gradients are wanted, one for each output, or None where that is no float.
    mode: how gradients are taken, as in `Case.gradients`.
    companions: by input, what its gradient holds at first (ACCUMULATE), or the upstream gradient
        of its gradient (SECOND).
    kernel: which of the backend's kernels for this op, if it has several.
    identity: the other way by which to compute it, and `helpers`: the ops that it may call.
    seeds: one run for each, after seeding the random generator unless it is None.
    """

    op: OpSpec
    dtype: str
    arguments: Arguments
    upstream: tuple[Buffer | None, ...] = ()
    two_devices: bool = False
    mode: str = ON
    companions: Mapping[str, Buffer] = field(default_factory=dict)
    kernel: str | None = None
    identity: str | None = None
    helpers: Mapping[str, OpSpec] = field(default_factory=dict)
    seeds: tuple[int | None, ...] = (None,)
    tiling: Tiling | None = None

    @property
    def buffers(self) -> dict[str, Buffer]:
        return dict(leaves(self.arguments, Buffer))


@dataclass(frozen=True)
class Trouble:
    """Why a call stopped early. "malformed" is a return value that is no tensor on the device."""

    kind: Literal["unsupported", "exception", "malformed", "crash"]
    message: str
    stage: Literal["forward", "backward"] = "forward"


@dataclass
class Outcome:
    """What a backend obtained. `state` holds whole base buffers; a missing gradient is None.

    second: second derivatives, by input and by the position of an upstream gradient.
    further: the later runs of a call with several seeds. For a tiled call, this outcome holds
        each element's least value among the repeats, and one further outcome the greatest.
    """

    precision: Precision = field(default_factory=Precision)
    outputs: list[Returned] = field(default_factory=list)
    gradients: dict[str, Returned | None] = field(default_factory=dict)
    second: dict[str | int, Returned | None] = field(default_factory=dict)
    state: dict[str, Array] = field(default_factory=dict)
    trouble: Trouble | None = None
    further: list["Outcome"] = field(default_factory=list)


class Executor(Protocol):
    """A backend as a check sees it, whichever process it runs in."""

    def execute(self, call: Call) -> Outcome: ...
