"""Quantisation to 8 bits, and back."""

import math

import numpy as np

from opcheck.cases.space import Option, Params, space
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import Var, arithmetic, as_var, using
from opcheck.reference.ops.common import RANK, SIZES, make_shape
from opcheck.reference.ops.pointwise import round_half_away
from opcheck.reference.primitives.allowances import store
from opcheck.reference.primitives.choices import apply_step, clamp, maximum, where
from opcheck.reference.primitives.functions import absolute

LEVELS = {"int8": (-127, 127), "uint8": (0, 255)}
RANGES = {"skewed": (-1.5, 2.0), "negative": (-3.0, 0.5), "empty": (0.0, 0.0)}
# One level of this is a subnormal float16.
RANGES["narrow"] = (-(2.0**-13), 2.0**-12)
RANGES |= {"above_zero": (0.5, 3.0), "below_zero": (-3.0, -0.5), "from_zero": (0.0, 6.0)}
_ONE_SIDED = ("above_zero", "below_zero", "from_zero")
# With one unit to a level, halves are exact ties.
WHOLE = {"int8": (-127.0, 3.0), "uint8": (-3.0, 252.0)}


def _build_range(p: Params) -> Arguments:
    ends = RANGES.get(p.range) or WHOLE[p.to]
    low, high = (Operand((), "constant", domain=(end, end)) for end in ends)
    return {"low": low, "high": high}


@space(
    **SIZES,
    rank=RANK,
    to=Option(*LEVELS),
    range=Option("skewed", "negative", "whole", "data", apart=("empty",), sweep=_ONE_SIDED),
    values=("broad", "saturated", "tiny", "ties"),
    invalid={"dtype": lambda p: {"dtype": "int16"}},
)
def quantize_cases(p: Params) -> Arguments | None:
    shape = make_shape(p)
    if p.range == "data" and not math.prod(shape):
        return None
    given = {} if p.range == "data" else _build_range(p)
    given |= {} if p.to == "int8" else {"dtype": p.to}
    halves = (lambda x, _: np.rint(x * 8) / 2) if p.range == "whole" else None
    return {"input": Operand(shape, prepare=halves, requires_grad=False), **given}


@op(
    "quantisation",
    quantize_cases,
    outputs=("output", "output_low", "output_high"),
    result_dtype=lambda case: (case.arguments.get("dtype", "int8"), case.dtype, case.dtype),
)
def quantize(
    input: Var, low: Var | None = None, high: Var | None = None, dtype: str = "int8"
) -> tuple[Var, Var, Var]:
    """Maps the range of two 0-d tensors, or else of the data, to levels, with ties away from zero.

    `"uint8"` maps it to 0 to 255. `"int8"` widens it to be symmetric, and maps it to ±127. An empty
    range gives 0. Returns the levels, and the range that they stand for.
    """
    if low is None or high is None:
        low, high = as_var(np.array(input.exact.min())), as_var(np.array(input.exact.max()))
    if dtype == "int8":
        high = maximum(absolute(low), absolute(high))
        low = -high
    least, most = LEVELS[dtype]
    span = float(high.exact - low.exact)
    scale = (most - least) / span if span else 0.0
    with using(arithmetic().in_accumulator):
        steps = (input if dtype == "int8" else input - low) * store(store(as_var(np.array(scale))))
    is_exact_tie = (steps.exact % 1 == 0.5) & (math.frexp(scale)[0] == 0.5)
    steps = clamp(where(is_exact_tie, steps.exact, steps), np.array(least), np.array(most))
    return apply_step(round_half_away, steps), low, high


@space(
    **SIZES,
    rank=RANK,
    to=Option(*LEVELS),
    range=Option("skewed", "negative", "whole", "narrow", apart=("empty",), sweep=_ONE_SIDED),
    large=batched("input"),
)
def dequantize_cases(p: Params) -> Arguments:
    least, most = LEVELS[p.to]
    levels = Operand(
        make_shape(p), dtype=p.to, prepare=lambda x, rng: rng.integers(least, most + 1, x.shape)
    )
    return {"input": levels, **_build_range(p)}


@op("quantisation", dequantize_cases)
def dequantize(input: Var, low: Var, high: Var) -> Var:
    """The inverse of `quantize`, for int8 or uint8 levels. The result has the range's dtype."""
    with using(arithmetic().with_wide_range):
        if call_context.get().dtypes["input"] == "int8":
            y = input * (maximum(absolute(low), absolute(high)) / 127)
        else:
            y = input * ((high - low) / 255) + low
    return store(y)
