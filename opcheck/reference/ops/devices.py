"""Ops whose tensors lie on several devices."""

import math
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.case import Arguments, Case
from opcheck.core.operand import DENSE, ROWS, Operand
from opcheck.reference.definition import op, update_state
from opcheck.reference.engine import Var
from opcheck.reference.ops.sparse import (
    HALF_FILLED,
    SPARSITY,
    make_operand,
    make_row_indices,
    retain_rows,
)
from opcheck.reference.primitives.choices import minimum, where
from opcheck.reference.primitives.shapes import stack
from opcheck.reference.primitives.sparse import SparseVar
from opcheck.reference.primitives.statistics import norm

SHARED: dict[str, Any] = {
    "rows": Size(5, most=1025),
    "cols": Size(7),
    "storage": Option(DENSE, ROWS),
    "placement": Option("together", "with_host", apart=("spread",)),
    "bulk": 2**15,
}


def _place(p: Params, operands: list[Operand]) -> list[Operand]:
    hosted, spread = p.placement == "with_host", p.placement == "spread"
    return [
        replace(operand, requires_grad=False, on_host=hosted and i % 2 == 1, shard=i * spread)
        for i, operand in enumerate(operands)
    ]


@space(
    **SHARED,
    max_norm=Option(0.125, 4096.0),
    norm_type=Option(2.0, 1.0, 3.0, math.inf),
    values=("positive", "large", "tiny", "nan", "late_nan", "inf"),
    invalid={
        "nonfinite": lambda p: {
            "grads": [Operand((3,), prepare=lambda x, _: x * np.inf, updated=True)],
            "error_if_nonfinite": True,
        }
    },
)
def clip_cases(p: Params) -> Arguments | None:
    if p.norm_type == math.inf and not p.rows * p.cols:  # an empty tensor has no maximum
        return None
    kinds = ((DENSE, (p.cols,)), (p.storage, (p.rows, p.cols)), (p.storage, (6, 2, 1, 3)))
    details = {"scale": 1 / 16, "updated": True}
    grads = [make_operand(storage, shape, HALF_FILLED, **details) for storage, shape in kinds]
    order = {} if p.norm_type == 2 else {"norm_type": p.norm_type}
    return {"grads": _place(p, grads), "max_norm": p.max_norm, **order}


@op("devices", clip_cases)
def clip_grad_norm(
    grads: list[Var], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Var:
    """`clip_grad_norm_` on the gradients themselves, which may be row-sparse.

    It scales them in place, and returns their total norm on the first one's device.
    """
    total = norm(stack([norm(g.flatten(), norm_type) for g in grads]), norm_type)
    scale = minimum(max_norm / (total + 1e-6), 1.0)
    for g in grads:
        update_state(g, where(g.stored, g * scale, 0.0) if isinstance(g, SparseVar) else g * scale)
    return total


@space(
    **SHARED,
    **SPARSITY,
    shards=Option(4, 1, 5),
    pulled=Option(False, True),
    values=("positive", "large", "nan", "inf"),
    invalid={"shapes": lambda p: {"shards": [Operand((2, 3)), Operand((2, 4))]}},
)
def aggregate_cases(p: Params) -> Arguments:
    shards = _place(p, [make_operand(p.storage, (p.rows, p.cols), p)] * p.shards)
    return {"shards": shards} | ({"rows": make_row_indices(p.rows)} if p.pulled else {})


def _find_sparse_results(case: Case) -> dict[str, str]:
    return {"output": ROWS} if case.params["pulled"] or case.params["storage"] == ROWS else {}


@op("devices", aggregate_cases, sparse_results=_find_sparse_results)
def aggregate(shards: list[Var], rows: Var | None = None) -> Var:
    """The sum of dense or row-sparse shards, in their storage, on the first one's device.

    With `rows`, it is only those rows of the sum, row-sparse.
    """
    total = reduce(add, shards)[...]
    return total if rows is None else retain_rows(total, rows)
