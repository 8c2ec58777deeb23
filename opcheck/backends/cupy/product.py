"""Launches `product.cu`, the one kernel behind matrix products and convolutions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from opcheck.backends.cupy import flags
from opcheck.backends.cupy.arrays import copy
from opcheck.backends.cupy.compiler import Source
from opcheck.backends.cupy.device import launch, pack
from opcheck.backends.cupy.formulas import reduce_sum
from opcheck.backends.cupy.layout import VECTOR_BYTES, Layout
from opcheck.backends.cupy.tensor import ITEMSIZES, Tensor, empty, get_compute_dtype
from opcheck.core.arrays import Shape

# A point packs an element's coordinates into one number, for the bounds test in operands.cuh.
# An image's axes may use this many of its bits. The bits above test the matrix's own edge.
POINT_BITS = 60
_SHARED_BYTES = {64: 58 * 1024, 128: 96 * 1024}
# A deep product of few tiles is split into about this many blocks, whatever the card.
_TARGET_BLOCKS, _MIN_PART, _PART_MULTIPLE = 264, 256, 32


class Axis(NamedTuple):
    """An axis's size, and its stride in each tensor and in the left operand's point."""

    size: int
    left: int = 0
    right: int = 0
    out: int = 0
    bias: int = 0
    point: int = 0


class Window(NamedTuple):
    """The bounds of the left operand within its padding, and its start. See product.cu."""

    guards: int = 0
    extents: int = 0
    first_offset: int = 0
    first_point: int = 0


class Geometry(NamedTuple):
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    window: Window = Window()


class _Plan(NamedTuple):
    source: Source
    tiles: int
    parts: int
    threads: int
    shared: int
    layouts: bytes
    out_along_rows: bool
    part_depth: int


def multiply(
    out: Tensor, left: Tensor, right: Tensor, geometry: Geometry, bias: Tensor | None = None
) -> Tensor:
    """Launch the product. All tensors have one dtype, but `out` may have the accumulator's."""
    dtype = left.dtype
    is_narrowed = flags.uses_tf32(dtype) or flags.sums_in_float16(dtype)
    aligned = left.address % VECTOR_BYTES == 0, right.address % VECTOR_BYTES == 0
    plan = _plan_launch(geometry, dtype, is_narrowed, aligned, out.is_dense(out.order))
    target = empty((plan.parts, out.size), get_compute_dtype(dtype)) if plan.parts > 1 else out
    launch(
        plan.source,
        plan.tiles,
        *(left, right, target, bias, plan.layouts, target.dtype != dtype, plan.out_along_rows),
        *(plan.part_depth, out.size),
        parts=plan.parts,
        threads=plan.threads,
        shared=plan.shared,
    )
    if plan.parts > 1:
        copy(out, reduce_sum("x", [0], x=target).strided(out.shape, out.strides))
    return out


def contract(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Sum left * right along the axes where `out` has size 1. All have the same rank.

    The bias is added along axes that `left` lacks.
    """
    tensors = (left, right, out, bias or out.strided((1,) * out.ndim, out.strides))
    geometry = _classify_axes(*((x.shape, x.strides) for x in tensors))
    return multiply(out, left, right, geometry, bias)


@lru_cache(maxsize=256)
def _classify_axes(*tensors: tuple[Shape, Shape]) -> Geometry:
    kinds: dict[tuple[bool, ...], list[Axis]] = {}
    for axis in range(len(tensors[0][0])):
        sizes = [shape[axis] for shape, _ in tensors]
        strides = [own[axis] if shape[axis] != 1 else 0 for shape, own in tensors]
        size = next((n for n in sizes if n != 1), 1)
        kinds.setdefault(tuple(n != 1 for n in sizes[:3]), []).append(Axis(size, *strides))
    owners = ((True, True, True), (True, False, True), (False, True, True), (True, True, False))
    batch, rows, columns, depth = (tuple(kinds.get(owner, ())) for owner in owners)
    return Geometry(batch, rows, columns, depth)


def _merge_axes(axes: Sequence[Axis], *members: str, led_by: str = "") -> Layout:
    """Build a loop for the named tensors, in the memory order of `led_by` or the first."""
    ordered = sorted(axes, key=lambda axis: -(abs(getattr(axis, led_by or members[0])) or 2**63))
    strides = [tuple(getattr(axis, member) for axis in ordered) for member in members]
    return Layout.merge_axes(tuple(axis.size for axis in ordered), strides, range(len(ordered)))


def _choose_loads(
    own: tuple[str, ...], lines: Sequence[Axis], geometry: Geometry, chunk: int
) -> tuple[bool, bool]:
    """Return whether an operand runs along the depth, and can be read 16 bytes at a time."""
    across, depth = _merge_axes(lines, *own), _merge_axes(geometry.depth, *own, led_by="left")
    along_depth = depth.get_fastest_stride(0) <= across.get_fastest_stride(0)
    fast, slow = (depth, across) if along_depth else (across, depth)
    step, *point = fast.strides[0]
    others = (slow, _merge_axes(geometry.batch, own[0]))
    aligned = fast.is_aligned(0, chunk, 1) and all(o.is_aligned(0, chunk) for o in others)
    return along_depth, aligned and step == 1 and not any(point) and fast.sizes[0] % chunk == 0


@lru_cache(maxsize=256)
def _plan_launch(
    geometry: Geometry, dtype: str, is_narrowed: bool, aligned: tuple[bool, bool], may_split: bool
) -> _Plan:
    rows = _merge_axes(geometry.rows, "left", "point", "out")
    columns = _merge_axes(geometry.columns, "right", "out", "bias")
    depth = _merge_axes(geometry.depth, "left", "point", "right")
    batch = _merge_axes(geometry.batch, "left", "right", "out", "bias")
    window, chunk = geometry.window, VECTOR_BYTES // ITEMSIZES[dtype]
    left_along_depth, left_chunks = _choose_loads(("left", "point"), geometry.rows, geometry, chunk)
    right_along_depth, right_chunks = _choose_loads(("right",), geometry.columns, geometry, chunk)

    left_chunks &= aligned[0] and window.first_offset % chunk == 0
    left = f"Operand<{left_along_depth:d}, {left_chunks:d}, {window.guards > 0:d}>"
    right = f"Operand<{right_along_depth:d}, {right_chunks and aligned[1]:d}, 0>"

    side = 128 if min(rows.length, columns.length) > 64 and dtype != "float64" else 64
    math, threads = f"Cores<{dtype}, {side}>", 256
    if ITEMSIZES[dtype] == 2 or is_narrowed:
        in_float16 = is_narrowed and dtype == "float16"
        math, threads = f"TensorCores<{dtype}, {side}, {in_float16:d}>", 128
    tiles = batch.length * -(-rows.length // side) * -(-columns.length // side)
    parts = min(_TARGET_BLOCKS // max(tiles, 1), depth.length // _MIN_PART) if may_split else 1
    part_depth = -(-max(depth.length, 1) // (max(parts, 1) * _PART_MULTIPLE)) * _PART_MULTIPLE

    within = 4 << POINT_BITS
    bounds = (window.guards + within, window.extents + (1 << POINT_BITS))
    start = (window.first_offset, window.first_point + within)
    return _Plan(
        Source("product.cu", f"product<{math}, {left}, {right}, {_SHARED_BYTES[side]}>"),
        tiles,
        -(-max(depth.length, 1) // part_depth),
        threads,
        _SHARED_BYTES[side],
        pack([rows.packed, columns.packed, depth.packed, batch.packed, bounds, start]),
        rows.get_fastest_stride(2) < columns.get_fastest_stride(1),
        part_depth,
    )
