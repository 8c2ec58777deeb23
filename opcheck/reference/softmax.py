"""The softmaxes. They are primitives, since kernels take their gradient from the rounded output."""

import numpy as np

from opcheck.dtypes import Array
from opcheck.reference.choices import either, where
from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.functions import exp, log


def softmax(input: Var, dim: int) -> Var:
    with using(arithmetic().with_wide_range):
        powers = exp(_shifted(input, dim))
        total = powers.sum(dim, keepdim=True)
    y = _or_limit(powers / total, input, dim, at_infinity=1.0, elsewhere=0.0)
    return Var(y.lanes, (input, lambda g: y * (g - (g * y).sum(dim, keepdim=True))))


def log_softmax(input: Var, dim: int) -> Var:
    with using(arithmetic().with_wide_range):
        shifted = _shifted(input, dim)
        log_total = log(exp(shifted).sum(dim, keepdim=True))
    y = _or_limit(shifted - log_total, input, dim, at_infinity=0.0, elsewhere=-np.inf)
    return Var(y.lanes, (input, lambda g: through_log_softmax(g, y, dim)))


def logsumexp(x: Var) -> Var:
    """Over the first axis. Terms of -inf have no share in the gradient, even if all are."""
    lanes = np.logaddexp.reduce(x.lanes, axis=1)
    # The logarithm of a sum that is at least 1 carries that sum's rounding.
    lanes = arithmetic().store(arithmetic().blur(lanes, lambda: np.array(4.0)))

    def pull(g: Var) -> Var:
        absent = x.lanes == -np.inf
        gaps = arithmetic().store(np.where(absent, 0, x.lanes - lanes[:, None]))
        return g * exp(Var(np.where(absent, -np.inf, gaps)))

    return Var(lanes, (x, pull))


def through_log_softmax(g: Var, y: Var, dim: int) -> Var:
    with using(arithmetic().with_wide_range):
        spread = exp(y) * g.sum(dim, keepdim=True)
    return g - spread


def _peak(x: Var, dim: int) -> Array:
    return x.lanes[:1].max(tuple(axis + 1 for axis in x.axes(dim)), keepdims=True, initial=-np.inf)


def _or_limit(y: Var, x: Var, dim: int, at_infinity: float, elsewhere: float) -> Var:
    """A row that holds +inf, or only -inf, is NaN. Giving all weight to the +inf is right too."""
    unbounded = np.isinf(_peak(x, dim))[0, ...]
    if not unbounded.any():
        return y
    return either(y, lambda: where(unbounded, where(x.exact == np.inf, at_infinity, elsewhere), y))


def _shifted(x: Var, dim: int) -> Var:
    """x - max(x). Kernels may scale first, as in exp2(x * log2(e) - max * log2(e))."""
    peak = _peak(x, dim)
    return Var(arithmetic().blur((x - Var(peak)).lanes, lambda: peak))
