"""Means, variances and norms along axes."""

import math
from collections.abc import Sequence

import numpy as np

from opcheck.core.dtypes import any_nonzero
from opcheck.reference.engine import Var, arithmetic, as_var, detach, using
from opcheck.reference.primitives.allowances import add_error, allow_overflow, either, store
from opcheck.reference.primitives.functions import absolute, power


def moments(x: Var, axes: Sequence[int], correction: float = 0) -> tuple[Var, Var, Var]:
    """Return the mean, the centred input and the variance, the last two in float32's range."""
    narrow = arithmetic()
    with using(narrow.with_wide_range):
        mean = x.mean(axes, keepdim=True)
        # A mean cannot overflow the input's type, so a kernel may keep it there even if subnormal.
        is_subnormal = (narrow.flush_subnormals(mean.samples[:1]) == 0) & (mean.samples[:1] != 0)
        if narrow.is_16_bit and any_nonzero(is_subnormal):
            stored = np.where(is_subnormal, narrow.store(mean.samples), mean.samples)
            mean = mean.with_samples(stored)
        return mean, *_spread_about(mean, x, axes, correction)


def _spread_about(mean: Var, x: Var, axes: Sequence[int], correction: float) -> tuple[Var, Var]:
    centred, freedom = x - mean, max(x.count(axes) - correction, 0)
    variance = (detach(centred) * detach(centred)).sum(axes, keepdim=True) / freedom

    # Welford's variance stays right even where the mean's rounding exceeds the spread.
    swamped = np.square(mean.samples - mean.samples[:1]) > variance.samples[:1]
    if any_nonzero(swamped):
        welford = Var(np.where(swamped, variance.samples[:1], variance.samples))
        variance = either(variance, lambda: welford)

    # The variance's slope in the mean is zero. Textbook gradients leave that path out, and so
    # lose the cancellation of the mean's rounding error that it brings.
    def vjp(g: Var) -> Var:
        half = g / freedom * centred
        return half + half

    # Welford's method centres each term on a running mean, which has its own rounding.
    noisy = add_error(variance, lambda: mean.samples[:1] * np.sqrt(variance.samples[:1]))
    return centred, Var(noisy.samples, (x, vjp))


def norm(x: Var, order: float) -> Var:
    """Return the norm along the last axis. It has no gradient."""
    sizes = absolute(detach(x))
    if order == math.inf:
        return Var(sizes.samples.max(-1, initial=0))
    with using(arithmetic().with_wide_range):
        total = power(power(sizes, as_var(np.array(order))).sum(-1), as_var(np.array(1 / order)))
        # A rounded exponent costs more on a sum that is far from 1.
        total = add_error(total, lambda: total.samples[:1] * np.log(total.samples[:1]))
    return allow_overflow(store(total))
