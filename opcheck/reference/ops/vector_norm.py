"""Vector norms of every order."""

import math
from dataclasses import replace

import numpy as np

from opcheck.cases.space import Option, Params
from opcheck.core.case import Arguments
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import (
    Dims,
    Var,
    arithmetic,
    as_var,
    detach,
    scale_exactly,
    using,
    with_output_vjps,
)
from opcheck.reference.ops.reductions import CASTING, make_axes_space
from opcheck.reference.primitives.allowances import allow_overflow, either, store
from opcheck.reference.primitives.choices import apply_step, max_last_axis, where
from opcheck.reference.primitives.functions import absolute, power
from opcheck.reference.primitives.ties import share_among

ORDERS = Option(2, 1, math.inf, -math.inf, 0, 3, 1.5, 0.5, -1, rare=(4, -2))
VALUES = ("positive", "large", "tiny", "ties", "nan", "inf")
_AS_REDUCTION = make_axes_space(VALUES, ord=ORDERS)


def _build_arguments(p: Params) -> Arguments | None:
    arguments = _AS_REDUCTION.build(p)
    assert arguments is not None
    x = arguments.pop("input")
    # These orders have no value for an empty vector.
    is_empty = not p.length or (p.axis in ("outer", "all", "spatial") and not p.rows)
    return None if is_empty and not 0 <= p.ord < math.inf else {"x": x, **arguments}


norm_cases = replace(
    _AS_REDUCTION,
    build=_build_arguments,
    invalid={
        **(_AS_REDUCTION.invalid or {}),
        "empty_maximum": lambda p: {"x": Operand((p.rows, 0)), "ord": math.inf},
    },
    large=batched("x"),
)


@op("reductions", norm_cases, not_covered=CASTING)
def vector_norm(x: Var, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Var:
    """As `torch.linalg.vector_norm`. Order 0 counts what is not zero, and has a gradient of zeros.

    At an infinite order, equal magnitudes may share the gradient in any way. Powers must not
    overflow in a 16-bit type, but the gradient may be computed from a norm that has. As in
    PyTorch, a norm of zero has a gradient of zeros. Below order 1, that of a zero is not judged.
    """
    if ord == 0:
        counted = apply_step(np.not_equal, x, 0.0)
        return Var(counted.samples, (x, lambda g: g * 0)).sum(dim, keepdim)
    if ord == 1:
        return absolute(x).sum(dim, keepdim)
    if math.isinf(ord):
        y = _find_peak(absolute(x), dim) if ord > 0 else -_find_peak(-absolute(x), dim)
    else:
        y = _sum_powers(x, ord, dim)
    return y.as_reduced(dim, keepdim)


def _find_peak(x: Var, dim: Dims) -> Var:
    axes = x.axes(dim)
    kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    others = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute(*others, *axes).reshape(*kept, x.count(dim))
    valid = np.ones(rows.shape[-1], bool)
    peak = max_last_axis(rows, valid)[0]
    return share_among(peak, rows, valid, rows, lambda: np.arange(rows.size).reshape(rows.shape))[0]


def _raise_to(x: Var, exponent: float) -> Var:
    return power(x, as_var(np.array(exponent)))


def _sum_powers(x: Var, ord: float, dim: Dims) -> Var:
    signs = Var(np.sign(x.samples))
    with using(arithmetic().with_wide_range):
        total = _raise_to(Var(np.abs(x.samples)), ord).sum(dim, keepdim=True)
        root = _raise_to(allow_overflow(total), 1 / ord)

    def vjp(g: Var, y: Var) -> Var:
        is_zero = np.asarray((x.exact == 0).all(x.axes(dim), keepdims=True) & (ord > 1))
        return where(is_zero, 0.0, apply_formula(g, y)) if is_zero.any() else apply_formula(g, y)

    def apply_formula(g: Var, y: Var) -> Var:
        y = allow_overflow(y)
        if ord == 2:
            return either(g * (x / y), lambda: detach(x) * (g / y))
        slopes = scale_exactly(_raise_to(scale_exactly(x, signs), ord - 1), signs)
        divisor = _raise_to(y, ord - 1)
        # An unfused kernel stores that power, and gets zeros where it overflows.
        fits = Var(1.0 - np.isinf(allow_overflow(divisor).samples) * np.isfinite(divisor.exact))
        return either(
            slopes * (g / divisor), lambda: scale_exactly(slopes * g * _raise_to(y, 1 - ord), fits)
        )

    return with_output_vjps(store(root).samples, (x, vjp))
