"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.dtypes import (
    DEFAULT_DTYPES,
    DEFAULT_NUMBERS,
    FLOAT_DTYPES,
    FORMATS,
    INTEGER_DTYPES,
)
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import always_bool, op
from opcheck.reference.engine import Value, Var, arithmetic, as_var, using
from opcheck.reference.ops.common import RANK, SIZES, make_shape
from opcheck.reference.ops.elementwise import ANYWHERE, WHOLE_DOMAIN, elementwise, make_unary_space
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.allowances import either, store
from opcheck.reference.primitives.choices import apply_step, where

POSITIVE = (0.0, math.inf)
UNIT = (-1.0, 1.0)
# In a block under mixed precision, these ops stay in float32.
SENSITIVE = {"amp": "float32"}
FILLING: dict[str, Any] = {
    "dtypes": DEFAULT_DTYPES,
    "not_covered": ("dtype", "layout", "device", "requires_grad", "memory_format"),
    "rules": {"shape_only": ("input",)},
}


def define(
    name: str,
    maths: Callable[[Var], Var],
    domain: tuple[float, float] = ANYWHERE,
    doc: str | None = None,
    **details: Any,
) -> None:
    """Register an op. Ordinary values lie in `domain`, and hard ones also beyond, to give NaN.

    At an infinite input it must give the IEEE answer, as C's functions do.
    """

    def apply(input: Var) -> Var:
        return maths(input)

    apply.__doc__ = doc
    cases = make_unary_space(domain)
    elementwise("pointwise", cases, name=name, exact_at_infinity=True, **details)(apply)


def _sign(x: Var) -> Var:
    y = apply_step(np.sign, x)
    return either(y, lambda: apply_step(lambda v: np.sign(np.nan_to_num(v)), x))


def round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return whole + np.sign(x) * (np.abs(x - whole) >= 0.5)


define("abs", functions.absolute, dtypes=DEFAULT_NUMBERS)
define("neg", lambda x: -x, dtypes=DEFAULT_NUMBERS)
define("sign", _sign, dtypes=DEFAULT_NUMBERS, doc="At NaN: 0 as in PyTorch, or NaN as in NumPy.")
define("floor", lambda x: apply_step(np.floor, x))
define("ceil", lambda x: apply_step(np.ceil, x))
define("trunc", lambda x: apply_step(np.trunc, x))
define("round", lambda x: apply_step(np.rint, x), not_covered=("decimals",))
define("round_half_away", lambda x: apply_step(round_half_away, x), doc="Ties go away from zero.")
define("clone", lambda x: x[...], dtypes=DEFAULT_DTYPES, not_covered=("memory_format",))
define("zeros_like", lambda x: as_var(np.zeros(x.shape)), **FILLING)
define("ones_like", lambda x: as_var(np.ones(x.shape)), **FILLING)
define("exp", functions.exp, rules=SENSITIVE)
define("square", lambda x: x * x, dtypes=DEFAULT_NUMBERS, rules=SENSITIVE)
define("reciprocal", functions.reciprocal, rules=SENSITIVE)
define("sqrt", functions.sqrt, POSITIVE)
define("rsqrt", functions.rsqrt, POSITIVE, rules=SENSITIVE)
define("cbrt", functions.cbrt, doc="The real cube root.")
define(
    "rcbrt", lambda x: functions.reciprocal(functions.cbrt(x)), doc="1 / `cbrt`.", rules=SENSITIVE
)
define("expm1", functions.expm1, rules=SENSITIVE)
define("log", functions.log, POSITIVE, rules=SENSITIVE)
define("log2", functions.log2, POSITIVE, rules=SENSITIVE)
define("log10", functions.log10, POSITIVE, rules=SENSITIVE)
define("log1p", functions.log1p, (-1.0, math.inf), rules=SENSITIVE)
define("sin", functions.sin)
define("cos", functions.cos)
define("tan", functions.tan, rules=SENSITIVE)
define("asin", functions.asin, UNIT, rules=SENSITIVE)
define("acos", functions.acos, UNIT, rules=SENSITIVE)
define("atan", functions.atan)
define("sinh", functions.sinh, rules=SENSITIVE)
define("cosh", functions.cosh, rules=SENSITIVE)
define("tanh", functions.tanh)
define("asinh", functions.asinh)
define("acosh", functions.acosh, (1.0, math.inf), rules=SENSITIVE)
define("atanh", functions.atanh, UNIT, rules=SENSITIVE)
define("deg2rad", lambda x: x * (math.pi / 180))
define("rad2deg", lambda x: x * (180 / math.pi))
define("erf", functions.erf)
define("erfinv", functions.erfinv, UNIT, rules=SENSITIVE)
define(
    "gamma",
    functions.gamma,
    doc="The gamma function, with NaN at negative integers.",
    rules=SENSITIVE,
)
define("lgamma", functions.lgamma, rules=SENSITIVE)


