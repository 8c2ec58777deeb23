"""Sampling images and volumes at given coordinates."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from opcheck.cases.space import Option, Params, Size, select_unusual, space
from opcheck.core.arrays import Array, Shape
from opcheck.core.case import Arguments
from opcheck.core.dtypes import FORMATS, zero_nonfinite
from opcheck.core.errors import require
from opcheck.core.operand import Operand
from opcheck.core.tiling import batched
from opcheck.reference.definition import op
from opcheck.reference.engine import Var, arithmetic, using
from opcheck.reference.primitives.allowances import add_error, no_gradient_at, store
from opcheck.reference.primitives.resampling import (
    OPENCV_SLOPE,
    RADII,
    confine_nonfinite,
    weigh_inner_tap,
    weigh_outer_tap,
)
from opcheck.reference.primitives.shapes import pad, stack

OPTIONS: dict[str, Any] = {
    "mode": Option("bilinear", "nearest", "bicubic"),
    "padding_mode": Option("zeros", "border", "reflection"),
}
# How far the coordinates of each kind of grid reach, where the image ends at 1.
_REACHES = {"around": 1.25, "inside": 1.0, "far": 5.0}
# From this many pixels outside the image, no tap reaches it.
_MARGIN = 3
# A smaller weight may be that of a tap which a float32 coordinate just misses.
_LEAST_WEIGHT = 2.0**-10


def _prepare_grid(p: Params, extents: Shape, values: Array, rng: Generator) -> Array:
    if p.grid == "huge":  # past any 32-bit index, where the type can be
        huge = np.copysign(min(2.0**40, FORMATS[p.dtype].largest), values)
        return np.where(rng.random(values.shape) < 0.2, huge, values)
    # The pixels' centres and edges, and the ends of the image.
    halves = np.maximum(np.array(extents[::-1]) - p.align_corners, 1)
    return np.rint(values * halves) / halves


@space(
    batch=Size(2, most=257),
    channels=Size(3, least=1, most=257),
    height=Size(5, least=1, most=1025),
    width=Size(7, least=1, most=1025),
    points=Size(6, most=1025),
    rank=Option(2, 3),
    **OPTIONS,
    align_corners=Option(False, True),
    grid=Option(*_REACHES, apart=("lattice", "huge")),
    depth=Option(3, sweep=(1, 2, 8)),
    values=("positive", "large", "tiny", "nan"),
    invalid={
        "batch_size": lambda p: {"grid": Operand((p.batch + 1, 3, p.points, 2))},
        "coordinates": lambda p: {"grid": Operand((p.batch, 3, p.points, 3))},
        "empty_image": lambda p: {"input": Operand((p.batch, p.channels, 0, p.width))},
        "padding_mode": lambda p: {"padding_mode": "wrap"},
    },
    bulk=2**13,
    large=batched("input", "grid", dtype="float32"),
)
def grid_sample_cases(p: Params) -> Arguments | None:
    # Rounding leaves nothing of a huge coordinate's place in its reflection.
    if (p.mode, p.rank) == ("bicubic", 3) or (p.grid, p.padding_mode) == ("huge", "reflection"):
        return None
    if p.depth != 3 and p.rank < 3:
        return None
    extents, reach = (
        (p.depth, p.height, p.width)[-p.rank :],
        _REACHES.get(p.grid, _REACHES["around"]),
    )
    shape = (p.batch, *(2, 3, p.points)[-p.rank :], p.rank)
    prepare = None if p.grid in _REACHES else partial(_prepare_grid, p, extents)
    return {
        "input": Operand((p.batch, p.channels, *extents)),
        "grid": Operand(shape, "parameter", domain=(-reach, reach), prepare=prepare),
        **select_unusual(p, OPTIONS),
        "align_corners": p.align_corners,
    }


@op("resampling", grid_sample_cases, not_covered=("a grid that is not finite",))
def grid_sample(
    input: Var,
    grid: Var,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Var:
    """As in PyTorch. Coordinates are worked out in the accumulator's type, and weights need not be.

    Halfway between two pixels, both are nearest. On a pixel, the grid's gradient may be that of
    either side. `bicubic` has the coefficient -0.75, and NaN spreads as in `interpolate`.
    """
    require("mode", mode, OPTIONS["mode"].crossed)
    require("padding_mode", padding_mode, OPTIONS["padding_mode"].crossed)
    sample = partial(_sample, mode, padding_mode, bool(align_corners))
    if mode == "nearest":
        return sample(grid, input)
    confine = partial(confine_nonfinite, input, RADII[mode], _LEAST_WEIGHT)
    y, may_reach = confine(partial(sample, grid))
    if not may_reach.any():
        return y
    # The same again, now that it is known which points have no gradient.
    return confine(partial(sample, no_gradient_at(grid, np.expand_dims(may_reach.any(1), -1))))[0]


def _sample(mode: str, padding: str, align_corners: bool, grid: Var, image: Var) -> Var:
    """Gather each point's taps from the flat planes, which end in a zero for those outside."""
    (batch, channels, *extents), points = image.shape, math.prod(grid.shape[1:-1])
    coordinates, area = grid.reshape(batch, points, len(extents)), math.prod(extents)
    offsets, weights = np.zeros((1, batch, points, 1), int), None
    for axis, extent in enumerate(extents):
        places, own = _find_taps(coordinates[..., -1 - axis], extent, mode, padding, align_corners)
        steps = np.where((places >= 0) & (places < extent), places, area)
        offsets = np.minimum(offsets[..., None] * extent + steps[..., None, :], area)
        offsets = offsets.reshape(*offsets.shape[:-2], math.prod(offsets.shape[-2:]))
        if weights and own:
            own = (weights[..., None] * own[..., None, :]).reshape(*offsets.shape[1:])
        weights = own
    planes = pad(image.reshape(batch, channels, area), [(0, 1)])
    taps = _gather(planes, offsets if (offsets != offsets[:1]).any() else offsets[:1])
    y = (taps * weights[:, None]).sum(-1) if weights else taps
    return y.reshape(batch, channels, *grid.shape[1:-1])


