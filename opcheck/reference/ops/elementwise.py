"""What the pointwise, activation and binary families share."""

import math
from collections.abc import Callable
from functools import cache, reduce, wraps
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Space, select_unusual
from opcheck.core.case import find_leaves
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import Maths, op
from opcheck.reference.engine import Var, arithmetic
from opcheck.reference.ops.common import SIZES, make_shape
from opcheck.reference.primitives.allowances import no_gradient_at, or_nan

ANYWHERE = (-math.inf, math.inf)
WHOLE_DOMAIN = ("broad", "ties", "wide", "edges", "every")


@cache
def make_unary_space(
    domain: tuple[float, float] = ANYWHERE,
    values: tuple[str, ...] = WHOLE_DOMAIN,
    coarse: bool = False,
    **options: Option,
) -> Space:
    """Return the cases of an op on one tensor. The options are its other arguments."""

    def build(p: Params) -> dict[str, Any]:
        input = Operand(make_shape(p), domain=domain, coarse=coarse)
        return {"input": input} | select_unusual(p, options)

    rank = Option(2, 1, 4, apart=(0, 5), rare=(3,), sweep=(7,))
    return Space(build, SIZES, {"rank": rank, **options}, values, large=batched("input"))


def apply_conventions(y: Var, inputs: list[Var], exact_at_infinity: bool = False) -> Var:
    """Leave the gradient unjudged where an input or the output is NaN or overflows.

    At an infinite input NaN is as good as the limit, unless the op is `exact_at_infinity`: it only
    selects, C defines its value there, or masking relies on its limit.
    """
    if not exact_at_infinity:
        y = or_nan(y, reduce(np.logical_or, [np.isinf(x.exact) for x in inputs]))
    beyond = [arithmetic().find_overflows(x.exact) for x in (y, *inputs)]
    return no_gradient_at(y, reduce(np.logical_or, beyond))


def elementwise(
    family: str, space: Space, *, exact_at_infinity: bool = False, **details: Any
) -> Callable[[Maths], Maths]:
    """Register an op whose tensors all broadcast together, under `apply_conventions`."""

    def register(maths: Maths) -> Maths:
        @wraps(maths)
        def apply(**arguments: Any) -> Var:
            inputs = [x for _, x in find_leaves(arguments, Var)]
            return apply_conventions(maths(**arguments), inputs, exact_at_infinity)

        op(family, space, **details)(apply)
        return maths

    return register
