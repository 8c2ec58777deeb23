"""Functions of several tensors, element by element, with broadcasting."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add as plus
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Space, select_unusual, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import DEFAULT_DTYPES, DEFAULT_NUMBERS, FLOAT_DTYPES, INTEGER_DTYPES
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import always_bool, op
from opcheck.reference.engine import Value, Var, as_var
from opcheck.reference.ops.common import RANK, SIZES, make_shape
from opcheck.reference.ops.elementwise import ANYWHERE, elementwise
from opcheck.reference.primitives import choices, functions
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.choices import apply_step

VALUES = ("positive", "large", "ties", "near", "wide", "edges")
BROADCAST = Option(
    *("none", "row", "column", "left", "both", "0d"),
    rare=("left_column", "left_0d", "one", "middle", "channel", "alternate", "higher"),
    sweep=("first", "outer_product", "alternate_six", "inner_two", "matrix"),
)
# In a case of mixed dtypes, the second operand's. The result keeps the tested dtype.
NARROWER = {"float64": "float32", "float32": "bfloat16", "int64": "int32", "int32": "bool"}
WIDER = {"float16": "float32", "bfloat16": "float32", "float32": "float64"}
# A kernel that passes its scalar as a float32 loses the last bit.
_PAST_FLOAT32 = 2**24 + 1
# In float32, its multiples times its reciprocal often fall short of a whole number.
_MISSED_DIVISOR = 41


def make_shapes(p: Params) -> tuple[Shape, Shape]:
    full = make_shape(p)
    row, column = full[-1:], (*full[:-1], 1)[: len(full)]
    return {
        "none": (full, full),
        "row": (full, row),
        "column": (full, column),
        "left": (row, full),
        "both": (column, row),
        "0d": (full, ()),
        "left_column": (column, full),
        "left_0d": ((), full),
        "one": (full, (1,)),
        "middle": ((2, p.rows, p.cols), (2, 1, p.cols)),
        "channel": ((2, p.rows, 2, p.cols), (p.rows, 1, 1)),
        "alternate": ((2, 1, p.rows, 1), (1, 3, 1, p.cols)),
        "higher": (full, (1, 1, *full)),
        "first": ((3, p.rows, p.cols), (3, 1, 1)),
        "outer_product": ((2, p.rows, 1), (2, 1, p.cols)),
        "alternate_six": ((2, 1, 2, 1, p.rows, 1), (1, 2, 1, 3, 1, p.cols)),
        "inner_two": ((2, 3, p.rows, p.cols), (2, 1, 1, p.cols)),
        "matrix": ((2, 3, p.rows, p.cols), (p.rows, p.cols)),
    }[p.broadcast]


def _move_slightly(values: Array, rng: Generator) -> Array:
    """Move values by less than the narrower operand's dtype can tell apart."""
    steps = [0, 2.0**-15, -(2.0**-15), 2.0**-30, -(2.0**-30)]  # for float32, and for float64
    return values * (1 + rng.choice(steps, values.shape))


def _draw_multiples(values: Array, rng: Generator) -> Array:
    multiples = _MISSED_DIVISOR * rng.integers(-6, 7, values.shape)
    return np.where(rng.random(values.shape) < 0.75, multiples, values)


