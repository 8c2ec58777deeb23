"""The table of dtypes, and rounding."""

from itertools import product
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opcheck.core import dtypes
from opcheck.core.dtypes import (
    DTYPE_TABLE,
    FORMATS,
    TESTABLE_DTYPES,
    numpy_dtype,
    promote_dtypes,
    round_to,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@pytest.mark.parametrize("name", DTYPE_TABLE)
def test_a_row_agrees_with_pytorch_and_numpy(name):
    row, theirs = DTYPE_TABLE[name], getattr(torch, name)
    assert row.bits == 8 * theirs.itemsize == 8 * numpy_dtype(name).itemsize
    assert (row.kind in ("float", "narrow")) == theirs.is_floating_point
    assert numpy_dtype(name).name == name


def test_dtypes_are_promoted_as_in_pytorch():
    for pair in product(TESTABLE_DTYPES, repeat=2):
        theirs = torch.promote_types(*(getattr(torch, name) for name in pair))
        assert getattr(torch, promote_dtypes(pair)) == theirs, pair


def test_a_new_row_gives_a_working_dtype_and_changes_no_default(tmp_path):
    row = '    "float8_e4m3fnuz": DType("float", 8, "named"),\n'
    source = (
        Path(dtypes.__file__).read_text().replace('    "int64": DType', row + '    "int64": DType')
    )
    (tmp_path / "extended.py").write_text(source)
    new = SimpleNamespace(**run_path(str(tmp_path / "extended.py")))
    assert "float8_e4m3fnuz" in new.FLOAT_DTYPES
    assert "float8_e4m3fnuz" in new.TESTABLE_FLOATS
    assert new.DEFAULT_FLOATS == ("float64", "float32", "float16", "bfloat16")
    assert (*new.DEFAULT_FLOATS, "int64", "int32", "bool") == new.DEFAULT_DTYPES
    assert new.HALF_DTYPES == ("float16", "bfloat16")
    assert new.FORMATS["float8_e4m3fnuz"].largest == 240
    rounded = new.round_to(np.array(1 + 2.0**-4 + 2.0**-40), "float8_e4m3fnuz")
    assert (rounded.dtype, float(rounded)) == (ml_dtypes.float8_e4m3fnuz, 1.125)


@seeded
@given(st.floats(width=64), st.sampled_from(["float32", "float16"]))
def test_rounding_agrees_with_numpy(number, dtype):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            round_to(np.array(number), dtype), np.array(number).astype(dtype)
        )


def test_bfloat16_is_rounded_once():
    assert FORMATS["bfloat16"].round(np.array(1 + 2.0**-8 + 2.0**-40)) == 1 + 2.0**-7
