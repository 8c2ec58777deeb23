"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, space
from opcheck.core.case import Arguments
from opcheck.core.dtypes import (
    DEFAULT_DTYPES,
    DEFAULT_NUMBERS,
    FLOAT_DTYPES,
    FORMATS,
    INTEGER_DTYPES,
    Array,
)
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import always_bool, op
from opcheck.reference.engine import Value, Var, arithmetic, as_var, using
from opcheck.reference.ops.elementwise import (
    ANYWHERE,
    SIZES,
    WHOLE_DOMAIN,
    elementwise,
    shape_at,
    unary_space,
)
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.allowances import either, store
from opcheck.reference.primitives.choices import apply_step, where

POSITIVE = (0.0, math.inf)
UNIT = (-1.0, 1.0)
SENSITIVE = {"amp": "float32"}
FILLING = {"shape_only": ("input",)}
PLACEMENT = ("dtype", "layout", "device", "requires_grad", "memory_format")


def unary(
    name: str,
    maths: Callable[[Var], Var],
    domain: tuple[float, float] = ANYWHERE,
    doc: str | None = None,
    **details: Any,
) -> None:
    """`domain` bounds the ordinary values. Hard values also go beyond it, where NaN is due."""

    def named(input: Var) -> Var:
        return maths(input)

    named.__doc__ = doc
    elementwise("pointwise", unary_space(domain), name=name, **details)(named)


def exact(name: str, maths: Callable[[Var], Var], **details: Any) -> None:
    unary(name, maths, exact_at_infinity=True, **details)


def _sign(x: Var) -> Var:
    return either(
        apply_step(np.sign, x), lambda: apply_step(lambda v: np.sign(np.nan_to_num(v)), x)
    )


def round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return whole + np.sign(x) * (np.abs(x - whole) >= 0.5)


exact("abs", functions.absolute, dtypes=DEFAULT_NUMBERS)
exact("neg", lambda x: -x, dtypes=DEFAULT_NUMBERS)
exact("sign", _sign, dtypes=DEFAULT_NUMBERS, doc="At NaN: 0 as in PyTorch, or NaN as in NumPy.")
exact("floor", lambda x: apply_step(np.floor, x))
exact("ceil", lambda x: apply_step(np.ceil, x))
exact("trunc", lambda x: apply_step(np.trunc, x))
exact("round", lambda x: apply_step(np.rint, x), not_covered=("decimals",))
exact("round_half_away", lambda x: apply_step(round_half_away, x), doc="Ties go away from zero.")
exact("clone", lambda x: x[...], dtypes=DEFAULT_DTYPES, not_covered=("memory_format",))
exact(
    "zeros_like",
    lambda x: as_var(np.zeros(x.shape)),
    dtypes=DEFAULT_DTYPES,
    not_covered=PLACEMENT,
    rules=FILLING,
)
exact(
    "ones_like",
    lambda x: as_var(np.ones(x.shape)),
    dtypes=DEFAULT_DTYPES,
    not_covered=PLACEMENT,
    rules=FILLING,
)
exact("exp", functions.exp, rules=SENSITIVE)
unary("square", lambda x: x * x, dtypes=DEFAULT_NUMBERS, rules=SENSITIVE)
unary("reciprocal", functions.reciprocal, rules=SENSITIVE)
unary("sqrt", functions.sqrt, POSITIVE)
unary("rsqrt", functions.rsqrt, POSITIVE, rules=SENSITIVE)
unary("cbrt", functions.cbrt, doc="The real cube root.")
unary(
    "rcbrt", lambda x: functions.reciprocal(functions.cbrt(x)), doc="1 / `cbrt`.", rules=SENSITIVE
)
unary("expm1", functions.expm1, rules=SENSITIVE)
unary("log", functions.log, POSITIVE, rules=SENSITIVE)
unary("log2", functions.log2, POSITIVE, rules=SENSITIVE)
unary("log10", functions.log10, POSITIVE, rules=SENSITIVE)
unary("log1p", functions.log1p, (-1.0, math.inf), rules=SENSITIVE)
unary("sin", functions.sin)
unary("cos", functions.cos)
unary("tan", functions.tan, rules=SENSITIVE)
unary("asin", functions.asin, UNIT, rules=SENSITIVE)
unary("acos", functions.acos, UNIT, rules=SENSITIVE)
unary("atan", functions.atan)
unary("sinh", functions.sinh, rules=SENSITIVE)
unary("cosh", functions.cosh, rules=SENSITIVE)
unary("tanh", functions.tanh)
unary("asinh", functions.asinh)
unary("acosh", functions.acosh, (1.0, math.inf), rules=SENSITIVE)
unary("atanh", functions.atanh, UNIT, rules=SENSITIVE)
unary("deg2rad", lambda x: x * (math.pi / 180))
unary("rad2deg", lambda x: x * (180 / math.pi))
unary("erf", functions.erf)
unary("erfinv", functions.erfinv, UNIT, rules=SENSITIVE)
unary(
    "gamma",
    functions.gamma,
    doc="The gamma function, with NaN at negative integers.",
    rules=SENSITIVE,
)
unary("lgamma", functions.lgamma, rules=SENSITIVE)


