"""Primitives that say what a sound kernel may do differently. They leave exact values alone."""

from collections.abc import Callable

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_nonzero
from opcheck.reference.constants import LOG2_E
from opcheck.reference.engine import (
    Var,
    align,
    arithmetic,
    as_var,
    detach,
    map_gradient,
    scale_exactly,
)

# Covers the noise that a result already carries.
_OVERFLOW_MARGIN = 1.25
# Attention's scales for heads of 16, 64 and 256, which need rounding only beside log2(e).
EXACT_SCALES = (2.0**-2, 2.0**-3, 2.0**-4)


def store(x: Var) -> Var:
    """Round once more, forward and backward, a value that kernels may write to memory."""
    return Var(arithmetic().store(x.samples), (x, store))


def scale_scores(x: Var, factor: float) -> Var:
    """Multiply by a constant, which a 16-bit kernel may have folded with the log2(e) of an exp2."""
    if not (arithmetic().is_16_bit and factor in EXACT_SCALES):
        return x * factor
    samples = (detach(x) * (factor * LOG2_E)).samples
    samples /= LOG2_E
    samples[0] = x.samples[0] * factor
    return Var(samples, (x, lambda g: scale_scores(g, factor)))


def add_error(x: Var, scale: Callable[[], Array]) -> Var:
    """Add the error of one float32 (or float64) rounding of a number as large as `scale`."""
    return x.with_samples(arithmetic().add_error(x.samples, scale))


def spread_error(x: Var) -> Var:
    """Spread errors over all elements, forward and backward, as Winograd's transform does."""
    return Var(arithmetic().spread_error(x.samples), (x, spread_error))


def spread_product(input: Var, weight: Var) -> tuple[Var, Var, Callable[[Var], Var]]:
    """Spread the errors of a convolution and of its gradients, even where those are all zero.

    Returns the operands to use, and the function to pass their product through.
    """
    upstream: list[Array] = []

    def spread(x: Var, *factors: Array) -> Var:
        return Var(arithmetic().spread_error(x.samples, factors), (x, spread_error))

    def note(g: Var) -> Var:
        upstream[:] = [g.samples]
        return g

    return (
        map_gradient(input, lambda g: spread(g, weight.samples, *upstream)),
        map_gradient(weight, lambda g: spread(g, input.samples, *upstream)),
        lambda y: map_gradient(spread(y, input.samples, weight.samples), note),
    )


def add_slope_error(y: Var, x: Var, rounded: Var) -> Var:
    """Add the rounding error of `rounded` to the derivative of `y` by `x`."""
    error = Var(rounded.samples - rounded.samples[:1])
    return Var(y.samples, (y, lambda g: g), (x, lambda g: scale_exactly(g, error)))


def either(x: Var, other: Callable[[], Var]) -> Var:
    """Accept `other` as well as `x`. The gradient is that of `x`."""
    return x.with_samples(arithmetic().either(x.samples, lambda: align(other(), x)[0]))


def or_textbook(x: Var, textbook: Callable[[], Var]) -> Var:
    """Accept a less accurate formula as well as `x`. A kernel that uses it gets a lower grade."""
    return either(x, textbook) if arithmetic().allow_textbook() else x


def or_nan(x: Var, mask: Array) -> Var:
    """Accept NaN as well as `x` under the mask."""
    return either(x, lambda: Var(np.where(mask, np.nan, x.samples))) if any_nonzero(mask) else x


def allow_overflow(y: Var) -> Var:
    """Accept infinity where `y` is too large for its type, though a fused kernel keeps it wide."""
    beyond = arithmetic().find_overflows(y.exact * _OVERFLOW_MARGIN) & np.isfinite(y.exact)
    if not any_nonzero(beyond):
        return y
    return either(y, lambda: Var(np.where(beyond, np.copysign(np.inf, y.exact), y.samples)))


def no_gradient_at(x: Var, mask: Array) -> Var:
    """Make the gradient undefined under the mask, so that it is not judged there."""
    if not any_nonzero(mask):
        return x
    return map_gradient(x, lambda g: scale_exactly(g, as_var(np.where(mask, np.nan, 1))))


def or_nan_gradient(x: Var, mask: Array) -> Var:
    """Accept a non-finite gradient as well as the right one, under the mask and all it reaches.

    The judge takes NaN in a few noise samples to mean that, and NaN in many to mean undefined.
    """
    if not any_nonzero(mask):
        return x

    def vjp(g: Var) -> Var:
        factor = np.where(mask, np.nan, 1)[None]
        return scale_exactly(g, Var(arithmetic().rarely(np.ones_like(factor), factor)))

    return map_gradient(x, vjp)


def maybe_detach(x: Var) -> Var:
    """Allow for a kernel that detaches `x` where its gradient sums to zero, as softmax's maximum.

    The gradient through `x` would cancel the rounding errors of the rest, which that kernel keeps.
    """
    return map_gradient(x, lambda g: g.with_samples(arithmetic().mirror_errors(g.samples)))
