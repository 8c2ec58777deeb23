"""PyTorch's arrays against NumPy's, on the same expressions."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special

from opcheck.core.arrays import elementwise, move_to, split_into_pieces, to_host, view_bits
from opcheck.core.dtypes import (
    FORMATS,
    all_finite,
    any_nonzero,
    binade,
    max_magnitude,
    round_to,
    to_float64,
)
from opcheck.core.torch.array import TorchDevice
from opcheck.core.torch.functions import UFUNCS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FINITE = np.random.default_rng(0).standard_normal((3, 4, 5))
HARD = np.array([0.0, -0.0, 1, -1, 0.5, 2.5, -3.25, 1e-30, 40, math.inf, -math.inf, math.nan])
EXPRESSIONS = {
    "host operands": lambda x: (2 - x) / np.arange(1.0, 6) + np.full((1, 1), 3.0) * x**2,
    "masks": lambda x: np.where((x > 0) & ~(x > 1), 0.5, x) * (x < 0.25) + (x < 0) * 0.1,
    "sums": lambda x: x.sum((0, 2), keepdims=True) + np.add.reduce(x) + x.sum() + x.sum(()),
    "products": lambda x: x.prod((0, 2)) + x.mean(0).dot(x[0, 0]) + (x @ x.swapaxes(1, 2))[0, 0],
    "extremes": lambda x: x.max(-1, initial=1) - x.min(2) + x[..., :0].max(-1, initial=-2),
    "indices": lambda x: x.take(np.array([2, 0]), 1) * x.argmax() + (x > 1).argmax(),
    "ranks": lambda x: np.take_along_axis(x, np.argsort(-x), -1),
    "counts": lambda x: x * np.count_nonzero(x > 0) + (x > 0).sum(0) + (x > 0).sum(),
    "selections": lambda x: np.concatenate([x[x > 1], x.ravel()[np.flatnonzero(x < 0)]]),
    "new arrays": lambda x: np.zeros_like(x) + np.full(5, 2.0, like=x) + np.arange(5, like=x),
    "shapes": lambda x: np.broadcast_to(x[:1], (2, 4, 5)).transpose(2, 0, 1).flatten(),
    "histogram": lambda x: np.bincount(np.searchsorted(np.array([-1.0, 1]), x.ravel())),
    "median": lambda x: x - np.median(x),
    "bits": lambda x: view_bits(round_to(x, "bfloat16")),
    "wrapping sums": lambda x: view_bits(round_to(x, "bfloat16")).sum(0, dtype=np.int16),
    "formats": lambda x: FORMATS["float16"].round(x) + binade(x) + to_float64(x > 0),
}


@pytest.fixture(params=DEVICES)
def device(request):
    return TorchDevice(torch.device(request.param))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_gives_what_numpy_gives(device, name):
    wanted, got = EXPRESSIONS[name](FINITE), to_host(EXPRESSIONS[name](device.put(FINITE)))
    np.testing.assert_allclose(got, wanted, rtol=1e-12, strict=True)


@np.errstate(all="ignore")
@pytest.mark.parametrize("name", sorted(UFUNCS.keys() - {"matmul", "vecdot"}))
def test_a_ufunc_agrees_on_zeros_infinities_and_nan(device, name):
    ufunc = getattr(np, name, None) or getattr(special, name)
    values = HARD > 0 if name.startswith(("bitwise", "invert")) else HARD
    if name in ("gammaln", "psi", "remainder", "floor_divide"):  # the libraries differ at poles
        values = HARD[np.isfinite(HARD) & (np.abs(HARD) % 1 > 0.1)]
    operands = [values, values[:, None]][: ufunc.nin]
    got = to_host(ufunc(*map(device.put, operands)))
    np.testing.assert_allclose(got, ufunc(*operands), rtol=1e-12, strict=True)


def test_floats_of_the_host_do_not_widen_float32(device):
    x = device.put(FINITE.astype(np.float32))
    assert np.maximum(x * np.ones(5) / np.float64(3), 1e300).dtype == np.float32


def test_an_array_never_moves_to_the_host_unasked(device):
    x = device.put(FINITE)
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(x)
    with pytest.raises(TypeError, match="no implementation found"):
        np.sort(x)
    assert np.array_equal(move_to(None, x), FINITE)


def test_whole_array_questions(device):
    finite, hard = device.put(FINITE), device.put(HARD)
    assert list(map(all_finite, (finite, hard, hard[9:10]))) == [True, False, False]
    assert max_magnitude(finite) == np.abs(FINITE).max()
    assert math.isnan(max_magnitude(hard))
    assert list(map(any_nonzero, (hard[1:3], hard[:2], hard[:0]))) == [True, False, False]


@pytest.mark.parametrize("most", [1, 3, 5, 19, 20, 41, 60])
def test_pieces_cover_an_array_once_and_in_order(most):
    numbers = np.arange(60).reshape(3, 4, 5)
    pieces = [numbers[piece].ravel() for piece in split_into_pieces(numbers.shape, most)]
    assert list(itertools.chain(*pieces)) == list(range(60))
    assert max(map(len, pieces)) <= most


@elementwise
def blend(x, y, limit):
    z = np.maximum(binade(x), limit) * np.sign(y) - np.rint(x / 3) + np.copysign(np.square(y), x)
    z = np.where(np.isinf(x) | (y >= 1) & ~np.isnan(x), np.hypot(x, y), np.minimum(-z, np.inf))
    return z if all_finite(z) else np.where(np.isfinite(z), z, np.sqrt(np.abs(y)))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_elementwise_function_gives_the_same_fused_or_in_pieces(device, dtype, monkeypatch):
    monkeypatch.setattr("opcheck.core.torch.array.HOST_PIECE", 7)
    got = blend(device.put(HARD.astype(dtype)), HARD[:, None], 0.75)
    assert got.dtype == dtype
    np.testing.assert_allclose(to_host(got), blend(HARD, HARD[:, None], 0.75), 1e-6, 1e-20)