@op("pointwise", unary_space(coarse=True), dtypes=DEFAULT_DTYPES, result_dtype=always_bool)
def logical_not(input: Var) -> Var:
    return apply_step(np.logical_not, input)


BOUNDS = {
    "both": (-1, 2),
    "min": (-1, None),
    "max": (None, 1),
    "from_zero": (0, 6),
    "to_zero": (-1, 0),
    "crossed": (2, -1),
    "infinite": (-math.inf, math.inf),
    "nan_min": (math.nan, 1),
    "nan_max": (-1, math.nan),
}


@space(
    **SIZES,
    rank=Option(2, 1, 4, apart=(0,)),
    bounds=Option(
        "both",
        "min",
        "max",
        "from_zero",
        "to_zero",
        "tensors",
        apart=("crossed", "infinite", "nan_min", "nan_max"),
    ),
    values=WHOLE_DOMAIN,
    invalid={"no_bounds": lambda p: {"min": None, "max": None}},
    large=batched("input"),
)
def clamp_cases(p: Params) -> Arguments | None:
    shape = shape_at(p)
    if p.bounds == "tensors":
        low, high = Operand(shape[-1:], domain=(-2, 0)), Operand(shape, "parameter", domain=(0, 2))
        return {"input": Operand(shape), "min": low, "max": high}
    bounds = dict(zip(("min", "max"), BOUNDS[p.bounds], strict=True))
    if p.dtype in INTEGER_DTYPES and any(isinstance(bound, float) for bound in bounds.values()):
        return None
    return {"input": Operand(shape), **bounds}


@elementwise("pointwise", clamp_cases, exact_at_infinity=True, dtypes=DEFAULT_NUMBERS)
def clamp(input: Var, min: Value | None = None, max: Value | None = None) -> Var:
    return choices.clamp(input, min, max)


@elementwise("pointwise", unary_space(beta=Option(1.0, 0.25, 3.0)))
def smooth_l1(input: Var, beta: float = 1.0) -> Var:
    """x² / (2 beta) where abs(x) < beta, and else abs(x) - beta / 2."""
    size = functions.absolute(input)
    inside = apply_step(np.less, size, beta)
    near = where(inside, input, 0.0)
    with using(arithmetic().with_wide_range):
        quadratic = 0.5 * near * near / beta
    return where(inside, store(quadratic), size - 0.5 * beta)


@space(
    **SIZES,
    rank=Option(2, 1, 4, apart=(0,)),
    to=Option(*DEFAULT_DTYPES),
    values=(*WHOLE_DOMAIN, "large"),
    large=batched("input", to="bfloat16"),
)
def cast_cases(p: Params) -> Arguments:
    return {"input": Operand(shape_at(p)), "dtype": p.to}


@elementwise(
    "pointwise",
    cast_cases,
    exact_at_infinity=True,
    dtypes=DEFAULT_DTYPES,
    result_dtype=lambda case: case.arguments["dtype"],
)
def cast(input: Var, dtype: str) -> Var:
    """`dtype` is a name such as `"float16"`. Floats round to nearest even, directly or by way of
    float32. Integers truncate.
    """
    if dtype not in FLOAT_DTYPES:
        return apply_step(np.trunc if dtype in INTEGER_DTYPES else lambda x: x != 0, input)
    form = FORMATS[dtype]
    direct = form.round(input.samples)
    twice = form.round(FORMATS["float32"].round(input.samples))
    y = Var(direct, (input, lambda g: g))
    same = dtype == "float64" or np.array_equal(direct, twice, equal_nan=True)
    return y if same else either(y, lambda: Var(twice))
