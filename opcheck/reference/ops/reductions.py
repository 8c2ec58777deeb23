"""Reductions along axes, running sums and the softmaxes."""

from functools import cache
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, Space, select_unusual
from opcheck.core.case import Arguments, Case
from opcheck.core.dtypes import DEFAULT_DTYPES, FLOAT_DTYPES, zero_nonfinite
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Dims, Var, arithmetic, scale_exactly
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.shapes import slice_along
from opcheck.reference.primitives.softmax import log_softmax, logsumexp, softmax
from opcheck.reference.primitives.statistics import moments

# `length` is the reduced axis wherever that lies, so that its ladder meets every kernel.
SIZES: dict[str, Any] = {"length": Size(19, most=2**16 + 1), "rows": Size(5)}
OUT_OF_RANGE = {"axis": lambda p: {"dim": 2}, "negative_axis": lambda p: {"dim": -3}}


def _build_arguments(p: Params) -> Arguments:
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
        "third": ((2, 3, p.length, p.rows), 2),
        "fifth": ((2, 1, p.rows, 2, p.length), 4),
        "unit": ((1, p.length, 1), 1),
        "leading": ((p.length, 3, p.rows), (0, 1)),
        "alternate": ((2, p.length, p.rows, 3), (3, 1)),
        "sides": ((3, p.rows, 2, p.length), (0, 2, 3)),
        "single": ((p.rows, p.length), (1,)),
        "first_of_three": ((p.length, 3, p.rows), 0),
        "last_of_three": ((3, p.rows, p.length), 2),
        "between": ((3, p.length, p.rows), 1),
        "first_of_four": ((p.length, 2, p.rows, 3), 0),
        "third_of_six": ((2, 2, p.length, 2, p.rows, 2), 2),
        "spatial": ((2, 3, p.rows, p.length), (2, 3)),
        "centre": ((2, p.length, 3, p.rows), (1, 2)),
        "odd_of_five": ((2, p.length, 2, 3, p.rows), (1, 3)),
        "even_of_five": ((2, p.rows, 3, 2, p.length), (0, 2, 4)),
        "with_unit": ((p.length, 1, p.rows, 1), (0, 1)),
        "every": ((3, 2, p.length), (0, 1, 2)),
    }[p.axis]
    return {"input": Operand(shape), "dim": dim}


CASTING = ("dtype",)
ONE_AXIS = ("last", "first", "middle", "channels", "only")
_RARE_AXIS = ("third", "fifth", "unit")
_SWEPT_AXIS = ("first_of_three", "last_of_three", "between", "first_of_four", "third_of_six")
_SWEPT_AXES = ("spatial", "centre", "odd_of_five", "even_of_five", "with_unit", "every")
NONFINITE = ("masked", "nan", "inf")
SOFTMAX_VALUES = ("positive", "broad", "saturated", "offset", "sunken", "constant", *NONFINITE)
MAX_VALUES = ("ties", "near", "large", "sunken", *NONFINITE)
SUM_VALUES = ("positive", "large", "tiny", "offset", "constant", "nan", "inf")


def make_one_axis_space(values: tuple[str, ...], large: str = "float16") -> Space:
    options = {"axis": Option(*ONE_AXIS, apart=("0d",), rare=_RARE_AXIS, sweep=_SWEPT_AXIS)}
    return Space(
        _build_arguments, SIZES, options, values, OUT_OF_RANGE, large=batched("input", dtype=large)
    )


def make_axes_space(
    values: tuple[str, ...], least: int = 0, needs_dim: bool = False, **own: Option
) -> Space:
    """Return the cases of a reduction of `least` or more elements, along one or more axes."""
    options = {"keepdim": Option(False, True), **own}

    def build(p: Params) -> Arguments | None:
        if least and p.axis == "all" and not p.rows:
            return None
        arguments = _build_arguments(p) | select_unusual(p, options)
        return arguments | ({"dim": (0, 1)} if needs_dim and p.axis == "all" else {})

    sizes = SIZES | {"length": Size(19, least, SIZES["length"].most)}
    rare = (*_RARE_AXIS, "leading", "alternate", "sides", "single")
    axis = Option(
        *ONE_AXIS,
        "outer",
        "inner",
        "all",
        apart=("0d",),
        rare=rare,
        sweep=_SWEPT_AXIS + _SWEPT_AXES,
    )
    invalid = OUT_OF_RANGE | {"repeated_axis": lambda p: {"dim": (1, 1)}}
    return Space(build, sizes, {"axis": axis, **options}, values, invalid, large=batched("input"))


softmax_cases, sum_cases = make_one_axis_space(SOFTMAX_VALUES), make_axes_space(SUM_VALUES)


def _get_sum_dtype(case: Case) -> str:
    return case.dtype if case.dtype in FLOAT_DTYPES else "int64"


SUMMING: dict[str, Any] = {"dtypes": DEFAULT_DTYPES, "result_dtype": _get_sum_dtype}


@op("reductions", sum_cases, **SUMMING, not_covered=CASTING)
def sum(input: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    return input.sum(dim, keepdim)


@op("reductions", sum_cases, not_covered=CASTING)
def mean(input: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    return input.mean(dim, keepdim)


op("reductions", softmax_cases, not_covered=CASTING)(softmax)
op("reductions", softmax_cases, not_covered=CASTING)(log_softmax)
op("reductions", make_axes_space(SOFTMAX_VALUES, needs_dim=True))(logsumexp)


@op("reductions", make_axes_space(MAX_VALUES, least=1), dtypes=DEFAULT_DTYPES)
def amax(input: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    """Equal maxima share the gradient evenly, as PyTorch documents."""
    axes = input.sample_axes(dim)
    peak = input.samples.max(axes, keepdims=True)
    hits = (input.samples == peak).astype(np.float64)
    count = Var(hits.sum(axes, keepdims=True))
    y = Var(peak, (input, lambda g: scale_exactly(g / store(count), Var(hits))))
    return y.as_reduced(dim, keepdim)


@op(
    "reductions", make_axes_space((*SUM_VALUES, "flat"), correction=Option(1, 0, 1.5, rare=(2, -1)))
)
def var(input: Var, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Var:
    _, _, variance = moments(input, input.axes(dim), correction)
    return store(variance).as_reduced(dim, keepdim)


@op("reductions", make_one_axis_space(SUM_VALUES, "float32"), **SUMMING, not_covered=CASTING)
def cumsum(input: Var, dim: int) -> Var:
    if input.ndim == 0:
        return input[...]
    axis, back = dim % input.ndim + 1, slice_along(dim, input.ndim, slice(None, None, -1))
    sums, rounding = input.samples.cumsum(axis), arithmetic()
    squares = cache(lambda: (input.samples[:1] ** 2).cumsum(axis))
    if not rounding.is_exact_sum(sums, squares):
        # A running sum hands each of its rounding errors on to all that follow.
        sums = sums + zero_nonfinite(rounding.in_accumulator.store(sums) - sums).cumsum(axis)
    count = np.arange(1, input.shape[dim] + 1).reshape(-1, *[1] * (input.ndim - axis))
    y = rounding.round_sum(sums, squares, count)
    return Var(y, (input, lambda g: cumsum(g[back], dim)[back]))
