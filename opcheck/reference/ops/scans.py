"""Running products, and running sums of exponentials."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.dtypes import FLOAT_DTYPES, zero_nonfinite
from opcheck.reference.definition import call_context, op
from opcheck.reference.engine import (
    Var,
    arithmetic,
    as_var,
    map_gradient,
    scale_exactly,
    with_output_vjps,
)
from opcheck.reference.ops.reductions import (
    CASTING,
    SOFTMAX_VALUES,
    SUMMING,
    cumsum,
    make_one_axis_space,
)
from opcheck.reference.primitives.allowances import add_slope_error, no_gradient_at, or_nan, store
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.log_scans import accumulate_logs, sum_exponentials_after

_AS_RUNNING_SUM = make_one_axis_space(("positive", "nan", "inf"), "float32")
# A decaying row ends at this share of its start, which float16 still holds.
_DECAY = 2.0**-10
# So many threes make a product that needs 64 bits, and that float64 still holds exactly.
_THREES = 24


def _prepare_factors(p: Params, dim: int, values: Array, rng: Generator) -> Array:
    """Keep the drawn signs and non-finite values, with sizes whose products all stay in range."""
    rows = np.moveaxis(np.atleast_1d(values), dim, -1)
    length = rows.shape[-1]
    ranks = rng.permuted(np.broadcast_to(np.arange(length), rows.shape), axis=-1)
    if p.dtype in FLOAT_DTYPES:
        # Each factor undoes the one before, so that the product of any stretch is near 1.
        logs = np.diff(rng.uniform(-0.7, 0.7, rows.shape), prepend=0)
        sizes = np.exp(logs + (p.factors == "decaying") * math.log(_DECAY) / max(length, 1))
    else:
        sizes = np.where(ranks >= length - _THREES, 3, 1)
    if p.factors == "zeros":  # the rows hold 1, 2, 0 and 3 zeros in turn
        sizes = sizes * (ranks >= np.resize([1, 2, 0, 3], (*rows.shape[:-1], 1)))
    factors = np.where(np.isfinite(rows), np.copysign(sizes, rows), rows)
    return np.moveaxis(factors, -1, dim).reshape(values.shape)


def _build_factors(p: Params) -> Arguments | None:
    arguments = _AS_RUNNING_SUM.build(p)
    if arguments is None or (p.factors == "decaying" and p.dtype not in FLOAT_DTYPES):
        return None
    prepare = partial(_prepare_factors, p, arguments["dim"])
    return arguments | {"input": replace(arguments["input"], prepare=prepare)}


cumprod_cases = replace(
    _AS_RUNNING_SUM,
    build=_build_factors,
    options={**_AS_RUNNING_SUM.options, "factors": Option("level", "zeros", "decaying")},
)


# PyTorch's backward pass asks on the host whether there are zeros.
@op("reductions", cumprod_cases, **SUMMING, not_covered=CASTING, rules={"host_bound": ("input",)})
def cumprod(input: Var, dim: int) -> Var:
    """The running product is kept in the accumulator's type.

    Zeros have their true gradients. A row that is not finite has none.
    """
    if input.ndim == 0:
        return cumprod(input[None], 0)[0]
    input = no_gradient_at(input, ~np.all(np.isfinite(input.exact), dim, keepdims=True))
    is_zero = input.exact == 0
    if not is_zero.any():
        return _multiply_nonzero(input, dim)
    # A row's first two zeros are factors of their own. Past a third, even second derivatives are 0.
    y, seen = _multiply_nonzero(where(is_zero, 1.0, input), dim), is_zero.cumsum(dim)
    for count in (1, 2):
        zero = where(is_zero & (seen == count), input, 0.0).sum(dim, keepdim=True)
        y = where(seen >= count, y * zero, y)
    return scale_exactly(y, as_var(seen < 3))


def _multiply_nonzero(x: Var, dim: int) -> Var:
    axis, rounding = dim % x.ndim + 1, arithmetic()
    back = (*[slice(None)] * (axis - 1), slice(None, None, -1))
    products = x.samples.cumprod(axis)
    # Each step's relative error stays in all the products that follow.
    errors = zero_nonfinite(rounding.in_accumulator.store(products) / products - 1)
    # In a scan by doubling, each product has as many errors, but they are its own.
    steps = np.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - axis))
    drift = rounding.either(errors.cumsum(axis), lambda: errors * np.sqrt(steps))
    y = rounding.store(products * (1 + drift))
    return with_output_vjps(y, (x, lambda g, y: cumsum((g * y)[back], dim)[back] / x))


@op("reductions", make_one_axis_space(SOFTMAX_VALUES, "float32"))
def logcumsumexp(input: Var, dim: int) -> Var:
    """A prefix of -inf gives -inf, and leaves the rest of its row and of the gradient right.

    From a +inf on, NaN passes too. The running logarithms, forward and backward, are kept in the
    accumulator's type.
    """
    if input.ndim == 0:
        return logcumsumexp(input[None], 0)[0]
    x = input.moveaxis(dim, -1)
    if call_context.get().has_tangents and x.size:
        # A tangent's weight, exp(x - max), may be formed and applied in the storage type.
        shifted = zero_nonfinite(x.samples - x.samples.max(-1, keepdims=True))
        x = map_gradient(add_slope_error(x, x, store(Var(shifted))), lambda g: store(store(g)))
    samples = arithmetic().store(accumulate_logs(x.samples))
    y = with_output_vjps(samples, (x, lambda g, y: sum_exponentials_after(g, x, -y)))
    return or_nan(y, y.exact == np.inf).moveaxis(-1, dim)
