"""Reductions along axes, running sums and the softmaxes."""

from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, Space, select_unusual
from opcheck.core.case import Arguments, Case
from opcheck.core.dtypes import DEFAULT_DTYPES, FLOAT_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Dims, Var, arithmetic, scale_exactly, using
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.shapes import slice_along
from opcheck.reference.primitives.softmax import log_softmax, logsumexp, softmax
from opcheck.reference.primitives.statistics import moments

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


CASTING = ("dtype",)
ONE_AXIS = ("last", "first", "middle", "channels", "only")
NONFINITE = ("masked", "nan", "inf")
SOFTMAX_VALUES = ("positive", "broad", "saturated", "offset", "sunken", "constant", *NONFINITE)
SUM_VALUES = ("positive", "large", "tiny", "offset", "constant", "nan", "inf")


def one_axis_space(values: tuple[str, ...], large: str = "float16") -> Space:
    options = {"axis": Option(*ONE_AXIS, apart=("0d",))}
    return Space(_along, SIZES, options, values, OUT_OF_RANGE, large=batched("input", dtype=large))


def axes_space(
    values: tuple[str, ...], least: int = 0, named: bool = False, **own: Option
) -> Space:
    """least: the fewest elements that can be reduced. named: the op takes no `dim=None`."""
    options = {"keepdim": Option(False, True), **own}

    def build(p: Params) -> Arguments | None:
        if least and p.axis == "all" and not p.rows:
            return None
        arguments = _along(p) | select_unusual(p, options)
        return arguments | ({"dim": (0, 1)} if named and p.axis == "all" else {})

    sizes = SIZES | {"length": Size(19, least, SIZES["length"].most)}
    axis = Option(*ONE_AXIS, "outer", "inner", "all", apart=("0d",))
    invalid = OUT_OF_RANGE | {"repeated_axis": lambda p: {"dim": (1, 1)}}
    return Space(build, sizes, {"axis": axis, **options}, values, invalid, large=batched("input"))


softmax_cases, sum_cases = one_axis_space(SOFTMAX_VALUES), axes_space(SUM_VALUES)


def _sum_dtype(case: Case) -> str:
    return case.dtype if case.dtype in FLOAT_DTYPES else "int64"


@op("reductions", sum_cases, dtypes=DEFAULT_DTYPES, result_dtype=_sum_dtype, not_covered=CASTING)
def sum(input: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    return input.sum(dim, keepdim)


@op("reductions", sum_cases, not_covered=CASTING)
def mean(input: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    return input.sum(dim, keepdim) / input.count(dim)


op("reductions", softmax_cases, not_covered=CASTING)(softmax)
op("reductions", softmax_cases, not_covered=CASTING)(log_softmax)
op("reductions", axes_space(SOFTMAX_VALUES, named=True))(logsumexp)


@op(
    "reductions",
    axes_space(("ties", "near", "large", "sunken", *NONFINITE), 1),
    dtypes=DEFAULT_DTYPES,
)
def amax(input: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    """Equal maxima share the gradient evenly, as PyTorch documents."""
    axes = tuple(axis + 1 for axis in input.axes(dim))
    peak = input.samples.max(axes, keepdims=True)
    hits = (input.samples == peak).astype(np.float64)
    count = Var(hits.sum(axes, keepdims=True))
    y = Var(peak, (input, lambda g: scale_exactly(g / store(count), Var(hits))))
    return y.as_reduced(dim, keepdim)


@op("reductions", axes_space((*SUM_VALUES, "flat"), correction=Option(1, 0, 1.5)))
def var(input: Var, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Var:
    with using(arithmetic().with_wide_range):
        _, _, variance = moments(input, input.axes(dim), correction)
    return store(variance).as_reduced(dim, keepdim)


@op(
    "reductions",
    one_axis_space(SUM_VALUES, "float32"),
    dtypes=DEFAULT_DTYPES,
    result_dtype=_sum_dtype,
    not_covered=CASTING,
)
def cumsum(input: Var, dim: int) -> Var:
    if input.ndim == 0:
        return input[...]
    axis, back = dim % input.ndim + 1, slice_along(dim, input.ndim, slice(None, None, -1))
    sums, rules = input.samples.cumsum(axis), arithmetic()
    # A running sum hands each of its rounding errors on to all that follow.
    drift = np.nan_to_num(rules.in_accumulator.store(sums) - sums, posinf=0, neginf=0).cumsum(axis)
    count = np.arange(1, input.shape[dim] + 1).reshape(-1, *[1] * (input.ndim - axis))
    samples = rules.round_sum(sums + drift, lambda: (input.samples[:1] ** 2).cumsum(axis), count)
    return Var(samples, (input, lambda g: cumsum(g[back], dim)[back]))
