"""Convolutions as implicit matrix products, in whatever layout the tensors have.

An image is (batch, group, channel, *space), a weight is (group, output, input, *taps), and a bias
is (group, output).
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from opcheck.backends.cupy.product import POINT_BITS, Axis, Geometry, Window, multiply
from opcheck.backends.cupy.tensor import Tensor


class ConvAxis(NamedTuple):
    """Along one axis, tap k of output o reads place o * stride + k * dilation - padding."""

    stride: int
    padding: int
    dilation: int


def convolve(
    out: Tensor, image: Tensor, weight: Tensor, axes: Sequence[ConvAxis], bias: Tensor | None = None
) -> None:
    multiply(out, image, weight, _build_geometry(out, image, weight, axes, bias), bias)


def correlate(to_weight: Tensor, image: Tensor, g: Tensor, axes: Sequence[ConvAxis]) -> None:
    """Compute the weight's gradient: the same product, with weight and output exchanged."""
    batch, pixels, outputs, taps, window = _build_geometry(g, image, to_weight, axes, None)
    groups = (
        tuple(a._replace(right=a.out, out=a.right) for a in group)
        for group in (batch, taps, outputs, pixels)
    )
    batch, rows, columns, depth = groups
    multiply(to_weight, image, g, Geometry(batch, rows, columns, depth, window))


def convolve_transposed(
    image: Tensor, g: Tensor, weight: Tensor, axes: Sequence[ConvAxis], bias: Tensor | None = None
) -> None:
    """Compute a transposed convolution into `image`, which is also the image's gradient.

    Pixels that are a stride apart are reached by the same taps, and so form one convolution.
    """
    swapped = weight.permute((0, 2, 1, *range(3, weight.ndim)))
    phases = [
        [_plan_phase(start, taps, axis) for start in range(min(axis.stride, n))]
        for n, taps, axis in zip(image.shape[3:], weight.shape[3:], axes, strict=True)
    ]
    whole = (slice(None),) * 3
    for phase in product(*phases):
        places, taps, own = zip(*phase, strict=True)
        convolve(image[(*whole, *places)], g, swapped[(*whole, *taps)], own, bias)


def _plan_phase(start: int, taps: int, axis: ConvAxis) -> tuple[slice, slice, ConvAxis]:
    stride, padding, dilation = axis
    first = next((k for k in range(taps) if (start + padding - k * dilation) % stride == 0), taps)
    gap = stride // math.gcd(stride, dilation)
    own = ConvAxis(1, (first * dilation - start - padding) // stride, -gap * dilation // stride)
    return slice(start, None, stride), slice(first, None, gap), own


def _build_geometry(
    out: Tensor, image: Tensor, weight: Tensor, axes: Sequence[ConvAxis], bias: Tensor | None
) -> Geometry:
    x, w, y, b = image.strides, weight.strides, out.strides, bias.strides if bias else (0, 0)
    pixels = [Axis(out.shape[0], left=x[0], out=y[0])]
    taps = [Axis(weight.shape[2], left=x[2], right=w[2])]
    guards = extents = offset = point = shift = 0
    for axis, (stride, padding, dilation) in enumerate(axes, start=3):
        n, outputs, count = image.shape[axis], out.shape[axis], weight.shape[axis]
        reach = max(count - 1, 0) * dilation
        lowest, highest = min(reach, 0) - padding, (outputs - 1) * stride + max(reach, 0) - padding
        # Only an axis that reaches into the padding needs a field in the point.
        unit = 1 << shift if lowest < 0 or highest >= n else 0
        bits = max(highest, n - min(lowest, 0)).bit_length()
        guards, extents = guards + (unit << bits), extents + unit * n
        offset, point = offset - padding * x[axis], point - padding * unit
        shift += bits + 1 if unit else 0
        pixels.append(Axis(outputs, left=x[axis] * stride, out=y[axis], point=unit * stride))
        taps.append(Axis(count, left=x[axis] * dilation, right=w[axis], point=unit * dilation))
    if shift > POINT_BITS:
        raise NotImplementedError(f"the padded axes need more than {POINT_BITS} bits together")
    return Geometry(
        (Axis(weight.shape[0], x[1], w[0], y[1], b[0]),),
        tuple(pixels),
        (Axis(weight.shape[1], right=w[1], out=y[2], bias=b[1]),),
        tuple(taps),
        Window(guards, extents, offset, guards + point),
    )
