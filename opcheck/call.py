"""What goes to a backend and what comes back. Both cross process boundaries."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from opcheck.case import Arguments, leaves
from opcheck.dtypes import Array, Shape
from opcheck.precision import Precision
from opcheck.spec import OpSpec


@dataclass(frozen=True)
class Buffer:
    """A tensor as a view of flat memory. Strides and offset count elements."""

    base: Array
    shape: Shape
    strides: Shape
    offset: int = 0
    needs_gradient: bool = False
    is_state: bool = False
    on_host: bool = False

    def view(self, base: Array | None = None) -> Array:
        """The tensor's elements, in its own memory or in a copy of that memory."""
        base = self.base if base is None else base
        # Unsigned integers stand in, since as_strided does not know bfloat16.
        bits = base.view(f"u{base.itemsize}")[self.offset :]
        strides = [stride * base.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(bits, self.shape, strides).view(base.dtype)


@dataclass(frozen=True)
class Call:
    """An op with its arguments and, if gradients are wanted, one upstream gradient per output."""

    op: OpSpec
    dtype: str
    arguments: Arguments
    upstream: tuple[Buffer, ...] = ()
    two_devices: bool = False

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
    """What a backend obtained. `state` holds whole base buffers; a missing gradient is None."""

    precision: Precision = field(default_factory=Precision)
    outputs: list[Array] = field(default_factory=list)
    gradients: dict[str, Array | None] = field(default_factory=dict)
    state: dict[str, Array] = field(default_factory=dict)
    trouble: Trouble | None = None


class Executor(Protocol):
    """A backend as a check sees it, whichever process it runs in."""

    def execute(self, call: Call) -> Outcome: ...
