"""The softmaxes. They are primitives, since kernels take their gradient from the rounded output."""

from functools import partial

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_nonzero
from opcheck.reference.engine import (
    Dims,
    Var,
    arithmetic,
    detach,
    is_recording,
    using,
    with_output_vjps,
)
from opcheck.reference.primitives.allowances import add_error, either
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.functions import exp, log

# No weight is subnormal in float32 whose score is within this of its row's greatest.
_SAFE_GAP = 64


def softmax(input: Var, dim: int) -> Var:
    """A row that holds +inf, or only -inf, may be NaN, or give all its weight to the +inf."""
    with using(arithmetic().with_wide_range):
        powers = exp(flush_weights(subtract_max(detach(input), dim), dim))
        total = powers.sum(dim, keepdim=True)
    # The form exp(x - logsumexp(x)) scales a row by an error, which its gradient does not cancel.
    if (rounding := arithmetic()).allow_textbook():
        error = rounding.add_error(np.zeros_like(total.samples[:1]), lambda: _exact_max(input, dim))
        total = Var(total.samples * (1 + error))
    y = _or_limit(powers / total, input, dim, at_infinity=1.0, elsewhere=0.0)
    return with_output_vjps(y.samples, (input, lambda g, y: _softmax_vjp(g, y, dim)))


def safe_softmax(input: Var, dim: int) -> Var:
    """Like `softmax`, but a row of -inf gives zeros, as in PyTorch's attention."""
    y, is_masked = softmax(input, dim), _exact_max(input, dim)[0, ...] == -np.inf
    return where(is_masked, 0.0, y) if is_masked.any() else y


def log_softmax(input: Var, dim: int) -> Var:
    """Rows that are not finite are as in `softmax`."""
    with using(arithmetic().with_wide_range):
        gaps = subtract_max(detach(input), dim)
        powers = exp(gaps)
        log_total = log(powers.sum(dim, keepdim=True))
    # The exact value keeps what the sum loses beside the peak's 1. Kernels need not.
    axes, at_peak = input.axes(dim), gaps.exact == 0
    rest = np.where(at_peak, 0, powers.exact).sum(axes, keepdims=True)
    lost = np.log1p(rest + (at_peak.sum(axes, keepdims=True) - 1)) - log_total.exact
    log_total = Var(log_total.samples + np.nan_to_num(lost))
    y = _or_limit(gaps - log_total, input, dim, at_infinity=0.0, elsewhere=-np.inf)
    return with_output_vjps(y.samples, (input, lambda g, y: log_softmax_vjp(g, y, dim)))


def logsumexp(input: Var, dim: Dims, keepdim: bool = False) -> Var:
    peak = _exact_max(input, dim)
    with using(arithmetic().with_wide_range):
        base = Var(np.where(np.isfinite(peak), peak, 0))
        total = log(exp(detach(input) - base).sum(dim, keepdim=True))
    y = with_output_vjps((total + base).samples, (input, lambda g, y: g * exp(input - y)))
    return y.as_reduced(dim, keepdim)


def log_add(x: Var) -> Var:
    """Take logsumexp over a short first axis. Terms of -inf get no gradient, even if all are."""
    samples = np.logaddexp.reduce(x.samples, axis=1)
    # The logarithm of a sum that is at least 1 carries that sum's rounding.
    samples = arithmetic().store(arithmetic().add_error(samples, lambda: np.array(4.0)))

    def vjp(g: Var) -> Var:
        absent = x.samples == -np.inf
        gaps = arithmetic().store(np.where(absent, 0, x.samples - samples[:, None]))
        weights = exp(Var(np.where(absent, -np.inf, gaps)))
        if is_recording():  # the weights are a softmax, whose derivative is this one's second
            weights = with_output_vjps(weights.samples, (x, partial(_softmax_vjp, dim=0)))
        return g * weights

    return Var(samples, (x, vjp))


def _softmax_vjp(g: Var, y: Var, dim: int) -> Var:
    return y * (g - (g * y).sum(dim, keepdim=True))


def log_softmax_vjp(g: Var, y: Var, dim: int) -> Var:
    with using(arithmetic().with_wide_range):
        spread = exp(y) * g.sum(dim, keepdim=True)
    return g - spread


def _exact_max(x: Var, dim: Dims) -> Array:
    return x.samples[:1].max(x.sample_axes(dim), keepdims=True, initial=-np.inf)


def _or_limit(y: Var, x: Var, dim: int, at_infinity: float, elsewhere: float) -> Var:
    """Accept the limit as well as NaN in each row whose maximum is infinite."""
    unbounded = np.isinf(_exact_max(x, dim))[0, ...]
    if not unbounded.any():
        return y
    return either(y, lambda: where(unbounded, where(x.exact == np.inf, at_infinity, elsewhere), y))


def subtract_max(x: Var, dim: int) -> Var:
    """Return x - max(x). Kernels may scale first, as in exp2(x * log2(e) - max * log2(e))."""
    peak = _exact_max(x, dim)
    gaps = x - Var(peak)
    return add_error(gaps, lambda: peak) if arithmetic().allow_textbook() else gaps


def flush_weights(gaps: Var, dim: int) -> Var:
    """Let a softmax's subnormal weights be zero, as a GPU's fast exponential makes them."""
    exact = gaps.samples[:1]
    if not (arithmetic().is_rounded and any_nonzero((exact < -_SAFE_GAP) & (exact > -np.inf))):
        return gaps
    powers = np.exp(exact)
    weights = powers / powers.sum(gaps.sample_axes(dim), keepdims=True)
    is_flushed = (arithmetic().flush_subnormals(weights) == 0) & (weights != 0)
    return gaps.with_samples(np.where(is_flushed, -np.inf, gaps.samples))
