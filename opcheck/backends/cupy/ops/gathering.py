"""Ops whose tensors may lie on the host and on the GPU. The GPU does all of the arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import replace

from opcheck.backends.base import Kernel
from opcheck.backends.cupy.arrays import converted, joined, reshaped
from opcheck.backends.cupy.formulas import assign, computed, reduced
from opcheck.backends.cupy.ops.arguments import need
from opcheck.backends.cupy.ops.pointwise import add_n
from opcheck.backends.cupy.ops.selection import checked_indices, take
from opcheck.backends.cupy.ops.sparse import Either, sparse_retain, sparse_sum, to_dense
from opcheck.backends.cupy.sparse import SparseTensor
from opcheck.backends.cupy.staging import as_device_tensor, staging
from opcheck.backends.cupy.tensor import Tensor

# How a norm's terms are combined, each term, and the norm of their total.
_POWERS = ("Sum", "pow(fabs(x), p)", "pow(x, 1 / p)")
_GREATEST = ("Max", "fabs(x)", "larger(x, T(0))")


def _reached(x: Either) -> Either:
    if isinstance(x, Tensor):
        return as_device_tensor(x)
    return replace(x, values=as_device_tensor(x.values), rows=as_device_tensor(x.rows))


def clip_grad_norm(
    grads: Sequence[Either],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    need(grads and norm_type > 0, "there must be a gradient, and a positive norm_type")
    values = [as_device_tensor(g if isinstance(g, Tensor) else g.values) for g in grads]
    combine, term, root = _GREATEST if norm_type == math.inf else _POWERS
    # In float64, where no power of a narrower number overflows.
    parts = [reduced([term], range(x.ndim), combine, "float64", x=x, p=norm_type) for x in values]
    [total] = reduced(["x"], [0], combine, x=joined([reshaped(part, (1,)) for [part] in parts]))
    norm = computed(root, "float64", x=total[0], p=norm_type)
    if error_if_nonfinite:
        need(math.isfinite(staging.read(norm)), "the norm of the gradients is not finite")
    for x in values:
        statement = "y = x * smaller(most / (norm + T(1e-6)), T(1))"
        assign(statement, {"y": x}, x=x, norm=norm, most=max_norm)
    return converted(norm, values[0].dtype)


def aggregate(shards: Sequence[Either], rows: Tensor | None = None) -> Either:
    need(len({shard.shape for shard in shards}) == 1, "the shards must have one shape")
    terms = list(map(_reached, shards))
    sparse = [x for x in terms if isinstance(x, SparseTensor)]
    if len(sparse) == len(terms):
        total = sparse_sum(sparse)
        return sparse_retain(total, rows) if rows else total
    dense = add_n(list(map(to_dense, terms)))
    if rows is None:
        return dense
    index = checked_indices(rows)
    return SparseTensor(dense.shape, take(dense, index), index)


GATHERING: dict[str, Kernel] = {"clip_grad_norm": clip_grad_norm, "aggregate": aggregate}
