"""Ops on CSR and row-sparse tensors."""

from collections.abc import Sequence

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import arange, concat, fill, make_dense
from opcheck.backends.cupy.autograd import record_vjps
from opcheck.backends.cupy.formulas import evaluate, reduce_sum
from opcheck.backends.cupy.indexing import (
    NO_INDEX,
    Segments,
    bincount,
    group_by_index,
    nonzero,
    search_sorted,
    segment_sum,
    sort_stably,
    take_slices,
)
from opcheck.backends.cupy.ops.arguments import need, need_shape
from opcheck.backends.cupy.ops.pointwise import add
from opcheck.backends.cupy.ops.products import matmul
from opcheck.backends.cupy.ops.selection import add_at, check_indices, take
from opcheck.backends.cupy.ops.shape import cat, swap_axes
from opcheck.backends.cupy.sparse import SparseTensor
from opcheck.backends.cupy.tensor import Tensor, empty

DenseOrSparse = Tensor | SparseTensor


def to_dense(x: DenseOrSparse) -> Tensor:
    return x if isinstance(x, Tensor) else record_vjps(x.to_dense(), (x.values, x.gather_stored))


def sparse_sum(terms: Sequence[SparseTensor]) -> SparseTensor:
    """Add sparse tensors of one shape and storage. The result stores each position once, sorted."""
    first = terms[0]
    positions = concat([x.linear_indices() for x in terms])
    ordered, _ = sort_stably(positions, first.flat_shape[0])
    before = concat([fill(empty((1,), "int64"), NO_INDEX), ordered])[:-1]
    unique = take_slices(ordered, nonzero(evaluate("a != b", "bool", a=ordered, b=before)))
    values = add_at(cat([x.values for x in terms]), search_sorted(unique, positions), unique.size)
    if first.columns is None:
        return SparseTensor(first.shape, values, unique)
    rows, columns = (evaluate(f"a {op} b", "int64", a=unique, b=first.shape[1]) for op in "/%")
    starts = search_sorted(rows, arange(first.shape[0] + 1))
    return SparseTensor(first.shape, values, rows, columns, starts)


def sparse_add(input: DenseOrSparse, other: DenseOrSparse) -> DenseOrSparse:
    need(input.shape == other.shape, f"the shapes {input.shape} and {other.shape} differ")
    both = [x for x in (input, other) if isinstance(x, SparseTensor)]
    if len(both) == 2 and both[0].storage == both[1].storage:
        return sparse_sum(both)
    return add(to_dense(input), to_dense(other))


def sparse_dot(input: SparseTensor, other: DenseOrSparse, transpose: bool = False) -> Tensor:
    dense = to_dense(other)
    need(len(input.shape) == dense.ndim == 2, "both operands must be matrices")
    need(input.shape[not transpose] == dense.shape[0], "the inner sizes differ")
    if input.dtype != dense.dtype:
        raise NotImplementedError("a sparse product's operands must have one dtype")
    if input.columns is not None:
        return _multiply_csr(input, input.columns, dense, transpose)
    if transpose:
        return matmul(swap_axes(input.values), take(dense, input.rows))
    return add_at(matmul(input.values, dense), input.rows, input.shape[0])


def _multiply_csr(matrix: SparseTensor, columns: Tensor, dense: Tensor, transpose: bool) -> Tensor:
    values = make_dense(matrix.values)

    def multiply(x: Tensor, transposed: bool) -> Tensor:
        if matrix.starts and not transposed:
            return segment_sum(x, Segments(matrix.starts, columns), weights=values)
        starts, order = group_by_index(columns, matrix.shape[1])
        by_column = Segments(starts, take_slices(matrix.rows, order))
        return segment_sum(x, by_column, weights=take_slices(values, order))

    def to_values(g: Tensor) -> Tensor:
        by_row, by_column = (dense, g) if transpose else (g, dense)
        a, b = take_slices(by_row, matrix.rows), take_slices(by_column, columns)
        return reduce_sum("a * b", [1], a=a, b=b)[:, 0]

    y = multiply(dense, transpose)
    return record_vjps(y, (matrix.values, to_values), (dense, lambda g: multiply(g, not transpose)))


def sparse_linear(input: SparseTensor, weight: DenseOrSparse, bias: Tensor | None = None) -> Tensor:
    need_shape(bias, weight.shape[:1], "bias")
    y = sparse_dot(input, swap_axes(to_dense(weight)))
    return add(y, bias) if bias else y


def sparse_retain(input: SparseTensor, rows: Tensor) -> SparseTensor:
    need(input.columns is None, "the input must be row-sparse")
    wanted = nonzero(take_slices(bincount(check_indices(rows), input.shape[0]), input.rows))
    return SparseTensor(input.shape, take(input.values, wanted), take_slices(input.rows, wanted))


_NAMED_AS_OPS: list[Kernel] = [sparse_add, sparse_dot, sparse_linear, sparse_retain]
KERNELS: dict[str, Kernel] = {kernel.__name__: kernel for kernel in _NAMED_AS_OPS}
