"""A script accepts the codes that the judge does, and no others."""

import numpy as np
import pytest

import opcheck
from opcheck.checks.trial import Trial
from opcheck.core.dtypes import numpy_dtype, to_float64
from opcheck.reference.ops import OPS
from opcheck.tools.repro.budgets import export_budget


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8", "int4", "nvfp4"])
def test_either_neighbour_is_listed_at_a_boundary(format):
    op = OPS["quantize_scaled"]
    point = {"format": format, "data": "ties", "rows": 2, "cols": 32}
    # Under a dynamic scale, which is rounded, a tie may go either way.
    trial = Trial(op, op.space.make_case(op.spec.name, "float32", point), seed=0)
    arrays, _ = export_budget(trial, "output", opcheck.Precision(), None, False)
    listed = np.array([arrays["exact"], *arrays["also"]])
    assert (listed != arrays["exact"]).any()
    budget = trial.judge.budget("output", opcheck.Precision())
    for code in to_float64(np.arange(256, dtype=np.uint8).view(numpy_dtype(budget.dtype))):
        is_accepted = budget.compute_shares(np.full_like(arrays["exact"], code)) <= 1
        np.testing.assert_array_equal((listed == code).any(0), is_accepted)
