"""Sums along axes, and the softmaxes."""

from typing import Any

from opcheck.case import Arguments, Case, Operand
from opcheck.cases.space import Option, Params, Size, Space, space
from opcheck.dtypes import DTYPES, FLOATS
from opcheck.reference.definition import op
from opcheck.reference.engine import Var
from opcheck.reference.softmax import log_softmax, softmax

Axes = int | tuple[int, ...] | None

# `length` is the reduced axis wherever that lies, so that its ladder meets every kernel.
SIZES: dict[str, Any] = {"length": Size(19, most=2**16 + 1), "rows": Size(5)}
OUT_OF_RANGE = {"axis": lambda p: {"dim": 2}, "negative_axis": lambda p: {"dim": -3}}


def _along(p: Params) -> Arguments:
    shape, dim = {
        "last": ((p.rows, p.length), -1),
        "first": ((p.length, p.rows), 0),
        "middle": ((p.rows, p.length, 3), 1),
        "channels": ((2, p.length, p.rows, 2), -3),
        "only": ((p.length,), 0),
        "0d": ((), 0),
        "outer": ((2, p.rows, p.length), (0, 2)),
        "inner": ((p.rows, 3, p.length), (-1, -2)),
        "all": ((p.rows, p.length), None),
    }[p.axis]
    return {"input": Operand(shape), "dim": dim}


ONE_AXIS = ("last", "first", "middle", "channels", "only")
SOFTMAX_VALUES = ("positive", "broad", "saturated", "offset", "constant", "masked", "nan", "inf")
softmax_cases = Space(
    _along, SIZES, {"axis": Option(*ONE_AXIS, apart=("0d",))}, SOFTMAX_VALUES, OUT_OF_RANGE
)


@space(
    **SIZES,
    axis=Option(*ONE_AXIS, "outer", "inner", "all", apart=("0d",)),
    keepdim=Option(False, True),
    values=("positive", "large", "tiny", "offset", "constant", "nan", "inf"),
    invalid=OUT_OF_RANGE | {"repeated_axis": lambda p: {"dim": (1, 1)}},
)
def sum_cases(p: Params) -> Arguments:
    return _along(p) | ({"keepdim": True} if p.keepdim else {})


def _sum_dtype(case: Case) -> str:
    return case.dtype if case.dtype in FLOATS else "int64"


@op("reductions", sum_cases, dtypes=DTYPES, result_dtype=_sum_dtype)
def sum(input: Var, dim: Axes = None, keepdim: bool = False) -> Var:
    return input.sum(dim, keepdim)


@op("reductions", sum_cases)
def mean(input: Var, dim: Axes = None, keepdim: bool = False) -> Var:
    return input.sum(dim, keepdim) / input.count(dim)


op("reductions", softmax_cases)(softmax)
op("reductions", softmax_cases)(log_softmax)
