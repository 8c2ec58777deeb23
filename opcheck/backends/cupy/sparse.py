"""CSR and row-sparse tensors."""

import math
from dataclasses import dataclass, replace

from opcheck.backends.cupy.arrays import view_or_copy
from opcheck.backends.cupy.formulas import evaluate
from opcheck.backends.cupy.indexing import scatter_add, take_slices
from opcheck.backends.cupy.tensor import Tensor
from opcheck.core.dtypes import Shape
from opcheck.core.operand import CSR, ROWS


@dataclass(frozen=True)
class SparseTensor:
    """rows: of each value. With columns it is CSR, and starts says where each row begins.

    Without, a value is a whole row. Only gradients may repeat a row.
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
        """With one axis for the places."""
        return (math.prod(self.shape),) if self.columns else self.shape

    def linear_indices(self) -> Tensor:
        if self.columns is None:
            return self.rows
        width = self.shape[1]
        return evaluate("row * width + at", "int64", row=self.rows, width=width, at=self.columns)

    def with_values(self, values: Tensor) -> "SparseTensor":
        return replace(self, values=values)

    def to_dense(self) -> Tensor:
        return view_or_copy(
            scatter_add(self.values, self.linear_indices(), self.flat_shape[0]), self.shape
        )

    def gather_stored(self, dense: Tensor) -> Tensor:
        """A dense tensor's values at the places that this one stores."""
        return take_slices(view_or_copy(dense, self.flat_shape), self.linear_indices())


def densify(x: Tensor | SparseTensor) -> Tensor:
    return x.to_dense() if isinstance(x, SparseTensor) else x
