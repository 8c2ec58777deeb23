"""The one description of a tensor: its shape, dtype, role, and how its values are drawn.

Catalogue ops build an `Operand` directly. A tensor in a block's graph (`core.graph.Value`) adds a
name, and one that the user passed in (`cases.given.Given`) adds its array. Both are operands.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from numpy.random import Generator

from opcheck.core.arrays import Array, Device, Shape
from opcheck.core.dtypes import FLOAT_DTYPES, INTEGER_DTYPES

# Storage formats. ROWS holds some whole rows, as an embedding's gradient does.
CSR, ROWS, DENSE = "csr", "rows", "dense"
UNBOUNDED = (-math.inf, math.inf)

Role = Literal["data", "parameter", "state", "constant", "result"]


@dataclass(frozen=True)
class Sparsity:
    """How a sparse operand is stored and filled. With `power_law`, few rows hold most entries."""

    storage: str
    density: float = 0.5
    power_law: bool = False


@dataclass(frozen=True)
class Operand:
    """A tensor argument of an op.

    role: "data" takes the case's hard values, "parameter" keeps ordinary ones, "state" is
        updated by the op, "constant" gets no gradient, and "result" is made by a graph's node.
    dtype: None stands for the dtype under test.
    scale, domain: the spread and the bounds of its ordinary values.
    prepare: turns the drawn values into the final ones, such as a normalised distribution.
    coarse: its ordinary values are -1, 0 and 1, so that many are zero or equal.
    requires_grad: False for data or a parameter that gets no gradient.
    updated: the op writes it in place, though its role is "data".
    shard: the index of the device that holds it, modulo the number of devices.
    geometry: its strides and offset where the case names no layout. None means contiguous.
    memory_of: an earlier argument, from the start of whose memory it takes its elements.
    choices: for indices that may repeat, how many valid values they have, counted from 0.
    device: in a large case, where its data lies and is judged. None means NumPy, on the host.
    """

    shape: Shape
    role: Role = "data"
    dtype: str | None = None
    scale: float = 1.0
    domain: tuple[float, float] = UNBOUNDED
    prepare: Callable[[Array, Generator], Array] | None = None
    on_host: bool = False
    coarse: bool = False
    requires_grad: bool = True
    updated: bool = False
    shard: int = 0
    sparse: Sparsity | None = None
    geometry: tuple[Shape, int] | None = None
    device: Device | None = None
    memory_of: str | None = None
    choices: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        """True if the operand names a floating-point dtype of its own."""
        return self.dtype in FLOAT_DTYPES

    @property
    def is_state(self) -> bool:
        return self.updated or self.role == "state"

    @property
    def holds_indices(self) -> bool:
        """True for an integer constant with bounds, whose values cover the whole range."""
        is_bounded = math.isfinite(self.domain[1])
        return self.role == "constant" and self.dtype in INTEGER_DTYPES and is_bounded
