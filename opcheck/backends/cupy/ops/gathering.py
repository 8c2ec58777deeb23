"""Ops whose tensors may lie on the host and on the GPU. The GPU does all of the arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import concat, convert, view_or_copy
from opcheck.backends.cupy.formulas import assign, evaluate, reduce_terms
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.ops.pointwise import add_n
from opcheck.backends.cupy.ops.selection import check_indices, take
from opcheck.backends.cupy.ops.sparse import DenseOrSparse, sparse_retain, sparse_sum, to_dense
from opcheck.backends.cupy.sparse import SparseTensor
from opcheck.backends.cupy.staging import as_device_tensor, staging
from opcheck.backends.cupy.tensor import Tensor

# How a norm's terms are combined, each term, and the norm of their total.
_P_NORM = ("Sum", "pow(fabs(x), p)", "pow(x, 1 / p)")
_MAX_NORM = ("Max", "fabs(x)", "larger(x, T(0))")


def _move_to_device(x: DenseOrSparse) -> DenseOrSparse:
    if isinstance(x, Tensor):
        return as_device_tensor(x)
    return replace(x, values=as_device_tensor(x.values), rows=as_device_tensor(x.rows))


def clip_grad_norm(
    grads: Sequence[DenseOrSparse],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    need(grads and norm_type > 0, "there must be a gradient, and a positive norm_type")
    values = [as_device_tensor(g if isinstance(g, Tensor) else g.values) for g in grads]
    combine, term, root = _MAX_NORM if norm_type == math.inf else _P_NORM
    # In float64, where no power of a narrower number overflows.
    parts = []
    for x in values:
        [part] = reduce_terms([term], range(x.ndim), combine, "float64", x=x, p=norm_type)
        parts.append(view_or_copy(part, (1,)))
    [total] = reduce_terms(["x"], [0], combine, x=concat(parts))
    norm = evaluate(root, "float64", x=total[0], p=norm_type)
    if error_if_nonfinite:
        need(math.isfinite(staging.read(norm)), "the norm of the gradients is not finite")
    for x in values:
        statement = "y = x * smaller(most / (norm + T(1e-6)), T(1))"
        assign(statement, {"y": x}, x=x, norm=norm, most=max_norm)
    return convert(norm, values[0].dtype)


def aggregate(shards: Sequence[DenseOrSparse], rows: Tensor | None = None) -> DenseOrSparse:
    need(len({shard.shape for shard in shards}) == 1, "the shards must have one shape")
    terms = list(map(_move_to_device, shards))
    sparse = [x for x in terms if isinstance(x, SparseTensor)]
    if len(sparse) == len(terms):
        total = sparse_sum(sparse)
        return sparse_retain(total, rows) if rows else total
    dense = add_n(list(map(to_dense, terms)))
    if rows is None:
        return dense
    index = check_indices(rows)
    return SparseTensor(dense.shape, take(dense, index), index)


KERNELS: dict[str, Kernel] = {"clip_grad_norm": clip_grad_norm, "aggregate": aggregate}
