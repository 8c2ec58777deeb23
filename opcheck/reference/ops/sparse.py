"""Ops on CSR and row-sparse tensors."""

from dataclasses import replace
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments, Case
from opcheck.core.dtypes import all_finite
from opcheck.core.operand import CSR, DENSE, ROWS, Operand, Sparsity
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import get_init_scale, make_indices
from opcheck.reference.ops.products import VALUES
from opcheck.reference.primitives.allowances import or_nan
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.sparse import SparseVar, sparse_matmul

SPARSITY: dict[str, Any] = {"density": Option(0.5, 1.0, 0.0), "power_law": Option(False, True)}
HALF_FILLED = Params(density=0.5, power_law=False)
SPARSE_RESULT = {"barred": ("input",)}
MATRIX: dict[str, Any] = {
    "rows": Size(9, most=1025),
    "cols": Size(7, most=1025),
    **SPARSITY,
    "bulk": 2**15,
}
PRODUCT: dict[str, Any] = {
    "m": Size(9, most=1025),
    "k": Size(11),
    "n": Size(4, most=257),
    **SPARSITY,
    "values": VALUES,
    "bulk": 2**14,
}


def make_operand(storage: str, shape: Shape, p: Params, **details: Any) -> Operand:
    sparsity = None if storage == DENSE else Sparsity(storage, p.density, p.power_law)
    return Operand(shape, sparse=sparsity, **details)


def make_row_indices(rows: int) -> Operand:
    """Return an operand with half of the row numbers, in no order."""
    indices = make_indices(((rows + 1) // 2,), rows)
    return replace(indices, choices=0, prepare=lambda x, rng: rng.permutation(rows)[: x.size])


def retain_rows(x: Var, rows: Var) -> Var:
    is_kept = np.isin(np.arange(x.shape[0]), rows.exact)
    return where(is_kept.reshape(-1, *[1] * (x.ndim - 1)), x, 0.0)


@space(
    **MATRIX,
    storage=Option(
        (CSR, CSR), (ROWS, ROWS), (CSR, DENSE), (DENSE, CSR), (ROWS, DENSE), (DENSE, ROWS)
    ),
    values=("large", "ties", "nan", "inf"),
    invalid={"shapes": lambda p: {"other": make_operand(CSR, (p.rows, p.cols + 1), p)}},
)
def sparse_add_cases(p: Params) -> Arguments:
    input, other = (make_operand(storage, (p.rows, p.cols), p) for storage in p.storage)
    return {"input": input, "other": other}


def _find_sparse_results(case: Case) -> dict[str, str]:
    return {} if DENSE in case.params["storage"] else {"output": case.params["storage"][0]}


@op("sparse", sparse_add_cases, sparse_results=_find_sparse_results, rules=SPARSE_RESULT)
def sparse_add(input: Var, other: Var) -> Var:
    """Two operands of one sparse storage give that storage. With a dense one, the sum is dense."""
    return input + other


@space(
    **PRODUCT,
    storage=Option((CSR, DENSE), (CSR, ROWS), (ROWS, DENSE)),
    transpose=Option(False, True),
    invalid={"inner_size": lambda p: {"other": Operand((p.k + 1, p.n))}},
)
def sparse_dot_cases(p: Params) -> Arguments:
    return {
        "input": make_operand(p.storage[0], (p.k, p.m) if p.transpose else (p.m, p.k), p),
        "other": make_operand(p.storage[1], (p.k, p.n), p, scale=get_init_scale(p.k)),
    } | ({"transpose": True} if p.transpose else {})


@op("sparse", sparse_dot_cases)
def sparse_dot(input: SparseVar, other: Var, transpose: bool = False) -> Var:
    """The dense product of a sparse matrix, or its transpose, and a dense or row-sparse one.

    An entry that is not stored gives 0 or NaN beside one that is not finite.
    """
    left = input.mT if transpose else input
    y = sparse_matmul(left, other)
    if not (all_finite(input.exact) and all_finite(other.exact)):
        y = or_nan(y, np.isnan(left.exact @ other.exact))
    return y


@space(
    **PRODUCT,
    weight=Option(DENSE, ROWS),
    bias=Option(True, False),
    invalid={"weight_size": lambda p: {"weight": Operand((p.n, p.k + 1))}},
)
def sparse_linear_cases(p: Params) -> Arguments:
    weight = make_operand(p.weight, (p.n, p.k), p, role="parameter", scale=get_init_scale(p.k))
    bias = Operand((p.n,), "parameter") if p.bias else None
    return {"input": make_operand(CSR, (p.m, p.k), p), "weight": weight, "bias": bias}


@op("sparse", sparse_linear_cases)
def sparse_linear(input: SparseVar, weight: Var, bias: Var | None = None) -> Var:
    """`linear` on a CSR input, with a dense or row-sparse weight."""
    y = sparse_dot(input, weight.mT)
    return y if bias is None else y + bias


@space(**MATRIX, rank=Option(2, 1, 3), values=("wide", "nan"))
def sparse_retain_cases(p: Params) -> Arguments:
    shape = (p.rows, p.cols, 2)[: p.rank]
    return {"input": make_operand(ROWS, shape, p), "rows": make_row_indices(p.rows)}


@op("sparse", sparse_retain_cases, sparse_results=lambda _: {"output": ROWS}, rules=SPARSE_RESULT)
def sparse_retain(input: Var, rows: Var) -> Var:
    """A row-sparse tensor with only the rows whose numbers are in `rows`."""
    return retain_rows(input, rows)
