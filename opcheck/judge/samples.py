"""Running statistics of one tensor's noise samples, so that the samples need not be kept."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opcheck.core.arrays import (
    Array,
    as_array,
    elementwise,
    get_device,
    move_to,
    split_into_pieces,
    to_host,
)
from opcheck.core.dtypes import all_finite, any_nonzero, ignore_float_errors, zero_nonfinite
from opcheck.judge.codes import widen_bounds

# At how many elements of a tensor on a device each sample's deviation is kept.
SUBSET_SIZE = 2**16
_TINIEST = 5e-324

# One array of positions for each axis.
Subset = tuple[Any, ...]


class Summary(NamedTuple):
    """What a budget needs to know of the noise samples so far. Adding to it gives a new one.

    subset: the elements at which each sample's deviation is kept, or None for all of them.
    shared, independent: those deviations by kind of dither, as arrays of samples by elements.
    is_finite: the exact value and all samples are finite throughout.
    codes: the low-bit format of a float8 tensor, or of the pairs of codes in a packed one.
    By element, and None until a sample needs them:
        spread: the root of the sum of the squares of the finite deviations.
        nonfinite: how many samples were NaN, how many infinity, and how many minus infinity.
        bounds: the least and the greatest value of an integer or a code. For a float, those of the
            finite samples where the exact value is not finite, as conventions give them.
    """

    exact: Array
    is_float: bool
    is_finite: bool
    subset: Subset | None = None
    samples: int = 0
    shared: tuple[Array, ...] = ()
    independent: tuple[Array, ...] = ()
    spread: Array | None = None
    nonfinite: tuple[Array, ...] | None = None
    bounds: tuple[Array, Array] | None = None
    codes: str | None = None


def start_summary(
    rows: Array, is_float: bool, shared: int, exact: Array | None = None, codes: str | None = None
) -> Summary:
    """Summarise a tensor's first rows. `exact` is a copy of the first of them, if one exists."""
    subset = None
    if get_device(rows):
        if exact is None or exact.dtype != rows.dtype:
            exact = rows[0, ...].copy()  # a view would keep the other row alive
        subset = choose_subset(rows) if exact.size > SUBSET_SIZE else None
    else:
        exact = rows[0, ...]
    is_finite = is_float and (len(rows) > 1 or all_finite(exact))
    return add_samples(Summary(exact, is_float, is_finite, subset, codes=codes), rows, shared)


@ignore_float_errors
def add_samples(summary: Summary, rows: Array, shared: int) -> Summary:
    """Fold in one pass: the exact tensor, `shared` samples with a shared dither, and the others."""
    if len(rows) == 1:
        return summary
    exact, noisy, samples = rows[0, ...], rows[1:], summary.samples + len(rows) - 1
    if not summary.is_float:
        low, high = summary.bounds or (exact, exact)
        for sample in (rows[number, ...] for number in range(1, len(rows))):
            low, high = widen_bounds(exact, low, high, sample, summary.codes)
        if summary.codes and not all_finite(noisy):
            summary = summary._replace(nonfinite=_count_nonfinite(summary.nonfinite, noisy))
        return summary._replace(samples=samples, bounds=(as_array(low), as_array(high)))

    kept = rows[(slice(None), *summary.subset)] if summary.subset else rows
    deviations = (kept[1:] - kept[:1]).reshape(len(noisy), exact.size if kept is rows else -1)
    if not (is_finite := all_finite(deviations)):
        deviations = zero_nonfinite(deviations)
    if len(noisy) == 1:
        before = np.zeros_like(exact) if summary.spread is None else summary.spread
        spread = _add_deviation(before, noisy[0, ...], exact, False)
        if not (is_finite := all_finite(spread)):
            spread = _add_deviation(before, noisy[0, ...], exact, True)
    else:
        spread = _root_sum_of_squares(deviations).reshape(exact.shape)
        spread = spread if summary.spread is None else np.hypot(summary.spread, spread)
    return Summary(
        summary.exact,
        True,
        summary.is_finite and is_finite,
        summary.subset,
        samples,
        (*summary.shared, deviations[:shared]),
        (*summary.independent, deviations[shared:]),
        as_array(spread),
        summary.nonfinite if is_finite else _count_nonfinite(summary.nonfinite, noisy),
        summary.bounds if is_finite else _bound_conventions(summary.bounds, exact, noisy),
    )


