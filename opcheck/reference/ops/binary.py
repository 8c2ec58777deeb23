"""Functions of several tensors, element by element, with broadcasting."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add as plus
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Space, select_unusual, space
from opcheck.core.case import Arguments
from opcheck.core.dtypes import (
    DEFAULT_DTYPES,
    DEFAULT_NUMBERS,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    Array,
    Shape,
)
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import always_bool, op
from opcheck.reference.engine import Value, Var, as_var
from opcheck.reference.ops.elementwise import ANYWHERE, SIZES, elementwise, shape_at
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.choices import apply_step

VALUES = ("positive", "large", "ties", "near", "wide", "edges")
BROADCASTS = ("none", "row", "column", "left", "both", "0d")
# In a case of mixed dtypes, the second operand's. The result keeps the tested dtype.
NARROWER = {"float64": "float32", "float32": "bfloat16", "int64": "int32", "int32": "bool"}
WIDER = {"float16": "float32", "bfloat16": "float32", "float32": "float64"}
RANK = Option(2, 1, 4, apart=(0,))


def broadcast_shapes(p: Params) -> tuple[Shape, Shape]:
    whole = shape_at(p)
    row, column = whole[-1:], (*whole[:-1], 1)[: len(whole)]
    return {
        "none": (whole, whole),
        "row": (whole, row),
        "column": (whole, column),
        "left": (row, whole),
        "both": (column, row),
        "0d": (whole, ()),
    }[p.broadcast]


def _just_beside(values: Array, rng: Generator) -> Array:
    """By less than the type of the other operand can tell: 2**-30 in float64, 2**-15 in float32."""
    return values * (
        1 + rng.choice([0, 2.0**-15, -(2.0**-15), 2.0**-30, -(2.0**-30)], values.shape)
    )


def binary_space(
    scalar_sides: tuple[str, ...],
    *,
    second: str = "other",
    first_domain: tuple[float, float] = ANYWHERE,
    divides: bool = False,
    coarse: bool = False,
    scalars: tuple[float, ...] = (3, -0.5),
    values: tuple[str, ...] = VALUES,
    mixed: tuple[str, ...] = ("narrower",),
    **options: Option,
) -> Space:
    """`scalar_sides` names where PyTorch takes a Python number. Elsewhere it is an extension."""
    sides = {"left": "input", "right": second}
    numbers = {f"{side}_{value}": (side, value) for side in sides for value in scalars}
    native = tuple(name for name, (side, _) in numbers.items() if side in scalar_sides)
    beyond = tuple(name for name in numbers if name not in native)

    def build(p: Params) -> Arguments | None:
        left, right = broadcast_shapes(p)
        other = Operand(right, coarse=coarse)
        if divides and p.dtype in INTEGER_DTYPES:
            other = replace(other, prepare=lambda values, rng: np.where(values == 0, 7, values))
        arguments: Arguments = {
            "input": Operand(left, domain=first_domain, coarse=coarse),
            second: other,
        }
        if p.operand == "narrower":
            if p.dtype in ("bool", "int32") or not left:
                return None
            arguments[second] = replace(other, dtype=NARROWER.get(p.dtype, "int32"))
        elif p.operand == "wider":
            # A 0-d tensor does not widen the other.
            if p.dtype not in WIDER or not right:
                return None
            arguments[second] = replace(other, dtype=WIDER[p.dtype], prepare=_just_beside)
        elif p.operand != "tensor":
            side, value = numbers[p.operand]
            if first_domain != ANYWHERE and side == "right" and value == int(value):
                arguments["input"] = Operand(left)  # a whole power of any number is defined
            if p.dtype == "bool" or (p.dtype in INTEGER_DTYPES and isinstance(value, float)):
                return None
            arguments[sides[side]] = value
        given = select_unusual(p, options)
        # Integers need a whole alpha. Among floats, one above 1 would overflow on its own.
        if given.get("alpha") == (-0.25 if p.dtype in INTEGER_DTYPES else -3):
            return None
        return arguments | given

    axes = {
        "rank": RANK,
        "broadcast": Option(*BROADCASTS),
        "operand": Option("tensor", apart=(*mixed, *native), extensions=beyond),
    }
    mismatch = {"shapes": lambda p: {second: Operand((p.rows, p.cols + 1))}}
    return Space(build, SIZES, axes | options, values, mismatch, large=batched("input", second))


def binary(name: str, maths: Callable[[Var, Var], Var], cases: Space, **details: Any) -> None:
    register = elementwise("binary", cases, name=name, **details)
    register(lambda input, other: maths(as_var(input), as_var(other)))


def predicate(name: str, test: Callable[[Array, Array], Array], cases: Space) -> None:
    register = op("binary", cases, name=name, dtypes=DEFAULT_DTYPES, result_dtype=always_bool)
    register(lambda input, other: apply_step(test, input, other))


def _equal(input: Value, other: Value) -> Var:
    # As two branches, so that in a block some replay finds rounded neighbours equal.
    sides = (apply_step(test, input, other).samples for test in (np.greater_equal, np.less_equal))
    return Var(np.multiply(*sides))


BOTH_SIDES = ("left", "right")
SCALED = binary_space(BOTH_SIDES, alpha=Option(1, -0.25, -3))
# Products of "near" integers would wrap around.
PRODUCTS = binary_space(BOTH_SIDES, values=tuple(name for name in VALUES if name != "near"))
TENSORS = binary_space(())
COMPARED = binary_space(("right",), coarse=True, scalars=(1, -0.5), mixed=("narrower", "wider"))
LOGICAL = binary_space((), coarse=True, scalars=(0, -0.5))
DIVIDED = binary_space(BOTH_SIDES, rounding_mode=Option(None, apart=("floor", "trunc")))
POWERS = binary_space(
    BOTH_SIDES,
    second="exponent",
    first_domain=(0, math.inf),
    scalars=(2, 3, 5, 0.5, -0.5, -1, -2, 0),
)


@elementwise("binary", SCALED, exact_at_infinity=True, dtypes=DEFAULT_NUMBERS)
def add(input: Value, other: Value, *, alpha: float = 1) -> Var:
    a, b = as_var(input), as_var(other)
    # Kernels may scale the gradient before they sum it over the broadcast axes.
    return a + b.broadcast_to(np.broadcast_shapes(a.shape, b.shape)) * alpha


@elementwise("binary", SCALED, exact_at_infinity=True, dtypes=DEFAULT_NUMBERS)
def sub(input: Value, other: Value, *, alpha: float = 1) -> Var:
    return add(input, -as_var(other), alpha=alpha)


@elementwise("binary", DIVIDED)
def div(input: Value, other: Value, *, rounding_mode: str | None = None) -> Var:
    quotient = as_var(input) / other
    if rounding_mode is None:
        return quotient
    return store(apply_step({"floor": np.floor, "trunc": np.trunc}[rounding_mode], quotient))


@elementwise("binary", POWERS, rules={"amp": "float32"})
def pow(input: Value, exponent: Value) -> Var:
    return functions.power(as_var(input), as_var(exponent))


binary("mul", Var.__mul__, PRODUCTS, exact_at_infinity=True, dtypes=DEFAULT_NUMBERS)
binary(
    "remainder",
    functions.remainder,
    binary_space(("right",), divides=True, scalars=(3, -3, -0.5)),
    dtypes=DEFAULT_NUMBERS,
)
binary("maximum", choices.maximum, TENSORS, exact_at_infinity=True, dtypes=DEFAULT_DTYPES)
binary("minimum", choices.minimum, TENSORS, exact_at_infinity=True, dtypes=DEFAULT_DTYPES)
binary("hypot", functions.hypot, TENSORS)
op("binary", COMPARED, name="eq", dtypes=DEFAULT_DTYPES, result_dtype=always_bool)(_equal)
op("binary", COMPARED, name="ne", dtypes=DEFAULT_DTYPES, result_dtype=always_bool)(
    lambda input, other: Var(1 - _equal(input, other).samples)
)
predicate("lt", np.less, COMPARED)
predicate("le", np.less_equal, COMPARED)
predicate("gt", np.greater, COMPARED)
predicate("ge", np.greater_equal, COMPARED)
predicate("logical_and", np.logical_and, LOGICAL)
predicate("logical_or", np.logical_or, LOGICAL)
predicate("logical_xor", np.logical_xor, LOGICAL)


@space(
    **SIZES,
    rank=RANK,
    count=Option(3, 1, 2, 9),
    values=("positive", "large", "nan", "inf"),
    invalid={"shapes": lambda p: {"inputs": [Operand((2, 3)), Operand((2, 4))]}},
    bulk=2**15,
    large=batched("inputs", count=2),
)
def add_n_cases(p: Params) -> Arguments:
    return {"inputs": [Operand(shape_at(p))] * p.count}


@elementwise("binary", add_n_cases, dtypes=DEFAULT_NUMBERS)
def add_n(inputs: list[Var]) -> Var:
    """The sum of a list of tensors of one shape."""
    return reduce(plus, inputs)[...]


@space(
    **SIZES,
    rank=RANK,
    broadcast=Option(*BROADCASTS),
    mask=Option("whole", "row"),
    scalar=Option(None, apart=("input", "other")),
    values=(*VALUES, "spoilt_upstream"),
    invalid={"shapes": lambda p: {"other": Operand((p.rows, p.cols + 1))}},
    large=batched("condition", "input", "other"),
)
def where_cases(p: Params) -> Arguments:
    left, right = broadcast_shapes(p)
    mask = shape_at(p)[-1:] if p.mask == "row" else shape_at(p)
    arguments: Arguments = {
        "condition": Operand(mask, "constant", "bool"),
        "input": Operand(left),
        "other": Operand(right),
    }
    number = -0.5 if p.dtype in FLOAT_DTYPES else True if p.dtype == "bool" else 3
    return arguments | ({p.scalar: number} if p.scalar else {})


@op("binary", where_cases, dtypes=DEFAULT_DTYPES)
def where(condition: Var, input: Value, other: Value) -> Var:
    return choices.where(condition, input, other)
