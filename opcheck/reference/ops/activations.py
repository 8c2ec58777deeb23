"""Activation functions. Where a textbook formula is less accurate, the budget covers it too."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.case import Arguments
from opcheck.core.dtypes import DEFAULT_FLOATS, DEFAULT_NUMBERS
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Value, Var, arithmetic, using
from opcheck.reference.ops.elementwise import (
    ANYWHERE,
    apply_conventions,
    elementwise,
    make_unary_space,
)
from opcheck.reference.primitives import functions
from opcheck.reference.primitives.allowances import either, no_gradient_at, or_textbook, store
from opcheck.reference.primitives.choices import apply_step, relu, select_by_sign, where
from opcheck.reference.primitives.functions import absolute, erf, exp, expm1, log, log1p, tanh

VALUES = ("broad", "saturated", "tiny", "ties", "nan", "inf")
SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946


def activation(
    dtypes: tuple[str, ...] = DEFAULT_FLOATS, is_exact: bool = False, **options: Option
) -> Callable[..., Any]:
    """is_exact: at an infinite input it must give its limit, as all its common formulas do."""
    cases = make_unary_space(ANYWHERE, VALUES, False, **options)
    return elementwise("activations", cases, exact_at_infinity=is_exact, dtypes=dtypes)


def _set_limit(y: Var, x: Var, at: float, limit: Value) -> Var:
    """Give `y` its limit where `x` is this infinity, at which the formula gives NaN."""
    return where(x.exact == at, limit, y)


activation(DEFAULT_NUMBERS)(relu)


@activation(negative_slope=Option(0.01, 0.25, 3.0, -0.5, rare=(0.0, 1.0)))
def leaky_relu(input: Var, negative_slope: Value = 0.01) -> Var:
    return select_by_sign(input, input, input * negative_slope)


@space(
    batch=Size(3),
    channels=Size(5, least=1, most=1025),
    width=Size(7),
    rank=Option(3, 2, 4, apart=(1,), rare=(5,)),
    shared=Option(False, True),
    values=(*VALUES, "positive"),
    invalid={"weight_size": lambda p: {"weight": Operand((p.channels + 1,))}},
    large=batched("input"),
)
def prelu_cases(p: Params) -> Arguments:
    slopes = 1 if p.shared or p.rank == 1 else p.channels
    shape = (p.batch, p.channels, p.width, 2, 3)[: p.rank]
    # Only negative inputs reach the weight, so same-sign data has to be negative.
    input = Operand(shape, prepare=lambda values, rng: -values)
    return {"input": input, "weight": Operand((slopes,), "parameter")}


@op("activations", prelu_cases, rules={"layout": "follows", "promotes": False})
def prelu(input: Var, weight: Var) -> Var:
    slopes = weight.reshape(*weight.shape, *[1] * (input.ndim - 2))
    return apply_conventions(leaky_relu(input, slopes), [input])


@activation(alpha=Option(1.0, 0.25, 3.0, rare=(0.0, -0.5)))
def elu(input: Var, alpha: float = 1.0) -> Var:
    low = where(apply_step(np.greater, input, 0.0), 0.0, input)
    return select_by_sign(input, input, alpha * or_textbook(expm1(low), lambda: exp(low) - 1))


@activation()
def selu(input: Var) -> Var:
    return SELU_SCALE * elu(input, SELU_ALPHA)


@activation(is_exact=True)
def sigmoid(input: Var) -> Var:
    def compute_textbook_form() -> Var:
        return Var(arithmetic().flush_subnormals((1 / (1 + exp(-input))).samples))

    return either(functions.sigmoid(input), compute_textbook_form)


@activation()
def silu(input: Var) -> Var:
    return _set_limit(input * functions.sigmoid(input), input, -math.inf, 0.0)


@activation(approximate=Option("none", "tanh"))
def gelu(input: Var, *, approximate: str = "none") -> Var:
    x = input
    with using(arithmetic().with_wide_range):
        if approximate == "tanh":
            gate = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
        else:
            gate = erf(x * math.sqrt(0.5))
    return _set_limit(0.5 * x * (1 + gate), x, -math.inf, 0.0)


@activation()
def softsign(input: Var) -> Var:
    y = input / (1 + absolute(input))
    return _set_limit(_set_limit(y, input, math.inf, 1.0), input, -math.inf, -1.0)


@activation(
    beta=Option(1.0, 0.25, 4.0, rare=(-2.0,)), threshold=Option(20.0, 1.5, rare=(0.0, 64.0))
)
def softplus(input: Var, beta: float = 1.0, threshold: float = 20.0) -> Var:
    input = no_gradient_at(input, input.exact * beta == threshold)  # it jumps there
    linear = apply_step(lambda x: x * beta > threshold, input)
    with using(arithmetic().with_wide_range):
        power = exp(where(linear, 0.0, input) * beta)
        curve = or_textbook(log1p(power), lambda: log(1 + power)) / beta
    return where(linear, input, store(curve))
