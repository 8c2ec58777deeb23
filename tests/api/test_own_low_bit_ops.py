"""NumPy references with float8, int8 and packed tensors."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

import opcheck
from opcheck import Input
from tests.support.low_bit import E4M3, add_as_tensor_cores, find_scale, to_float8, to_int8
from tests.support.tensors import plain

FEW = {
    "level": "quick",
    "checks": "parity",
    "where": plain,
    "dtypes": "bfloat16",
    "gradients": False,
}
MATRIX = {"x": ("rows", "cols")}
SIZES = {"rows": 33, "cols": 256}

pytestmark = pytest.mark.usefixtures("forget_ops")


def define(function, inputs=MATRIX, **options):
    function.__name__ = "mine"
    return opcheck.op(inputs, **{"sizes": SIZES, **options})(function)


@pytest.fixture
def judge(failure_of):
    def run(sound, *faulty, **options):
        assert {r.status for r in opcheck.check("mine", sound, **FEW | options)} == {"pass"}
        for kernel in faulty:
            assert any(
                r.status == "fail" for r in failure_of("mine", kernel, **FEW | options).results
            )

    return run


def find_peaks(x):
    return np.maximum(np.abs(x).max(-1, keepdims=True), 1e-5)


def test_int8_codes_and_their_scales(judge):
    def reference(x):
        scale = find_peaks(x) / 127
        return np.clip(np.round(x / scale), -128, 127).astype(np.int8), scale

    define(reference, sizes=SIZES)
    judge(lambda x: to_int8(x), lambda x: to_int8(x, torch.floor))


def test_float8_codes_with_float32_scales(judge):
    def reference(x):
        scale = find_peaks(x) / 448
        return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn), scale

    def coarse(x):
        scale = to_float8(x)[1]
        return (x / scale).to(torch.float8_e5m2).float().to(E4M3), scale

    define(reference, sizes=SIZES, output_dtypes=[None, "float32"])
    judge(lambda x: to_float8(x), coarse)


def test_a_quantised_intermediate(judge):
    def reference(x):
        scale = find_peaks(x) / 127
        return np.round(x / scale) * scale

    def kernel(step):
        return lambda x: step(x / find_scale(x, 127)) * find_scale(x, 127)

    define(reference, sizes=SIZES)
    judge(kernel(torch.round), kernel(torch.floor), kernel(torch.clone))


def test_a_float8_product(judge):
    def reference(a, b, scale):
        return (a.astype(np.float32) * scale) @ b.astype(np.float32)

    def kernel(factor):
        return lambda a, b, scale: add_as_tensor_cores(a, b, 128) * scale * factor

    inputs = {
        "a": Input(("rows", "cols"), dtype="float8_e4m3fn"),
        "b": Input(("cols", 16), dtype="float8_e5m2"),
        "scale": Input(("rows", 1), between=(0.5, 2)),
    }
    define(reference, inputs, sizes=SIZES)
    judge(kernel(1), kernel(1.002), dtypes="float32")


def test_packed_int4_outputs(judge):
    def reference(x):
        codes = np.round(x / find_peaks(x) * 7).astype(np.int8) & 15
        assert x.shape[1] % 2 == 0
        return codes.astype(np.uint8)[:, ::2] | codes.astype(np.uint8)[:, 1::2] << 4

    def pack(first, x):
        codes = ((x.float() / find_scale(x.float(), 7)).round().int() & 15).byte()
        return codes[:, first::2] | codes[:, 1 - first :: 2] << 4

    define(reference, sizes=SIZES)
    judge(partial(pack, 0), partial(pack, 1))


def test_mxfp4_inputs(judge):
    table = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)

    def reference(packed, scales):
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape, 32)
        return codes.view(ml_dtypes.float4_e2m1fn) * scales.astype(np.float32)[..., None]

    def unpack(shift, packed, scales):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
        return (torch.from_numpy(table)[codes] * scales.float().roll(shift)[..., None]).bfloat16()

    inputs = {
        "packed": Input(("blocks", 16), dtype="uint8"),
        "scales": Input(("blocks",), dtype="float8_e8m0fnu"),
    }
    define(reference, inputs, sizes={"blocks": 9})
    judge(partial(unpack, 0), partial(unpack, 1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"output_dtypes": "int8"}, "one for each output"),
        ({"output_dtypes": ["int8", None]}, "one item for each of 1 outputs"),
        ({"output_dtypes": ["fp8"]}, "output dtype"),
    ],
)
def test_wrong_output_dtypes_are_refused(options, words):
    with pytest.raises(opcheck.UsageError, match=words):
        define(lambda x: x, **options)
