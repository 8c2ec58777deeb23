"""What the pointwise, activation and binary families share."""

import math
from collections.abc import Callable
from functools import cache, reduce, wraps
from typing import Any

import numpy as np

from opcheck.cases.space import Option, Params, Size, Space, select_unusual
from opcheck.core.case import find_leaves
from opcheck.core.dtypes import Shape
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import Maths, op
from opcheck.reference.engine import Var, arithmetic
from opcheck.reference.primitives.allowances import no_gradient_at, or_nan

ANYWHERE = (-math.inf, math.inf)
WHOLE_DOMAIN = ("broad", "ties", "wide", "edges", "every")
SIZES: dict[str, Any] = {"rows": Size(5, most=257), "cols": Size(19)}


def shape_at(p: Params) -> Shape:
    shape: Shape = (2, 3, 2, p.rows, p.cols)
    return shape[len(shape) - p.rank :]


@cache
def unary_space(
    domain: tuple[float, float] = ANYWHERE,
    values: tuple[str, ...] = WHOLE_DOMAIN,
    coarse: bool = False,
    **options: Option,
) -> Space:
    """One tensor. The options are the op's arguments, passed unless they are the usual ones."""

    def build(p: Params) -> dict[str, Any]:
        return {
            "input": Operand(shape_at(p), domain=domain, coarse=coarse),
            **select_unusual(p, options),
        }

    return Space(
        build,
        SIZES,
        {"rank": Option(2, 1, 4, apart=(0, 5)), **options},
        values,
        large=batched("input"),
    )


def with_conventions(y: Var, inputs: list[Var], exact_at_infinity: bool = False) -> Var:
    """No gradient is judged where an input or the output is NaN or overflows.

    At an infinite input NaN is as good as the limit, unless the op is `exact_at_infinity`: it only
    selects, or masking relies on its limit.
    """
    if not exact_at_infinity:
        y = or_nan(y, reduce(np.logical_or, [np.isinf(x.exact) for x in inputs]))
    beyond = [arithmetic().find_overflows(x.exact) for x in (y, *inputs)]
    return no_gradient_at(y, reduce(np.logical_or, beyond))


def elementwise(
    family: str, space: Space, *, exact_at_infinity: bool = False, **details: Any
) -> Callable[[Maths], Maths]:
    """Like `op`, for maths whose tensors all broadcast together."""

    def register(maths: Maths) -> Maths:
        @wraps(maths)
        def conventional(**arguments: Any) -> Var:
            inputs = [x for _, x in find_leaves(arguments, Var)]
            return with_conventions(maths(**arguments), inputs, exact_at_infinity)

        op(family, space, **details)(conventional)
        return maths

    return register
