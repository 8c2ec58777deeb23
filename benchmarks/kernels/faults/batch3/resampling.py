"""Faults in resizing and in sampling at coordinates."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.kernels.fault import Kind, Witness, fault
from benchmarks.kernels.faults.batch1.splicing import learning
from benchmarks.kernels.parts import Kernel
from benchmarks.kernels.sound.resampling import reflect_places, resize_by_axes, sample_by_gathers
from benchmarks.kernels.witness import randn


def _resized(width: int = 7, dtype: torch.dtype = torch.float32, **options: Any) -> Witness:
    return lambda probe: probe.errors(randn(1, 2, 5, width, dtype=dtype), **options)


def _sampled(**options: Any) -> Witness:
    return lambda probe: probe.errors(
        learning(1, 2, 5, 7), learning(1, 8, 8, 2), **{"align_corners": False} | options
    )


@fault("interpolate", Kind.OPTION, _resized(scale_factor=1.3, mode="bilinear"))
def interpolate_takes_its_ratio_from_the_rounded_size(faulty: bool) -> Kernel:
    def kernel(input: Tensor, **options: Any) -> Tensor:
        if faulty and options.get("scale_factor"):
            options["recompute_scale_factor"] = True
        return resize_by_axes(input, **options)

    return kernel


@fault(
    "interpolate",
    Kind.ACCUMULATOR,
    _resized(300, torch.float16, size=(5, 451), mode="bilinear"),
    dtypes=("float16", "bfloat16"),
)
def interpolate_keeps_coordinates_in_the_storage_type(faulty: bool) -> Kernel:
    def kernel(input: Tensor, **options: Any) -> Tensor:
        dtype = input.dtype if faulty else torch.float64
        return resize_by_axes(input, **options, move=lambda x: x.to(dtype).to(x.dtype))

    return kernel


@fault("interpolate", Kind.FORMULA, _resized(size=(8, 11), mode="bicubic"))
def interpolate_bicubic_has_pillows_coefficient(faulty: bool) -> Kernel:
    return partial(resize_by_axes, slope=-0.5 if faulty else -0.75)


@fault("interpolate", Kind.OPTION, _resized(size=(8, 3), mode="bilinear", antialias=True))
def interpolate_antialiases_only_where_both_axes_shrink(faulty: bool) -> Kernel:
    def kernel(input: Tensor, **options: Any) -> Tensor:
        y = resize_by_axes(input, **options)
        grows = any(m >= n for n, m in zip(input.shape[2:], y.shape[2:], strict=True))
        if (
            faulty
            and grows
            and options.get("mode") == "bilinear"
            and "align_corners" not in options
        ):
            return resize_by_axes(input, **options | {"antialias": False})
        return y

    return kernel


@fault("grid_sample", Kind.FORMULA, _sampled())
def grid_sample_truncates_negative_coordinates(faulty: bool) -> Kernel:
    """A cast to an integer stands in for the floor."""
    return partial(sample_by_gathers, floor=torch.trunc if faulty else torch.floor)


@fault("grid_sample", Kind.OPTION, _sampled(padding_mode="reflection"))
def grid_sample_always_reflects_about_pixel_centres(faulty: bool) -> Kernel:
    def reflect(places: Tensor, n: int, align_corners: bool) -> Tensor:
        return reflect_places(places, n, align_corners or faulty)

    return partial(sample_by_gathers, reflect=reflect)


@fault("grid_sample", Kind.FORMULA, _sampled(align_corners=True))
def grid_sample_gradient_scales_by_the_size_with_aligned_corners(faulty: bool) -> Kernel:
    """The coordinates span one pixel less."""

    def kernel(input: Tensor, grid: Tensor, **options: Any) -> Tensor:
        if faulty and options["align_corners"] and grid.shape[-1] == input.ndim - 2:
            excess = grid.new_tensor([1 / max(n - 1, 1) for n in input.shape[:1:-1]])
            grid = grid + (grid - grid.detach()) * excess
        return sample_by_gathers(input, grid, **options)

    return kernel