def make_binary_space(
    scalar_sides: tuple[str, ...],
    *,
    second: str = "other",
    first_domain: tuple[float, float] = ANYWHERE,
    divides: bool = False,
    coarse: bool = False,
    scalars: tuple[float, ...] = (3, -0.5),
    rare_scalars: tuple[float, ...] = (),
    swept_scalars: tuple[float, ...] = (),
    values: tuple[str, ...] = VALUES,
    mixed: tuple[str, ...] = ("narrower",),
    **options: Option,
) -> Space:
    """Return the cases of an op on two operands, each a tensor or one of the `scalars`.

    scalar_sides: where PyTorch takes a Python number. Elsewhere that is an extension.
    rare_scalars, swept_scalars: further numbers for the right side. Integers meet a swept one even
        if it is no whole number.
    """
    sides = {"left": "input", "right": second}
    numbers = {f"{side}_{value}": (side, value) for side in sides for value in scalars}
    native = tuple(name for name, (side, _) in numbers.items() if side in scalar_sides)
    extensions = tuple(name for name in numbers if name not in native)
    rare = {f"right_{value}": ("right", value) for value in rare_scalars}
    swept = {f"right_{value}": ("right", value) for value in swept_scalars}
    numbers |= rare | swept

    def build(p: Params) -> Arguments | None:
        left, right = make_shapes(p)
        other = Operand(right, coarse=coarse)
        if divides and p.dtype in INTEGER_DTYPES:
            other = replace(other, prepare=lambda values, rng: np.where(values == 0, 7, values))
        first = Operand(left, domain=first_domain, coarse=coarse)
        arguments: Arguments = {"input": first, second: other}
        if p.operand == "narrower":
            if p.dtype in ("bool", "int32") or not left:
                return None
            arguments[second] = replace(other, dtype=NARROWER.get(p.dtype, "int32"))
        elif p.operand == "wider":
            # A 0-d tensor does not widen the other.
            if p.dtype not in WIDER or not right:
                return None
            arguments[second] = replace(other, dtype=WIDER[p.dtype], prepare=_move_slightly)
        elif p.operand != "tensor":
            side, value = numbers[p.operand]
            if first_domain != ANYWHERE and side == "right" and value % 1 == 0:
                arguments["input"] = Operand(left)  # a whole power of any number is defined
            is_fraction = isinstance(value, float) and p.operand not in swept
            if p.dtype == "bool" or (p.dtype in INTEGER_DTYPES and is_fraction):
                return None
            if value == _PAST_FLOAT32 and p.dtype not in ("int64", "float64"):
                return None
            if value == _MISSED_DIVISOR:
                arguments["input"] = replace(first, prepare=_draw_multiples)
            arguments[sides[side]] = value
        given = select_unusual(p, options)
        # Integers need a whole alpha. Among floats, one above 1 would overflow on its own.
        if given.get("alpha") == (-0.25 if p.dtype in INTEGER_DTYPES else -3):
            return None
        return arguments | given

    axes = {
        "rank": RANK,
        "broadcast": BROADCAST,
        "operand": Option(
            "tensor", apart=(*mixed, *native), extensions=extensions, rare=(*rare,), sweep=(*swept,)
        ),
    }
    mismatch = {"shapes": lambda p: {second: Operand((p.rows, p.cols + 1))}}
    return Space(build, SIZES, axes | options, values, mismatch, large=batched("input", second))


def define(name: str, maths: Callable[[Var, Var], Var], cases: Space, **details: Any) -> None:
    register = elementwise("binary", cases, name=name, **details)
    register(lambda input, other: maths(as_var(input), as_var(other)))


def define_predicate(name: str, test: Callable[[Value, Value], Var], cases: Space) -> None:
    register = op("binary", cases, name=name, dtypes=DEFAULT_DTYPES, result_dtype=always_bool)
    register(lambda input, other: test(input, other))


def _equal(a: Value, b: Value) -> Var:
    # Two comparisons, so that in a block some noise sample finds rounded neighbours equal.
    at_least, at_most = apply_step(np.greater_equal, a, b), apply_step(np.less_equal, a, b)
    return Var(at_least.samples * at_most.samples)


