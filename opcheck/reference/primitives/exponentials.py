"""Exponentials of numbers whose rounding errors pass 1, as those of 16-bit scores past 256 do.

The results then err by factors, and a score far down its row may come out on top. That is too rare
for a few noise samples to show, so they give such an element the most that it may get.
"""

from collections.abc import Callable

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import any_beyond, zero_nonfinite
from opcheck.reference.engine import Var, arithmetic
from opcheck.reference.primitives.functions import exp
from opcheck.reference.rounding import BRANCHED, Rounded

# A softmax's errors are looked at one by one only if some row's greatest score has moved so far.
_MOVED = 0.5
# What an exponent's error has beyond 1 counts this many times.
_GAIN = 4


def exponentiate(x: Var) -> Var:
    return exp(raise_uncertain(x))


def raise_uncertain(x: Var) -> Var:
    """Give each 16-bit exponent whose error passes 1 the most that it may be."""
    rounding, samples = arithmetic(), x.samples
    if not (isinstance(rounding, Rounded) and rounding.is_16_bit and len(samples) > 1):
        return x
    if not any_beyond(samples[1:] - samples[:1], 1):
        return x
    rounding.events.add(BRANCHED)
    errors = np.abs(zero_nonfinite(samples - samples[:1]))
    raised = np.maximum(samples, _bound(samples[:1], errors))
    return x.with_samples(np.where(errors > 1, raised, samples))


def weigh(
    softmax: Callable[[Var, int], Var],
    x: Var,
    dim: int,
    *_: object,
    is_log: bool = False,
    **__: object,
) -> Var:
    """Run one of the softmaxes on ATen's arguments. is_log: it gives the weights' logarithms."""
    rounding, samples, axes = arithmetic(), x.samples, x.sample_axes(dim)
    if not (isinstance(rounding, Rounded) and len(samples) > 1):
        return softmax(x, dim)
    peaks = samples.max(axes, keepdims=True, initial=-np.inf)
    moved = np.where(np.isfinite(peaks[:1]), peaks - peaks[:1], 0)
    if not any_beyond(moved, _MOVED):
        return softmax(x, dim)
    rounding.events.add(BRANCHED)
    # A kernel subtracts its own maximum, so no exponential overflows, unless a score has.
    centred, gaps = samples - moved, samples[:1] - peaks[:1]
    y = softmax(Var(centred), dim).samples
    logs = gaps - np.log(np.exp(gaps).sum(axes, keepdims=True))
    errors = np.abs(zero_nonfinite(centred - samples[:1]))
    # Each sample raises other weights, so that no sum over them cancels in all samples.
    is_raised, most = (errors > 1) & (logs < -1) & (samples > samples[:1]), _bound(logs, errors)
    total = 1 + np.where(is_raised, np.exp(most) - np.exp(logs), 0).sum(axes, keepdims=True)
    # A raised score may win its row, or tie with the others.
    most = rounding.either(most, lambda: most - np.log(total))
    if is_log:
        return Var(np.where(is_raised, most, y - np.log(total)))
    return Var(np.where(is_raised, np.exp(most), y / total))


def _bound(exponents: Array, errors: Array) -> Array:
    """Return how far a negative exponent with such an error may rise."""
    bound: Array = np.minimum(exponents + 1 + _GAIN * (errors - 1), 0)
    return bound
