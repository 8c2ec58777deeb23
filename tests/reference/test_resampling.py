"""What `interpolate` and `grid_sample` accept where kernels differ, and what they do not."""

import pytest
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.parts import in_float32, rounded_once
from benchmarks.kernels.sound.resampling import (
    antialias_with_stored_weights,
    resize_by_axes,
    sample_by_gathers,
)


def statuses(op, kernel, dtype, case):
    where = f"{op}:{dtype}:{case}"
    try:
        results = opcheck.check(op, kernel, dtypes=dtype, checks="parity", where=where)
    except opcheck.CheckFailed as failure:
        results = failure.results
    return {result.status for result in results}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_resizing_may_round_its_weights_to_16_bits_but_not_its_coordinates(dtype):
    def rounding(part):
        return lambda x, **options: resize_by_axes(x, **options, move=lambda at: part(at, x.dtype))

    weights = rounding(lambda at, to: at.floor() + (at - at.floor()).to(to))
    coordinates = rounding(lambda at, to: at.to(to).float())
    case = "batch=2,channels=3,height=33,width=7"
    assert statuses("interpolate", weights, dtype, case) == {"pass"}
    assert statuses("interpolate", coordinates, dtype, case) == {"fail"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sampling_must_not_round_its_coordinates_to_16_bits(dtype):
    def shifted_in_16_bits(x, grid, **options):
        return sample_by_gathers(x, (grid + 1).float() - 1, **options)

    case = "batch=2,channels=3,height=33,width=7,points=6"
    assert statuses("grid_sample", sample_by_gathers, dtype, case) == {"pass"}
    assert statuses("grid_sample", shifted_in_16_bits, dtype, case) == {"fail"}


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_on_an_edge_either_pixel_is_right_and_no_third_one(mode):
    def moved(by):
        return lambda x, grid, **options: sample_by_gathers(x, grid.double() + by, **options)

    def wide(by):
        return lambda x, grid, **options: moved(by)(x.double(), grid, **options).to(x.dtype)

    option = f",mode={mode}" * (mode != "bilinear")
    case = f"batch=2,channels=3,height=5,width=7,points=6{option},grid=lattice"
    for by, status in ((4e-8, "pass"), (-4e-8, "pass"), (1e-3, "fail"), (0.3, "fail")):
        if (mode, by) != ("nearest", 1e-3):
            assert statuses("grid_sample", wide(by), "float32", case) == {status}, by


def test_rounded_weights_may_scale_both_axes_of_a_square_alike_but_not_by_three_percent():
    def too_bright(x, **options):
        return antialias_with_stored_weights(x, **options) * 1.03

    case = "batch=1,channels=8,height=8,width=8,mode=bicubic_antialias,to=smaller"
    assert statuses("interpolate", antialias_with_stored_weights, "bfloat16", case) == {"pass"}
    assert statuses("interpolate", too_bright, "bfloat16", case) == {"fail"}


def test_the_two_nearest_modes_are_told_apart():
    def exact_for_both(x, mode="nearest", **options):
        return F.interpolate(x, mode="nearest-exact", **options)

    case = "batch=2,channels=3,height=5,width=7,mode=nearest2d"
    assert statuses("interpolate", in_float32(F.interpolate), "bfloat16", case) == {"pass"}
    assert statuses("interpolate", exact_for_both, "bfloat16", case) == {"fail"}


def test_a_nan_may_neither_vanish_nor_spread_over_its_row():
    def spreading(x, **options):
        y = F.interpolate(x, **options)
        return y + y.detach().sum(-1, keepdim=True) * 0

    def dropping(x, **options):
        return F.interpolate(x.nan_to_num(), **options)

    case = "batch=2,channels=3,height=5,width=33,values=nan"
    kernels = (rounded_once(F.interpolate), spreading, dropping)
    found = [statuses("interpolate", kernel, "float32", case) for kernel in kernels]
    assert found == [{"pass"}, {"fail"}, {"fail"}]
