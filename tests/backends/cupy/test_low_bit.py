"""The low-bit types and kernels of the backend `cupy`: on the emulator, and on a GPU."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import ml_dtypes
import numpy as np
from opcheck.backends.cupy.arrays import convert, make_dense
from opcheck.backends.cupy.ops.low_bit import quantize_scaled, scaled_mm
from opcheck.backends.cupy.staging import staging
from opcheck.core.dtypes import numpy_dtype
from opcheck.core.low_bit import E2M1, LOW_BIT_FORMATS, decode_nibbles, unpack_nibbles

np.seterr(all="ignore")
up, down, rng = staging.upload, staging.read, np.random.default_rng(0)

def same(a, b):
    a, b = (np.asarray(x).astype(float) for x in (a, b))
    np.testing.assert_array_equal(a, b, strict=True)
    assert (np.isnan(a) | (np.signbit(a) == np.signbit(b))).all()

def read_codes(x, name):
    values = down(x).astype(float)
    return decode_nibbles(unpack_nibbles(values), name) if x.dtype == "uint8" else values

def spread(scales, tile, shape):
    return np.kron(scales, np.ones(tile, scales.dtype))[: shape[0], : shape[1]]
"""


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu("cupy"))])
def passes(request):
    """Run a script of assertions. Only a GPU has the instructions that the emulator imitates."""

    def run(text):
        text = PRELUDE + textwrap.dedent(text) + "print('done')"
        if request.param == "emulator":
            output = request.getfixturevalue("script")(text).output
        else:
            done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)
            output = done.stdout + done.stderr
        assert output == "done\n", output

    return run


def test_every_float8_code_is_moved_and_widened(passes):
    passes("""
        for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"):
            codes = np.arange(256, dtype=np.uint8).reshape(16, 16).view(numpy_dtype(name))
            x = up(codes)
            assert down(make_dense(x.permute((1, 0)))).tobytes() == codes.T.tobytes()
            same(down(convert(x, "float32")), codes)
            finite = np.isfinite(codes)
            same(down(convert(convert(x, "float32"), name))[finite], codes[finite])
    """)


def test_a_conversion_to_float8_rounds_once_to_even_and_saturates(passes):
    passes("""
        for name in ("float8_e4m3fn", "float8_e5m2"):
            codes = np.arange(128, dtype=np.uint8).view(numpy_dtype(name)).astype(float)
            codes = codes[np.isfinite(codes)]
            low, high = codes[:-1], codes[1:]
            even = np.where(np.arange(len(low)) % 2, high, low)
            wanted = np.r_[low, even, high, codes[-1], codes[-1], np.nan]
            for wide in (np.float32, np.float64):
                ties = ((low + high) / 2).astype(wide)
                near = [np.nextafter(ties, wide(end)) for end in (0, np.inf)]
                x = np.r_[near[0], ties, near[1], 1e30, np.inf, np.nan].astype(wide)
                same(down(convert(up(np.r_[x, -x]), name)), np.r_[wanted, -wanted])
    """)


def test_the_extremes_of_float8_repeats_keep_signs_and_infinities(passes):
    passes("""
        from opcheck.backends.cupy.backend import Cupy

        for name, values in {
            "float8_e5m2": [[-np.inf, 1, -2], [-1, np.inf, 3], [-4, 2, -0.5]],
            "float8_e8m0fnu": [[0.5, 1, 4], [2, 8, 2], [1, 0.25, 8]],
        }.items():
            x = up(np.array(values).astype(numpy_dtype(name)))
            ends = Cupy()._adapter.download_extremes(x, (3, 3), (0,))
            Cupy()._adapter.synchronize(False)
            same(np.concatenate(ends), [np.min(values, 0), np.max(values, 0)])
    """)


def test_codes_are_those_of_a_true_division_even_at_ties(passes):
    passes("""
        for name in ("float8_e4m3fn", "float8_e5m2", "int8", "int4"):
            form = LOW_BIT_FORMATS[name]
            grid = np.unique(form.round(np.geomspace(1e-6, 1e5, 9999)))
            ties = np.resize(np.r_[(grid[1:] + grid[:-1]) / 2, 0, 1e6], 128)
            scales = np.float32([1, 3, 7, 1e-30, 1e30, *rng.lognormal(0, 5, 59)])[:, None]
            x = np.float32(ties * scales)
            x = np.c_[np.nextafter(x, np.float32(0)), x, np.nextafter(x, np.float32(np.inf))]
            x = np.c_[x, -x]
            x[-1, 0] = np.inf
            codes, _ = quantize_scaled(up(x), name, (1, -1), up(scales))
            wanted = form.round((x / scales).astype(float))
            same(read_codes(codes, name), wanted if form.grid else wanted + 0)
    """)


