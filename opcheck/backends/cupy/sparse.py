"""CSR and row-sparse tensors."""

import math
from dataclasses import dataclass, replace

from opcheck.backends.cupy.arrays import view_or_copy
from opcheck.backends.cupy.formulas import evaluate
from opcheck.backends.cupy.indexing import scatter_add, take_slices
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.arrays import Shape
from opcheck.core.operand import CSR, ROWS


@dataclass(frozen=True)
class SparseTensor:
    """Values with their rows: CSR if there are `columns`, and `starts` is then the row pointer.

    In a row-sparse tensor each value is a whole row. Only gradients may repeat a row.
    """

    shape: Shape
    values: Tensor
    rows: Tensor
    columns: Tensor | None = None
    starts: Tensor | None = None

    @property
    def storage(self) -> str:
        return CSR if self.columns else ROWS

    @property
    def dtype(self) -> str:
        return self.values.dtype

    @property
    def flat_shape(self) -> Shape:
        """The shape whose first axis `linear_indices` index."""
        return (math.prod(self.shape),) if self.columns else self.shape

    def linear_indices(self) -> Tensor:
        if self.columns is None:
            return self.rows
        width = self.shape[1]
        return evaluate("row * width + at", "int64", row=self.rows, width=width, at=self.columns)

    def with_values(self, values: Tensor) -> "SparseTensor":
        return replace(self, values=values)

    def to_dense(self) -> Tensor:
        flat = scatter_add(self.values, self.linear_indices(), self.flat_shape[0])
        return view_or_copy(flat, self.shape)

    def gather_stored(self, dense: Tensor) -> Tensor:
        """Return a dense tensor's values at the positions that this one stores."""
        return take_slices(view_or_copy(dense, self.flat_shape), self.linear_indices())


def densify(x: Tensor | SparseTensor) -> Tensor:
    return x.to_dense() if isinstance(x, SparseTensor) else x