@op("pointwise", make_unary_space(coarse=True), dtypes=DEFAULT_DTYPES, result_dtype=always_bool)
def logical_not(input: Var) -> Var:
    return apply_step(np.logical_not, input)


BOUNDS = {
    "both": (-1, 2),
    "min": (-1, None),
    "max": (None, 1),
    "from_zero": (0, 6),
    "to_zero": (-1, 0),
    "crossed": (2, -1),
    "equal": (1, 1),
    "above_zero": (1, 3),
    "below_zero": (None, -1),
    "infinite": (-math.inf, math.inf),
    "nan_min": (math.nan, 1),
    "nan_max": (-1, math.nan),
}


@space(
    **SIZES,
    rank=RANK,
    bounds=Option(
        "both",
        "min",
        "max",
        "from_zero",
        "to_zero",
        "tensors",
        apart=("crossed", "infinite", "nan_min", "nan_max"),
        rare=("equal", "above_zero", "below_zero", "min_tensor", "max_tensor", "tensors_crossed"),
    ),
    values=WHOLE_DOMAIN,
    invalid={"no_bounds": lambda p: {"min": None, "max": None}},
    large=batched("input"),
)
def clamp_cases(p: Params) -> Arguments | None:
    shape = make_shape(p)
    if p.bounds == "tensors":
        low, high = Operand(shape[-1:], domain=(-2, 0)), Operand(shape, "parameter", domain=(0, 2))
        return {"input": Operand(shape), "min": low, "max": high}
    if p.bounds == "tensors_crossed":  # an odd and an even bound, which are never equal
        low = Operand(shape, "parameter", prepare=lambda x, _: 2 * np.floor(x) + 1)
        high = Operand(shape[-1:], "parameter", prepare=lambda x, _: 2 * np.rint(x))
        return {"input": Operand(shape), "min": low, "max": high}
    if p.bounds.endswith("_tensor"):
        bound = {p.bounds.removesuffix("_tensor"): Operand(shape)}
        return {"input": Operand(shape[-1:]), "min": None, "max": None} | bound
    bounds = dict(zip(("min", "max"), BOUNDS[p.bounds], strict=True))
    if p.dtype in INTEGER_DTYPES and any(isinstance(bound, float) for bound in bounds.values()):
        return None
    return {"input": Operand(shape), **bounds}


@elementwise("pointwise", clamp_cases, exact_at_infinity=True, dtypes=DEFAULT_NUMBERS)
def clamp(input: Var, min: Value | None = None, max: Value | None = None) -> Var:
    return choices.clamp(input, min, max)


@elementwise("pointwise", make_unary_space(beta=Option(1.0, 0.25, 3.0)))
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
    rank=RANK,
    to=Option(*DEFAULT_DTYPES),
    values=(*WHOLE_DOMAIN, "large"),
    large=batched("input", to="bfloat16"),
)
def cast_cases(p: Params) -> Arguments:
    return {"input": Operand(make_shape(p)), "dtype": p.to}


@elementwise(
    "pointwise",
    cast_cases,
    exact_at_infinity=True,
    dtypes=DEFAULT_DTYPES,
    result_dtype=lambda case: case.arguments["dtype"],
)
def cast(input: Var, dtype: str) -> Var:
    """Converts to `dtype`, which is a name such as `"float16"`.

    Floats round to nearest even, directly or by way of float32. Integers truncate.
    """
    if dtype not in FLOAT_DTYPES:
        return apply_step(np.trunc if dtype in INTEGER_DTYPES else lambda x: x != 0, input)
    form = FORMATS[dtype]
    direct = form.round(input.samples)
    twice = form.round(FORMATS["float32"].round(input.samples))
    y = input.with_samples(direct)
    same = dtype == "float64" or np.array_equal(direct, twice, equal_nan=True)
    return y if same else either(y, lambda: Var(twice))