def test_e2m1_codes_round_to_even_and_saturate(passes):
    passes("""
        x = np.arange(-64, 64, dtype=np.float32).reshape(8, 16) / 8
        x = np.r_[np.nextafter(x, x - 1), x, np.nextafter(x, x + 1)]
        x = np.c_[x.clip(-7.9, 7.9), np.full_like(x, 4)]
        codes, scales = quantize_scaled(up(x), "mxfp4")
        same(down(scales), np.ones((24, 1)))
        same(read_codes(codes, E2M1), x.astype(ml_dtypes.float4_e2m1fn))
    """)


def test_each_tile_gets_its_own_scale_in_one_pass_or_two(passes):
    passes("""
        for shape, tile in [
            ((3, 80), (1, 32)), ((3, 256), (1, 128)),
            ((130, 144), (128, 128)), ((2, 5120), (1, 5120)), ((7, 48), (3, 16)),
            ((7, 10), (3, 4)), ((5, 32), (5, 1)), ((9, 4096), (9, 4096)),
            ((5, 32), (2, 1)), ((1, 20000), (1, 20000)),
        ]:
            x = rng.normal(size=shape).astype(np.float16)
            starts = [np.arange(0, n, side) for n, side in zip(shape, tile)]
            peaks = np.maximum.reduceat(np.maximum.reduceat(abs(x), starts[0]), starts[1], 1)
            wanted = peaks.astype(np.float32) / 127
            codes, scales = quantize_scaled(up(x), "int8", tile)
            same(down(scales), wanted)
            same(down(codes), np.rint(x / spread(wanted, tile, shape)) + 0)
    """)


@pytest.mark.parametrize(
    ("dtypes", "sizes", "tiles", "least_tall"),
    [
        (("float8_e4m3fn", "float8_e5m2"), (130, 150, 131), ((1, 150), (1, 150)), 99),
        (("float8_e5m2", "float8_e4m3fn"), (260, 656, 130), ((1, 128), (1, 128)), 0),
        (("float8_e5m2", "float8_e4m3fn"), (2310, 16, 130), ((128, 16), (128, 16)), 0),
        (("int8", "int8"), (65, 300, 130), ((1, 128), (128, 128)), 0),
    ],
)
def test_a_scaled_product_of_small_integers_is_exact(passes, dtypes, sizes, tiles, least_tall):
    """A float64 result takes the kernel that cards without wgmma use."""
    passes(f"""
        from opcheck.backends.cupy import scaled_product

        scaled_product._LEAST_TALL_TILES, (m, k, n) = {least_tall}, {sizes}
        given, values = [], []
        for dtype, lines, tile in zip({dtypes}, (m, n), {tiles}):
            codes = rng.integers(-3, 4, (lines, k))
            scales = rng.integers(1, 9, (-(-lines // tile[0]), -(-k // tile[1]))).astype(np.float32)
            given.append((up(codes.astype(numpy_dtype(dtype))), up(scales)))
            values.append(codes * spread(scales, tile, codes.shape))
        (a, scale_a), (b, scale_b) = given[0], (x.permute((1, 0)) for x in given[1])
        bias = np.arange(1, n + 1, dtype=np.float32)
        for dtype in ("float32", "float64"):
            product = scaled_mm(a, b, scale_a, scale_b, up(bias), dtype)
            same(down(product), values[0] @ values[1].T + bias)
    """)


@pytest.mark.long
def test_each_mutation_is_proven_and_caught_and_its_twin_is_not(passes):
    passes("""
        from benchmarks.detection import caught_at
        from benchmarks.kernels.faults import faults_in
        from benchmarks.witnesses import errors_of, proof

        module = "batch3.mutations_low_bit"
        for name, fault in faults_in(module).items():
            assert proof(*(errors_of(module, name, faulty) for faulty in (False, True)))[0], name
            assert caught_at("quick", fault) or caught_at("standard", fault), name
    """)
