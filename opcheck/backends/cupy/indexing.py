"""Gathers and scatters without atomics. Indices are contiguous int64 vectors unless noted."""

from typing import NamedTuple

from opcheck.backends.cupy.arrays import arange, replace_axis
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import launch_each
from opcheck.backends.cupy.formulas import evaluate
from opcheck.backends.cupy.layout import Layout, unit_strides
from opcheck.backends.cupy.rows import prefix_sum
from opcheck.backends.cupy.staging import staging
from opcheck.backends.cupy.tensor import Tensor, empty
from opcheck.core.arrays import Shape

_FILE = "indexing.cu"
_FIRST_RUN = 64
NO_INDEX = -1


class Segments(NamedTuple):
    """Segment s has the slices picks[starts[s] : starts[s + 1]]. A pick of NO_INDEX is left out."""

    starts: Tensor
    picks: Tensor


def gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gather along an axis. The index has the rank of x, and on other axes its size or 1."""
    y = empty(replace_axis(x.shape, axis, index.shape[axis]), x.dtype)
    strides = [y.strides, _zero_stride(x, axis), index.broadcast(y.shape).strides]
    layout = Layout.merge_axes(y.shape, strides)
    source = Source(_FILE, f"gather<{x.bits().dtype}>")
    launch_each(source, y.size, y, x, index, layout.packed, x.shape[axis], x.strides[axis])
    return y


def take_slices(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    return gather(x, axis, view_along_axis(index, axis, x.ndim))


def view_along_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector[(*[None] * axis, slice(None), *[None] * (rank - axis - 1))]


def search_sorted(keys: Tensor, values: Tensor) -> Tensor:
    """Count, for each value, the sorted keys that are below it."""
    found = empty(values.shape, "int64")
    launch_each(Source(_FILE, "ranks"), values.size, found, keys, values, keys.size, values.size)
    return found


def sort_stably(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return the keys in order, and where each came from. All must be below `limit`."""
    count, run = keys.size, _FIRST_RUN
    now, spare = ((empty((count,), "int64"), empty((count,), "int64")) for _ in range(2))
    launch_each(Source(_FILE, "sort_runs"), count, now, keys, None, count, run, limit)
    while run < count:
        launch_each(Source(_FILE, "merge_runs"), count, spare, now, count, run)
        now, spare, run = spare, now, 2 * run
    return now


def group_by_index(index: Tensor, size: int) -> Segments:
    """Return a segment for each value below `size`, of the positions that hold the value."""
    keys, places = sort_stably(index, size)
    return Segments(search_sorted(keys, arange(size + 1)), places)


def bincount(index: Tensor, size: int) -> Tensor:
    starts = group_by_index(index, size).starts
    return evaluate("end - start", "int64", end=starts[1:], start=starts[:-1])


def nonzero(flags: Tensor) -> Tensor:
    """Return the positions of true flags. Waits for the device, to learn how many there are."""
    totals = prefix_sum(evaluate("x != 0", "int64", x=flags), 0)
    count = int(staging.read(totals[-1])) if flags.size else 0
    return search_sorted(totals, arange(count + 1)[1:])


def segment_sum(
    x: Tensor, segments: Segments, axis: int = 0, weights: Tensor | None = None, dtype: str = ""
) -> Tensor:
    """Sum each segment's slices. `weights` has one for each pick, contiguous and in x's dtype."""
    dtype = dtype or x.dtype
    return _reduce_segments(f"segment_sums<{x.dtype}, {dtype}>", dtype, x, segments, axis, weights)


def segment_argmax(x: Tensor, segments: Segments) -> Tensor:
    """Return the number of each segment's pick with the greatest value, or NO_INDEX."""
    return _reduce_segments(f"segment_peaks<{x.dtype}>", "int64", x, segments, 0, None)


def scatter_add(x: Tensor, index: Tensor, size: int, axis: int = 0, dtype: str = "") -> Tensor:
    """Add slice i of x into slice index[i] of a tensor of zeros."""
    return segment_sum(x, group_by_index(index, size), axis, dtype=dtype)


def _reduce_segments(
    entry: str, dtype: str, x: Tensor, segments: Segments, axis: int, weights: Tensor | None
) -> Tensor:
    y = empty(replace_axis(x.shape, axis, segments.starts.size - 1), dtype)
    strides = [y.strides, _zero_stride(x, axis), unit_strides(axis, x.ndim)]
    layout = Layout.merge_axes(y.shape, strides)
    picking = (x.shape[axis], x.strides[axis], segments.picks.size, NO_INDEX)
    launch_each(Source(_FILE, entry), y.size, y, x, segments, weights, layout.packed, picking)
    return y


def _zero_stride(x: Tensor, axis: int) -> Shape:
    return replace_axis(x.strides, axis, 0)
