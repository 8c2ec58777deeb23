"""The rounding model's arithmetic on one element: how coarse a grid is, and rounding to it.

On a GPU each `elementwise` function becomes one kernel, together with the functions that it calls.
"""

import math
from collections.abc import Callable

import numpy as np

from opcheck.core.arrays import Array, elementwise
from opcheck.core.dtypes import FORMATS, all_finite, any_nonzero, binade

# Grid steps are powers of two, so a noise level is on average rounded down by about this much.
_BINADE_LOSS = 1.5
# No sound kernel adds more terms than this one after another: a float32 sum would stall.
MAX_SERIAL_TERMS = 2**20
# What each term may add to the relative error of the reference's own squared sums in float64,
# and that error as a whole in float32, where products of squares use TF32.
_OWN_ERROR, _OWN_FLOAT32_ERROR = 2.0**-51, 2.0**-8
# What a tensor core loses for each term, in float32's unit roundoff of the running sum. It cuts
# the sum of each 8 or 16 terms towards zero, and before that each term, a bit or two further down.
# These are half of Ampere's worst case, and about Hopper's.
_CUT_FROM_SUM, _CUT_FROM_TERM = 0.045, 0.18
_FLOAT32_UNIT = FORMATS["float32"].unit
# A serial sum of n terms with a few values errs by n unit roundoffs over this.
_RECURRING = 8
# Ada and Hopper add float8 products 32 at a time, and cut each to 13 fraction bits of the largest
# among them and the running sum.
_FLOAT8_STEP, _FLOAT8_CUT, _FLOAT8_LONG_RUN = 32, 2.0**-13, 4096


@elementwise
def round_to_grid(
    x: Array,
    shared: Array,
    own: Array,
    find_step: Callable[..., Array],
    *args: object,
) -> Array:
    """Round to a grid that two dithers shift. A zero or non-finite step changes nothing.

    own: the second dither. In NumPy it covers only the last rows.
    """
    error = _find_rounding_error(x, shared, own, find_step(*args))
    if not all_finite(error):
        error = np.where(np.isfinite(error), error, 0)
    # Subtracting keeps the sign of a zero.
    return np.subtract(x, error, out=error)


def _find_rounding_error(x: Array, shared: Array, own: Array, step: Array) -> Array:
    # One array goes from the position on the grid to the rounding error, in place.
    error: Array = x / step + shared
    if isinstance(own, np.ndarray):
        last = error[-len(own) :]
        last += own
    else:
        error = error + own
    error -= np.rint(error)
    error *= step
    return error


@elementwise
def store(
    x: Array,
    shared: Array,
    own: Array,
    is_other: Array,
    limit: float | None,
    exact: Array,
    tiny: float,
    unit: float,
) -> Array:
    """Round to a storage type. Past the limit, the rows marked `is_other` become NaN.

    limit: in a backward pass, where a textbook formula may overflow, so that no answer is wrong.
    """
    y = round_to_grid(x, shared, own, find_storage_step, exact, tiny, unit)
    if limit is None or not any_nonzero(beyond := binade(exact) > limit):
        return y
    return np.where((is_other != 0) & beyond, np.nan, y)


def store_ordinary(
    x: Array,
    shared: Array,
    own: Array,
    tiny: float,
    unit: float,
    limit: float | None,
    overwrite: bool,
) -> Array | None:
    """Return the exact row of `x` and its samples as `store` rounds them, in fewer NumPy calls.

    A recurrence stores tens of tiny arrays at each step, so its time is that of those calls.
    Return None, and change nothing, if an exact value is over the limit or a sample is not finite.
    """
    exact, has_samples = x[:1], len(x) > 1
    noisy = x[1:] if has_samples else x
    step = binade(exact)
    if limit is not None and step.item(step.argmax()) > limit:
        return None
    if has_small := step.item(step.argmin()) < tiny:
        np.maximum(step, tiny, out=step)
    step *= 2 * unit
    error = _find_rounding_error(noisy, shared, own, np.copysign(step, exact, step))
    if not math.isfinite(np.vdot(error, error)):
        return None
    if has_small:  # exact zeros are left alone
        np.copyto(error, 0.0, where=exact == 0)
    if overwrite and has_samples:
        noisy -= error
        return x
    return np.concatenate([exact, np.subtract(noisy, error, out=error)])


def find_storage_step(exact: Array, tiny: float, unit: float) -> Array:
    """The sign makes rounding symmetric about zero, and leaves exact zeros alone."""
    step: Array = np.maximum(binade(exact), tiny)
    step *= 2 * unit
    step *= np.sign(exact)
    return step


def find_code_step(exact: Array, least: float, unit: float) -> Array:
    """Return the step between scaled codes. No value loses much more than itself."""
    size = binade(exact)
    step: Array = np.minimum(np.maximum(size * (2 * unit), least), 8 * size) * np.sign(exact)
    return step


def find_error_step(size: Array, factor: Array | float, unit: float) -> Array:
    noise = size * unit * factor
    # A subnormal noise has no binade, and still counts beside a tiny float64.
    step: Array = np.maximum(binade(noise), np.minimum(np.abs(noise), FORMATS["float64"].tiny))
    return step * (2 * _BINADE_LOSS)


