"""Lists the candidates of a sort or a top-k: the elements that may stand at each place."""

import numpy as np

from opcheck.core.arrays import Array
from opcheck.core.dtypes import equal_or_nan
from opcheck.reference.ties.candidates import Candidates, make_sort_keys
from opcheck.reference.ties.sites import Margins


def order_rows(values: Array, descending: bool) -> Array:
    """Return the indices of a stable sort along the last axis. NaN is the greatest value."""
    if not descending:
        return np.argsort(values, kind="stable")
    return values.shape[-1] - 1 - np.argsort(values[..., ::-1], kind="stable")[..., ::-1]


def list_in_order(
    measured: Margins,
    offsets: Array,
    outputs: Array,
    descending: bool,
    stable: bool = False,
    any_order: bool = False,
) -> Candidates:
    """List all elements of each row in their exact order, for the first k places of that order.

    offsets: by row, where each element lies in the operand. outputs: where its k results go.
    stable: equal values keep their order. That needs a k of 1, or of the whole row.
    """
    order, (rows, extent) = order_rows(measured.values, descending), measured.values.shape
    values, margin, rounded, offsets = (
        np.take_along_axis(np.broadcast_to(x, order.shape), order, 1) for x in (*measured, offsets)
    )
    # Places in the order keep all numbers apart, but only values can be given margins.
    places = _mark_changes(values).cumsum(1)
    start, end = same = search_rows(places, places, "left"), search_rows(places, places, "right")
    if margin.any():
        keys = make_sort_keys(values) * (-1 if descending else 1)
        # Whatever the rounding, the p-th value lies between the p-th least low and high ends.
        low, high = keys - margin, keys + margin
        start = search_rows(np.maximum.accumulate(high, 1), np.sort(low), "left")
        end = search_rows(np.minimum.accumulate(low[:, ::-1], 1)[:, ::-1], np.sort(high), "right")
    groups = None
    if stable:
        # Equal values that a noise sample rounds alike were computed alike, and tie in a kernel.
        groups = (_mark_changes(values) | _mark_changes(rounded)).cumsum()
        by_row = groups.reshape(order.shape)
        is_fixed = np.take_along_axis(by_row, start, 1) == np.take_along_axis(by_row, end - 1, 1)
        start = np.where(is_fixed, np.arange(extent), start)
        end = np.where(is_fixed, start + 1, end)
    k, required = outputs.shape[1], None
    if any_order and k > 1:
        required = start[:, k] if k < extent else np.full(rows, k)
    return Candidates(
        row=np.arange(rows).repeat(extent),
        index=order.ravel(),
        offset=offsets.ravel(),
        extent=extent,
        start=(start[:, :k] + np.arange(rows)[:, None] * extent).ravel(),
        count=(end - start)[:, :k].ravel(),
        output=outputs.ravel(),
        shares_gradient=~np.isnan(values[:, :k]).ravel(),
        is_exact=((same[1] - same[0] > 1) & (end - start > 1))[:, :k].ravel(),
        width=k,
        required=required,
        stable_group=groups,
    )


def search_rows(ascending: Array, wanted: Array, side: str) -> Array:
    """Apply `np.searchsorted` to each row, by merging. The wanted values must ascend too."""
    count, is_left = wanted.shape[1], side == "left"
    merged = np.argsort(np.hstack([wanted, ascending][:: 1 if is_left else -1]), kind="stable")
    is_wanted = merged < count if is_left else merged >= ascending.shape[1]
    return np.nonzero(is_wanted)[1].reshape(wanted.shape) - np.arange(count)


def _mark_changes(values: Array) -> Array:
    """Mark the first element of each row, and each that differs from the one before it."""
    is_new = np.ones(values.shape, bool)
    is_new[:, 1:] = ~equal_or_nan(values[:, 1:], values[:, :-1])
    return is_new
