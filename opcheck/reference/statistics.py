"""Means, variances and norms along axes."""

import math
from collections.abc import Sequence

import numpy as np

from opcheck.core.dtypes import any_nonzero
from opcheck.reference.choices import blurred, held, stored
from opcheck.reference.engine import Var, arithmetic, lift, using
from opcheck.reference.functions import absolute, power


def moments(x: Var, axes: Sequence[int], correction: float = 0) -> tuple[Var, Var, Var]:
    """The mean, the centred input and the variance."""
    mean = x.sum(axes, keepdim=True) / x.count(axes)
    centred, freedom = x - mean, max(x.count(axes) - correction, 0)
    variance = (held(centred) * held(centred)).sum(axes, keepdim=True) / freedom

    # Welford's variance stays right even where the mean's rounding exceeds the spread.
    swamped = np.square(mean.lanes - mean.lanes[:1]) > variance.lanes[:1]
    if any_nonzero(swamped):
        lanes = variance.lanes
        variance = Var(arithmetic().either(lanes, lambda: np.where(swamped, lanes[:1], lanes)))

    # The variance's slope in the mean is zero. Textbook gradients leave that path out, and so
    # lose the cancellation of the mean's rounding error that it brings.
    def pull(g: Var) -> Var:
        half = g / freedom * centred
        return half + half

    # Welford's method centres each term on a running mean, which has its own rounding.
    noisy = blurred(variance, lambda: mean.lanes[:1] * np.sqrt(variance.lanes[:1]))
    return mean, centred, Var(noisy.lanes, (x, pull))


def norm(x: Var, order: float) -> Var:
    """Along the last axis, with no gradient."""
    sizes = absolute(held(x))
    if order == math.inf:
        return Var(sizes.lanes.max(-1, initial=0))
    with using(arithmetic().with_wide_range):
        total = power(power(sizes, lift(np.array(order))).sum(-1), lift(np.array(1 / order)))
        # A rounded exponent costs more on a sum that is far from 1.
        total = blurred(total, lambda: total.lanes[:1] * np.log(total.lanes[:1]))
    return stored(total)
