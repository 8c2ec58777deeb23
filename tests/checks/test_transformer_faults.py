"""Each planted fault in a transformer's ops is real and caught, and its twin passes."""

from dataclasses import replace

import pytest
import torch

import opcheck
from benchmarks.detection import caught_at
from benchmarks.kernels.faults import faults_in
from benchmarks.witnesses import errors_of, proof
from opcheck.backends.torch.function import FunctionBackend
from opcheck.backends.torch.kernels import KERNELS
from opcheck.checks import large
from opcheck.checks.trial import Trial
from opcheck.reference.ops import OPS

MODULE = "batch3.transformer"
FAULTS = faults_in(MODULE)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_proven_and_caught(name):
    assert proof(*(errors_of(MODULE, name, faulty) for faulty in (False, True)))[0]
    assert caught_at("quick", FAULTS[name]) or caught_at("standard", FAULTS[name])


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


@pytest.mark.parametrize(("op", "indices"), [("kv_cache_write", 4), ("paged_attention", 3)])
def test_a_page_offset_that_wraps_round_fails_the_large_case(op, indices):
    def wraps(*args):
        # Far pages fall on page 0. The small case has none so far.
        near = torch.where(args[indices] < 100, args[indices], 0)
        return KERNELS[op](*args[:indices], near, *args[indices + 1 :])

    [case] = large.list_cases(OPS[op], "float16", "full")
    tiling = replace(case.large.tiling, elements=(), counts=(12,))
    case = replace(case, large=replace(case.large, tiling=tiling))
    sound, faulty = (
        large.run(Trial(OPS[op], case, 0), FunctionBackend(op, kernel, "cpu", None))
        for kernel in (KERNELS[op], wraps)
    )
    assert (sound.status, faulty.status) == ("pass", "fail")
    assert "right by itself" in faulty.note
