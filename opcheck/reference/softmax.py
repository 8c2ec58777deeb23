"""The softmaxes. They are primitives, since kernels take their gradient from the rounded output."""

import numpy as np

from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.functions import exp, log


def softmax(input: Var, dim: int) -> Var:
    with using(arithmetic().with_wide_range):
        powers = exp(_shifted(input, dim))
        total = powers.sum(dim, keepdim=True)
    y = powers / total
    return Var(y.lanes, (input, lambda g: y * (g - (g * y).sum(dim, keepdim=True))))


def log_softmax(input: Var, dim: int) -> Var:
    with using(arithmetic().with_wide_range):
        shifted = _shifted(input, dim)
        log_total = log(exp(shifted).sum(dim, keepdim=True))
    y = shifted - log_total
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


def _shifted(x: Var, dim: int) -> Var:
    """x - max(x). Kernels may scale first, as in exp2(x * log2(e) - max * log2(e))."""
    peak = x.lanes[:1].max(tuple(axis + 1 for axis in x.axes(dim)), keepdims=True, initial=-np.inf)
    return Var(arithmetic().blur((x - Var(peak)).lanes, lambda: peak))
