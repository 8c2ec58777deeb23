"""The workloads of tests/gpu/test_production.py, scaled down for a CPU, on the device's judge."""

import pytest

import opcheck
from benchmarks import production_parts as parts
from benchmarks.kernels.fused import LAYERS
from benchmarks.kernels.production import MODEL_FAULTS, make_llama_layer, make_workloads
from tests.support.sampling import mark_long_except

SCALE = 32
WORKLOADS = make_workloads(SCALE)
FAULTS = [(name, fault) for name, workload in WORKLOADS.items() for fault in workload.faults]
FUSED = {f"{name} {label}": (name, label) for name, label in parts.list_fused_kernels()}


@pytest.fixture
def scaled_limits(monkeypatch):
    """Make the small workloads large cases, as the real ones are."""
    monkeypatch.setattr("opcheck.api.torch.dry_runs.LARGE_ELEMENTS", 2**12)
    monkeypatch.setattr("opcheck.api.torch.smaller_versions.LARGE_ELEMENTS", 2**12)
    monkeypatch.setattr("opcheck.api.torch.calls.MAX_NUMPY_ELEMENTS", 2**12)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 5))]
)
@pytest.mark.parametrize("name", WORKLOADS)
def test_pytorchs_kernels_pass(name, seed, scaled_limits):
    call = parts.compare_given(WORKLOADS[name], "cpu", seed)
    assert call.verdict == parts.PASSES, call.message
    assert len(call.results[0].judged) > 2


@pytest.mark.long
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_whole_call_passes(name, scaled_limits):
    call = parts.compare_whole(WORKLOADS[name], "cpu")
    assert call.verdict == parts.PASSES, call.message
    assert {result.check for result in call.results} >= {"parity", "modes", "determinism", "memory"}


@pytest.mark.parametrize(("name", "fault"), mark_long_except(4, FAULTS))
def test_each_planted_fault_fails(name, fault, scaled_limits):
    [result] = parts.compare_given(WORKLOADS[name], "cpu", fault=fault).results
    assert {finding.symptom for finding in result.findings} == {"value"}
    assert result.fails()


@pytest.mark.long
def test_a_llama_layer_passes_and_a_fault_in_it_is_found(scaled_limits, model_failure):
    layer, inputs, _ = make_llama_layer("cpu", SCALE)
    results = opcheck.check_model(layer, *inputs)
    assert {"rms_norm", "linear", "scaled_dot_product_attention", "silu"} <= {r.op for r in results}
    failure = model_failure(layer, *inputs, kernels=MODEL_FAULTS["stale_row"])
    assert [r.op for r in failure.results if r.fails()] == ["scaled_dot_product_attention"]


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.long), "bfloat16"])
@pytest.mark.parametrize("kernel", mark_long_except(4, FUSED))
def test_the_two_judges_agree(kernel, dtype):
    name, label = FUSED[kernel]
    host, device = parts.compare_on_both_judges(name, label, dtype, "cpu")
    wanted = parts.FAILS if label in LAYERS[name].faults else parts.PASSES
    assert (host.verdict, device.verdict) == (wanted, wanted)
    pairs = parts.pair_results(host, device)
    assert pairs
    assert [a.id for a, b in pairs if a.status != b.status and not parts.is_close_call(a, b)] == []
