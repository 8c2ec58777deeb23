"""One lost term shows at any length, and no sound way to add up fails on the same inputs."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opcheck
from benchmarks.kernels.sound.low_bit import add_as_hopper, hopper_scaled_mm
from opcheck.cases.exact_sums import Part, draw_cancelling
from opcheck.reference.exactness import Exactness
from opcheck.reference.rounding import Rounded

ONLY = {"checks": "parity", "where": "*cancelling*"}
FAST = opcheck.Precision(fast_accum=True)


def draw(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def add_serially(terms):
    return torch.from_numpy(np.cumsum(terms.numpy()))[-1]


@pytest.mark.parametrize("shape", [(5,), (300, 7), (3, 1025, 6), (70001,)])
def test_sums_and_sums_of_products_cancel_along_every_axis(shape):
    rng = np.random.default_rng(0)
    x, w, g = (draw_cancelling(shape, part, "bfloat16", rng) for part in Part)
    assert np.abs(x).min() >= 2
    axis = shape.index(max(shape))
    for terms in (x, w, g, x * w, x * g, w * g):
        assert np.abs(terms.sum(axis)).max() <= 4 * 5 * 5


@pytest.mark.parametrize(
    ("length", "lost", "dtype"),
    [(2**18, 16, torch.float32), (2**20, 1, torch.bfloat16)],
)
def test_compare_finds_the_terms_that_a_long_sum_drops(length, lost, dtype):
    def kernel(x):
        dropped = x[1000 : 1000 + lost] if len(x) == length else x[:0]
        return (x.sum(dtype=torch.float32) - dropped.float().sum()).to(dtype)

    x, options = draw(length, dtype=dtype), ONLY | {"gradients": False}
    opcheck.compare(lambda x: x.sum(dtype=torch.float32).to(dtype), torch.sum, x, **options)
    with pytest.raises(opcheck.CheckFailed, match="whole numbers that cancel"):
        opcheck.compare(kernel, torch.sum, x, **options)


@pytest.mark.parametrize("slack", [1, 32])
def test_a_billion_whole_terms_get_next_to_no_noise_unless_they_are_scaled(slack):
    def find_noise(rounding):
        noisy = rounding.round_sum(np.full((1, 64), 3.0), lambda: np.full((1, 64), 13e9), 10**9)
        return np.abs(noisy - 3).max()

    plain = Rounded.from_precision(opcheck.Precision(), "float32", Random(0), 8, slack)
    rounding = replace(plain, exactness=Exactness())
    assert find_noise(rounding) < 1 / 8
    rounding.round_factor(np.array([4.0]), divides=True)
    assert find_noise(rounding) > 2


def test_compare_finds_the_last_term_that_a_mean_of_squares_drops():
    def kernel(x, y):
        return ((x - y) ** 2)[:-1].sum() / len(x)

    inputs = draw(100003) - 0.5, 4 * draw(100003).flip(0) - 2
    with pytest.raises(opcheck.CheckFailed):
        opcheck.compare(kernel, F.mse_loss, *inputs, gradients=False, **ONLY)


def keep_a_running_mean(x):
    mean = np.float32(0)
    for count, value in enumerate(x.numpy(), 1):
        mean += (value - mean) / np.float32(count)
    return torch.tensor(mean)


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: add_serially(x / len(x)), torch.mean),
        (lambda x: add_serially(x * 0.3), lambda x: x.sum() * 0.3),
        (lambda x: add_serially(x * x / len(x)), lambda x: (x * x).mean()),
        (lambda x: add_serially((x - x.mean()) ** 2) / (len(x) - 1), torch.var),
        (lambda x: torch.fft.rfft(x)[0].real, torch.sum),
        (keep_a_running_mean, torch.mean),
    ],
)
def test_sums_of_other_terms_pass(kernel, reference):
    opcheck.compare(kernel, reference, draw(60001), gradients=False, strict=True, **ONLY)


@pytest.mark.parametrize("tensor", ["output", "grad.weight", "grad.bias"])
def test_check_finds_one_term_lost_in_bfloat16(tensor):
    def kernel(input, weight, bias=None):
        y = F.linear(input.float(), weight.float(), None if bias is None else bias.float())
        if tensor == "output" and input.shape[-1] > 4096:
            y = y - input[..., 777, None].float() * weight[:, 777].float()
        return y.to(input.dtype)

    def backward(g, input, weight, bias=None):
        rows, x = g.reshape(-1, g.shape[-1]).float(), input.reshape(-1, input.shape[-1]).float()
        kept = rows.clone()
        kept[777 : 778 * (len(rows) > 4096)] = 0
        found = {
            "input": g.float() @ weight.float(),
            "weight": (kept if tensor == "grad.weight" else rows).T @ x,
            "bias": (kept if tensor == "grad.bias" else rows).sum(0),
        }
        return tuple(y.to(g.dtype) for y in found.values())[: 2 + (bias is not None)]

    with pytest.raises(opcheck.CheckFailed) as failed:
        opcheck.check("linear", kernel, backward=backward, dtypes="bfloat16", **ONLY)
    assert {f.tensor for r in failed.value.results for f in r.findings} == {tensor}


@pytest.mark.parametrize(
    ("depth", "dtype"), [(144, torch.float32), (256, torch.float32), (256, torch.bfloat16)]
)
def test_a_float8_sum_that_is_never_promoted_passes_only_where_that_is_declared(depth, dtype):
    def compare(run, **options):
        def kernel(a, b, scale):
            return (add_as_hopper(a, b.T, run).sum(0) * scale).to(dtype)

        def reference(a, b, scale):
            return (a.float() * scale @ b.float()).to(dtype)

        a, b = ((4 * draw(rows, depth) - 2).to(torch.float8_e4m3fn) for rows in (16, 32))
        options |= {"checks": "parity", "where": "*front_loaded*"}
        opcheck.compare(kernel, reference, a, b.T, torch.tensor(0.7), **options)

    compare(128)
    compare(256, precision=FAST)
    with pytest.raises(opcheck.CheckFailed, match="fast_accum=True"):
        compare(256)


def test_the_catalogue_finds_a_float8_sum_that_is_never_promoted():
    def never_promote(*args, **options):
        return hopper_scaled_mm(*args, **options | {"use_fast_accum": True})

    options = {"checks": "parity", "where": "*front_loaded*", "dtypes": "float32"}
    opcheck.check("scaled_mm", hopper_scaled_mm, **options)
    with pytest.raises(opcheck.CheckFailed, match="fast_accum=True"):
        opcheck.check("scaled_mm", never_promote, **options)
