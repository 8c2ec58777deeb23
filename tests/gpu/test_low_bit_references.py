"""Quantisers at production sizes, where the reference and the judge stay on the GPU."""

from functools import partial

import pytest
import torch

from tests.support.low_bit import (
    E4M3,
    draw,
    find_scale,
    from_mxfp4,
    quantise_inside,
    to_float8,
    to_int4,
    to_int8,
    to_mxfp4,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return draw(2048, 4096).cuda()


def test_int8_outputs(x, passes, fails):
    passes(lambda x: to_int8(x), to_int8, x)
    passes(lambda x: (to_int8(x.float())[0], find_scale(x, 127)), to_int8, x)
    fails(partial(to_int8, step=torch.floor), to_int8, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_float8_outputs(x, dtype, passes, fails):
    def kernel(factor, x):
        scale = find_scale(x, 448)
        return (x * (factor / scale)).clamp(-448, 448).to(E4M3), scale.float()

    passes(partial(kernel, 1), to_float8, x.to(dtype))
    fails(partial(kernel, 0.96), to_float8, x.to(dtype))


def test_packed_outputs(x, passes, fails):
    reference = partial(to_int4, dtype=torch.int32)
    passes(partial(reference, is_wide=True), reference, x)
    fails(partial(reference, is_swapped=True), reference, x)


def test_mxfp4(x, passes, fails):
    passes(partial(to_mxfp4), to_mxfp4, x)
    passes(partial(from_mxfp4), from_mxfp4, *to_mxfp4(x))
    fails(partial(from_mxfp4, shift=1), from_mxfp4, *to_mxfp4(x))


def test_quantised_activations(x, passes, fails):
    inputs = x, draw(4096, 512, seed=1).cuda()
    passes(partial(quantise_inside), quantise_inside, *inputs)
    passes(partial(quantise_inside, dtype=torch.float32), quantise_inside, *inputs)
    fails(partial(quantise_inside, step=torch.clone), quantise_inside, *inputs)
