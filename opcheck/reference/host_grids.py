"""`grids.store` for ordinary values in NumPy, in fewer calls and with the same bits.

A recurrence stores tens of tiny arrays at each step, so its time is that of NumPy's calls.
"""

import math

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import binade


def store_ordinary(
    x: Array, shared: Array, own: Array, tiny: float, unit: float, limit: float, overwrite: bool
) -> Array | None:
    """Return the exact row of `x` and its rounded noise samples.

    Return None, and change nothing, if an exact value is over the limit or a sample is not finite.
    """
    exact, has_samples = x[:1], len(x) > 1
    noisy = x[1:] if has_samples else x
    step = binade(exact)
    if step.item(step.argmax()) > limit:
        return None
    if has_small := step.item(step.argmin()) < tiny:
        np.maximum(step, tiny, out=step)
    step *= 2 * unit
    np.copysign(step, exact, out=step)
    error = noisy / step + shared
    error[-len(own) :] += own
    error -= np.rint(error)
    error *= step
    if not math.isfinite(np.vdot(error, error)):
        return None
    if has_small:  # exact zeros are left alone
        np.copyto(error, 0.0, where=exact == 0)
    if overwrite and has_samples:
        noisy -= error
        return x
    return np.concatenate([exact, np.subtract(noisy, error, out=error)])
