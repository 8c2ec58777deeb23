import numpy as np
import pytest
import torch

from opcheck.backends.discovery import load


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("float8_e4m3fn", [[-448, 1, np.nan], [0.5, 448, 2]]),
        ("float8_e5m2", [[-np.inf, 1, np.nan], [0.5, np.inf, 2]]),
    ],
)
def test_the_extremes_of_float8_repeats_keep_their_type_and_their_special_values(dtype, rows):
    large = torch.tensor(rows).to(getattr(torch, dtype))
    ends = load("torch-cpu")._adapter.download_extremes(large, (2, 3), (0,))
    assert [end.dtype.name for end in ends] == [dtype] * 2
    np.testing.assert_array_equal(np.float64(ends), [np.nanmin(rows, 0), np.max(rows, 0)])
