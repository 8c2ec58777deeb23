"""The limits on z = error / sigma: for any one element, and for a whole tensor."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import stdtr, stdtrit

from opcheck.core.arrays import Array, to_host

# In standard deviations of the noise samples: for any one element, and for the tensor's RMS.
WORST_LIMIT = 16
RMS_LIMIT = 2
# How far a statistic of the whole tensor may be off, in standard deviations of the samples' own.
STATISTIC_LIMIT = 6
# Up to this many of them, a sample's scale error is put down to ordinary noise.
_USUAL = 2
# More samples do not rescue a miss by more than this factor, unless they flip a branch, or the
# noise is float64's own last bit, which a few samples may all leave alone.
FAR_MISS = 4
# Past this many elements, the limit for any one of them grows.
GROWS_PAST = 2**22


def find_worst_limit(elements: int, samples: int) -> float:
    """Return the limit on each z that a sound tensor exceeds as rarely as one of `GROWS_PAST`.

    A sigma from n samples makes z follow Student's t with n degrees of freedom.
    """
    if elements <= GROWS_PAST or not samples:
        return WORST_LIMIT
    return _find_rarer_limit(elements / GROWS_PAST, samples)


@lru_cache
def _find_rarer_limit(factor: float, samples: int) -> float:
    return -float(stdtrit(samples, stdtr(samples, -WORST_LIMIT) / factor))


def bound_rms(noise_z: Array, is_off: Array) -> float:
    """Return the limit on the RMS of z. Few elements, or errors of one cause, make it vary more.

    is_off: marks the samples in which 16-bit constants are off by their whole bound.
    """
    each = np.sqrt(to_host(np.vecdot(noise_z, noise_z)) / noise_z.shape[1])
    # A constant's error at its bound is the worst case already, and no sign of a wider spread.
    groups = [group for group in (each[~is_off], each[is_off]) if group.size]
    apart = np.concatenate([group - math.fsum(group.tolist()) / len(group) for group in groups])
    lost_freedom = math.sqrt((len(each) - 1) / (len(each) - 2)) if is_off.any() else 1
    return RMS_LIMIT + STATISTIC_LIMIT * _rms(apart) * lost_freedom


def bound_scale(noise_z: Array, weights: Array, floor: float, is_off: Array) -> float:
    """Return the limit on the scale error that noise may cause, which is z times the weights.

    noise_z: by sample, and those with a shared dither first. floor: the least standard deviation.
    """
    whole = to_host(noise_z.dot(weights))
    # What the constants add to the other noise is at its bound, so it counts only once.
    usual = _USUAL * max(_rms(whole[~is_off]), floor)
    each = np.where(is_off, whole.clip(-usual, usual), whole)
    from_constants = float(np.abs(whole - each).max())
    # Where values repeat, as when expanded, only a shared dither moves the whole tensor.
    shared, apart = each[: len(each) // 2], each[len(each) // 2 :]
    repeated = math.sqrt(max(shared.dot(shared) - apart.dot(apart), 0) / len(apart))
    return STATISTIC_LIMIT * max(_rms(each), repeated, floor) + from_constants


def _rms(vector: Array) -> float:
    return math.sqrt(vector.dot(vector) / len(vector))
