"""The short way to store a NumPy array gives the bits of the general one."""

import numpy as np
import pytest

from opcheck.core.dtypes import FORMATS
from opcheck.reference import grids

UNMARKED = np.zeros((8, 1), bool)


def store_both_ways(dtype, exact, rows, overwrite):
    rng, form = np.random.default_rng(0), FORMATS[dtype]
    x = np.array(exact) * np.append(1, 1 + rng.normal(0, form.unit, rows - 1))[:, None]
    dither = rng.uniform(-0.5, 0.5, (8, 1)), rng.uniform(-0.5, 0.5, (4, len(exact)))
    grid, given = (form.tiny, form.unit), x.copy()
    with np.errstate(all="ignore"):
        noisy = grids.store(x[1:] if rows > 1 else x, *dither, UNMARKED, None, x[:1], *grid)
        short = grids.store_ordinary(given, *dither, *grid, form.largest / 8, overwrite)
    if short is not given:
        assert given.tobytes() == x.tobytes()
    return short, np.concatenate([x[:1], noisy])


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_ordinary_small_and_zero_values_get_the_same_bits(dtype, rows, overwrite):
    tiny = FORMATS[dtype].tiny
    for exact in ([1.0, -3.7, 900.1], [0.0, -0.0, tiny, -tiny / 3, 0.1]):
        short, general = store_both_ways(dtype, exact, rows, overwrite)
        assert short.tobytes() == general.tobytes()


@pytest.mark.parametrize("special", [np.nan, -np.inf, 60000.0])
def test_special_values_are_left_to_the_general_way(special):
    assert store_both_ways("float16", [1.0, special], 9, overwrite=True)[0] is None
