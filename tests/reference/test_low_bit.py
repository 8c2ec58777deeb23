"""The low-bit ops against ONNX's reference and PyTorch's kernels, and their planted faults."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import opcheck
from benchmarks.kernels.faults import faults_in
from benchmarks.kernels.sound.low_bit import add_as_hopper, hopper_scaled_mm
from opcheck.backends.torch.kernels import KERNELS, ON_CPU
from opcheck.core.low_bit import decode_nibbles, unpack_nibbles
from opcheck.core.scaling import E4M3, E5M2, SCHEMES
from tests.support.onnx_nodes import Reference

ours = Reference()
FAULTS = faults_in("batch3.quantisers") | faults_in("batch3.low_bit_products")


def run_onnx(kind, x, scale, codes, length):
    """ONNX has static scales alone, for blocks along one axis."""
    dtype = np.dtype(getattr(ml_dtypes, codes, codes))
    node = onnx.helper.make_node(kind, ["x", "s", "z"], ["y"], axis=1, block_size=length)
    x = x.astype(dtype if kind == "DequantizeLinear" else np.float32)
    given = {"x": x, "s": scale.astype(np.float32), "z": np.zeros(scale.shape, dtype)}
    return ReferenceEvaluator(node).run(None, given)[0].astype(np.float64)


def draw(shape, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape) * np.exp2(rng.integers(-6, 3, shape))
    return values.astype(np.float32).astype(np.float64)


def read(stored, format):
    scheme = SCHEMES[format]
    return decode_nibbles(unpack_nibbles(stored), scheme.codes) if scheme.is_packed else stored


@pytest.mark.parametrize("format", [E4M3, E5M2, "int8", "int4"])
def test_static_scales_ties_and_saturation_agree_with_onnx(format):
    x = np.concatenate([draw((8, 72)), np.arange(-144, 144).reshape(4, 72) / 64])
    powers = np.random.default_rng(1).integers(-3, 3, (12, 3))
    scale = np.exp2(powers - np.floor(np.log2(SCHEMES[format].largest)))
    stored, returned = ours.quantize_scaled(x, format, (1, 32), scale)
    codes = run_onnx("QuantizeLinear", x, scale, format, 32)
    assert codes.max() == SCHEMES[format].largest
    np.testing.assert_array_equal(read(stored, format), codes)
    np.testing.assert_array_equal(returned, scale)
    np.testing.assert_array_equal(
        ours.dequantize_scaled(stored, scale, format, (1, 32)),
        run_onnx("DequantizeLinear", codes, scale, format, 32),
    )


@pytest.mark.parametrize(("format", "emax"), [("mxfp8", 8), ("mxfp4", 2)])
def test_mx_blocks_follow_the_ocp_conversion(format, emax):
    x = draw((16, 96))
    stored, scale = ours.quantize_scaled(x, format)
    wanted = np.exp2(np.floor(np.log2(np.abs(x).reshape(16, 3, 32).max(-1))) - emax)
    np.testing.assert_array_equal(scale, wanted)
    codes = run_onnx("QuantizeLinear", x, wanted, SCHEMES[format].codes, 32)
    np.testing.assert_array_equal(read(stored, format), codes)


def test_nvfp4_has_two_levels_of_scales():
    x = draw((16, 64))
    x[0, :16] *= 1e-9
    stored, scale, overall = ours.quantize_scaled(x, "nvfp4")
    assert overall == np.abs(x).max() / (448 * 6)
    wanted = (np.abs(x).reshape(16, 4, 16).max(-1) / 6 / overall).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(scale, wanted.astype(np.float64))
    assert (scale[0, 0], stored[0, :8].max() % 8) == (0, 0)
    codes = run_onnx("QuantizeLinear", x[1:], scale[1:] * overall, "float4_e2m1fn", 16)
    np.testing.assert_array_equal(read(stored[1:], "nvfp4"), codes)
    restored = ours.dequantize_scaled(stored, scale, "nvfp4", global_scale=overall)
    np.testing.assert_allclose(restored[1:], codes * scale[1:].repeat(16, 1) * overall)


def test_dynamic_int8_rows_agree_with_pytorchs_quantiser():
    x = draw((8, 40))
    codes, scale = ours.quantize_scaled(x, "int8", (1, -1))
    np.testing.assert_array_equal(scale[:, 0], np.abs(x).max(1) / 127)
    rows = torch.tensor(scale[:, 0]).float()
    theirs = torch.fake_quantize_per_channel_affine(
        torch.tensor(x).float(), rows, torch.zeros(8, dtype=torch.int32), 0, -128, 127
    )
    np.testing.assert_allclose(codes * scale, theirs, rtol=1e-6)


@pytest.mark.parametrize("op", ["scaled_mm", "int4_mm"])
def test_pytorchs_own_product_passes(op):
    # Whether the int8 product is right depends on the processor: see proofs/int_mm_saturates.py.
    options = {"level": "quick", "where": lambda case: case.params.get("operands") != "int8"}
    results = opcheck.check(op, ON_CPU[op]["native"], dtypes="float32", checks="parity", **options)
    assert sum(result.status == "pass" for result in results) >= 10


@pytest.mark.parametrize(
    ("depth", "promotion", "measured"),
    [(4096, 128, -6e-4), (256, 256, -2e-3), (4096, 4096, -7e-2), (65536, 65536, -0.5)],
)
def test_the_emulated_tensor_cores_lose_what_an_h100_does(depth, promotion, measured):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 4, depth, generator=generator).abs().to(torch.float8_e4m3fn).double()
    loss = (add_as_hopper(a, b, promotion).sum(0) / (a @ b.T) - 1).mean()
    assert measured * 2 < loss < measured / 2


def is_dynamic_e4m3_with_zeros(case):
    return (case.params["data"], case.params["format"], case.params["static"]) == (
        "zeros",
        E4M3,
        False,
    )


def is_deep_float8(case):
    return case.params["k"] > 2000 and case.params["operands"] == "e4m3" and not case.params["fast"]


@pytest.mark.diagnosed
def test_fast_accumulation_passes_only_where_it_is_declared(failure_of):
    kernel = FAULTS["scaled_mm_never_promotes_its_sum"].kernel(True)
    options = {"dtypes": "float32", "checks": "parity", "where": is_deep_float8}
    assert "fast_accum=True" in str(failure_of("scaled_mm", kernel, **options))
    results = opcheck.check(
        "scaled_mm", kernel, precision=opcheck.Precision(fast_accum=True), **options
    )
    assert {result.status for result in results} == {"pass"}


def test_a_precision_may_demand_float32_sums_of_float8_products(failure_of):
    options = {"dtypes": "float32", "checks": "parity", "level": "quick"}
    check = partial(
        opcheck.check, "scaled_mm", precision=opcheck.Precision(float8_promotion=0), **options
    )
    assert check(KERNELS["scaled_mm"])
    with pytest.raises(opcheck.CheckFailed):
        check(hopper_scaled_mm)


@pytest.mark.long
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_in_bfloat16(name, failure_of):
    failure = failure_of(
        FAULTS[name].op, FAULTS[name].kernel(True), dtypes="bfloat16", checks="parity"
    )
    assert {finding.symptom for r in failure.results for finding in r.findings} & {
        "value",
        "nonfinite",
    }


@pytest.mark.parametrize("of_zeros", [1e-4 / 448, 1.0])
def test_a_block_of_zeros_may_have_another_scale_but_no_other_block(of_zeros, failure_of):
    def kernel(input, *args, below=1e-12, **options):
        codes, scale = KERNELS["quantize_scaled"](input, *args, **options)
        return codes, scale.masked_fill(scale < below, of_zeros)

    options = {"dtypes": "float32", "checks": "parity", "where": is_dynamic_e4m3_with_zeros}
    assert {r.status for r in opcheck.check("quantize_scaled", kernel, **options)} == {"pass"}
    failure_of("quantize_scaled", partial(kernel, below=1e-2), **options)


def test_the_faulty_quantisers_twin_passes():
    kernel = FAULTS["quantize_scaled_swaps_nibbles"].kernel(False)
    results = opcheck.check("quantize_scaled", kernel, level="quick", checks="parity")
    assert {result.status for result in results} == {"pass"}
