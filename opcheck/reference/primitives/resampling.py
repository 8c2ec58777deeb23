"""What resizing and sampling share: the cubic kernel, and how far a non-finite pixel reaches."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import all_finite, zero_nonfinite
from opcheck.reference.arithmetic import EXACT
from opcheck.reference.engine import Var, as_var, using
from opcheck.reference.primitives.allowances import or_nan

# By mode, how many pixels its filter reaches to each side.
RADII = {"linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}
# The slope of Keys' cubic kernel at a distance of 1, as in OpenCV and as in Pillow.
OPENCV_SLOPE, PILLOW_SLOPE = -0.75, -0.5

Distance = TypeVar("Distance", Var, Array)


def weigh_inner_tap(distance: Distance, slope: float) -> Distance:
    """Return the cubic kernel at a distance from 0 to 1."""
    return (distance * (slope + 2) - (slope + 3)) * distance * distance + 1


def weigh_outer_tap(distance: Distance, slope: float) -> Distance:
    """Return the cubic kernel at a distance from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * slope


def confine_nonfinite(
    image: Var, radius: int, least_weight: float, resample: Callable[[Var], Var]
) -> tuple[Var, Array]:
    """Resample an image, and return with it which results a non-finite pixel may reach.

    One that gives the pixel more than the least weight is not finite. One whose taps lie within
    `radius` pixels of it may be NaN, since kernels differ on taps of weight zero.
    """
    if all_finite(pixels := image.exact):
        return resample(image), np.array(False)
    y = resample(image.with_samples(zero_nonfinite(image.samples)))
    around = ~np.isfinite(pixels)
    for axis in range(2, image.ndim):
        places = np.arange(image.shape[axis])
        for step in (-1, 1) * radius:
            around = around | around.take(places + step, axis, mode="clip")
    with using(EXACT):
        may_reach = resample(as_var(around)).exact != 0
        for special in (np.nan, np.inf, -np.inf):
            found = np.isnan(pixels) if np.isnan(special) else pixels == special
            weight = resample(as_var(found)).exact
            y = y.with_samples(
                y.samples + np.where(abs(weight) > least_weight, weight * special, 0)
            )
    return or_nan(y, may_reach), may_reach
