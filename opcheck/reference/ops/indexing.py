"""Picking slices by index, and adding them into place."""

from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import DEFAULT_DTYPES, DEFAULT_NUMBERS
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.ops.common import make_indices
from opcheck.reference.ops.shape import VALUES
from opcheck.reference.primitives import shapes

INDEXED: dict[str, Any] = {
    "rows": Size(5, least=1, most=1025),
    "picks": Size(7),
    "width": Size(6, most=1025),
    "axis": Option(
        "first", "last", "middle", "only", sweep=("first_of_three", "between", "last_of_four")
    ),
    "index": Option("int64", "int32"),
    "bulk": 2**15,
}


def _lay_out(p: Params, n: int) -> tuple[Shape, int]:
    """Return a shape whose indexed axis has `n` elements, and that axis."""
    return {
        "first": ((n, p.width), 0),
        "last": ((p.width, n), -1),
        "middle": ((2, n, 2, p.width), 1),
        "only": ((n,), 0),
        "first_of_three": ((n, 3, p.width), 0),
        "between": ((3, n, p.width), 1),
        "last_of_four": ((2, p.width, 3, n), 3),
    }[p.axis]


def _build_selection(p: Params) -> Arguments:
    shape, dim = _lay_out(p, p.rows)
    index = make_indices((p.picks,), p.rows, p.index)
    return {"input": Operand(shape), "dim": dim, "index": index}


select_cases = space(
    **INDEXED,
    values=(*VALUES, "positive"),
    invalid={
        "axis": lambda p: {"dim": 2},
        "index_rank": lambda p: {"index": make_indices((2, 2), 2)},
    },
    large=batched("input", dtype="float32", axis="last"),
)(_build_selection)


@op("shape", select_cases, dtypes=DEFAULT_DTYPES)
def index_select(input: Var, dim: int, index: Var) -> Var:
    return shapes.take(input, index.integers, dim)


@space(
    **INDEXED,
    alpha=Option(1, -3, sweep=(0, -1, 2)),
    values=("positive", "large", "nan", "inf"),
    invalid={"source_size": lambda p: {"source": Operand((p.picks + 1, p.width))}},
    large=batched("input", "source", dtype="float32", axis="last"),
)
def index_add_cases(p: Params) -> Arguments:
    scaled = {} if p.alpha == 1 else {"alpha": p.alpha}
    return _build_selection(p) | {"source": Operand(_lay_out(p, p.picks)[0]), **scaled}


@op("shape", index_add_cases, dtypes=DEFAULT_NUMBERS)
def index_add(input: Var, dim: int, index: Var, source: Var, *, alpha: float = 1) -> Var:
    size = input.shape[dim]
    places = np.concatenate([np.arange(size), index.integers])
    return shapes.scatter_add(shapes.concat([input, source * alpha], dim), places, size, dim)
