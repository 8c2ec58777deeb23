"""The planted faults of resampling, scans, norms and added products are caught."""

import pytest

from benchmarks.detection import caught_at
from benchmarks.kernels.faults import faults_in
from benchmarks.witnesses import errors_of, proof
from tests.support.sampling import mark_long_except

MODULE_OF = {n: m for m in ("batch3.resampling", "batch3.scans") for n in faults_in(m)}


@pytest.mark.parametrize("name", mark_long_except(4, MODULE_OF))
@pytest.mark.usefixtures("undiagnosed")
def test_a_fault_is_proven_and_fails_a_case_that_its_twin_passes(name):
    module = MODULE_OF[name]
    assert proof(*(errors_of(module, name, faulty) for faulty in (False, True)))[0]
    assert any(caught_at(level, faults_in(module)[name]) for level in ("quick", "standard"))
