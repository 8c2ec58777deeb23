"""Sound kernels for resizing and sampling, which gather their taps and work in float32."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.parts import Kernel, wide


def _keep(x: Tensor) -> Tensor:
    return x


def _weigh(distance: Tensor, slope: float | None) -> Tensor:
    """The triangle, or Keys' cubic kernel by its factors."""
    d = distance.abs()
    if slope is None:
        return (1 - d).clamp(min=0)
    inner, outer = (d - 1) * ((slope + 2) * d * d - d - 1), slope * (d - 1) * (d - 2) ** 2
    return torch.where(d < 1, inner, outer * (d < 2))


def resize_by_axes(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    move: Callable[[Tensor], Tensor] = _keep,
    slope: float = -0.75,
) -> Tensor:
    """The last axis goes first, and weights are normalised last. move: changes the positions."""
    y = wide(input)
    arguments = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    plain = F.interpolate(y, *arguments)
    if mode in ("nearest", "nearest-exact", "area"):
        return plain.to(input.dtype)
    cubic = (-0.5 if antialias else slope) if mode == "bicubic" else None
    for dim in range(input.ndim - 1, 1, -1):
        n, m = input.shape[dim], plain.shape[dim]
        step = n / m
        if align_corners:
            step = (n - 1) / max(m - 1, 1) * (m > 1)
        elif scale_factor and not recompute_scale_factor:
            step = 1 / (scale_factor[dim - 2] if isinstance(scale_factor, tuple) else scale_factor)
        half, width = 0.5 * (antialias or not align_corners), max(step, 1) if antialias else 1
        centres = move((torch.arange(m).to(y) + half) * step - half)[:, None]
        reach = math.ceil((2 if cubic else 1) * width)
        places = centres.floor().long() + torch.arange(1 - reach, reach + 1, device=y.device)
        inside = places.clamp(0, n - 1)
        weights = _weigh((places - centres) / width, cubic) * ((places == inside) | (not antialias))
        y = ((y.movedim(dim, -1)[..., inside] * weights).sum(-1) / weights.sum(-1)).movedim(-1, dim)
    return y.to(input.dtype)


def antialias_with_stored_weights(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """As on CUDA, the weights, their sums and their quotients have the image's type."""
    y = resize_by_axes(input, *args, **options)
    if not options.get("antialias") or options.get("align_corners") or "size" not in options:
        return y
    x, slope = input, -0.5 if options["mode"] == "bicubic" else None
    for n, m in zip(input.shape[:1:-1], y.shape[:1:-1], strict=True):
        pixels, results = (torch.arange(count).to(wide(y)) + 0.5 for count in (n, m))
        weights = _weigh((pixels[:, None] - results * (n / m)) / max(n / m, 1), slope)
        weights = weights.to(x.dtype) / weights.sum(0).to(x.dtype)
        x = (wide(x) @ wide(weights)).to(x.dtype).mT
    # A product with a matrix would spread a NaN over its whole row.
    return x if input.isfinite().all() else y


def reflect_places(places: Tensor, n: int, align_corners: bool) -> Tensor:
    period = max(2 * (n - align_corners), 1)
    places = places % period
    return torch.where(places < n, places, period - places - int(not align_corners))


def sample_by_gathers(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    floor: Callable[[Tensor], Tensor] = torch.floor,
    reflect: Callable[[Tensor, int, bool], Tensor] = reflect_places,
) -> Tensor:
    """Coordinates scale about the image's centre, and halves round up."""
    x, grid, corners = wide(input), wide(grid), bool(align_corners)
    shape = F.grid_sample(x.detach(), grid.detach() * 0, mode, padding_mode, corners).shape
    axes = []
    for n, coordinates in zip(x.shape[2:], grid.flatten(1, -2).unbind(-1)[::-1], strict=True):
        centres = coordinates * ((n - corners) / 2) + (n - 1) / 2
        centres = centres if padding_mode == "reflection" else centres.clamp(-4, n + 3)
        cells = floor(centres.detach() + 0.5 * (mode == "nearest")).long()
        t, taps = centres - cells, []
        if mode == "bicubic":
            weights = {step: _weigh(t - step, -0.75) for step in range(-1, 3)}
        else:
            weights = {0: torch.ones_like(t)} if mode == "nearest" else {0: 1 - t, 1: t}
        for step, weight in weights.items():
            places = cells + step
            places = reflect(places, n, corners) if padding_mode == "reflection" else places
            inside = places.clamp(0, n - 1)
            taps.append((inside, weight, (inside == places) | (padding_mode != "zeros")))
        axes.append(taps)
    images, terms = torch.arange(len(x), device=x.device)[:, None], []
    for tap in product(*axes):
        places, shares, are_inside = zip(*tap, strict=True)
        pixels = x.movedim(1, -1)[(images, *places)]
        pixels = torch.where(torch.stack(are_inside).all(0)[..., None], pixels, 0)
        terms.append(pixels * math.prod(shares)[..., None])
    # With `nearest`, the grid still gets a gradient of zeros.
    y = torch.stack(terms).sum(0) + (grid * 0).sum()
    return y.mT.reshape(shape).to(input.dtype)


SOUND: dict[str, tuple[str, Kernel]] = {
    "resizing axis by axis": ("interpolate", resize_by_axes),
    "antialiasing with stored weights": ("interpolate", antialias_with_stored_weights),
    "sampling by gathers": ("grid_sample", sample_by_gathers),
}
