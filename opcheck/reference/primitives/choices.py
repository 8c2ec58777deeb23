"""Primitives that branch: masks, step functions, kinks and maxima."""

from collections.abc import Callable

import numpy as np

from opcheck.core.arrays import Array, as_array
from opcheck.core.dtypes import any_nonzero
from opcheck.reference.definition import call_context
from opcheck.reference.engine import Value, Var, align, arithmetic, as_var, scale_exactly
from opcheck.reference.primitives.allowances import add_slope_error, either, store
from opcheck.reference.primitives.ties import share_between

_ZERO = Var(np.zeros(1))


def where(condition: Var | Array, a: Value, b: Value) -> Var:
    mask = condition if isinstance(condition, Var) else Var(as_array(condition).astype(bool)[None])
    first, second = as_var(a), as_var(b)
    return Var(
        np.where(*align(mask, first, second)),
        (first, lambda g: where(mask, g, _ZERO)),
        (second, lambda g: where(mask, _ZERO, g)),
    )


def apply_step(function: Callable[..., Array], *operands: Value) -> Var:
    """Apply a step function, such as a comparison or floor. The result has no gradient."""
    samples = align(*map(as_var, operands))
    return Var(function(*map(arithmetic().perturb, samples)).astype(np.float64))


def select_by_sign(x: Var, above: Var, below: Var) -> Var:
    """Select one of two branches that meet at x = 0. There, any slope between theirs is right."""
    is_above = either(apply_step(np.greater, x, 0.0), lambda: apply_step(np.greater_equal, x, 0.0))
    y = where(is_above, above, below)
    return share_between(y, [above, below], 0, lambda: np.asarray(x.exact == 0))


def kink_vjp(g: Var, distance: Array, below: float, at: float) -> Var:
    """Scale `g` by a slope that is `below`, `at` or 1 as `distance` is negative, 0 or positive."""
    side = arithmetic().perturb(distance)
    slope = np.where(side == 0, at, np.where(side < 0, below, np.sign(side)))
    tied = distance[:1] == 0
    if any_nonzero(tied):
        lower = np.where(side == 0, below, slope)
        one_sided = arithmetic().either(lower, lambda: slope + tied * (1 - at))
        one_sided[0] = slope[0]
        slope = one_sided
    return scale_exactly(g, Var(slope))


def maximum(a: Value, b: Value, share: float = 0.5) -> Var:
    """NaN wins. At a tie `a` gets `share` of the gradient, though any share is valid."""
    first, second = as_var(a), as_var(b)
    x, y = align(first, second)
    samples = np.maximum(x, y)
    if len(samples) > 1:
        # A close call gets the loser's noise too, even if no sample flips it.
        gap = x - y
        is_close = (arithmetic().perturb(gap) * gap[:1] < 0) & (gap * gap[:1] > 0)
        samples = np.where(is_close, samples + np.abs(gap - gap[:1]), samples)
    greater = Var(
        samples,
        (first, lambda g: kink_vjp(g, x - y, below=0, at=share)),
        (second, lambda g: kink_vjp(g, y - x, below=0, at=1 - share)),
    )
    if first.requires_grad and second.requires_grad:
        if call_context.get().has_tangents:
            # The tangent may be b' + slope * (a' - b'), which keeps that difference's rounding.
            greater = add_slope_error(
                greater, first - second, store(as_var(np.ones(greater.shape)))
            )
        return share_between(greater, [first, second], share)
    # Against a constant only exact ties count: no second share could make up for the first.
    return share_between(greater, [first, second], share, lambda: np.asarray(x[0] == y[0]))


def minimum(a: Value, b: Value, share: float = 0.5) -> Var:
    return -maximum(-as_var(a), -as_var(b), share)


def clamp(x: Var, min: Value | None = None, max: Value | None = None) -> Var:
    x = x if min is None else maximum(x, min, share=1)
    return x if max is None else minimum(x, max, share=1)


def relu(input: Var) -> Var:
    return maximum(input, 0.0, share=0)


def max_last_axis(x: Var, valid: Array) -> tuple[Var, Array, Array]:
    """Return the greatest valid element of the last axis, its first index, and whether it is tied.

    At a tie any of the tied elements may get the gradient.
    """
    samples = np.where(valid, x.samples, -np.inf)
    peak = samples.max(-1, keepdims=True, initial=-np.inf)
    perturbed = arithmetic().perturb(samples)
    hits = valid & (perturbed == perturbed.max(-1, keepdims=True, initial=-np.inf))
    first = hits & (hits.cumsum(-1) == 1)
    count = hits.sum(-1, keepdims=True)

    def vjp(g: Var) -> Var:
        shares = arithmetic().choose_randomly(first.astype(np.float64), hits & (count > 1))
        return scale_exactly(g[..., None], Var(np.where(np.isnan(peak) & valid, np.nan, shares)))

    equal = valid & ((samples[0] == peak[0]) | np.isnan(samples[0]))
    index = equal.argmax(-1) if x.shape[-1] else np.zeros(x.shape[:-1], int)
    return Var(peak[..., 0], (x, vjp)), index, equal.sum(-1) > 1