def _find_taps(
    coordinates: Var, extent: int, mode: str, padding: str, align_corners: bool
) -> tuple[Array, Var | None]:
    """Return the pixels along one axis that each noise sample reads, and their weights if any."""
    rounding = arithmetic()
    with using(rounding.in_accumulator):
        positions = (coordinates + 1) * np.array((extent - align_corners) / 2)
        positions = positions if align_corners else positions - 0.5
        # A kernel may scale about the image's centre, and then errs as much at its first pixel.
        positions = add_error(positions, lambda: np.array(extent / 2))
        if padding != "reflection":
            near = positions.exact.clip(-_MARGIN, extent - 1 + _MARGIN)
            is_near = near == positions.exact
            positions = positions.with_samples(np.where(is_near, positions.samples, near))
        perturbed = zero_nonfinite(rounding.perturb(positions.samples))[..., None]
        if mode == "nearest":
            return np.rint(_fold(perturbed, extent, padding, align_corners)).astype(int), None
        cells = np.floor(perturbed)
        t = positions.with_samples(positions.samples - cells[..., 0])
    t = store(t)
    with using(rounding.in_accumulator):
        if mode == "bilinear":
            weights, steps = [1 - t, t], np.arange(2)
        else:
            inner = [weigh_inner_tap(x, OPENCV_SLOPE) for x in (t, 1 - t)]
            before, after = (weigh_outer_tap(x, OPENCV_SLOPE) for x in (t + 1, 2 - t))
            weights, steps = [before, *inner, after], np.arange(-1, 3)
    places = _fold(cells + steps, extent, padding, align_corners).astype(int)
    return places, store(stack(weights, t.ndim))


def _fold(positions: Array, extent: int, padding: str, align_corners: bool) -> Array:
    """Move positions outside the image to those whose values the padding repeats."""
    if padding == "reflection" and extent > 1:
        mirror, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
        positions = mirror + span - np.abs((positions - mirror) % (2 * span) - span)
    return positions if padding == "zeros" else positions.clip(0, extent - 1)


def _gather(planes: Var, offsets: Array) -> Var:
    """Read every channel at the offsets, which are indexed by sample, image, point and tap."""
    samples = planes.samples.take(_index_flat(len(planes.samples), planes.shape, offsets))
    return Var(samples, (planes, lambda g: _scatter(g, offsets, planes.shape)))


def _scatter(taps: Var, offsets: Array, shape: Shape) -> Var:
    def add_up(terms: Array, offsets: Array) -> Array:
        rows = max(len(terms), len(offsets))
        index, terms = np.broadcast_arrays(_index_flat(rows, shape, offsets), terms)
        sums = np.bincount(index.ravel(), terms.ravel(), rows * math.prod(shape))
        return sums.astype(float).reshape(rows, *shape)

    exact, first = taps.samples[:1], offsets[:1]
    sums, hits = add_up(taps.samples, offsets), add_up(np.ones_like(exact), first)
    if hits[..., :-1].max(initial=0) > 1:
        sums = arithmetic().round_sum(sums, lambda: add_up(exact**2, first), hits)
    return Var(sums, (taps, lambda g: _gather(g, offsets)))


def _index_flat(rows: int, shape: Shape, offsets: Array) -> Array:
    """Turn offsets in a plane into indices of all of `rows` samples of the planes."""
    batch, channels, area = shape
    starts = np.arange(rows * batch * channels).reshape(rows, batch, channels, 1, 1) * area
    return starts + offsets[:, :, None]
