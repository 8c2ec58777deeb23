"""Launches the kernels of `rows.cuh`, in which a few threads share each row."""

from collections.abc import Sequence
from typing import Any

from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import launch
from opcheck.backends.cupy.layout import VECTOR_BYTES, Layout, next_power_of_two
from opcheck.backends.cupy.tensor import Tensor, empty, sort_axes
from opcheck.core.dtypes import FLOAT_DTYPES

_MAX_LANES, _MIN_THREADS, _HELD_VECTORS = 512, 128, 4
_SCAN_STRETCH = 64


def launch_over_rows(
    file: str, kernel: str, options: str, tensors: Sequence[Tensor], axis: int, *arguments: Any
) -> None:
    """Launch a kernel whose template takes the type, vector width, vectors held, and options.

    Rows are numbered in the memory order of the first tensor.
    """
    first = tensors[0]
    starts, length = _locate_rows(tensors, axis), first.shape[axis]
    width = VECTOR_BYTES // first.itemsize
    allows_vectors = all(
        x.strides[axis] == 1 and x.address % VECTOR_BYTES == 0 and starts.is_aligned(n, width)
        for n, x in enumerate(tensors)
    )
    width = width if allows_vectors and length % width == 0 else 1
    lanes = min(next_power_of_two(-(-length // (width * _HELD_VECTORS))), _MAX_LANES)
    held = _HELD_VECTORS if width > 1 and length <= lanes * width * _HELD_VECTORS else 0
    source = Source(file, f"{kernel}<{first.dtype}, {width}, {held}, {options}>")
    _launch(source, tensors, axis, starts, lanes, *arguments)


def prefix_sum(x: Tensor, axis: int, backwards: bool = False) -> Tensor:
    y = empty(x.shape, x.dtype if x.dtype in FLOAT_DTYPES else "int64")
    tensors = [t.along(axis, slice(None, None, -1 if backwards else 1)) for t in (y, x)]
    lanes = min(next_power_of_two(x.shape[axis] // _SCAN_STRETCH), _MAX_LANES)
    source = Source("scan.cu", f"running_sum<{x.dtype}, {y.dtype}>")
    _launch(source, tensors, axis, _locate_rows(tensors, axis), lanes)
    return y


def _locate_rows(tensors: Sequence[Tensor], axis: int) -> Layout:
    others = [other for other in sort_axes(tensors[0].strides) if other != axis]
    return Layout.merge_axes(tensors[0].shape, [x.strides for x in tensors], others)


def _launch(
    source: Source, tensors: Sequence[Tensor], axis: int, starts: Layout, lanes: int, *rest: Any
) -> None:
    threads, steps = max(lanes, _MIN_THREADS), [x.strides[axis] for x in tensors]
    rows = (tensors, starts.packed, steps, tensors[0].shape[axis], lanes)
    launch(source, -(-starts.length * lanes // threads), rows, *rest, threads=threads)