BOTH_SIDES = ("left", "right")
SCALED = make_binary_space(
    BOTH_SIDES, rare_scalars=(0, _PAST_FLOAT32), alpha=Option(1, -0.25, -3, rare=(0, -1))
)
# Products of "near" integers would wrap around.
PRODUCTS = make_binary_space(
    BOTH_SIDES, rare_scalars=(0, 1, -1), values=tuple(name for name in VALUES if name != "near")
)
TENSORS = make_binary_space(())
COMPARED = make_binary_space(
    ("right",),
    coarse=True,
    scalars=(1, -0.5),
    swept_scalars=(0, -1, 0.5, -0.75, math.inf, math.nan),
    mixed=("narrower", "wider"),
)
LOGICAL = make_binary_space((), coarse=True, scalars=(0, -0.5))
DIVIDED = make_binary_space(
    BOTH_SIDES,
    rare_scalars=(1, -1, 0, _MISSED_DIVISOR),
    rounding_mode=Option(None, apart=("floor", "trunc")),
)
MODULI = make_binary_space(
    ("right",),
    divides=True,
    scalars=(3, -3, -0.5),
    rare_scalars=(1, -1, 4, -4, _MISSED_DIVISOR, _PAST_FLOAT32),
)
POWERS = make_binary_space(
    BOTH_SIDES,
    second="exponent",
    first_domain=(0, math.inf),
    scalars=(2, 3, 5, 0.5, -0.5, -1, -2, 0),
    rare_scalars=(1, 4, -3, 1.5),
    swept_scalars=(6, 7, 8, 17, -4, 0.25, 2.5, -1.5),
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
    whole = apply_step({"floor": np.floor, "trunc": np.trunc}[rounding_mode], quotient)
    a, b = as_var(input), as_var(other)
    if rounding_mode == "floor" and len(a.samples) == len(b.samples) == 1:
        # The quotient of an exact multiple is a whole number, which no rounding moves.
        whole = choices.where(np.fmod(a.exact, b.exact) == 0, as_var(whole.exact), whole)
    return store(whole)


@elementwise("binary", POWERS, rules={"amp": "float32"})
def pow(input: Value, exponent: Value) -> Var:
    return functions.power(as_var(input), as_var(exponent))


define("mul", Var.__mul__, PRODUCTS, exact_at_infinity=True, dtypes=DEFAULT_NUMBERS)
define("remainder", functions.remainder, MODULI, dtypes=DEFAULT_NUMBERS)
define("maximum", choices.maximum, TENSORS, exact_at_infinity=True, dtypes=DEFAULT_DTYPES)
define("minimum", choices.minimum, TENSORS, exact_at_infinity=True, dtypes=DEFAULT_DTYPES)
define("hypot", functions.hypot, TENSORS)
define_predicate("eq", _equal, COMPARED)
define_predicate("ne", lambda a, b: Var(1 - _equal(a, b).samples), COMPARED)
define_predicate("lt", partial(apply_step, np.less), COMPARED)
define_predicate("le", partial(apply_step, np.less_equal), COMPARED)
define_predicate("gt", partial(apply_step, np.greater), COMPARED)
define_predicate("ge", partial(apply_step, np.greater_equal), COMPARED)
for _name in ("logical_and", "logical_or", "logical_xor"):
    define_predicate(_name, partial(apply_step, getattr(np, _name)), LOGICAL)


@space(
    **SIZES,
    rank=RANK,
    count=Option(3, 1, 2, 9, sweep=(4, 5, 6, 7, 8, 10, 16, 17, 33)),
    values=("positive", "large", "nan", "inf"),
    invalid={"shapes": lambda p: {"inputs": [Operand((2, 3)), Operand((2, 4))]}},
    bulk=2**15,
    large=batched("inputs", count=2),
)
def add_n_cases(p: Params) -> Arguments:
    return {"inputs": [Operand(make_shape(p))] * p.count}


@elementwise("binary", add_n_cases, dtypes=DEFAULT_NUMBERS)
def add_n(inputs: list[Var]) -> Var:
    """The sum of a list of tensors of one shape."""
    return reduce(plus, inputs)[...]


@space(
    **SIZES,
    rank=RANK,
    broadcast=BROADCAST,
    mask=Option("whole", "row", rare=("column", "0d", "wider")),
    scalar=Option(None, apart=("input", "other")),
    values=(*VALUES, "spoilt_upstream"),
    invalid={"shapes": lambda p: {"other": Operand((p.rows, p.cols + 1))}},
    large=batched("condition", "input", "other"),
)
def where_cases(p: Params) -> Arguments:
    left, right = make_shapes(p)
    full = make_shape(p)
    if p.broadcast in BROADCAST.rare + BROADCAST.sweep:
        full = np.broadcast_shapes(left, right)
    masks = {"row": full[-1:], "column": (*full[:-1], 1), "0d": (), "wider": (2, *full)}
    mask = masks.get(p.mask, full)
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
