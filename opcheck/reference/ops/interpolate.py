"""Resizing images in one to three dimensions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opcheck.cases.space import Option, Params, Size, space
from opcheck.core.arrays import Array
from opcheck.core.case import Arguments
from opcheck.core.dtypes import FORMATS
from opcheck.core.errors import require
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import OPS, op
from opcheck.reference.engine import Var, arithmetic
from opcheck.reference.ops.common import omit_unset
from opcheck.reference.primitives.choices import where
from opcheck.reference.primitives.resampling import (
    OPENCV_SLOPE,
    PILLOW_SLOPE,
    RADII,
    confine_nonfinite,
    weigh_inner_tap,
    weigh_outer_tap,
)
from opcheck.reference.primitives.shapes import take

_UNWEIGHTED = ("nearest", "nearest-exact", "area")
# The mode, the number of spatial axes and `antialias`. Each has a kernel of its own, so they are
# one option, which is crossed with all else.
_KERNELS = {
    "bilinear": ("bilinear", 2, False),
    "linear": ("linear", 1, False),
    "trilinear": ("trilinear", 3, False),
    "bicubic": ("bicubic", 2, False),
    **{f"{mode}_antialias": (mode, 2, True) for mode in ("bilinear", "bicubic")},
    **{f"{mode}{rank}d": (mode, rank, False) for mode in _UNWEIGHTED for rank in (1, 2, 3)},
}
_FACTORS = {f"times_{factor}": factor for factor in (0.25, 0.5, 0.75, 1.0, 1.05, 2.5, 4.0)}
# A float32 coordinate errs by up to this share of itself: its ratio is rounded, and its product.
_COORDINATE_ERROR = 3 * FORMATS["float32"].unit
# A smaller weight is what float64 leaves of a zero.
_RESIDUE = 2.0**-36
# The size of the terms that cancel in the cubic kernel.
_CUBIC_TERMS = 4.0


@space(
    batch=Size(2, most=257),
    channels=Size(3, least=1, most=257),
    height=Size(5, least=1, most=1025),
    width=Size(7, least=1, most=1025),
    mode=Option(*_KERNELS),
    to=Option(
        "larger",
        "smaller",
        "mixed",
        "one",
        "double",
        "scale",
        "scales",
        "recomputed",
        "wide",
        rare=("same", "half", "triple"),
        sweep=(*_FACTORS, "tall", "eighth"),
    ),
    align_corners=Option(False, True),
    depth=Option(3, sweep=(1, 2, 8)),
    values=("positive", "large", "tiny", "nan"),
    invalid={
        "rank": lambda p: {"input": Operand((p.height, p.width))},
        "axes": lambda p: {"size": (4, 4, 4)},
        "empty_size": lambda p: {"size": (0, 4)},
        "size_and_scale": lambda p: {"scale_factor": 2.0},
        "corners_of_nearest": lambda p: {"mode": "nearest", "align_corners": True},
    },
    bulk=2**13,
    typical=(
        {"channels": (8, 16, 32), "height": (4, 8), "width": (4, 8), "to": ("double", "times_0.5")},
        # A filter that shrinks an image much has many taps.
        {
            "batch": (1,),
            "channels": (1, 3),
            "height": (32, 45),
            "width": (32, 70),
            "to": ("eighth", "times_0.25"),
            "mode": ("bilinear_antialias", "bicubic_antialias", "area2d", "nearest2d"),
        },
    ),
    large=batched("input"),
)
def interpolate_cases(p: Params) -> Arguments | None:
    mode, rank, antialias = _KERNELS[p.mode]
    if p.align_corners and mode in _UNWEIGHTED:
        return None
    extents = (p.depth, p.height, p.width)[-rank:]
    if (p.to == "scales" and p.width == 1) or (p.depth != 3 and rank < 3):
        return None
    if min(extents) * _FACTORS.get(p.to, 1) < 1:
        return None
    targets: dict[str, Arguments] = {
        "larger": {"size": tuple(n * 3 // 2 + 1 for n in extents)},
        "smaller": {"size": tuple(n * 2 // 7 + 1 for n in extents)},
        "mixed": {"size": (2, p.height, 11)[-rank:]},
        # Each pixel's gradient is a sum of dozens of terms.
        "wide": {"size": (*extents[:-1], p.width * 16 + 5)},
        "one": {"size": 1},
        "same": {"size": extents},
        "half": {"size": tuple((n + 1) // 2 for n in extents)},
        "triple": {"scale_factor": 3.0},
        "double": {"scale_factor": 2.0},
        "scale": {"scale_factor": 1.7},
        "scales": {"scale_factor": (1.5, 3.0, 0.6)[-rank:]},
        "recomputed": {"scale_factor": 1.7, "recompute_scale_factor": True},
        "tall": {"size": (extents[0] * 8 + 1, *extents[1:])},
        "eighth": {"size": tuple(n // 8 + 1 for n in extents)},
        **{name: {"scale_factor": factor} for name, factor in _FACTORS.items()},
    }
    options = {"mode": mode != "nearest" and mode, "align_corners": p.align_corners}
    image = Operand((p.batch, p.channels, *extents))
    return {"input": image, **targets[p.to], **omit_unset(options | {"antialias": antialias})}


class _Axis(NamedTuple):
    """One axis of an image. step: how many of its pixels lie between two of the result's."""

    dim: int
    extent: int
    size: int
    step: float


