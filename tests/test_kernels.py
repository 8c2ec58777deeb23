"""Sound kernels pass and planted faults fail. benchmarks/soundness.py runs these at full depth."""

from random import Random

import pytest

import opcheck
from benchmarks.kernels import faulty, faulty_layers
from benchmarks.kernels.faulty import one_percent_off
from benchmarks.kernels.natives import FLOAT64_FAULTS, TORCH_FUNCTIONS
from benchmarks.kernels.parts import rounded_once
from benchmarks.kernels.sound import sound_kernels
from opcheck.dtypes import FLOATS
from opcheck.reference.ops import OPS
from opcheck.report.known import excused
from tests.helpers import failure_of, findings_of

FAULTS, SOUND = faulty.FAULTS | faulty_layers.FAULTY_LAYERS, sound_kernels()


def two_of(dtypes, seed):
    return Random(seed).sample(list(dtypes), min(2, len(dtypes)))


@pytest.mark.parametrize("op", TORCH_FUNCTIONS)
def test_float64_rounded_once_passes(op):
    kernel, dtypes = rounded_once(TORCH_FUNCTIONS[op]), two_of(OPS[op].spec.dtypes, op)
    try:
        results = opcheck.check(op, kernel, dtypes=dtypes, level="quick")
    except opcheck.CheckFailed as failure:
        results = [excused(result, FLOAT64_FAULTS) for result in failure.results]
    assert [result.message for result in results if result.fails()] == []
    assert {result.dtype for result in results if result.status == "pass"} == set(dtypes)
    assert sum(result.status == "inconclusive" for result in results) <= len(results) / 20


@pytest.mark.parametrize("name", SOUND)
def test_other_algorithms_pass(name):
    results = opcheck.check(*SOUND[name], level="quick")
    assert {result.dtype for result in results if result.status == "pass"} == set(FLOATS)


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_fail(name):
    fault = FAULTS[name]
    for dtype in two_of(fault.dtypes, name):
        findings = findings_of(failure_of(fault.op, fault.kernel, dtypes=dtype))
        assert findings & {(fault.tensor, "value"), (fault.tensor, "nonfinite")}, dtype


@pytest.mark.parametrize("op", ["tanh", "gelu", "mul", "softmax", "matmul", "conv2d", "ctc_loss"])
def test_one_percent_on_a_gradient_fails_even_in_bfloat16(op):
    kernel = one_percent_off(rounded_once(TORCH_FUNCTIONS[op]))
    findings = findings_of(failure_of(op, kernel, dtypes="bfloat16", level="quick"))
    assert any(tensor.startswith("grad.") and symptom == "value" for tensor, symptom in findings)
