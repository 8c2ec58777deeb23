"""Each planted fault in a transformer's ops is real and caught, and its twin passes."""

import pytest

import opcheck
from benchmarks.detection import caught_at
from benchmarks.kernels.faults import faults_in
from benchmarks.witnesses import errors_of, proof

MODULE = "batch3.transformer"
FAULTS = faults_in(MODULE)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_proven_and_caught_at_quick(name):
    assert proof(*(errors_of(MODULE, name, faulty) for faulty in (False, True)))[0]
    assert caught_at("quick", FAULTS[name])


# The other twins are one of these, or a kernel of `torch-cpu`.
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("rotary_embedding_has_angles_in_bfloat16", "bfloat16"),
        ("rotary_embedding_has_angles_in_bfloat16", "float32"),
        ("add_rms_norm_squares_in_float16", "float16"),
        ("kv_cache_write_does_not_saturate", "bfloat16"),
        ("paged_attention_reads_a_page_past_its_length", "bfloat16"),
    ],
)
def test_a_twin_with_another_algorithm_passes(name, dtype):
    op, twin = FAULTS[name].op, FAULTS[name].kernel(False)
    results = opcheck.check(op, twin, dtypes=dtype, checks="parity", level="quick")
    assert {result.status for result in results} - {"inconclusive"} == {"pass"}