@elementwise
def _add_deviation(spread: Array, sample: Array, exact: Array, skip_nonfinite: bool) -> Array:
    # In float32, the square of a deviation under 1e-23 would vanish.
    deviation = sample - exact
    return np.hypot(spread, zero_nonfinite(deviation) if skip_nonfinite else deviation)


def _root_sum_of_squares(deviations: Array) -> Array:
    try:
        with np.errstate(over="raise", under="raise"):
            return np.sqrt(np.add.reduce(np.square(deviations)))
    except FloatingPointError:  # squares of float64 deviations may overflow or vanish
        largest = np.abs(deviations).max(0, initial=_TINIEST)
        return largest * np.sqrt(np.square(deviations / largest).sum(0))


def _count_nonfinite(before: tuple[Array, ...] | None, noisy: Array) -> tuple[Array, ...]:
    counts = [
        # A sum over one sample would still take 8 bytes for each element.
        as_array(mask.sum(0) if len(mask) > 1 else mask[0, ...]).astype(np.uint8)
        for mask in (np.isnan(noisy), noisy == np.inf, noisy == -np.inf)
    ]
    return tuple(map(as_array, map(np.add, before, counts)) if before else counts)


def _bound_conventions(
    before: tuple[Array, Array] | None, exact: Array, noisy: Array
) -> tuple[Array, Array] | None:
    is_convention = np.isfinite(noisy) & ~np.isfinite(exact)
    if not any_nonzero(is_convention):
        return before
    values = np.where(is_convention, noisy, np.nan)
    low, high = before or (values[0, ...], values[0, ...])
    for value in (values[number, ...] for number in range(len(values))):
        low, high = np.fmin(low, value), np.fmax(high, value)
    return as_array(low), as_array(high)


def choose_subset(rows: Array) -> Subset:
    """Choose elements from all over a tensor. In a sparse one, choose among those that count."""
    device, shape = get_device(rows), rows.shape[1:]
    assert device is not None

    def locate(flat: Array) -> Subset:
        return tuple(move_to(device, axis) for axis in np.unravel_index(flat, shape))

    def mark_live(*index: Any) -> Array:
        exact, sample = rows[(0, *index)], rows[(-1, *index)]
        return as_array(np.isfinite(exact) & ((exact != 0) | (sample != 0))).ravel()

    anywhere = locate(_spread_out(rows.size // len(rows), SUBSET_SIZE))
    if 4 * np.count_nonzero(mark_live(*anywhere)) >= SUBSET_SIZE:
        return anywhere
    pieces = list(split_into_pieces(shape, device.piece_size))
    counts = [int(np.count_nonzero(mark_live(*piece))) for piece in pieces]
    if not sum(counts):
        return anywhere
    ranks, found, start = _spread_out(sum(counts), SUBSET_SIZE), [], 0
    for piece, count in zip(pieces, counts, strict=True):
        if (own := ranks[(ranks >= 0) & (ranks < count)]).size:
            found.append(start + to_host(np.flatnonzero(mark_live(*piece))[own]))
        ranks, start = ranks - count, start + rows[0][piece].size
    return locate(np.concatenate(found))


@lru_cache(maxsize=16)
def _spread_out(total: int, most: int) -> Array:
    """Pick a number from each of `most` equal ranges, at random, so that no stride fits a row."""
    count = min(total, most)
    edges = np.arange(count + 1) * total // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