def find_sum_step(
    exact: Array,
    sum_of_squares: Array,
    count: Array,
    unit: float,
    parts_unit: float,
    parts: float,
    truncates: bool,
    sample_unit: float,
    max_serial: float = MAX_SERIAL_TERMS,
    recurring_unit: float = 0,
    most_noise: float = 0,
) -> Array:
    """Return the step whose rounding error is that of a sum of `count` terms, in any order.

    parts_unit: that of the partial results of a product in so many `parts`, or zero.
    recurring_unit: the unit if the terms have few values, or else zero.
    most_noise: that of an exact sum, or zero for any other.
    """
    square, serial = np.square(exact), np.minimum(count, max_serial)
    # The RMS of a running sum.
    running = np.sqrt(square / 3 + sum_of_squares / 2)
    # Terms that agree to within the running sum's ulp all round the same way.
    own_error = _OWN_FLOAT32_ERROR if sample_unit == _FLOAT32_UNIT else _OWN_ERROR * (count + 32)
    tolerance = np.square(2 * unit * serial) + own_error
    alike = count * sum_of_squares - square <= tolerance * square
    roundings = np.sqrt(serial)
    if any_nonzero(alike):
        roundings = np.where(alike, np.maximum(roundings, serial / 4), roundings)
    noise = unit * roundings * running
    if recurring_unit:  # each rounds the same way every time, and only opposite ones make up for it
        noise = np.hypot(noise, recurring_unit * serial * np.abs(exact) / _RECURRING)
    if most_noise:
        noise = np.minimum(noise, most_noise)
    if parts_unit:  # at worst each part is added to a rounded running sum, as atomics do it
        noise = np.hypot(noise, parts_unit * np.sqrt(np.minimum(count, parts) / 2) * running)
    if truncates:  # the loss follows the running sum, which wanders off its straight line
        wandering = np.sqrt(sum_of_squares / 12)
        noise = np.hypot(noise, _CUT_FROM_SUM * _FLOAT32_UNIT * serial * wandering)
    step: Array = np.copysign(binade(noise), exact)
    return step * (2 * _BINADE_LOSS)


@elementwise
def truncate_sum(
    x: Array, share: Array, exact: Array, sum_of_squares: Array, count: Array
) -> Array:
    """Shrink a product by a share of what tensor cores lose, which grows with its depth."""
    # The cuts from terms of either sign cancel. This is 1 for equal terms, and near 0 for mixed.
    one_sidedness = np.minimum(np.abs(exact) / np.sqrt(count * sum_of_squares), 1)
    per_term = (_CUT_FROM_SUM + _CUT_FROM_TERM * one_sidedness) * _FLOAT32_UNIT
    loss = share * (per_term * np.minimum(count, MAX_SERIAL_TERMS) * (exact / 2))
    return np.where(np.isfinite(loss), x - loss, x)


def _find_float8_cut(exact: Array, sum_of_squares: Array, count: Array, run: Array) -> Array:
    """Return the typical last place of a float8 product's terms, added up in runs of `run`."""
    runs = count / run
    # The running sum, or early in a run its largest term.
    squares = np.square(exact / runs) / 3 + sum_of_squares / runs * (0.5 + 4 / np.maximum(run, 8))
    # In a short run most terms lie near enough to the sum to keep all of their 8 bits.
    cut_share = np.minimum(np.maximum(np.sqrt(np.sqrt(run / _FLOAT8_LONG_RUN)), 0.4), 1)
    cut: Array = np.sqrt(squares) * cut_share * _FLOAT8_CUT
    return cut


def find_float8_step(exact: Array, sum_of_squares: Array, count: Array, run: Array) -> Array:
    """Return the step whose rounding error is the scatter of what those terms lose."""
    noise = _find_float8_cut(exact, sum_of_squares, count, run) * np.sqrt(count / 3)
    # No term loses more than itself.
    step: Array = np.copysign(binade(np.minimum(noise, np.sqrt(sum_of_squares))), exact)
    return step * (4 * _BINADE_LOSS)


@elementwise
def truncate_float8_sum(
    x: Array,
    share: Array,
    net_signs: Array,
    exact: Array,
    sum_of_squares: Array,
    count: Array,
    run: Array,
) -> Array:
    """Take from a float8 product a share of what its terms lose, each being cut towards zero.

    net_signs: how many more of its terms are positive than negative.
    """
    # The running sum is cut too, once a step.
    cuts = net_signs + np.sign(exact) * run / _FLOAT8_STEP
    per_term = _find_float8_cut(exact, sum_of_squares, count, run) / 2
    loss = share * cuts * np.minimum(per_term, np.sqrt(sum_of_squares / count) / 2)
    return np.where(np.isfinite(loss), x - loss, x)


@elementwise
def add_operand_error(
    x: Array, shared: Array, own: Array, exact: Array, sizes: Array, unit: float
) -> Array:
    """Add what rounding each term costs a sum whose terms have the norm `sizes`."""
    # `x` lies on a grid already, so rounding it again would give all elements one bias.
    error = round_to_grid(exact, shared, own, _find_operand_step, exact, sizes, unit) - exact
    return np.where(np.isfinite(error), x + error, x)


def _find_operand_step(exact: Array, sizes: Array, unit: float) -> Array:
    step: Array = np.copysign(binade(sizes), exact)
    return step * (2 * unit)


@elementwise
def amplify_error(x: Array, exact: Array, gain: Array | int, spares_integers: bool) -> Array:
    error = x - exact
    amplified: Array = exact + gain * error
    if spares_integers:
        amplified = np.where(x == np.rint(x), x, amplified)
    return amplified if all_finite(error) else np.where(np.isfinite(error), amplified, x)


@elementwise
def flush(x: Array, is_other: Array, below: float) -> Array:
    """Make zeros of the magnitudes below a bound, in the rows marked `is_other`."""
    small = (np.abs(x) < below) & (x != 0)
    return np.where((is_other != 0) & small, x * 0, x) if any_nonzero(small) else x
