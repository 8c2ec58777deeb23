"""Codes as a block's intermediates and outputs."""

import pytest

import opcheck
from opcheck.backends.torch.kernels import KERNELS

DTYPES = ("float32", "bfloat16")


@opcheck.block({"x": (5, 256), "gate": (5, 256)}, dtypes=DTYPES)
def float8_layer(b, x, gate):
    codes, scale = b.quantize_scaled(x * b.silu(gate), block=(1, 128))
    weight = b.quantize_scaled(b.parameter("weight", (256, 16)), block=(128, 128))
    return b.scaled_mm(codes, weight[0], scale, weight[1], out_dtype=b.dtype) + b.mean(gate)


@opcheck.block({"x": (5, 64)}, dtypes=DTYPES)
def mxfp4_activation(b, x):
    codes, scale = b.quantize_scaled(b.gelu(x), "mxfp4")
    return codes, scale, b.dequantize_scaled(codes, scale, "mxfp4", out_dtype=b.dtype)


@pytest.mark.parametrize("block", [float8_layer, mxfp4_activation], ids=lambda block: block.name)
def test_quantised_intermediates_pass_under_the_toggles(block):
    results = opcheck.check(block, level="quick")
    assert {r.dtype for r in results if (r.check, r.status) == ("parity", "pass")} == set(DTYPES)


@pytest.mark.parametrize("block", [float8_layer, mxfp4_activation], ids=lambda block: block.name)
def test_a_wrong_quantiser_is_named(block, monkeypatch, failure_of):
    sound = KERNELS["quantize_scaled"]

    def shifted(input, *args, **options):
        return sound(input + 0.1, *args, **options)

    monkeypatch.setitem(KERNELS, "quantize_scaled", shifted)
    failure = failure_of(block, None, dtypes="float32", checks="parity", level="quick")
    assert "the first node that goes wrong: quantize_scaled_1" in str(failure)