@op("resampling", interpolate_cases, not_covered=("mode='lanczos'", "uint8"))
def interpolate(
    input: Var,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Var:
    """As in PyTorch. Coordinates keep float32's precision in 16-bit types. Weights need not.

    Where a float32 coordinate may fall on either side of a pixel's edge, both pixels are nearest.
    A scale that leaves an axis its size, or doubles it for `nearest`, may count as 1 or 2.
    `bicubic` has the coefficient -0.75, and -0.5 with `antialias`, where `align_corners` changes
    the ratio alone. A NaN may spread beyond the taps that weigh it, by the filter's radius.
    """
    require("mode", mode, (*RADII, *_UNWEIGHTED))
    extents = input.shape[2:]
    if size is None:
        scales = np.broadcast_to(np.asarray(scale_factor, float), len(extents)).tolist()
        sizes = [math.floor(n * scale) for n, scale in zip(extents, scales, strict=True)]
    else:
        sizes = np.broadcast_to(size, len(extents)).tolist()
    if mode == "area":
        averaged: Var = OPS[f"adaptive_avg_pool{len(extents)}d"].maths(input, tuple(sizes))
        return averaged
    axes = []
    for index, (n, m) in enumerate(zip(extents, sizes, strict=True)):
        step = 1 / scales[index] if size is None and not recompute_scale_factor else n / m
        if align_corners:
            step = (n - 1) / (m - 1) if m > 1 else 0.0
        axes.append(_Axis(index + 2, n, m, step))
    resize = partial(_resize, input, mode, bool(align_corners), antialias)
    whole = [_drop_scale(axis, mode) for axis in axes]
    return resize(axes) if whole == axes else _accept_both(resize(axes), resize(whole))


def _drop_scale(axis: _Axis, mode: str) -> _Axis:
    """Return the axis as those of PyTorch's kernels see it that copy or double its pixels."""
    is_whole = axis.size == axis.extent or (mode == "nearest" and axis.size == 2 * axis.extent)
    return axis._replace(step=axis.extent / axis.size) if is_whole and axis.extent > 1 else axis


def _accept_both(y: Var, other: Var) -> Var:
    """Accept the other result too, with its own gradient."""
    return where(Var(arithmetic().either(np.zeros(1, bool), lambda: np.array(True))), other, y)


def _resize(x: Var, mode: str, align_corners: bool, antialias: bool, axes: list[_Axis]) -> Var:
    if mode in RADII:
        resample = partial(_filter, axes, RADII[mode], align_corners, antialias)
        return confine_nonfinite(x, RADII[mode], _RESIDUE, resample)[0]
    for axis in axes:
        x = _pick_nearest(x, axis, 0.5 * (mode == "nearest-exact"), _count_hits(axes, axis))
    return x


def _count_hits(axes: list[_Axis], own: _Axis, taps: int = 1) -> int:
    """Count the gradients that reach a pixel along the other axes, which a kernel adds at once."""
    return math.ceil(math.prod(max(taps * a.size / a.extent, 1) for a in axes if a is not own))


def _pick_nearest(x: Var, axis: _Axis, offset: float, hits: int) -> Var:
    def locate(error: float) -> Array:
        positions = (np.arange(axis.size) + offset) * axis.step * (1 + error)
        return np.minimum(positions.astype(int), axis.extent - 1)

    exact = locate(_RESIDUE)
    y = take(x, exact, axis.dim, hits)
    if (axis.step * 2**8).is_integer():  # float32 then multiplies exactly
        return y
    below, above = locate(-_COORDINATE_ERROR), locate(_COORDINATE_ERROR)
    if (below == above).all():
        return y
    return _accept_both(y, take(x, below + above - exact, axis.dim, hits))


def _filter(axes: list[_Axis], radius: int, align_corners: bool, antialias: bool, x: Var) -> Var:
    # The axes of a square image have the same weights, and so the same errors.
    steps = arithmetic().repeat_dither(range(len(axes)))
    tables = [_weigh_taps(axes[index], radius, align_corners, antialias) for index in steps]
    for axis, (places, weights) in zip(axes, tables, strict=True):
        taps = take(x, places, axis.dim, _count_hits(axes, axis, 2 * radius))
        trailing = (1,) * (x.ndim - axis.dim - 1)
        x = (taps * weights.reshape(*weights.shape, *trailing)).sum(axis.dim + 1)
    return x


def _weigh_taps(
    axis: _Axis, radius: int, align_corners: bool, antialias: bool
) -> tuple[Array, Var]:
    """Return the pixels that each result reads, and their weights."""
    rounding, centre = arithmetic(), 0.5 * (antialias or not align_corners)
    step = rounding.add_error(np.full((1, 1, 1), axis.step, float), lambda: np.array(axis.step))
    positions = (np.arange(axis.size)[:, None] + centre) * step - centre
    positions = rounding.add_error(positions, lambda: np.abs(positions[:1]) + 1)
    # What is left after the whole pixels is a weight, and may be stored as one.
    whole = np.floor(positions[0])
    positions = whole + rounding.store(positions - whole)
    width = max(axis.step, 1) if antialias else 1
    # One more tap than is needed, so that a position may err to either side.
    reach = math.ceil(radius * width)
    places = np.rint(positions[0]).astype(int) + np.arange(-reach, reach + 1)
    distances = np.abs(positions - places) / width
    if radius == 1:
        weights = np.maximum(1 - distances, 0)
    else:
        slope = PILLOW_SLOPE if antialias else OPENCV_SLOPE
        outer = weigh_outer_tap(np.minimum(distances, 2), slope)
        weights = np.where(distances < 1, weigh_inner_tap(distances, slope), outer)
        weights = rounding.add_error(weights, lambda: _CUBIC_TERMS * (distances[:1] <= 2))
    inside = places.clip(0, axis.extent - 1)
    if antialias:  # the taps outside are dropped, and not moved to the edge
        weights, keep = weights * (places == inside), rounding.with_wide_range.store
        weights = keep(weights) / keep(weights.sum(-1, keepdims=True))
    return inside, Var(rounding.store(weights))
